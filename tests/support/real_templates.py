"""Real chat templates, read from TRL's package, on a tokenizer with one token per byte."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from scripted import byte_tokenizer
from transformers import AutoTokenizer

from whyrl.trainer.models.loading import ModelSource
from whyrl.trainer.rollout.chat import Chat

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
SPECIAL = re.compile(
    r"<[|｜][^<>\s']+>|<\w+\|>|<(?:start|end)_of_turn>|\[/?(?:INST|THINK|ARGS|TOOL_\w+|AVAILABLE_TOOLS|SYSTEM_PROMPT)\]"
)
ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]  # not special
# The stops that a family's checkpoints declare. gpt-oss's `<|call|>` and Gemma 4's are left for whyrl to find.
STOPS = {
    "deepseek": ["<｜end▁of▁sentence｜>"],
    "gemma": ["<eos>"],
    "diffusion_gemma": ["<eos>"],
    "glm": ["<|endoftext|>", "<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>"],
    "laguna": ["<eos>", "</assistant>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "llama": ["<|eot_id|>", "<|eom_id|>"],
    "mistral": ["</s>"],
    "muse": ["<|eot|>"],
    "olmo": ["<|endoftext|>", "<|im_end|>"],
    "phi": ["<|endoftext|>"],
}


def chat_for(template, stops=("<|im_end|>",), response_template=None, **options):
    tokenizer = byte_tokenizer(template, sorted({*SPECIAL.findall(template), *stops}), stops[0])
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.add_tokens([token for token in ADDED if token in template])
    tokenizer.response_template = response_template
    declared = frozenset(tokenizer.convert_tokens_to_ids(list(stops)))
    return Chat.of(ModelSource("stand-in", "", (), None, tokenizer, declared), options=options)


@cache
def chat_of(name):
    """`qwen3:off` is that template with thinking turned off."""
    if name == "granite":  # its real tokenizer
        tokenizer = AutoTokenizer.from_pretrained("ibm-granite/granite-3.1-1b-a400m-instruct")
        return Chat.of(ModelSource(name, "", (), None, tokenizer, frozenset()))
    file, _, thinking = name.partition(":")
    stops = next((stops for family, stops in STOPS.items() if file.startswith(family)), ["<|im_end|>"])
    options = dict.fromkeys(["enable_thinking", "thinking"], thinking == "on") if thinking else {}
    return chat_for((FOLDER / f"{file}.jinja").read_text(), stops, **options)
