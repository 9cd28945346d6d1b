"""CSV and its relatives: find the separator, and settle the decimal mark."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import dropwhile, islice

from whyrl.errors import InputError
from whyrl.files.header import SAMPLE_ROWS, Record, refuse_too_many, under_header
from whyrl.files.numbers import decimal_marks, with_decimal_points
from whyrl.files.text import MAX_BYTES

SEPARATORS = "\t;,|"  # on a tie, the earlier wins
NO_SEPARATOR = "\x1f"  # for a table of one column
SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[^\w\n]*(?=\n)', re.IGNORECASE)
SAMPLE_CHARACTERS = 2**20


def parse_table(text: str, source: str) -> tuple[list[str], list[Record]]:
    """The column names, and the rows under them, each with a cell for every name."""
    csv.field_size_limit(MAX_BYTES)
    text = text.removeprefix("\ufeff")
    if declared := SEPARATOR_LINE.match(text):
        separator, text = declared[1], text[declared.end() :]
    else:
        separator = _separator(text[:SAMPLE_CHARACTERS])
    # Counted first: a cell takes some fifty times the memory of its separator.
    refuse_too_many(text.count(separator) + text.count("\n"), source)
    records = list(_records(text, separator))
    if not records:
        return [], []
    _refuse_open_quote(text, separator, records[-1][0], source)
    names, body = under_header(records, source, separator)
    _settle_decimal_marks(body, separator)
    return names, body


def _records(text: str, separator: str) -> Iterator[Record]:
    """Every row that holds something."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    line = 1
    for cells in reader:
        if any(map(str.strip, cells)):
            yield line, cells
        line = reader.line_num + 1


def _separator(sample: str) -> str:
    """A spreadsheet quotes only its own separator, so a lone column may hold any other. A title, too, is one cell,
    but a table stands under it."""
    best = max(SEPARATORS, key=lambda candidate: _regularity(sample, candidate))
    rows = [cells for _, cells in islice(_records(sample, best), SAMPLE_ROWS)]
    table = list(dropwhile(lambda cells: len(cells) == 1, rows))
    if not table or len(table) == len(rows):
        return best
    uncut = sum(len(cells) == 1 for cells in table)
    is_ragged = uncut >= len(table) / 3 or (uncut > 0 and sample.count(best) == sample.count(f"{best} "))
    is_decimal = best == "," and all(cell.lstrip("-").isdecimal() for cell in table[0])
    return NO_SEPARATOR if len(table) == 1 or is_ragged or is_decimal else best


def _regularity(sample: str, separator: str) -> tuple[float, int]:
    """The share of rows that `separator` cuts into the commonest number of cells, and that number."""
    widths = [len(cells) for _, cells in islice(_records(sample, separator), SAMPLE_ROWS)]
    split = Counter(width for width in widths if width > 1)
    return max(((count / len(widths), width) for width, count in split.items()), default=(0.0, 0))


def _refuse_open_quote(text: str, separator: str, last_row: int, source: str) -> None:
    """A quote that never closes swallows every later row, and the csv module says nothing."""
    if '"' not in text:
        return
    rest = "".join(islice(io.StringIO(text, newline=None), last_row - 1, None)).rstrip()
    if "\n" in rest and len(list(_records(rest + "\nend", separator))) == 1:
        raise InputError(f'{source}, line {last_row}: a quote is never closed. Close it; inside a cell, write "".')


def _settle_decimal_marks(body: list[Record], separator: str) -> None:
    """Rewrite columns of numbers that hold commas. One such as 1,234 alone follows the rest of the file."""
    if not any("," in "".join(cells) for _, cells in body):
        return
    columns = list(zip(*(cells for _, cells in body), strict=True))
    marks = [decimal_marks(column) for column in columns]
    if separator == ",":
        # Here a rare "2,3" among whole numbers is more likely a pair, such as two roots, than a decimal.
        marks = [
            set() if fit == {","} and _commas_are_rare(column) else fit
            for column, fit in zip(columns, marks, strict=True)
        ]
    evident = {mark for fitting in marks if len(fitting) == 1 for mark in fitting}
    usual = evident or ({"."} if separator == "," else set())
    for index, fitting in enumerate(marks):
        settled = fitting if len(fitting) == 1 else fitting & usual
        if len(settled) == 1 and (settled == {","} or "," in "".join(columns[index])):
            columns[index] = tuple(with_decimal_points(columns[index], *settled))
    for (_, cells), rewritten in zip(body, zip(*columns, strict=True), strict=True):
        cells[:] = rewritten


def _commas_are_rare(column: tuple[str, ...]) -> bool:
    return "".join(column).count(",") < sum(map(bool, column)) / 2
