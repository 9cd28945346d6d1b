"""Decode JSON Lines. Nothing here raises on bad JSON, since each caller has its own policy for a bad line."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, AnyStr

PADDING = " \t\n\0\ufeff"  # what a crash, a log rotation or an editor leaves around a line


def decode_lines(
    lines: Iterable[AnyStr], decode: Callable[[AnyStr], Any] = json.loads
) -> Iterator[tuple[int, AnyStr, dict[str, Any] | None]]:
    """Yield each line that is not blank: its number, its text, and its object, or None if it is not one object."""
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                value = decode(line)
            except (ValueError, RecursionError):
                value = None
            yield number, line, value if isinstance(value, dict) else None


def decode_values(text: str, decoder: json.JSONDecoder, between: re.Pattern[str]) -> Iterator[tuple[int, Any]]:
    """Yield the offset of each value and the value, where values may share a line or span several.

    `between` matches what may separate them. The first value that cannot be decoded ends the scan, and its exception
    is yielded in its place.
    """
    end = 0
    while (gap := between.match(text, end)) and (start := gap.end()) < len(text):
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            value, end = error, len(text)
        yield start, value
