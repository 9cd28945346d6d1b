"""CSV and its relatives: find the separator, and cut the text into rows."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import dropwhile, islice, tee

from whyrl.files.decimals import settle_measurements
from whyrl.files.header import SAMPLE_ROWS, Record, refuse_too_many, under_header
from whyrl.files.quotes import refuse_merged_rows, refuse_open_quotes, with_quotations
from whyrl.files.text import MAX_BYTES

SEPARATORS = "\t;,|"  # on a tie, the earlier wins
NO_SEPARATOR = "\x1f"  # for a table of one column
SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[^\w\n]*(?=\n)', re.IGNORECASE)
SAMPLE_CHARACTERS = 2**20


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
