"""Read rows from JSONL, JSON, CSV, Parquet, Arrow or Excel. The format is detected from the content, not the name."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from whyrl.errors import InputError
from whyrl.files import arrow
from whyrl.files.delimited import resolve_dataset_decimals, split_table
from whyrl.files.header import split_header
from whyrl.files.jsonl import decode_values
from whyrl.files.numbers import to_number
from whyrl.files.text import decode_strictly, is_binary, read_bytes, reject_unsupported_format, to_text
from whyrl.files.workbook import is_workbook, read_sheet

__all__ = ["Row", "find_column", "parse_csv", "read_rows", "to_number"]

MAX_NESTING = 64
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".feather", ".xlsx")
ROW_LIST_KEYS = ("data", "rows", "records", "items", "examples", "samples", "results")
BETWEEN_VALUES = re.compile(r"(?:[\s,\ufeff]|(?:#|//).*)*+")  # comment lines too
JSON_START = re.compile(BETWEEN_VALUES.pattern + r'(\{|\[\s*[\[\]{"\d])')
CODE_FENCE = re.compile(r"\s*```\w*(\n.*\n)```\s*", re.DOTALL)


@dataclass(slots=True)
class Row:
    place: str  # such as "line 7", for messages
    values: dict[str, Any]
    is_padded: bool = False  # Arrow gives each object the fields of all the others in its column, as nulls


def read_rows(path: Path, sheet: str = "") -> list[Row]:
    """Return the file's rows. `sheet` chooses among the sheets of a workbook."""
    data = read_bytes(path)
    if is_binary_table(data):
        return parse_binary_table(data, str(path), sheet)
    reject_unsupported_format(data, str(path))
    if is_binary(to_text(data[:1024])):
        raise InputError(f"{path}: this is a binary file. Give JSONL, JSON, CSV, Parquet, Arrow or .xlsx.")
    text = decode_strictly(data, str(path))
    if fenced := CODE_FENCE.fullmatch(text):  # pasted from a chat
        text = fenced[1]
    return _parse_json(text, str(path)) if JSON_START.match(text) else parse_csv(text, str(path))


def is_binary_table(data: bytes) -> bool:
    """Return whether the data is Parquet, Arrow or an Excel workbook."""
    return data.startswith(arrow.MAGICS) or is_workbook(data)


def parse_binary_table(data: bytes, source: str, sheet: str = "") -> list[Row]:
    """Parse Parquet or Arrow, whose values keep their types, or a workbook, whose values are text as in CSV."""
    if not is_workbook(data):
        return arrow_rows(arrow.parse_arrow(data, source))
    names, records = split_header(read_sheet(data, source, sheet), source)
    return [Row(f"row {number}", dict(zip(names, cells, strict=True))) for number, cells in records]


def arrow_rows(records: Iterable[dict[str, Any]]) -> list[Row]:
    return [Row(f"row {number}", record, is_padded=True) for number, record in enumerate(records, 1)]


def parse_csv(text: str, source: str) -> list[Row]:
    """Parse a data set in CSV. Cells stay strings, and a missing one is empty. `source` names the file in messages."""
    names, records, separator = split_table(text, source)
    resolve_dataset_decimals(records, separator, source)
    return [Row(f"line {line}", dict(zip(names, cells, strict=True))) for line, cells in records]


def find_column(names: Iterable[str], wanted: Iterable[str]) -> str | None:
    """Return the first of `wanted` among `names`, as the file spells it: `Ground Truth` matches `ground_truth`."""
    names = list(names)
    spellings = {_fold_name(name): name for name in reversed(names)}
    for name in wanted:
        if found := (name if name in names else spellings.get(_fold_name(name))):
            return found
    return None


@lru_cache(maxsize=2**12)
def _fold_name(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()


def _parse_json(text: str, source: str) -> list[Row]:
    """Parse JSON Lines or one JSON document. A value may span lines, as `jq` prints them."""
    decoder = json.JSONDecoder(strict=False, object_pairs_hook=_reject_duplicate_keys)
    values, line, previous = [], 1, 0
    for start, value in decode_values(text, decoder, BETWEEN_VALUES):
        line, previous = line + text.count("\n", previous, start), start
        if isinstance(value, Exception) or is_too_deep(value):
            raise InputError(f"{source}, line {line}: {_describe_bad_json(value)}")
        values.append((f"line {line}", value))
    if len(values) == 1 and (records := _find_record_list(values[0][1], source)) is not None:
        values = [(f"row {number}", record) for number, record in enumerate(records, 1)]
    for place, value in values:
        if not isinstance(value, dict):
            raise InputError(f'{source}, {place}: not an object. Write each row as {{"column": value, ...}}.')
    return [Row(place, value) for place, value in values]


def _describe_bad_json(value: Any) -> str:
    """Say what is wrong, given the decoder's exception or a value that is nested too deep."""
    if isinstance(value, json.JSONDecodeError):
        # A truncated row only fails on the next line, so the message gives this line after the row's own.
        problem = f"{value.msg.removesuffix(' at')} at line {value.lineno}, column {value.colno}"
        return f"not valid JSON ({problem}). Fix or remove it."
    if isinstance(value, ValueError):
        return str(value) if isinstance(value, InputError) else "a number has too many digits. Put it in quotes."
    return f"nested deeper than the limit of {MAX_NESTING}. Flatten it."


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        for name, value in pairs:
            if value is not values[name] and value != values[name]:
                raise InputError(f"an object has two values for `{name[:40]}`. Remove or rename one.")
    return values


def is_too_deep(value: Any, depth_left: int = MAX_NESTING) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    nested = (child for child in children if isinstance(child, dict | list))
    return depth_left == 0 or any(is_too_deep(child, depth_left - 1) for child in nested)


def _find_record_list(document: Any, source: str) -> list[Any] | None:
    """Return the rows of a file that is one JSON document: an array, or an array under a name such as `data`."""
    if isinstance(document, list):
        return document
    lists = {name: rows for name in ROW_LIST_KEYS if isinstance(rows := document.get(name), list) and rows}
    names = [name for name, rows in lists.items() if isinstance(rows[0], dict)]
    if len(names) > 1:
        raise InputError(f"{source}: there are rows under both `{names[0]}` and `{names[1]}`. Keep one list per file.")
    return document[names[0]] if names else None
