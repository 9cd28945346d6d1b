"""CSV and its relatives: find the separator and the header, and settle the decimal mark."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import compress, dropwhile, islice

from whyrl.errors import InputError
from whyrl.files.numbers import decimal_marks, to_number, with_decimal_points
from whyrl.files.text import MAX_BYTES

SEPARATORS = "\t;,|"  # on a tie, the earlier wins
NO_SEPARATOR = "\x1f"  # for a table of one column
SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[^\w\n]*(?=\n)', re.IGNORECASE)
SAMPLE_ROWS = 60
SAMPLE_CHARACTERS = 2**20
MAX_CELLS = 20_000_000

Record = tuple[int, list[str]]  # the line on which a row starts, and its cells


def parse_table(text: str, source: str) -> tuple[list[str], list[Record]]:
    """The column names, and the rows under them, each with a cell for every name."""
    csv.field_size_limit(MAX_BYTES)
    text = text.removeprefix("\ufeff")
    if declared := SEPARATOR_LINE.match(text):
        separator, text = declared[1], text[declared.end() :]
    else:
        separator = _separator(text[:SAMPLE_CHARACTERS])
    # Counted first: a cell takes some fifty times the memory of its separator.
    _refuse_too_many(text.count(separator) + text.count("\n"), source)
    records = list(_records(text, separator))
    if not records:
        return [], []
    _refuse_open_quote(text, separator, records[-1][0], source)
    start = _header_index([cells for _, cells in records[:SAMPLE_ROWS]])
    header = [name.removeprefix("# ").strip() for name in records[start][1]]
    _refuse_too_many(len(header) * len(records), source)
    body = [record for record in records[start + 1 :] if not _repeats(header, record[1])]
    _square(body, len(header), separator, source)
    _drop_empty_columns(header, body)
    _settle_decimal_marks(body, separator)
    return _unique(header), body


def _refuse_too_many(cells: int, source: str) -> None:
    if cells > MAX_CELLS:
        raise InputError(f"{source}: more than the limit of {MAX_CELLS:,} cells. Split it, or drop some columns.")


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


def _header_index(rows: list[list[str]]) -> int:
    """The first row that names the columns in use; titles and notes above it fill fewer."""
    filled = [{column for column, cell in enumerate(cells) if cell.strip()} for cells in rows]
    uses = Counter(column for columns in filled for column in columns)
    in_use = {column for column, count in uses.items() if count > len(rows) / 2}
    is_wide = sum(len(columns) > 1 for columns in filled) > 1
    for index, columns in enumerate(filled):
        is_title = _is_comment(rows, index) or (is_wide and len(columns) == 1 and len(rows[index]) != 2)
        if not is_title and in_use - {0} <= columns:  # pandas leaves its index, the first column, unnamed
            return index
    return 0


def _is_comment(rows: list[list[str]], index: int) -> bool:
    """NumPy writes its header as a comment, so one that stands right above numbers is kept."""
    below = rows[index + 1] if index + 1 < len(rows) else []
    return rows[index][0].startswith("# ") and all(to_number(cell) is None for cell in below)


def _repeats(header: list[str], cells: list[str]) -> bool:
    """Whether a row is the header again, as where files were joined or a run was resumed."""
    if len(cells) != len(header):
        return False
    return all(
        cell.lstrip("\ufeff").removeprefix("# ").strip() == name for cell, name in zip(cells, header, strict=True)
    )


def _square(body: list[Record], width: int, separator: str, source: str) -> None:
    for line, cells in body:
        if len(cells) == width:
            continue
        if any(map(str.strip, cells[width:])):
            raise InputError(
                f"{source}, line {line}: {len(cells)} cells under a header of {width}. "
                f"Put double quotes around a cell that holds {separator!r}."
            )
        cells[:] = cells[:width] + [""] * (width - len(cells))


def _drop_empty_columns(header: list[str], body: list[Record]) -> None:
    kept = [bool(name) or any(cells[column].strip() for _, cells in body) for column, name in enumerate(header)]
    if not all(kept):
        for cells in (header, *(cells for _, cells in body)):
            cells[:] = compress(cells, kept)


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


def _unique(header: list[str]) -> list[str]:
    seen: Counter[str] = Counter()
    names = []
    for position, name in enumerate(header, 1):
        name = name or f"column {position}"
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return names
