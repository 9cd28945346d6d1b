"""Rows from JSONL, JSON, CSV, Parquet, Arrow or Excel. The content tells the format, whatever the file is called."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from whyrl.errors import InputError
from whyrl.files import arrow
from whyrl.files.decimals import settle_data
from whyrl.files.delimited import split_table
from whyrl.files.header import under_header
from whyrl.files.numbers import to_number
from whyrl.files.text import exact_text, read_bytes, refuse_unreadable, to_text
from whyrl.files.workbook import is_workbook, sheet_records

__all__ = ["Row", "find_column", "parse_csv", "read_rows", "to_number"]

MAX_NESTING = 64
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".feather", ".xlsx")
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
    refuse_unreadable(data, str(path))
    if len(re.findall("[\x00-\x06]", to_text(data[:1024]))) > 2:
        raise InputError(f"{path}: this is a binary file. Give JSONL, JSON, CSV, Parquet, Arrow or .xlsx.")
    text = exact_text(data, str(path))
    if fenced := CODE_FENCE.fullmatch(text):  # pasted from a chat
        text = fenced[1]
    return _parse_json(text, str(path)) if JSON_START.match(text) else parse_csv(text, str(path))


def is_binary_table(data: bytes) -> bool:
    """Return whether the data is Parquet, Arrow or an Excel workbook."""
    return data.startswith(arrow.MAGICS) or is_workbook(data)


def parse_binary_table(data: bytes, source: str, sheet: str = "") -> list[Row]:
    """Values from Parquet and Arrow keep their types. A workbook's are text, like those of a CSV file."""
    if not is_workbook(data):
        return arrow_rows(arrow.parse_arrow(data, source))
    names, records = under_header(sheet_records(data, source, sheet), source)
    return [Row(f"row {number}", dict(zip(names, cells, strict=True))) for number, cells in records]


def arrow_rows(records: Iterable[dict[str, Any]]) -> list[Row]:
    return [Row(f"row {number}", record, is_padded=True) for number, record in enumerate(records, 1)]


def parse_csv(text: str, source: str) -> list[Row]:
    """Cells stay strings, and an absent one is empty. `source` names the file in messages."""
    names, records, separator = split_table(text, source)
    settle_data(records, separator, source)
    return [Row(f"line {line}", dict(zip(names, cells, strict=True))) for line, cells in records]


def find_column(names: Iterable[str], wanted: Iterable[str]) -> str | None:
    """The first of `wanted` among `names`, as the file spells it: `Ground Truth` is `ground_truth`."""
    names = list(names)
    spellings = {_folded(name): name for name in reversed(names)}
    for name in wanted:
        if found := (name if name in names else spellings.get(_folded(name))):
            return found
    return None


@lru_cache(maxsize=2**12)
def _folded(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()


def _parse_json(text: str, source: str) -> list[Row]:
    values = list(_json_values(text, source))
    if len(values) == 1 and (records := _records_within(values[0][1], source)) is not None:
        values = [(f"row {number}", record) for number, record in enumerate(records, 1)]
    for place, value in values:
        if not isinstance(value, dict):
            raise InputError(f'{source}, {place}: not an object. Write each row as {{"column": value, ...}}.')
    return [Row(place, value) for place, value in values]


def _json_values(text: str, source: str) -> Iterator[tuple[str, Any]]:
    """Each top-level value with its line. A value may span lines, as `jq` prints them."""
    decoder = json.JSONDecoder(strict=False, object_pairs_hook=_without_repeats)
    line, previous, end = 1, 0, 0
    while (gap := BETWEEN_VALUES.match(text, end)) and (start := gap.end()) < len(text):
        line, previous = line + text.count("\n", previous, start), start
        try:
            value, end = decoder.raw_decode(text, start)
            too_deep = is_too_deep(value)
        except RecursionError:
            too_deep = True
        except json.JSONDecodeError as error:
            # A row that was cut short shows only on the next line, so the row's own line comes first.
            problem = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
            raise InputError(f"{source}, line {line}: not valid JSON ({problem}). Mend or remove it.") from None
        except InputError as error:
            raise InputError(f"{source}, line {line}: {error}") from None
        except ValueError:
            raise InputError(f"{source}, line {line}: a number has too many digits. Put it in quotes.") from None
        if too_deep:
            raise InputError(f"{source}, line {line}: nested deeper than the limit of {MAX_NESTING}. Flatten it.")
        yield f"line {line}", value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        for name, value in pairs:
            if value is not values[name] and value != values[name]:
                raise InputError(f"an object has two values for `{name[:40]}`. Remove or rename one.")
    return values


def is_too_deep(value: Any, room: int = MAX_NESTING) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return room == 0 or any(is_too_deep(child, room - 1) for child in children if isinstance(child, dict | list))


def _records_within(document: Any, source: str) -> list[Any] | None:
    """The rows of a file that is one JSON document: an array, or an array under a name such as `data`."""
    if isinstance(document, list):
        return document
    names = [
        name
        for name in ("data", "rows", "records", "items", "examples", "samples", "results")
        if isinstance(rows := document.get(name), list) and rows and isinstance(rows[0], dict)
    ]
    if len(names) > 1:
        raise InputError(f"{source}: there are rows under both `{names[0]}` and `{names[1]}`. Keep one list a file.")
    return document[names[0]] if names else None
