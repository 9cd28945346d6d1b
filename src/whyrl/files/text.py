"""Read files within size limits, decompressing gzip; decode bytes to text; and make text safe to print."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from whyrl.errors import InputError
from whyrl.files.masking import mask

MAX_BYTES = 2**30
MAX_LINE_BYTES = 2**27
CHUNK_BYTES = 2**20
TOO_LARGE_FIX = "Split it, or use a part."
# With more code pages to choose from, chardet takes short Western text for Cyrillic or Greek.
ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# Western text has neither of these: a run of accented letters and symbols, or a character in UTF-8.
NOT_WESTERN = re.compile(rb"(?!(.)\1)[\xa1-\xff]{4}|[\xc2\xc3][\x80-\xbf]|\xe2[\x80-\xbf]{2}")
# Text in these code pages also decodes as Windows-1252, but with wrong letters.
OTHER_LATIN_ENCODINGS = ("cp1250", "cp1254", "cp1257")
MIN_LANGUAGE_BYTES = 20  # A word or two does not show its language.
GZIP_MAGIC = b"\x1f\x8b"
UNSUPPORTED_FORMATS = {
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


def read_text(path: Path) -> str:
    """Return the file's text, with every kind of line ending turned into a newline."""
    return decode_strictly(read_bytes(path), str(path))


def read_bytes(path: Path, *, allow_truncated: bool = False, fix: str = TOO_LARGE_FIX) -> bytes:
    """Return the content of a file. See `read_stream` for the limits and the arguments."""
    try:
        check_size(path.stat().st_size, str(path), fix)
        with path.open("rb") as file:
            return read_stream(file, str(path), allow_truncated=allow_truncated, fix=fix)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from None


def read_stream(file: IO[bytes], source: str, *, allow_truncated: bool = False, fix: str = TOO_LARGE_FIX) -> bytes:
    """Return the content, decompressed if it is gzip. Reading stops once it passes `MAX_BYTES` or `MAX_LINE_BYTES`.

    `allow_truncated` accepts gzip data without its end, as in a log that is still being written. `fix` is the advice
    that ends the message about the size limit.
    """
    data = _join_within_limits(iter(lambda: file.read(CHUNK_BYTES), b""), source, fix)
    is_gzip = data.startswith(GZIP_MAGIC)
    return _join_within_limits(_gunzip(data, source, allow_truncated), source, fix) if is_gzip else data


def stream_lines(path: Path, max_line_bytes: int) -> Iterator[bytes]:
    """Yield the lines of a file that is too large for `read_bytes`, decompressed if it is gzip."""
    with path.open("rb") as raw, _gzip_errors(str(path)):
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(GZIP_MAGIC) else raw
        for number, line in enumerate(iter(lambda: file.readline(max_line_bytes), b""), 1):
            if len(line) == max_line_bytes:
                raise _line_too_long(str(path), number, max_line_bytes)
            yield line


def detect_encoding(data: bytes) -> str:
    """Return which of `ENCODINGS` the data is in. Data that is in none of them counts as damaged UTF-8."""
    import chardet

    found = chardet.detect(
        data, max_bytes=len(data) + 1, include_encodings=ENCODINGS, no_match_encoding="utf-8", compat_names=False
    )
    return found["encoding"] or "utf-8"


def decode(data: bytes) -> str:
    """Return the text in the data, with U+FFFD for each byte that is damaged."""
    return data.decode(detect_encoding(data), "replace")


def to_text(data: bytes) -> str:
    """Decode the data, and turn every kind of line ending into a newline."""
    return _normalize_newlines(decode(data))


def to_utf8(data: bytes) -> bytes:
    """Return the data in UTF-8. Data that already is in UTF-8 is not copied, since a log may be very large."""
    encoding = detect_encoding(data)
    return data if encoding in ("ascii", "utf-8") else data.decode(encoding, "replace").encode()


def decode_strictly(data: bytes, source: str) -> str:
    """Decode text that a model will see. A garbled character would go unnoticed there, so it is an error."""
    encoding = detect_encoding(data)
    try:
        if encoding == "cp1252" and not _is_western(data):
            encoding = "utf-8"  # so that the error below points at the first byte that is not UTF-8
        return _normalize_newlines(data.decode(encoding))
    except UnicodeDecodeError as error:
        line = _normalize_newlines(error.object[: error.start].decode(encoding, "replace")).count("\n") + 1
        raise InputError(
            f"{source}, line {line}: not UTF-8, UTF-16 or Windows-1252 text, or a mix of them. "
            'Save the file as UTF-8 (in Excel, as "CSV UTF-8").'
        ) from None


def _is_western(data: bytes) -> bool:
    """Return whether Windows-1252 gives the right letters. Only lines that are not plain ASCII are judged."""
    import chardet

    if NOT_WESTERN.search(data):
        return False
    accented = b"\n".join(line for line in data.splitlines() if not line.isascii())
    if len(accented) < MIN_LANGUAGE_BYTES:
        return True
    likeliest = chardet.detect(
        accented, include_encodings=("cp1252", *OTHER_LATIN_ENCODINGS), no_match_encoding="cp1252", compat_names=False
    )["encoding"]
    return accented.decode(likeliest or "cp1252", "replace") == accented.decode("cp1252", "replace")


def _normalize_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def is_binary(head: str, tolerance: int = 2) -> bool:
    """Return whether the start of a decoded file has more than `tolerance` characters that text never holds."""
    return len(re.findall("[\x00-\x06]", head)) > tolerance


def reject_unsupported_format(data: bytes, source: str) -> None:
    """Raise an error that names the format, if the data is a kind of file that people give by mistake."""
    for magic, what in UNSUPPORTED_FORMATS.items():
        if re.match(magic, data):
            raise InputError(f"{source}: this is {what}.")


def check_size(size: int, source: str, fix: str = TOO_LARGE_FIX) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{source}: larger than the limit of {MAX_BYTES / 2**30:g} GiB. {fix}")


def _gunzip(packed: bytes, source: str, allow_truncated: bool) -> Iterator[bytes]:
    with gzip.GzipFile(fileobj=io.BytesIO(packed)) as file, _gzip_errors(source, allow_truncated):
        yield from iter(lambda: file.read1(CHUNK_BYTES), b"")


@contextmanager
def _gzip_errors(source: str, allow_truncated: bool = False) -> Iterator[None]:
    try:
        yield
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        if not (allow_truncated and isinstance(error, EOFError)):
            raise InputError(f"{source}: the gzip data is damaged or cut short. Copy the file again.") from None


def _line_too_long(source: str, line: int, limit: int) -> InputError:
    problem = f"longer than the limit of {limit / 2**20:g} MiB for one line"
    return InputError(f"{source}, line {line}: {problem}. Write one record on each line.")


def _join_within_limits(chunks: Iterator[bytes], source: str, fix: str) -> bytes:
    content = io.BytesIO()
    line_start = 0
    for chunk in chunks:
        if (line_end := max(chunk.rfind(b"\n"), chunk.rfind(b"\r"))) >= 0:
            line_start = content.tell() + line_end + 1
        content.write(chunk)
        check_size(content.tell(), source, fix)
        if content.tell() - line_start > MAX_LINE_BYTES:
            raise _line_too_long(source, content.getvalue().count(b"\n") + 1, MAX_LINE_BYTES)
    return content.getvalue()


def printable(text: str, *, is_content: bool = False) -> str:
    """Return `text` with its secrets masked and its control characters escaped, so they cannot drive a terminal."""
    return CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), mask(text, is_content=is_content))
