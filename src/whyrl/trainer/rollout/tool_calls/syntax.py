"""The four shapes that templates give one call. Each learns its punctuation from a call that the template wrote."""

import re
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Protocol

from whyrl.envs.tools import Schema
from whyrl.trainer.rollout.tool_calls.values import KEY, NAME, Cursor, is_blank, typed

# That call. Its arguments are in alphabetical order, since some templates sort them.
TOOL, ARGUMENTS = "probe_tool", {"key_a": "value_a", "key_b": 7531}
TAG = re.compile(r"<[^<>]+>|\[/?[A-Z_]+\]")


class CallSyntax(Protocol):
    @classmethod
    def learn(cls, call: str) -> "tuple[CallSyntax, int]":
        """With the place in `call` at which it begins. A ValueError if the call has another shape."""

    def read(self, cursor: Cursor, tools: list[Schema]) -> tuple[Any, Any]:
        """The tool's name, and its arguments."""


@dataclass(frozen=True)
class Object:
    """`{"name": "add", "arguments": {"a": 1}}`"""

    @classmethod
    def learn(cls, call: str) -> tuple[CallSyntax, int]:
        return cls(), call.rindex("{", 0, call.index(f'"{TOOL}"'))

    def read(self, cursor: Cursor, tools: list[Schema]) -> tuple[Any, Any]:
        call = cursor.json()
        if not isinstance(call, dict):
            raise ValueError("it must be a JSON object")
        return call.get("name"), next((call[key] for key in ("arguments", "parameters", "args") if key in call), {})


@dataclass(frozen=True)
class Named:
    """`add[ARGS]{"a": 1}`, or `add{a:<|"|>one<|"|>}`"""

    joint: re.Pattern[str]
    quote: str

    @classmethod
    def learn(cls, call: str) -> tuple[CallSyntax, int]:
        quote = between(call, "key_a", "value_a").partition(":")[2].strip()
        return cls(spaced(between(call, TOOL, "{")), "" if quote == '"' else quote), call.index(TOOL)

    def read(self, cursor: Cursor, tools: list[Schema]) -> tuple[Any, Any]:
        name = cursor.need(KEY)
        cursor.need(self.joint)
        cursor.quote = self.quote
        return name, cursor.literal() if self.quote else cursor.json()


@dataclass(frozen=True)
class Keywords:
    """`add(a=1)`"""

    @classmethod
    def learn(cls, call: str) -> tuple[CallSyntax, int]:
        return cls(), call.index(f"{TOOL}(")

    def read(self, cursor: Cursor, tools: list[Schema]) -> tuple[Any, Any]:
        name = cursor.need(KEY)
        cursor.need("(")
        return name, cursor.pairs("=", ")")


@dataclass(frozen=True)
class Elements:
    """`add><parameter=a>1</parameter>`, or `add<arg_key>a</arg_key><arg_value>1</arg_value>`"""

    after_name: re.Pattern[str]
    before_key: re.Pattern[str]
    after_key: re.Pattern[str]
    after_value: str
    padding: tuple[str, str]  # the template's own white space around a value; any more belongs to the value

    @classmethod
    def learn(cls, call: str) -> tuple[CallSyntax, int]:
        to_text, to_number = between(call, "key_a", "value_a"), between(call, "key_b", "7531")
        joint = between(call, "value_a", "key_b")
        if not (closing := TAG.search(joint)) or not (before_key := joint[closing.end() :].strip()):
            raise ValueError("no tags")
        after_name = between(call, TOOL, "key_a").rstrip().removesuffix(before_key)
        after_key = re.compile(f"{spaced(to_text).pattern}|{spaced(to_number).pattern}")
        padding = to_text[len(to_text.rstrip()) :], joint[: closing.start()]
        return cls(spaced(after_name), spaced(before_key), after_key, closing[0], padding), call.index(TOOL)

    def read(self, cursor: Cursor, tools: list[Schema]) -> tuple[Any, Any]:
        name, arguments = cursor.need(KEY), {}
        cursor.need(self.after_name)
        parameters = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}.get(name, {})
        while cursor.take(self.before_key):
            key = cursor.need(KEY)
            cursor.need(self.after_key)
            schema = parameters.get("properties", {}).get(key) or {}
            value = typed(self.value(cursor, key), schema)
            if key in parameters.get("required", ()) or not is_blank(value, schema):
                arguments[key] = value
        return name, arguments

    def value(self, cursor: Cursor, key: str) -> str:
        """A value may hold whole elements of its own kind, so it ends only before the next key or the call's end."""
        following = f"{self.before_key.pattern}|{cursor.call_end}"
        closing = re.compile(rf"{re.escape(self.after_value)}(?=\s*+(?:{following}))").search(cursor.text, cursor.at)
        if not closing:
            return cursor.until(self.after_value)  # what follows it is broken, and the caller says so
        text, cursor.at = cursor.text[cursor.at : closing.start()], closing.end()
        tags = re.findall(f"{re.escape(self.after_value)}|{re.escape(self.after_value.replace('/', '', 1)[:-1])}", text)
        if self.before_key.search(text) or -1 in accumulate(-1 if tag == self.after_value else 1 for tag in tags):
            raise ValueError(f"the argument {key} is not closed")
        return text.removeprefix(self.padding[0]).removesuffix(self.padding[1])


SHAPES: dict[str, type[CallSyntax]] = {"JSON": Object, "Python": Keywords, "name and object": Named, "XML": Elements}


def checked_name(name: Any) -> str:
    """Some templates repeat the name beside the result, where it must not pass for markup."""
    if not isinstance(name, str) or not re.fullmatch(NAME, name):
        raise ValueError("it needs the name of a tool")
    return name


def between(text: str, start: str, end: str) -> str:
    begin = text.index(start) + len(start)
    return text[begin : text.index(end, begin)]


def spaced(markup: str) -> re.Pattern[str]:
    """The markup, with any white space between its parts."""
    parts = re.split(r"\s+|(?<=[>\]])|(?=[<\[])", markup)
    return re.compile(r"\s*".join(re.escape(part) for part in parts if part))
