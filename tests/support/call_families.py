"""How each family's models write a turn, typed out here so that it does not come from the code under test."""

import json
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Family:
    format: str
    call: str  # of `echo`, with TEXT as its argument
    stop: str  # after a call
    end: str = ""  # after an answer, if that is another
    thought: str = "<think>THOUGHT</think>\n"  # with what the prompt has already written of it left out
    no_thought: str = ""
    answer: str = "TEXT"
    keeps_turns: bool = True  # that have no thought
    keeps_thoughts: bool = True
    escapes: bool = True

    def calling(self, text, thought=None):
        escaped = json.dumps(text)[1:-1] if self.escapes else text
        return self.thinking(thought) + self.call.replace("TEXT", escaped) + self.stop

    def answering(self, text, thought=None):
        return self.thinking(thought) + self.answer.replace("TEXT", text) + (self.end or self.stop)

    def thinking(self, thought):
        return self.no_thought if thought is None else self.thought.replace("THOUGHT", thought)


BARE = "<think>THOUGHT</think>"
QWEN = Family("JSON", '<tool_call>\n{"name": "echo", "arguments": {"text": "TEXT"}}\n</tool_call>', "<|im_end|>")
QWEN3 = replace(QWEN, thought="<think>\nTHOUGHT\n</think>\n\n")
OPENED = {"thought": "THOUGHT\n</think>\n\n", "no_thought": "\n</think>\n\n"}
XML = "<tool_call>\n<function=echo>\n<parameter=text>\nTEXT\n</parameter>\n</function>\n</tool_call>"
CODER = Family("XML", XML, "<|im_end|>", thought="<think>THOUGHT</think>\n\n", escapes=False)
LLAMA = Family(
    "JSON", '{"name": "echo", "parameters": {"text": "TEXT"}}', "<|eot_id|>", thought=BARE, keeps_thoughts=False
)
GLM = Family(
    "XML",
    "\n<tool_call>echo\n<arg_key>text</arg_key>\n<arg_value>TEXT</arg_value>\n</tool_call>",
    "<|observation|>",
    "<|user|>",
    thought="\n<think>THOUGHT</think>",
    no_thought="\n<think></think>",
    answer="\nTEXT",
    escapes=False,
)
GEMMA4 = Family(
    "name and object",
    '<|tool_call>call:echo{text:<|"|>TEXT<|"|>}<tool_call|>',
    "<|tool_response>",
    "<turn|>",
    thought="<|channel>thought\nTHOUGHT\n<channel|>",
    escapes=False,
)
DEEPSEEK = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>CALL<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
DEEPSEEK_END = "<｜end▁of▁sentence｜>"
DSML = (
    '\n\n<｜DSML｜ calls>\n<｜DSML｜ invoke name="echo">\n<｜DSML｜ parameter name="text" string="true">TEXT'
    "</｜DSML｜ parameter>\n</｜DSML｜ invoke>\n</｜DSML｜ calls>"
)
TAGS = Family("tags", "<echo>TEXT</echo>", "<|im_end|>", escapes=False)

FAMILIES = {
    "qwen2_5": QWEN,
    "qwen3": QWEN3,
    "qwen3:off": replace(QWEN3, thought="", keeps_turns=False),
    "qwen3_instruct_2507": QWEN,
    "qwen3_thinking_2507": replace(QWEN, **OPENED, keeps_turns=False),
    "qwen3_coder": CODER,
    "qwen3_5_think": replace(CODER, **OPENED),
    "qwen3_5_nothink": replace(CODER, thought=""),
    "llama3_1": LLAMA,
    "llama3_2": LLAMA,
    "mistral_medium_3_5": Family(
        "name and object", '[TOOL_CALLS]echo[ARGS]{"text": "TEXT"}', "</s>", thought="[THINK]THOUGHT[/THINK]"
    ),
    "glm4moe": GLM,
    "glm5_1": replace(
        GLM, call=GLM.call.replace("\n", ""), thought="THOUGHT</think>", no_thought="</think>", answer="TEXT"
    ),
    "deepseekv3_v4": Family(
        "name and object",
        DEEPSEEK.replace("CALL", 'function<｜tool▁sep｜>echo\n```json\n{"text": "TEXT"}\n```'),
        DEEPSEEK_END,
        thought=BARE,
    ),
    "deepseekv3_v5": Family(
        "name and object", DEEPSEEK.replace("CALL", 'echo<｜tool▁sep｜>{"text": "TEXT"}'), DEEPSEEK_END, thought=""
    ),
    "deepseekv4_1_flash": Family(
        "XML", DSML, DEEPSEEK_END, thought="THOUGHT</think>", no_thought="</think>", escapes=False
    ),
    "gptoss": Family(
        "Harmony",
        ' to=functions.echo<|channel|>commentary json<|message|>{"text": "TEXT"}',
        "<|call|>",
        "<|return|>",
        thought="<|channel|>analysis<|message|>THOUGHT<|end|><|start|>assistant",
        answer="<|channel|>final<|message|>TEXT",
    ),
    "gemma4:on": GEMMA4,
    "gemma4_v10": replace(GEMMA4, thought="", keeps_turns=False),
    "lfm2_v2": Family(
        "Python", "<|tool_call_start|>[echo(text='TEXT')]<|tool_call_end|>", "<|im_end|>", thought=BARE, escapes=False
    ),
    "olmo3_instruct": Family(
        "Python", '<function_calls>echo(text="TEXT")</function_calls>', "<|im_end|>", "<|endoftext|>", BARE
    ),
    "gemma3": replace(TAGS, stop="<end_of_turn>"),
    "lfm2": TAGS,
    "olmo3_think": replace(TAGS, end="<|endoftext|>", thought="THOUGHT</think>\n", no_thought="</think>\n"),
    "deepseek_r1_distill": replace(
        TAGS,
        stop=DEEPSEEK_END,
        thought="THOUGHT</think>\n",
        no_thought="</think>\n",
        keeps_turns=False,
        keeps_thoughts=False,
    ),
    "phi4": TAGS,
    "phi4_mini": replace(TAGS, stop="<|end|>"),
    "mistral": replace(TAGS, stop="</s>", thought=f" {TAGS.thought}", no_thought=" "),
    "granite": replace(TAGS, stop="<|end_of_text|>"),
}
