"""Finding the calls in a turn. Reading ends at the first broken one: what follows it may be the inside of its text."""

import re
from dataclasses import dataclass
from typing import Any, Protocol

from whyrl.envs import Call
from whyrl.envs.tools import Schema
from whyrl.trainer.rollout import reasoning as thoughts
from whyrl.trainer.rollout.tool_calls.format import unreadable
from whyrl.trainer.rollout.tool_calls.syntax import TAG, CallSyntax, checked_name, spaced
from whyrl.trainer.rollout.tool_calls.values import NAME, Cursor, checked

Reading = tuple[str, list[Call], str]  # the turn's other text, its calls, and what is left from a broken call on


class Reader(Protocol):
    def read(self, written: str, tools: list[Schema]) -> Reading: ...


def broken(error: object) -> Call:
    return unreadable(f"a call cannot be read: {error}")


@dataclass(frozen=True)
class Blocks:
    """Between `opening` and `closing` stands one call, or several with a `separator`."""

    shape: CallSyntax
    opening: str
    closing: str
    separator: str | None

    def read(self, written: str, tools: list[Schema]) -> Reading:
        marks = re.compile(f"(?P<open>{thoughts.OPEN.pattern})|(?P<close>{thoughts.CLOSE.pattern})|{self.mark(tools)}")
        cursor, end = Cursor(written), len(written)
        calls: list[Call] = []
        cuts: list[int] = []  # where each block begins and ends
        while mark := marks.search(written, cursor.at):
            if mark["open"]:  # a call that is only thought about is not made
                close = thoughts.CLOSE.search(written, mark.end())
                cursor.at = close.end() if close else end
            elif mark["close"]:  # all of that was a thought, though nothing opened it
                calls, cuts, cursor.at = [], [], mark.end()
            else:
                cursor.at = mark.start()
                try:
                    calls += self.block(cursor, tools)
                except ValueError as error:
                    calls, end = [*calls, broken(error)], mark.start()
                    break
                cuts += mark.start(), cursor.at
        edges = [0, *cuts, end]
        return "".join(written[a:b] for a, b in zip(edges[::2], edges[1::2], strict=True)), calls, written[end:]

    def mark(self, tools: list[Schema]) -> str:
        """What shows that the model meant to make a call."""
        names = "|".join(re.escape(tool["function"]["name"]) for tool in tools)
        if opening := self.opening.strip():
            first = tag[0] if (tag := TAG.match(opening)) else opening
            # A call that lacks its first tag still shows by the rest of its opening, or by its last tag.
            rest = opening.removeprefix(first).strip()
            remains = [f"{spaced(rest).pattern}(?:{names})"] * ("<" in rest)
            return "|".join([re.escape(first), *remains, *map(re.escape, TAG.findall(self.closing)[-1:])])
        # Llama's calls are bare JSON, as an answer may be too.
        named = rf'"name"\s*:\s*"(?:(?:{names})"|{NAME}"\s*,\s*"(?:parameters|arguments)")'
        return rf'\{{\s*(?:"type"\s*:\s*"function"\s*,\s*)?{named}'

    def block(self, cursor: Cursor, tools: list[Schema]) -> list[Call]:
        cursor.need(spaced(self.opening))
        calls, closing, separator = [], spaced(self.closing), spaced(self.separator or "")
        cursor.call_end = "|".join(filter(None, [closing.pattern or r"\Z", separator.pattern]))
        while True:
            name, arguments = self.shape.read(cursor, tools)
            calls.append(Call(checked_name(name), checked(arguments)))
            if self.separator is None:
                cursor.need(closing)
                return calls
            if not cursor.take(separator) and cursor.take(closing) is not None:
                return calls


class Harmony:
    """gpt-oss writes a turn as several messages. It orders a call's header in another way than its template does."""

    def read(self, written: str, tools: list[Schema]) -> Reading:
        text: list[str] = []
        messages = written.split("<|end|><|start|>assistant")
        for number, message in enumerate(messages, 1):
            header, has_body, body = message.partition("<|message|>")
            if "<|channel|>" in header and (recipient := re.search(rf"\bto=(?:functions\.)?({NAME})?", header)):
                try:
                    arguments = checked((cursor := Cursor(body)).json())
                    if not cursor.is_at_end():
                        raise ValueError("it must end the turn")
                    return "".join(text), [Call(checked_name(recipient[1]), arguments)], ""
                except ValueError as error:
                    return "".join(text), [broken(error)], body
            if has_body and "<|channel|>analysis" in header:
                text.append(f"<think>{body}{'</think>' * (number < len(messages))}")
            elif has_body or "<|channel|>" not in header:
                text.append(body if has_body else header)
        return "".join(text), [], ""


@dataclass(frozen=True)
class ResponseTemplateParser:
    """The tokenizer's own `response_template`. Its patterns may take quadratic time, so they get little to read."""

    tokenizer: Any
    prompt: str
    stop: str
    max_chars = 20_000

    def read(self, written: str, tools: list[Schema]) -> Reading:
        thought, reply = thoughts.set_apart(written)
        if thoughts.OPEN.search(reply):
            return written, [], ""
        if len(reply) > self.max_chars:
            return thought, [broken(f"the turn is over {self.max_chars:,} characters long")], reply
        try:
            message = self.tokenizer.parse_response(reply + self.stop, prefix=self.prompt, tools=tools)
            found = [call["function"] for call in message.get("tool_calls", ())]
            calls = [Call(checked_name(call["name"]), checked(call.get("arguments", {}))) for call in found]
        except Exception:  # its parsers can raise anything
            return thought, [broken("it is not in the format of a call")], reply
        if reasoning := message.get("reasoning_content") or message.get("thinking"):
            thought += f"<think>{reasoning}</think>"
        return thought + str(message.get("content") or ""), calls, ""
