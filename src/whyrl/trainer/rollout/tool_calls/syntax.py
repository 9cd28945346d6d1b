"""The four syntaxes in which templates write one call. Each infers its punctuation from a rendered test call."""

import re
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Protocol

from whyrl.envs.tools import Schema
from whyrl.trainer.rollout.tool_calls.values import KEY, NAME, Cursor, coerce_to_schema, is_blank

# The test call. Its arguments are in alphabetical order, since some templates sort them.
TOOL, ARGUMENTS = "probe_tool", {"key_a": "value_a", "key_b": 7531}
TAG = re.compile(r"<[^<>]+>|\[/?[A-Z_]+\]")


class CallSyntax(Protocol):
    @classmethod
    def infer(cls, call: str) -> "tuple[CallSyntax, int]":
        """Return the syntax and the index in `call` at which it begins. Raise ValueError if it has another."""

    def read(self, cursor: Cursor, tools: list[Schema]) -> tuple[Any, Any]:
        """Return the tool's name and its arguments."""


@dataclass(frozen=True)
class JsonSyntax:
    """`{"name": "add", "arguments": {"a": 1}}`"""

    @classmethod
    def infer(cls, call: str) -> tuple[CallSyntax, int]:
        return cls(), call.rindex("{", 0, call.index(f'"{TOOL}"'))

    def read(self, cursor: Cursor, tools: list[Schema]) -> tuple[Any, Any]:
        call = cursor.json()
        if not isinstance(call, dict):
            raise ValueError("it must be a JSON object")
        return call.get("name"), next((call[key] for key in ("arguments", "parameters", "args") if key in call), {})


@dataclass(frozen=True)
class NameAndObjectSyntax:
    """`add[ARGS]{"a": 1}`, or `add{a:<|"|>one<|"|>}`"""

    separator: re.Pattern[str]
    quote: str

    @classmethod
    def infer(cls, call: str) -> tuple[CallSyntax, int]:
        quote = between(call, "key_a", "value_a").partition(":")[2].strip()
        return cls(flexible_whitespace(between(call, TOOL, "{")), "" if quote == '"' else quote), call.index(TOOL)

    def read(self, cursor: Cursor, tools: list[Schema]) -> tuple[Any, Any]:
        name = cursor.expect(KEY)
        cursor.expect(self.separator)
        cursor.quote = self.quote
        return name, cursor.literal() if self.quote else cursor.json()


@dataclass(frozen=True)
class PythonSyntax:
    """`add(a=1)`"""

    @classmethod
    def infer(cls, call: str) -> tuple[CallSyntax, int]:
        return cls(), call.index(f"{TOOL}(")

    def read(self, cursor: Cursor, tools: list[Schema]) -> tuple[Any, Any]:
        name = cursor.expect(KEY)
        cursor.expect("(")
        return name, cursor.pairs("=", ")")


@dataclass(frozen=True)
class XmlSyntax:
    """`add><parameter=a>1</parameter>`, or `add<arg_key>a</arg_key><arg_value>1</arg_value>`"""

    after_name: re.Pattern[str]
    before_key: re.Pattern[str]
    after_key: re.Pattern[str]
    after_value: str
    padding: tuple[str, str]  # the template's own white space around a value; any more belongs to the value

    @classmethod
    def infer(cls, call: str) -> tuple[CallSyntax, int]:
        to_text, to_number = between(call, "key_a", "value_a"), between(call, "key_b", "7531")
        joint = between(call, "value_a", "key_b")
        if not (closing := TAG.search(joint)) or not (before_key := joint[closing.end() :].strip()):
            raise ValueError("no tags")
        after_name = between(call, TOOL, "key_a").rstrip().removesuffix(before_key)
        after_key = re.compile(f"{flexible_whitespace(to_text).pattern}|{flexible_whitespace(to_number).pattern}")
        padding = to_text[len(to_text.rstrip()) :], joint[: closing.start()]
        syntax = cls(flexible_whitespace(after_name), flexible_whitespace(before_key), after_key, closing[0], padding)
        return syntax, call.index(TOOL)

    def read(self, cursor: Cursor, tools: list[Schema]) -> tuple[Any, Any]:
        name, arguments = cursor.expect(KEY), {}
        cursor.expect(self.after_name)
        parameters = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}.get(name, {})
        while cursor.take(self.before_key):
            key = cursor.expect(KEY)
            cursor.expect(self.after_key)
            schema = parameters.get("properties", {}).get(key) or {}
            value = coerce_to_schema(self.value(cursor, key), schema)
            if key in parameters.get("required", ()) or not is_blank(value, schema):
                arguments[key] = value
        return name, arguments

    def value(self, cursor: Cursor, key: str) -> str:
        """Read a value. It may hold nested elements, so it ends only before the next key or the end of the call."""
        following = f"{self.before_key.pattern}|{cursor.call_end}"
        closing = re.compile(rf"{re.escape(self.after_value)}(?=\s*+(?:{following}))").search(cursor.text, cursor.at)
        if not closing:
            return cursor.until(self.after_value)  # what follows it is broken, and the caller says so
        text, cursor.at = cursor.text[cursor.at : closing.start()], closing.end()
        tags = re.findall(f"{re.escape(self.after_value)}|{re.escape(self.after_value.replace('/', '', 1)[:-1])}", text)
        if self.before_key.search(text) or -1 in accumulate(-1 if tag == self.after_value else 1 for tag in tags):
            raise ValueError(f"the argument {key} is not closed")
        return text.removeprefix(self.padding[0]).removesuffix(self.padding[1])


SYNTAXES: dict[str, type[CallSyntax]] = {
    "JSON": JsonSyntax,
    "Python": PythonSyntax,
    "name and object": NameAndObjectSyntax,
    "XML": XmlSyntax,
}


def validate_name(name: Any) -> str:
    """Check a tool's name. Some templates repeat it beside the result, where it must not pass for markup."""
    if not isinstance(name, str) or not re.fullmatch(NAME, name):
        raise ValueError("it needs the name of a tool")
    return name


def between(text: str, start: str, end: str) -> str:
    begin = text.index(start) + len(start)
    return text[begin : text.index(end, begin)]


def flexible_whitespace(markup: str) -> re.Pattern[str]:
    """Return a pattern for the markup with any white space between its parts."""
    parts = re.split(r"\s+|(?<=[>\]])|(?=[<\[])", markup)
    return re.compile(r"\s*".join(re.escape(part) for part in parts if part))
