"""A log's bytes, from a file or standard input, unpacked and ready to be read line by line."""

import codecs
import gzip
import io
import sys
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from whyrl.errors import InputError
from whyrl.files.text import GZIP_MAGIC, MAX_BYTES, decode, to_text

STDIN = Path("-")
HEAD_BYTES = 2**16


@dataclass(frozen=True)
class Source:
    path: Path
    data: bytes

    def head(self) -> str:
        return to_text(self.data[:HEAD_BYTES]).lstrip()

    def text(self) -> str:
        return to_text(self.data)

    def lines(self) -> Iterator[str]:
        """Decoded as they are asked for, so a long log is in memory once. A carriage return ends a line too."""
        return io.TextIOWrapper(io.BytesIO(self.data), encoding="utf-8-sig", errors="replace")

    def as_utf8(self) -> "Source":
        """PowerShell redirects output as UTF-16."""
        is_wide = b"\0" in self.data[:4] or self.data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return Source(self.path, decode(self.data).encode()) if is_wide else self


def load(path: Path) -> Source:
    too_large = InputError(
        f"{path}: larger than the limit of {MAX_BYTES / 2**30:g} GiB. "
        "Keep only the metric lines, as in: grep -a reward LOG | whyrl doctor -"
    )
    try:
        if path != STDIN and path.stat().st_size > MAX_BYTES:
            raise too_large
        if path == STDIN:
            data = sys.stdin.buffer.read(MAX_BYTES + 1)
        else:
            with path.open("rb") as file:
                data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from None
    if data.startswith(GZIP_MAGIC):
        data = _unpack(data, path)
    if len(data) > MAX_BYTES:
        raise too_large
    return Source(path, data)


def _unpack(packed: bytes, path: Path) -> bytes:
    """As much as is there, up to just past the limit: a log that is still being written has no trailer."""
    unpacked = io.BytesIO()
    file = gzip.GzipFile(fileobj=io.BytesIO(packed))
    try:
        while unpacked.tell() <= MAX_BYTES and (chunk := file.read1(2**20)):
            unpacked.write(chunk)
    except EOFError:
        pass
    except (gzip.BadGzipFile, zlib.error):
        raise InputError(f"{path}: the gzip data is damaged. Copy the file again.") from None
    return unpacked.getvalue()
