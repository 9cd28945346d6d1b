"""A log's bytes, from a file or standard input, unpacked and ready to be read line by line."""

import io
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from whyrl.errors import InputError
from whyrl.files.text import read_bytes, read_stream, to_utf8

STDIN = Path("-")
HEAD_BYTES = 2**16
MAX_LINES = 10_000_000
NUMBER = re.compile(rb"[-+]?[\d.]+(?:e[-+]?\d*)?")
CUT_EXPONENT = re.compile(rb"e[-+]?\d?$")  # Python and C print two digits
CURE = "Keep only the metric lines, as in: grep -a reward LOG | whyrl doctor -"
# Colours, cursor moves and links. Copying from a pager or a web page keeps a colour's code and loses its escape.
ESCAPES = re.compile(
    r"\x1b(?:\[[0-9;:?]{0,40}[A-Za-z]|\][^\x07\x1b\n]{0,2000}(?:\x07|\x1b\\)|\(B)|(?:\^\[|#033)?\[[0-9;]{1,20}m"
)


@dataclass(frozen=True)
class Source:
    """The methods that give text need data in UTF-8, which `as_text` makes of any other."""

    path: Path
    data: bytes

    def head(self) -> str:
        return Source(self.path, self.data[:HEAD_BYTES]).text().lstrip()

    def text(self) -> str:
        return self.lines().read()

    def lines(self) -> TextIO:
        """Decoded as they are asked for, so a long log is in memory once. A carriage return ends a line too."""
        return io.TextIOWrapper(io.BytesIO(self.data), encoding="utf-8", errors="replace")


def plain(text: str) -> str:
    """Without the codes that steer a terminal."""
    return ESCAPES.sub("", text) if "\x1b" in text or "[0m" in text else text


def load(path: Path) -> Source:
    if path == STDIN:
        return Source(path, read_stream(sys.stdin.buffer, str(path), may_be_cut=True, cure=CURE))
    return Source(path, read_bytes(path, may_be_cut=True, cure=CURE))


def as_text(source: Source) -> Source:
    """In UTF-8, so that a format can search the bytes. A log that was rotated while open starts with zeros."""
    data = source.data.lstrip(b"\0") if source.data.startswith(bytes(4)) else source.data
    source = Source(source.path, to_utf8(data))
    if max(source.data.count(b"\n"), source.data.count(b"\r")) > MAX_LINES:
        raise InputError(f"{source.path}: longer than the limit of {MAX_LINES:,} lines. {CURE}")
    return source


def without_cut_line(source: Source) -> tuple[Source, list[str]]:
    """A kill can cut a number short, and 3.2e-05 must not become 3.2. But an editor, too, may leave the last line
    open, so it is dropped only if it stops short of every line of its kind above it."""
    *above, last = source.data[-HEAD_BYTES:].splitlines() or [b""]
    numbers, shape = NUMBER.findall(last), NUMBER.sub(b"0", last)
    if source.data.endswith((b"\n", b"\r")) or not numbers or not shape.endswith((b"0", b"0,")):
        return source, []
    alike = [(line, its) for line in above if (its := NUMBER.sub(b"0", line)).startswith(shape)]
    is_as_long = any(its == shape and len(NUMBER.findall(line)[-1]) <= len(numbers[-1]) for line, its in alike)
    if len(alike) < 3 or (is_as_long and not CUT_EXPONENT.search(numbers[-1])):
        return source, []
    note = f"Skipped the last line of {source.path.name}, which seems to be cut short."
    return Source(source.path, source.data[: -len(last)]), [note]


def read_lines(path: Path) -> Iterator[str]:
    return as_text(load(path)).lines()
