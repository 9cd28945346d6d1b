"""Tool calls in the model's own format: the template writes them, and an inferred parser reads them back."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from whyrl.envs import Call, Message
from whyrl.envs.tools import Schema
from whyrl.trainer.rollout import reasoning
from whyrl.trainer.rollout.chat_template import TEST_QUESTION, ChatTemplate
from whyrl.trainer.rollout.tool_calls.format import invalid_call, tool_call_entry, with_instructions
from whyrl.trainer.rollout.tool_calls.parsers import CallParser, HarmonyParser


@dataclass(frozen=True)
class NativeFormat:
    chat: ChatTemplate
    tools: list[Schema]
    # What `infer` found the template to do:
    name: str = ""
    parser: CallParser = field(default_factory=HarmonyParser)  # a placeholder until one is inferred
    stop: int = -1  # the token that ends a turn with calls
    arguments_as_text: bool = False  # it takes arguments as JSON text
    reasoning_key: str = ""  # where it takes a message's reasoning, if not in `content`
    reasoning_tags: tuple[str, str] = ("<think>\n", "\n</think>\n\n")
    always_thinks: bool = False  # a turn without a thought has an empty one
    allows_text_before_call: bool = True
    allows_parallel_calls: bool = True
    allows_orphan_results: bool = True  # results that answer no call, such as the error for a malformed one
    example: str = ""  # an example call, if the template does not describe the tools itself

    @property
    def template_options(self) -> dict[str, Any]:
        return {"tools": self.tools}

    def parse(self, written: str, finished: bool = True) -> tuple[str, list[Call]]:
        text, calls, unparsed = self.parser.read(written, self.tools)
        if len(calls) > 1 and not self.allows_parallel_calls:
            calls = [calls[0], invalid_call("only the first call of a turn is made")]
        return (text + unparsed if finished else text).strip(), calls

    def format_messages(self, messages: list[Message]) -> list[Message]:
        formatted: list[Message] = []
        call_count = 0
        for message, results, orphans in group_with_results(messages):
            if message["role"] != "assistant":
                formatted.append({"role": message["role"], "content": message["content"]})
            else:
                formatted.append(self.format_turn(message, call_count))
            calls = formatted[-1].get("tool_calls", ())
            call_count += len(calls)
            for call, result in zip(calls, results, strict=False):
                named = {"tool_call_id": call["id"], "name": call["function"]["name"]}
                formatted.append({"role": "tool", "content": result["content"]} | named)
            notes = [orphan["content"] for orphan in orphans]
            if self.allows_orphan_results:
                formatted += [{"role": "tool", "content": note} for note in notes]
            elif results:  # a user's message would break the order of roles that some templates insist on
                formatted[-1]["content"] = "\n".join([formatted[-1]["content"], *notes])
            elif notes:
                formatted.append({"role": "user", "content": "\n".join(notes)})
        return with_instructions(formatted, self.instructions()) if self.example else formatted

    def format_turn(self, message: Message, call_count: int) -> Message:
        content = self.chat.escape_special_tokens(message["content"])
        thought, answer = reasoning.split(content)
        content = answer if self.reasoning_key or self.always_thinks else content
        formatted: Message = {"role": "assistant", "content": content}
        if thought and self.reasoning_key:
            formatted[self.reasoning_key] = thought
        for number, call in enumerate(message.get("tool_calls", ()), call_count):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            arguments = json.dumps(arguments, ensure_ascii=False) if self.arguments_as_text else arguments
            formatted.setdefault("tool_calls", []).append(tool_call_entry(name, arguments, number))
        drops_text = "tool_calls" in formatted and not self.allows_text_before_call
        return formatted | {"content": ""} if drops_text else formatted

    def instructions(self) -> str:
        tools = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in self.tools)
        return f"You have these tools:\n{tools}\nTo use one, write a call like this and end your turn:\n{self.example}"

    def render(self, messages: list[Message], add_generation_prompt: bool) -> str:
        formatted = self.format_messages([TEST_QUESTION, *messages])
        return self.chat.apply_template(formatted, add_generation_prompt, self.template_options)

    def header(self) -> str:
        prompt = self.render([], True)
        return prompt.removesuffix(reasoning.prefill(prompt))

    def turn_text(self, message: Message) -> str:
        """Return the turn as the template writes it when it is the only one, without its header and stop token."""
        header, whole = self.header(), self.render([message], False)
        if not whole.startswith(header):
            raise ValueError("it opens a finished turn in another way than a new one")
        text = whole[len(header) :]
        stops = [self.chat.decode([id]) for id in {*self.chat.stop_ids, self.stop}]
        while stop := next((stop for stop in stops if text.rstrip().endswith(stop)), ""):
            text = text.rstrip().removesuffix(stop)
        return text

    def completion_text(self, message: Message, context: str) -> str:
        """Return what the model must write after `context` to give this turn, without the stop token."""
        (thought, answer), start = reasoning.split(message["content"]), reasoning.prefill(context)
        without_thought = self.turn_text(message | {"content": answer})
        body = reasoning.EMPTY.sub("", without_thought)
        if start and not reasoning.opened(context):  # the prompt has closed the thought already
            return body
        if thought and (text := self.turn_text(message)) != without_thought and text.startswith(start):
            return text[len(start) :]
        # It needs an empty thought if the prompt or the turn opens one, or every turn has one that no prompt writes.
        needs_empty = start or thought is not None or (self.always_thinks and self.header() == self.render([], True))
        if not thought and needs_empty and body != without_thought and without_thought.startswith(start):
            return without_thought[len(start) :]
        # The template drops this thought, or does not go on from its own prompt.
        opening, closing = self.reasoning_tags
        if start:
            return (thought + closing if thought else closing.lstrip()) + body
        if thought and not self.reasoning_key:
            return message["content"].rstrip().removesuffix(answer) + body
        return opening + thought + closing + body if thought else body

    def adapt_transcript(self, messages: list[Message]) -> list[Message]:
        """Rewrite another model's transcript into one that this model could have produced."""
        prompt = self.render([], True)
        may_think = reasoning.opened(prompt) or not reasoning.prefill(prompt)
        adapted: list[Message] = []
        for message, results, orphans in group_with_results(messages):
            if message["role"] == "assistant" and not may_think:
                message = message | {"content": reasoning.split(message["content"])[1]}
            calls = message.get("tool_calls", ())
            if self.allows_parallel_calls or len(calls) < 2:
                adapted += [message, *results]
            else:
                for number, call in enumerate(calls[: len(results) + 1]):
                    adapted.append(message | {"content": "" if number else message["content"], "tool_calls": [call]})
                    adapted += results[number : number + 1]
            adapted += orphans
        return adapted


def group_with_results(messages: list[Message]) -> Iterator[tuple[Message, list[Message], list[Message]]]:
    """Yield each message with the results of its calls, in their order, and with any results beyond those."""
    starts = [index for index, message in enumerate(messages) if message["role"] != "tool" or not index]
    for start, end in zip(starts, [*starts[1:], len(messages)], strict=True):
        order = {call.get("id"): number for number, call in enumerate(messages[start].get("tool_calls", ()))}
        results = sorted(messages[start + 1 : end], key=lambda m: order.get(m.get("tool_call_id", ""), len(order)))
        count = len(messages[start].get("tool_calls", ()))
        yield messages[start], results[:count], results[count:]
