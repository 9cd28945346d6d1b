"""Stray quotes in CSV. The csv module takes everything between two of them for one cell, and says nothing."""

import csv
import re

from whyrl.errors import InputError
from whyrl.files.header import SAMPLE_ROWS, Record
from whyrl.files.numbers import to_number

DOLLAR_AMOUNT = re.compile(r"\$\d{1,3}(?:,\d{3})+\b")
OPENS_WITH_QUOTATION = re.compile(r'\s*"[^"]+"\s*[^"\s]')


def with_quotations(line: str, cells: list[str], separator: str) -> list[str]:
    """Restore the quotes of a cell such as `"Hamlet" is by whom?`, which was written without escapes."""
    pieces = line.rstrip("\n").split(separator)
    if len(pieces) != len(cells):
        return cells
    both = zip(pieces, cells, strict=True)
    return [piece.lstrip() if OPENS_WITH_QUOTATION.match(piece) else cell for piece, cell in both]


def refuse_open_quotes(spans: dict[int, list[str]], separator: str, source: str) -> None:
    """`spans` holds the lines of each row that has several, by the number of the first."""
    for start, lines in spans.items():
        text = re.sub(rf'" +(?={re.escape(separator)}|$)', '"', "".join(lines))
        try:
            next(csv.reader([text], delimiter=separator, skipinitialspace=True, strict=True))
        except csv.Error:
            raise InputError(
                f'{source}, line {start}: a quote is never closed. Close it; inside a cell, write "".'
            ) from None


def refuse_merged_rows(spans: dict[int, list[str]], body: list[Record], separator: str, source: str) -> None:
    """Refuse a row of several lines if each of them would do as a row."""
    plain = [cells for line, cells in body if line not in spans][:SAMPLE_ROWS]
    if not body or len(body[0][1]) < 2:
        return
    is_numeric = [
        bool(plain) and all(to_number(cells[column]) is not None for cells in plain)
        for column in range(len(body[0][1]))
    ]
    suspects = [start for start, lines in spans.items() if _are_rows(lines, is_numeric, separator)]
    if len(suspects) < len(spans):  # cells do have line breaks here, so a few lines may look like rows by chance
        suspects = [start for start in suspects if any(is_numeric) and len(spans[start]) > 2]
    if suspects and len(suspects) <= max(2, len(body) / 2):  # if most are like that, the cells hold tables
        start = suspects[0]
        raise InputError(
            f"{source}, line {start}: a quote here joins lines {start} to {start + len(spans[start]) - 1} into one "
            'row, though each looks like a row of its own. Close the quote; inside a quoted cell, write "". '
            "If they are one row, save the file as JSONL or .xlsx."
        )


def _are_rows(lines: list[str], is_numeric: list[bool], separator: str) -> bool:
    filled = [line.strip("\n").replace('"', "") for line in lines if line.strip()]
    fits = [_is_row(line, is_numeric, separator) for line in filled]
    return len(fits) > 1 and fits[0] and sum(fits) >= 0.75 * len(fits)


def _is_row(line: str, is_numeric: list[bool], separator: str) -> bool:
    """A separator with a space after it is punctuation, unless a number follows it into a column of numbers."""
    line = DOLLAR_AMOUNT.sub("$", line)
    cells = re.split(rf"{re.escape(separator)}(?! )", line)
    if len(cells) != len(is_numeric) and any(is_numeric):
        cells = line.split(separator)
    if len(cells) != len(is_numeric) or sum(map(bool, cells)) < 2:
        return False
    return all(
        to_number(cell) is not None if numeric else sum(map(cell.count, "([{")) == sum(map(cell.count, ")]}"))
        for cell, numeric in zip(cells, is_numeric, strict=True)
    )
