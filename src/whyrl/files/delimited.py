"""CSV and its relatives: find the separator, and cut the text into rows.

Stray quotes in CSV. The csv module takes everything between two of them for one cell, and says nothing.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import dropwhile, islice, tee

from whyrl.errors import InputError
from whyrl.files.decimals import settle_measurements
from whyrl.files.header import SAMPLE_ROWS, Record, refuse_too_many, under_header
from whyrl.files.numbers import to_number
from whyrl.files.text import MAX_BYTES

DOLLAR_AMOUNT = re.compile(r"\$\d{1,3}(?:,\d{3})+\b")
OPENS_WITH_QUOTATION = re.compile(r'\s*"[^"]+"\s*[^"\s]')

SEPARATORS = "\t;,|"  # on a tie, the earlier wins
NO_SEPARATOR = "\x1f"  # for a table of one column
SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[^\w\n]*(?=\n)', re.IGNORECASE)
SAMPLE_CHARACTERS = 2**20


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


def parse_table(text: str, source: str) -> tuple[list[str], list[Record]]:
    """Return the column names and the rows of a table of measurements, with numbers written with a point."""
    names, body, separator = split_table(text, source)
    settle_measurements(body, separator)
    return names, body


def split_table(text: str, source: str) -> tuple[list[str], list[Record], str]:
    """Return the column names, the rows with their cells as written, and the separator."""
    csv.field_size_limit(MAX_BYTES)
    text = text.removeprefix("\ufeff")
    if declared := SEPARATOR_LINE.match(text):
        separator, text = declared[1], text[declared.end() :]
    else:
        separator = _separator(text[:SAMPLE_CHARACTERS])
    # Counted first: a cell takes some fifty times the memory of its separator.
    refuse_too_many(text.count(separator) + text.count("\n"), source)
    records, spans = [], {}
    for line, cells, lines in _records(text, separator):
        if len(lines) > 1 and "".join(lines[1:]).strip():
            spans[line] = lines
        elif '"' in lines[0]:
            cells = with_quotations(lines[0], cells, separator)
        records.append((line, cells))
    refuse_open_quotes(spans, separator, source)
    names, body = under_header(records, source, separator)
    refuse_merged_rows(spans, body, separator, source)
    return names, body, separator


def _records(text: str, separator: str) -> Iterator[tuple[int, list[str], list[str]]]:
    """Yield each row that holds something: the number of its first line, its cells and its lines."""
    parsed, unparsed = tee(io.StringIO(text, newline=None))
    reader = csv.reader(parsed, delimiter=separator, skipinitialspace=True)
    line = 1
    for cells in reader:
        lines = list(islice(unparsed, reader.line_num + 1 - line))
        if any(map(str.strip, cells)):
            yield line, cells, lines
        line = reader.line_num + 1


def _separator(sample: str) -> str:
    """A spreadsheet quotes only its own separator, so a lone column may hold any other. A title, too, is one cell,
    but a table stands under it."""
    best = max(SEPARATORS, key=lambda candidate: _regularity(sample, candidate))
    rows = [cells for _, cells, _ in islice(_records(sample, best), SAMPLE_ROWS)]
    table = list(dropwhile(lambda cells: len(cells) == 1, rows))
    if not table or len(table) == len(rows):
        return best
    uncut = sum(len(cells) == 1 for cells in table)
    is_ragged = uncut >= len(table) / 3 or (uncut > 0 and sample.count(best) == sample.count(f"{best} "))
    is_decimal = best == "," and all(cell.lstrip("-").isdecimal() for cell in table[0])
    return NO_SEPARATOR if len(table) == 1 or is_ragged or is_decimal else best


def _regularity(sample: str, separator: str) -> tuple[float, int]:
    """The share of rows that `separator` cuts into the commonest number of cells, and that number."""
    widths = [len(cells) for _, cells, _ in islice(_records(sample, separator), SAMPLE_ROWS)]
    split = Counter(width for width in widths if width > 1)
    return max(((count / len(widths), width) for width, count in split.items()), default=(0.0, 0))
