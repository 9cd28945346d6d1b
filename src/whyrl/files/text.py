"""Bytes to text, and text that is safe to show."""

import gzip
import json
import re
import zlib
from pathlib import Path

from whyrl.errors import InputError

MAX_BYTES = 2**30
GZIP_MAGIC = b"\x1f\x8b"
UNREADABLE = {
    rb"PK\x03\x04": "an Excel workbook or a zip archive. Save the sheet as CSV, or unpack the archive",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    rb"\xff\xff\xff\xff": "an Arrow file. Export it with `Dataset.to_parquet`",
    rb"ARROW1": "an Arrow file. Export it as Parquet",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it first",
    rb"\xfd7zXZ": "compressed with xz. Unpack it first",
    rb"BZh\d1AY&SY": "compressed with bzip2. Unpack it first",
    rb"(?s).{257}ustar[\0 ][0 ][0\0]": "a tar archive. Unpack it first",
    rb"%PDF-": "a PDF. Give the file that it was made from",
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}
CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def decode(data: bytes, errors: str = "replace") -> str:
    """Text from UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    return data.decode(json.detect_encoding(data), errors)


def to_text(data: bytes, errors: str = "replace") -> str:
    """`decode`, with every kind of line ending turned into a newline."""
    return decode(data, errors).replace("\r\n", "\n").replace("\r", "\n")


def to_utf8(data: bytes) -> bytes:
    """`decode`, for text that is too long to copy without need."""
    return data if json.detect_encoding(data) == "utf-8" else decode(data).encode()


def exact_text(data: bytes, source: str) -> str:
    """`to_text` for what a model will see: there, a character that was guessed or replaced would go unnoticed."""
    try:
        return to_text(data, "strict")
    except UnicodeDecodeError as error:
        line = to_text(error.object[: error.start]).count("\n") + 1
        raise InputError(
            f'{source}, line {line}: not UTF-8 text. Save the file as UTF-8 (in Excel, as "CSV UTF-8").'
        ) from None


def refuse_unreadable(data: bytes, source: str) -> None:
    """Name the kinds of file that people give by mistake."""
    for magic, what in UNREADABLE.items():
        if re.match(magic, data):
            raise InputError(f"{source}: this is {what}.")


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
    return exact_text(read_bytes(path), str(path))


def printable(text: str) -> str:
    """`text` with control characters spelt out, so that it cannot steer a terminal."""
    return CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
