"""Parsers that find the calls in a turn. They stop at the first malformed one, since what follows may be inside it."""

import re
from dataclasses import dataclass
from typing import Any, Protocol

from whyrl.envs import Call
from whyrl.envs.tools import Schema
from whyrl.trainer.rollout import reasoning
from whyrl.trainer.rollout.tool_calls.format import invalid_call
from whyrl.trainer.rollout.tool_calls.syntax import TAG, CallSyntax, flexible_whitespace, validate_name
from whyrl.trainer.rollout.tool_calls.values import NAME, Cursor, validate_arguments

ParsedTurn = tuple[str, list[Call], str]  # the turn's other text, its calls, and the text from a malformed call on


class CallParser(Protocol):
    def read(self, written: str, tools: list[Schema]) -> ParsedTurn: ...


def malformed_call(error: object) -> Call:
    return invalid_call(f"a call cannot be read: {error}")


@dataclass(frozen=True)
class BlockParser:
    """Parses blocks from `opening` to `closing`, each with one call, or with several and a `separator`."""

    syntax: CallSyntax
    opening: str
    closing: str
    separator: str | None

    def read(self, written: str, tools: list[Schema]) -> ParsedTurn:
        think_tags = f"(?P<open>{reasoning.OPEN.pattern})|(?P<close>{reasoning.CLOSE.pattern})"
        pattern = re.compile(f"{think_tags}|{self.call_pattern(tools)}")
        cursor, end = Cursor(written), len(written)
        calls: list[Call] = []
        cuts: list[int] = []  # where each block begins and ends
        while match := pattern.search(written, cursor.at):
            if match["open"]:  # a call that is only thought about is not made
                close = reasoning.CLOSE.search(written, match.end())
                cursor.at = close.end() if close else end
            elif match["close"]:  # all of that was a thought, though nothing opened it
                calls, cuts, cursor.at = [], [], match.end()
            else:
                cursor.at = match.start()
                try:
                    calls += self.read_block(cursor, tools)
                except ValueError as error:
                    calls, end = [*calls, malformed_call(error)], match.start()
                    break
                cuts += match.start(), cursor.at
        edges = [0, *cuts, end]
        return "".join(written[a:b] for a, b in zip(edges[::2], edges[1::2], strict=True)), calls, written[end:]

    def call_pattern(self, tools: list[Schema]) -> str:
        """Return a pattern for the text that shows that the model meant to make a call."""
        names = "|".join(re.escape(tool["function"]["name"]) for tool in tools)
        if opening := self.opening.strip():
            first = tag[0] if (tag := TAG.match(opening)) else opening
            # A call that lacks its first tag still shows by the rest of its opening, or by its last tag.
            rest = opening.removeprefix(first).strip()
            remains = [f"{flexible_whitespace(rest).pattern}(?:{names})"] * ("<" in rest)
            return "|".join([re.escape(first), *remains, *map(re.escape, TAG.findall(self.closing)[-1:])])
        # Llama's calls are bare JSON, as an answer may be too.
        named = rf'"name"\s*:\s*"(?:(?:{names})"|{NAME}"\s*,\s*"(?:parameters|arguments)")'
        return rf'\{{\s*(?:"type"\s*:\s*"function"\s*,\s*)?{named}'

    def read_block(self, cursor: Cursor, tools: list[Schema]) -> list[Call]:
        cursor.expect(flexible_whitespace(self.opening))
        calls, closing, separator = [], flexible_whitespace(self.closing), flexible_whitespace(self.separator or "")
        cursor.call_end = "|".join(filter(None, [closing.pattern or r"\Z", separator.pattern]))
        while True:
            name, arguments = self.syntax.read(cursor, tools)
            calls.append(Call(validate_name(name), validate_arguments(arguments)))
            if self.separator is None:
                cursor.expect(closing)
                return calls
            if not cursor.take(separator) and cursor.take(closing) is not None:
                return calls


class HarmonyParser:
    """Parses gpt-oss's turns of several messages. The model orders a call's header differently from its template."""

    def read(self, written: str, tools: list[Schema]) -> ParsedTurn:
        text: list[str] = []
        messages = written.split("<|end|><|start|>assistant")
        for number, message in enumerate(messages, 1):
            header, has_body, body = message.partition("<|message|>")
            if "<|channel|>" in header and (recipient := re.search(rf"\bto=(?:functions\.)?({NAME})?", header)):
                try:
                    arguments = validate_arguments((cursor := Cursor(body)).json())
                    if not cursor.is_at_end():
                        raise ValueError("it must end the turn")
                    return "".join(text), [Call(validate_name(recipient[1]), arguments)], ""
                except ValueError as error:
                    return "".join(text), [malformed_call(error)], body
            if has_body and "<|channel|>analysis" in header:
                text.append(f"<think>{body}{'</think>' * (number < len(messages))}")
            elif has_body or "<|channel|>" not in header:
                text.append(body if has_body else header)
        return "".join(text), [], ""


@dataclass(frozen=True)
class ResponseTemplateParser:
    """Uses the tokenizer's `response_template`. Its patterns may take quadratic time, so the input is limited."""

    tokenizer: Any
    prompt: str
    stop: str
    max_chars = 20_000

    def read(self, written: str, tools: list[Schema]) -> ParsedTurn:
        thought, reply = reasoning.split_after_reasoning(written)
        if reasoning.OPEN.search(reply):
            return written, [], ""
        if len(reply) > self.max_chars:
            return thought, [malformed_call(f"the turn is over {self.max_chars:,} characters long")], reply
        try:
            message = self.tokenizer.parse_response(reply + self.stop, prefix=self.prompt, tools=tools)
            found = [call["function"] for call in message.get("tool_calls", ())]
            calls = [Call(validate_name(call["name"]), validate_arguments(call.get("arguments", {}))) for call in found]
        except Exception:  # its parsers can raise anything
            return thought, [malformed_call("it is not in the format of a call")], reply
        if thinking := message.get("reasoning_content") or message.get("thinking"):
            thought += f"<think>{thinking}</think>"
        return thought + str(message.get("content") or ""), calls, ""
