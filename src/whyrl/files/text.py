"""Bytes to text, and text that is safe to show."""

import codecs
import gzip
import re
import zlib
from pathlib import Path

from whyrl.errors import InputError

MAX_BYTES = 2**30
GZIP_MAGIC = b"\x1f\x8b"
# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def decode(data: bytes) -> str:
    """Text from UTF-8, UTF-16, UTF-32 or Windows-1252. A damaged byte costs one character, never the file."""
    if encoding := _wide_or_marked_encoding(data):
        return data.decode(encoding, errors="replace")
    try:
        return data.decode("utf-8")
    except UnicodeDecodeError:
        pass
    # A writer that was killed may have left half a character at the end, which an unfinished decoder holds back.
    text = codecs.getincrementaldecoder("utf-8")(errors="replace").decode(data)
    damaged = text.count("\ufffd")
    intact = len(text) - len(text.encode("ascii", errors="ignore")) - damaged
    # Windows-1252 almost never spells a valid UTF-8 sequence by chance.
    return text if intact >= damaged / 4 else data.decode("cp1252", errors="replace")


def _wide_or_marked_encoding(data: bytes) -> str | None:
    for mark, encoding in BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in its ASCII characters: a zero byte each, always on the same side.
    even, odd = data[0:4096:2].count(0), data[1:4096:2].count(0)
    if max(even, odd) > max(min(len(data), 4096) / 10, 4 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def to_text(data: bytes) -> str:
    """`decode`, with every kind of line ending turned into a newline."""
    return decode(data).replace("\r\n", "\n").replace("\r", "\n")


def read_bytes(path: Path) -> bytes:
    """The file's content, unpacked if it is gzip, and refused past `MAX_BYTES`."""
    too_large = InputError(f"{path}: larger than the limit of {MAX_BYTES / 2**30:g} GiB. Split it, or use a part.")
    try:
        if path.stat().st_size > MAX_BYTES:
            raise too_large
        with path.open("rb") as file:
            data = (gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == GZIP_MAGIC else file).read(MAX_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise InputError(f"{path}: the gzip data is damaged or cut short. Copy the file again.") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from None
    if len(data) > MAX_BYTES:
        raise too_large
    return data


def read_text(path: Path) -> str:
    """The file's text, with every kind of line ending turned into a newline."""
    return to_text(read_bytes(path))


def printable(text: str) -> str:
    """`text` with control characters spelt out, so that it cannot steer a terminal."""
    return CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
