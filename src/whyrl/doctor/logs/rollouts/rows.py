"""Stream the rows of a JSONL, CSV or Parquet file in memory that does not grow with it, or those of slime's."""

import csv
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, cast

from pydantic_core import from_json

from whyrl.doctor.logs.rollout_records import completion_key
from whyrl.doctor.logs.rollouts.pickles import ZIP_MAGIC, slime_rows
from whyrl.errors import InputError
from whyrl.files.arrow import BATCH_ROWS, PARQUET_MAGIC
from whyrl.files.delimited import guess_separator
from whyrl.files.jsonl import PADDING
from whyrl.files.text import GZIP_MAGIC, MAX_LINE_BYTES, detect_encoding, reject_unsupported_format

Rows = Iterator[tuple[int, dict[str, Any] | None]]

HEAD_BYTES = 2**16
MAX_TITLE_LINES = 12  # above the header of a CSV file
SEGMENTS_KEY = ', "segments": ['  # the last key of whyrl's line, and most of its bytes


def stream_rows(path: Path) -> Rows:
    """Yield each row with its number, or None for a damaged one. Raise an InputError if the file cannot be read."""
    try:
        with io.BufferedReader(io.FileIO(path), HEAD_BYTES) as raw:
            file = cast("io.BufferedReader", gzip.GzipFile(fileobj=raw)) if raw.peek().startswith(GZIP_MAGIC) else raw
            head = file.peek(HEAD_BYTES)[:HEAD_BYTES]
            if head.startswith(PARQUET_MAGIC):
                yield from _parquet_rows(file, path)
            elif head.startswith(ZIP_MAGIC):
                yield from slime_rows(path)
            else:
                reject_unsupported_format(head, str(path))
                yield from _text_rows(file, head, path)
    except EOFError:  # The gzip data is still being written.
        return
    except (gzip.BadGzipFile, zlib.error):
        raise InputError(f"{path}: the gzip data is damaged. Copy the file again.") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from None


def _text_rows(file: IO[bytes], head: bytes, path: Path) -> Rows:
    sample = head.lstrip(b"\0") if head.startswith(bytes(4)) else head  # A rotated log starts with zeros.
    encoding = "utf-8" if sample.startswith(b'{"') and sample.isascii() else detect_encoding(sample)
    start = sample.decode(encoding, "replace").lstrip(PADDING)
    is_table = {".csv", ".tsv"} & set(map(str.lower, path.suffixes)) and not start.startswith("{")
    with io.TextIOWrapper(file, "utf-8" if encoding == "ascii" else encoding, errors="replace") as text:
        lines = iter(lambda: _read_line(text, path), "")
        yield from _csv_rows(lines, guess_separator(start)) if is_table else _json_rows(lines)


def _read_line(text: IO[str], path: Path) -> str:
    line = text.readline(MAX_LINE_BYTES)
    if len(line) == MAX_LINE_BYTES:
        limit = f"{MAX_LINE_BYTES / 2**20:g} MiB"
        raise InputError(f"{path}: a line is longer than the limit of {limit}. Write one record on each line.")
    return line


def _json_rows(lines: Iterator[str]) -> Rows:
    for number, padded in enumerate(lines, 1):
        if line := padded.strip(PADDING).removesuffix(","):
            head, found, segments = line.rpartition(SEGMENTS_KEY) if line.endswith("]}") else ("", "", "")
            row = _decode(head + "}") if found else None  # This fails if the key belongs to a nested object.
            if row is not None:
                row["segments"] = segments
            yield number, row or _decode(line)


def _decode(line: str) -> dict[str, Any] | None:
    try:
        value = from_json(line)
    except (ValueError, TypeError):
        try:  # Python's decoder is slower, but takes control characters and half a surrogate pair.
            value = json.loads(line, strict=False)
        except (ValueError, RecursionError):
            return None
    return value if isinstance(value, dict) else None


def _csv_rows(lines: Iterator[str], separator: str) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
    reader = csv.reader(lines, delimiter=separator)
    names: tuple[str, ...] = ()
    line = 1
    try:
        for cells in reader:
            if names and any(map(str.strip, cells)):
                yield line, dict(zip(names, cells, strict=True)) if len(cells) == len(names) else None
            elif not names and completion_key(header := tuple(cell.strip(PADDING) for cell in cells)):
                names = header
            elif not names and line > MAX_TITLE_LINES:
                yield line, {}
            line = reader.line_num + 1
    except csv.Error:
        yield line, None


def _parquet_rows(file: IO[bytes], path: Path) -> Rows:
    import pyarrow
    import pyarrow.parquet

    number = 1
    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        for batch in table.iter_batches(batch_size=BATCH_ROWS, use_threads=False):
            batch.validate(full=True)  # Damaged offsets would crash the process.
            yield from enumerate(batch.to_pylist(maps_as_pydicts="lossy"), number)
            number += batch.num_rows
    except (pyarrow.ArrowException, OSError, ValueError, KeyError, OverflowError):
        raise InputError(f"{path}: the Parquet data is damaged or cut short. Copy the file again.") from None
