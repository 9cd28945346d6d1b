"""Bytes to text, and text that is safe to show."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from whyrl.errors import InputError
from whyrl.files.masking import mask

MAX_BYTES = 2**30
MAX_LINE_BYTES = 2**27
CHUNK_BYTES = 2**20
SPLIT_IT = "Split it, or use a part."
# With more code pages to choose from, chardet takes short Western text for Cyrillic or Greek.
ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# Western text has neither of these: a run of accented letters and symbols, or a character in UTF-8.
NOT_WESTERN = re.compile(rb"(?!(.)\1)[\xa1-\xff]{4}|[\xc2\xc3][\x80-\xbf]|\xe2[\x80-\xbf]{2}")
GZIP_MAGIC = b"\x1f\x8b"
UNREADABLE = {
    rb"PK\x03\x04": "a zip archive, and not a whole .xlsx workbook. Unpack it, or save the sheet as .xlsx or CSV",
    rb"\xd0\xcf\x11\xe0": "an .xls workbook, or one with a password. Save it as .xlsx without a password",
    rb"FEA1(?s:.*)FEA1\Z": "a Feather file of version 1. Write it again with a current pyarrow",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it first",
    rb"\xfd7zXZ": "compressed with xz. Unpack it first",
    rb"BZh\d1AY&SY": "compressed with bzip2. Unpack it first",
    rb"(?s).{257}ustar[\0 ][0 ][0\0]": "a tar archive. Unpack it first",
    rb"%PDF-": "a PDF. Give the file that it was made from",
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}
CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def encoding_of(data: bytes) -> str:
    """Return which of `ENCODINGS` the data is in. Data that is in none of them counts as damaged UTF-8."""
    import chardet

    found = chardet.detect(
        data, max_bytes=len(data) + 1, include_encodings=ENCODINGS, no_match_encoding="utf-8", compat_names=False
    )
    return found["encoding"] or "utf-8"


def decode(data: bytes) -> str:
    """Return the text in the data, with U+FFFD for each byte that is damaged."""
    return data.decode(encoding_of(data), "replace")


def to_text(data: bytes) -> str:
    """`decode`, with every kind of line ending turned into a newline."""
    return _with_newlines(decode(data))


def to_utf8(data: bytes) -> bytes:
    """`decode`, for text that is too long to copy without need."""
    encoding = encoding_of(data)
    return data if encoding in ("ascii", "utf-8") else data.decode(encoding, "replace").encode()


def exact_text(data: bytes, source: str) -> str:
    """`to_text` for what a model will see. There a garbled character would go unnoticed, so it is refused."""
    encoding = encoding_of(data)
    try:
        if encoding == "cp1252" and NOT_WESTERN.search(data):
            encoding = "utf-8"  # so that the error below points at the first byte that is not UTF-8
        return _with_newlines(data.decode(encoding))
    except UnicodeDecodeError as error:
        line = _with_newlines(error.object[: error.start].decode(encoding, "replace")).count("\n") + 1
        raise InputError(
            f"{source}, line {line}: not UTF-8, UTF-16 or Windows-1252 text, or a mix of them. "
            'Save the file as UTF-8 (in Excel, as "CSV UTF-8").'
        ) from None


def _with_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def refuse_unreadable(data: bytes, source: str) -> None:
    """Name the kinds of file that people give by mistake."""
    for magic, what in UNREADABLE.items():
        if re.match(magic, data):
            raise InputError(f"{source}: this is {what}.")


def read_bytes(path: Path, *, may_be_cut: bool = False, cure: str = SPLIT_IT) -> bytes:
    """Return what `read_stream` reads from the file."""
    try:
        refuse_too_large(path.stat().st_size, str(path), cure)
        with path.open("rb") as file:
            return read_stream(file, str(path), may_be_cut=may_be_cut, cure=cure)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from None


def read_stream(file: IO[bytes], source: str, *, may_be_cut: bool = False, cure: str = SPLIT_IT) -> bytes:
    """Return the content, unpacked if it is gzip. Reading stops as soon as it passes `MAX_BYTES` or `MAX_LINE_BYTES`.

    `may_be_cut` accepts gzip data without its end, as in a log that is still being written. `cure` ends the message
    about a limit.
    """
    data = _within_limits(iter(lambda: file.read(CHUNK_BYTES), b""), source, cure)
    return _within_limits(_unpacked(data, source, may_be_cut), source, cure) if data.startswith(GZIP_MAGIC) else data


def refuse_too_large(size: int, source: str, cure: str = SPLIT_IT) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{source}: larger than the limit of {MAX_BYTES / 2**30:g} GiB. {cure}")


def _unpacked(packed: bytes, source: str, may_be_cut: bool) -> Iterator[bytes]:
    file = gzip.GzipFile(fileobj=io.BytesIO(packed))
    try:
        yield from iter(lambda: file.read1(CHUNK_BYTES), b"")
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        if not (may_be_cut and isinstance(error, EOFError)):
            raise InputError(f"{source}: the gzip data is damaged or cut short. Copy the file again.") from None


def _within_limits(chunks: Iterator[bytes], source: str, cure: str) -> bytes:
    content = io.BytesIO()
    line_start = 0
    for chunk in chunks:
        if (line_end := max(chunk.rfind(b"\n"), chunk.rfind(b"\r"))) >= 0:
            line_start = content.tell() + line_end + 1
        content.write(chunk)
        refuse_too_large(content.tell(), source, cure)
        if content.tell() - line_start > MAX_LINE_BYTES:
            line = content.getvalue().count(b"\n") + 1
            raise InputError(
                f"{source}, line {line}: longer than the limit of {MAX_LINE_BYTES / 2**20:g} MiB for one line. "
                "Write one record on each line."
            )
    return content.getvalue()


def read_text(path: Path) -> str:
    """The file's text, with every kind of line ending turned into a newline."""
    return exact_text(read_bytes(path), str(path))


def printable(text: str) -> str:
    """Return `text` with its secrets masked, and its control characters spelt out so that they steer no terminal."""
    return CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), mask(text))
