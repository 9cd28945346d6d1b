"""Calls in the model's own format: the template writes them, and a reader learnt from it reads them back."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from whyrl.envs import Call, Message
from whyrl.envs.tools import Schema
from whyrl.trainer.rollout import reasoning
from whyrl.trainer.rollout.tool_calls.format import unreadable, with_manual
from whyrl.trainer.rollout.tool_calls.parsers import Harmony, Reader

if TYPE_CHECKING:
    from whyrl.trainer.rollout.chat import Chat

QUESTION = {"role": "user", "content": "Hi"}


@dataclass(frozen=True)
class Native:
    chat: "Chat"  # without tools
    tools: list[Schema]
    # What the template was found to do:
    name: str = ""
    reader: Reader = field(default_factory=Harmony)  # until one is learnt
    stop: int = -1  # the token that ends a turn with calls
    arguments_as_text: bool = False  # it takes them as JSON text
    thought_key: str = ""  # where it takes a message's reasoning, if not in `content`
    thought_marks: tuple[str, str] = ("<think>\n", "\n</think>\n\n")
    always_thinks: bool = False  # a turn without a thought has an empty one
    takes_words: bool = True  # before a call
    takes_several: bool = True  # calls in a turn
    takes_orphans: bool = True  # results that answer no call, as that of an unreadable one does
    example: str = ""  # of a call, if it does not describe the tools itself

    @property
    def template_options(self) -> dict[str, Any]:
        return {"tools": self.tools}

    def parse(self, written: str, finished: bool = True) -> tuple[str, list[Call]]:
        text, calls, unread = self.reader.read(written, self.tools)
        if len(calls) > 1 and not self.takes_several:
            calls = [calls[0], unreadable("only the first call of a turn is made")]
        return (text + unread if finished else text).strip(), calls

    def present(self, messages: list[Message]) -> list[Message]:
        shown: list[Message] = []
        made = 0
        for message, results, orphans in exchanges(messages):
            if message["role"] != "assistant":
                shown.append({"role": message["role"], "content": message["content"]})
            else:
                shown.append(self.turn(message, made))
            calls = shown[-1].get("tool_calls", ())
            made += len(calls)
            for call, result in zip(calls, results, strict=False):
                named = {"tool_call_id": call["id"], "name": call["function"]["name"]}
                shown.append({"role": "tool", "content": result["content"]} | named)
            notes = [orphan["content"] for orphan in orphans]
            if self.takes_orphans:
                shown += [{"role": "tool", "content": note} for note in notes]
            elif results:  # a user's message would break the order of roles that some templates insist on
                shown[-1]["content"] = "\n".join([shown[-1]["content"], *notes])
            elif notes:
                shown.append({"role": "user", "content": "\n".join(notes)})
        return with_manual(shown, self.manual()) if self.example else shown

    def turn(self, message: Message, made: int) -> Message:
        content = self.chat.disarmed(message["content"])
        thought, words = reasoning.split(content)
        shown: Message = {"role": "assistant", "content": words if self.thought_key or self.always_thinks else content}
        if thought and self.thought_key:
            shown[self.thought_key] = thought
        for number, call in enumerate(message.get("tool_calls", ()), made):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            arguments = json.dumps(arguments, ensure_ascii=False) if self.arguments_as_text else arguments
            # Mistral's templates insist on an id of nine characters.
            entry = {"id": f"call{number:05d}", "type": "function", "function": {"name": name, "arguments": arguments}}
            shown.setdefault("tool_calls", []).append(entry)
        return shown if self.takes_words or "tool_calls" not in shown else shown | {"content": ""}

    def manual(self) -> str:
        tools = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in self.tools)
        return f"You have these tools:\n{tools}\nTo use one, write a call like this and end your turn:\n{self.example}"

    def render(self, messages: list[Message], open_reply: bool) -> str:
        return self.chat.apply(self.present([QUESTION, *messages]), open_reply, self.template_options)

    def header(self) -> str:
        prompt = self.render([], True)
        return prompt.removesuffix(reasoning.prefill(prompt))

    def alone(self, message: Message) -> str:
        """The turn as the template writes it when it is the only one, without its header and its stop."""
        header, whole = self.header(), self.render([message], False)
        if not whole.startswith(header):
            raise ValueError("it opens a finished turn in another way than a new one")
        text = whole[len(header) :]
        stops = [self.chat.decode([id]) for id in {*self.chat.stop_ids, self.stop}]
        while stop := next((stop for stop in stops if text.rstrip().endswith(stop)), ""):
            text = text.rstrip().removesuffix(stop)
        return text

    def spelt(self, message: Message, context: str) -> str:
        """What the model has to write after `context` to make this turn, without the stop."""
        (thought, words), start = reasoning.split(message["content"]), reasoning.prefill(context)
        thoughtless = self.alone(message | {"content": words})
        body = reasoning.EMPTY.sub("", thoughtless)
        if start and not reasoning.opened(context):  # the prompt has closed the thought already
            return body
        if thought and (text := self.alone(message)) != thoughtless and text.startswith(start):
            return text[len(start) :]
        # An empty thought is due if the prompt or the turn opens one, or if every turn has one that no prompt writes.
        is_due = start or thought is not None or (self.always_thinks and self.header() == self.render([], True))
        if not thought and is_due and body != thoughtless and thoughtless.startswith(start):
            return thoughtless[len(start) :]
        # The template drops this thought, or does not go on from its own prompt.
        opening, closing = self.thought_marks
        if start:
            return (thought + closing if thought else closing.lstrip()) + body
        if thought and not self.thought_key:
            return message["content"].rstrip().removesuffix(words) + body
        return opening + thought + closing + body if thought else body

    def adapted(self, messages: list[Message]) -> list[Message]:
        """Another model's transcript, as this one could have played it."""
        prompt = self.render([], True)
        may_think = reasoning.opened(prompt) or not reasoning.prefill(prompt)
        adapted: list[Message] = []
        for message, results, orphans in exchanges(messages):
            if message["role"] == "assistant" and not may_think:
                message = message | {"content": reasoning.split(message["content"])[1]}
            calls = message.get("tool_calls", ())
            if self.takes_several or len(calls) < 2:
                adapted += [message, *results]
            else:
                for number, call in enumerate(calls[: len(results) + 1]):
                    adapted.append(message | {"content": "" if number else message["content"], "tool_calls": [call]})
                    adapted += results[number : number + 1]
            adapted += orphans
        return adapted


def exchanges(messages: list[Message]) -> Iterator[tuple[Message, list[Message], list[Message]]]:
    """Each message with the results of its calls, in their order, and with any results beyond those."""
    starts = [index for index, message in enumerate(messages) if message["role"] != "tool" or not index]
    for start, end in zip(starts, [*starts[1:], len(messages)], strict=True):
        order = {call.get("id"): number for number, call in enumerate(messages[start].get("tool_calls", ()))}
        results = sorted(messages[start + 1 : end], key=lambda m: order.get(m.get("tool_call_id", ""), len(order)))
        count = len(messages[start].get("tool_calls", ()))
        yield messages[start], results[:count], results[count:]
