"""A `Source` holds the bytes of one log, from a file or standard input, and gives its text to the format parsers."""

import io
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from whyrl.errors import InputError
from whyrl.files.text import read_bytes, read_stream, to_utf8

STDIN = Path("-")
HEAD_BYTES = 2**16
MAX_LINES = 10_000_000
NUMBER = re.compile(rb"[-+]?[\d.]+(?:e[-+]?\d*)?")
TRUNCATED_EXPONENT = re.compile(rb"e[-+]?\d?$")  # Python and C print two digits
TOO_LARGE_FIX = "Keep only the metric lines, as in: grep -a reward LOG | whyrl doctor -"
# Colours, cursor moves and links. Copying from a pager or a web page keeps a colour's code and loses its escape.
ESCAPES = re.compile(
    r"\x1b(?:\[[0-9;:?]{0,40}[A-Za-z]|\][^\x07\x1b\n]{0,2000}(?:\x07|\x1b\\)|\(B)|(?:\^\[|#033)?\[[0-9;]{1,20}m"
)


@dataclass(frozen=True)
class Source:
    """The decompressed bytes of a log. The methods that return text expect UTF-8: see `to_utf8_source`."""

    path: Path
    data: bytes

    def head(self) -> str:
        return Source(self.path, self.data[:HEAD_BYTES]).text().lstrip()

    def text(self) -> str:
        return self.lines().read()

    def lines(self) -> TextIO:
        """Return the lines, decoded lazily so that a long log is in memory once. A carriage return ends one too."""
        return io.TextIOWrapper(io.BytesIO(self.data), encoding="utf-8", errors="replace")


def strip_escapes(text: str) -> str:
    """Remove terminal escape codes from the text."""
    return ESCAPES.sub("", text) if "\x1b" in text or "[0m" in text else text


def load_source(path: Path) -> Source:
    if path == STDIN:
        return Source(path, read_stream(sys.stdin.buffer, str(path), allow_truncated=True, fix=TOO_LARGE_FIX))
    return Source(path, read_bytes(path, allow_truncated=True, fix=TOO_LARGE_FIX))


def to_utf8_source(source: Source) -> Source:
    """Convert a source to UTF-8, so that a parser can search its bytes."""
    # A log that was rotated while it was open starts with zeros.
    data = source.data.lstrip(b"\0") if source.data.startswith(bytes(4)) else source.data
    source = Source(source.path, to_utf8(data))
    if max(source.data.count(b"\n"), source.data.count(b"\r")) > MAX_LINES:
        raise InputError(f"{source.path}: longer than the limit of {MAX_LINES:,} lines. {TOO_LARGE_FIX}")
    return source


def drop_truncated_line(source: Source) -> tuple[Source, list[str]]:
    """Return the source without its last line if a kill cut that line short, and a note that says so.

    A truncated 3.2e-05 must not be read as 3.2. But an editor may also leave the last line without a newline, so the
    line is dropped only if it is shorter than every similar line above it.
    """
    *above, last = source.data[-HEAD_BYTES:].splitlines() or [b""]
    numbers, shape = NUMBER.findall(last), NUMBER.sub(b"0", last)
    if source.data.endswith((b"\n", b"\r")) or not numbers or not shape.endswith((b"0", b"0,")):
        return source, []
    similar = [line for line in above if NUMBER.sub(b"0", line).startswith(shape)]
    same = [line for line in similar if NUMBER.sub(b"0", line) == shape]
    is_as_long = any(len(NUMBER.findall(line)[-1]) <= len(numbers[-1]) for line in same)
    if len(similar) < 3 or (is_as_long and not TRUNCATED_EXPONENT.search(numbers[-1])):
        return source, []
    note = f"Skipped the last line of {source.path.name}, which seems to be cut short."
    return Source(source.path, source.data[: -len(last)]), [note]
