"""Reading a call's arguments from a model's text, in one pass. Anything wrong with them raises ValueError."""

import json
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

MAX_DEPTH = 32
TOO_DEEP = f"arguments may be nested {MAX_DEPTH} deep at most"
NAME = r"[\w.-]+"
SPACE = re.compile(r"\s*")
KEY = re.compile(NAME)
SCALAR = re.compile(r"[-+.\w]+")
STRING = re.compile(r"""("{3}|'{3}|["'])((?:(?!\1)[^\\]|\\.)*+)\1""", re.DOTALL)
ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|.)", re.DOTALL)
ESCAPED = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "\\": "\\", "'": "'", '"': '"'}
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
JSON_TYPES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
}


@dataclass
class Cursor:
    text: str
    at: int = 0
    quote: str = ""  # a token that stands on both sides of unescaped text, if the format has one
    call_end: str = r"\Z"  # a pattern for what follows a call's last argument

    def take(self, expected: str | re.Pattern[str]) -> str | None:
        """Step over white space and `expected`, if that comes next."""
        start = self.at + len(SPACE.match(self.text, self.at)[0])  # type: ignore[index]
        if isinstance(expected, str):
            found = expected if self.text.startswith(expected, start) else None
        else:
            found = match[0] if (match := expected.match(self.text, start)) else None
        if found is not None:
            self.at = start + len(found)
        return found

    def expect(self, expected: str | re.Pattern[str]) -> str:
        if (found := self.take(expected)) is None:
            raise ValueError("it breaks off" if self.is_at_end() else "it is not in the format of a call")
        return found

    def is_at_end(self) -> bool:
        return SPACE.fullmatch(self.text, self.at) is not None

    def until(self, end: str) -> str:
        start, stop = self.at, self.text.find(end, self.at)
        if stop < 0:
            raise ValueError("an argument is not closed")
        self.at = stop + len(end)
        return self.text[start:stop]

    def json(self) -> Any:
        self.take("")
        try:
            value, self.at = json.JSONDecoder(strict=False).raw_decode(self.text, self.at)
        except RecursionError:
            raise ValueError(TOO_DEEP) from None
        except ValueError:
            raise ValueError("it is not valid JSON") from None
        return value

    def literal(self, depth: int = 0) -> Any:
        """Read a value. Templates mix JSON, Python literals and bare keys, which no standard parser reads."""
        if depth > MAX_DEPTH:
            raise ValueError(TOO_DEEP)
        if self.take("{"):
            return self.pairs(":", "}", depth)
        if self.take("["):
            items = []
            while not self.take("]"):
                items.append(self.literal(depth + 1))
                if not self.take(","):
                    self.expect("]")
                    break
            return items
        if (text := self.string()) is not None:
            return text
        word = self.expect(SCALAR)
        try:
            return json.loads(PYTHON_WORDS.get(word, word))
        except ValueError:
            raise ValueError("text needs quotes") from None

    def pairs(self, equals: str, end: str, depth: int = 0) -> dict[str, Any]:
        pairs = {}
        while not self.take(end):
            key = self.expect(KEY) if (text := self.string()) is None else text
            self.expect(equals)
            pairs[key] = self.literal(depth + 1)
            if not self.take(","):
                self.expect(end)
                break
        return pairs

    def string(self) -> str | None:
        if self.quote and self.take(self.quote):
            return self.until(self.quote)
        if (quoted := self.take(STRING)) is None:
            return None
        width = 3 if quoted[:3] in ('"""', "'''") else 1
        text = ESCAPE.sub(lambda m: chr(int(m[1][1:], 16)) if m[1][1:] else ESCAPED.get(m[1], m[0]), quoted)
        return text[width:-width].encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")  # joins pairs


def coerce_to_schema(text: str, schema: dict[str, Any]) -> Any:
    """Convert unquoted text to its type in the tool's schema, which alone can tell 42 from "42"."""
    if (allowed := allowed_types(schema)) != {"string"}:
        for read in (Cursor.json, Cursor.literal):
            with suppress(ValueError):
                value = read(cursor := Cursor(text))
                if cursor.is_at_end() and ("string" not in allowed or allowed & JSON_TYPES.get(type(value), set())):
                    return value
    return text


def allowed_types(schema: dict[str, Any]) -> set[str]:
    kinds = [each.get("type", []) for each in (schema, *schema.get("anyOf", ())) if isinstance(each, dict)]
    return {kind for each in kinds for kind in (each if isinstance(each, list) else [each])}


def is_blank(value: Any, schema: dict[str, Any]) -> bool:
    """Return whether `value` is a model's way of leaving an optional argument out, and means nothing else."""
    allowed = allowed_types(schema)
    if value is None:
        return bool(allowed) and ("null" not in allowed or schema.get("default", True) is None)
    return isinstance(value, str) and not value.strip() and bool(allowed) and "string" not in allowed


def validate_arguments(arguments: Any) -> dict[str, Any]:
    """Check that the arguments suit a tool, a chat template, a tokenizer and a JSON file."""
    if not isinstance(arguments, dict):
        raise ValueError("its arguments must be an object")
    level: list[Any] = [arguments]
    for _ in range(MAX_DEPTH + 1):
        if any(isinstance(value, float) and not math.isfinite(value) for value in level):
            raise ValueError("numbers must be finite")
        if any(isinstance(value, str) and re.search("[\ud800-\udfff]", value) for value in level):
            raise ValueError("text must be valid Unicode")
        inner = ([*each, *each.values()] if isinstance(each, dict) else each for each in level)
        if not (level := [value for each in inner if isinstance(each, list) for value in each]):
            return arguments
    raise ValueError(TOO_DEEP)
