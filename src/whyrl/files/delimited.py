"""Parse CSV and its relatives: find the separator, split the rows, catch stray quotes, and resolve decimal commas."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import dropwhile, islice, tee

from whyrl.errors import InputError
from whyrl.files.header import SAMPLE_ROWS, NumberedRow, check_cell_count, split_header
from whyrl.files.numbers import decimal_marks, to_number, with_decimal_points
from whyrl.files.text import MAX_BYTES

PAIR = re.compile(r"\s*([+-]?\d+),(0|[1-9]\d*)\s*")
ROUND_FRACTIONS = frozenset({"5", "50", "25", "75", "125", "375", "625", "875"})

DOLLAR_AMOUNT = re.compile(r"\$\d{1,3}(?:,\d{3})+\b")
OPENS_WITH_QUOTATION = re.compile(r'\s*"[^"]+"\s*[^"\s]')

SEPARATORS = "\t;,|"  # on a tie, the earlier wins
NO_SEPARATOR = "\x1f"  # for a table of one column
SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[^\w\n]*(?=\n)', re.IGNORECASE)
SAMPLE_CHARACTERS = 2**20


def parse_metric_table(text: str, source: str) -> tuple[list[str], list[NumberedRow]]:
    """Return the column names and the rows of a table of measurements, with numbers written with a point."""
    names, body, separator = split_table(text, source)
    _resolve_metric_decimals(body, separator)
    return names, body


def split_table(text: str, source: str) -> tuple[list[str], list[NumberedRow], str]:
    """Return the column names, the rows with their cells as written, and the separator."""
    text = text.removeprefix("\ufeff")
    separator = guess_separator(text)
    if declared := SEPARATOR_LINE.match(text):
        text = text[declared.end() :]
    # Count before parsing, since a cell takes about fifty times the memory of its separator.
    check_cell_count(text.count(separator) + text.count("\n"), source)
    records, multiline = [], {}
    for line, cells, lines in _read_rows(text, separator):
        if len(lines) > 1 and "".join(lines[1:]).strip():
            multiline[line] = lines
        elif '"' in lines[0]:
            cells = _restore_quotes(lines[0], cells, separator)
        records.append((line, cells))
    _reject_open_quotes(multiline, separator, source)
    names, body = split_header(records, source, separator)
    _reject_merged_rows(multiline, body, separator, source)
    return names, body, separator


def guess_separator(text: str) -> str:
    """Return the separator of a table: the one that a `sep=` line declares, or else the most regular one.

    A spreadsheet quotes only its own separator, so a single column may hold any other. A title is one cell too, but it
    has a table under it.
    """
    csv.field_size_limit(MAX_BYTES)  # a cell may hold a whole completion
    if declared := SEPARATOR_LINE.match(text):
        return declared[1]
    sample = text[:SAMPLE_CHARACTERS]
    best = max(SEPARATORS, key=lambda candidate: _regularity(sample, candidate))
    rows = [cells for _, cells, _ in islice(_read_rows(sample, best), SAMPLE_ROWS)]
    table = list(dropwhile(lambda cells: len(cells) == 1, rows))
    if not table or len(table) == len(rows):
        return best
    unsplit = sum(len(cells) == 1 for cells in table)
    is_ragged = unsplit >= len(table) / 3 or (unsplit > 0 and sample.count(best) == sample.count(f"{best} "))
    is_decimal = best == "," and all(cell.lstrip("-").isdecimal() for cell in table[0])
    return NO_SEPARATOR if len(table) == 1 or is_ragged or is_decimal else best


def _regularity(sample: str, separator: str) -> tuple[float, int]:
    """Return the fraction of rows that `separator` splits into the most common number of cells, and that number."""
    widths = [len(cells) for _, cells, _ in islice(_read_rows(sample, separator), SAMPLE_ROWS)]
    split = Counter(width for width in widths if width > 1)
    return max(((count / len(widths), width) for width, count in split.items()), default=(0.0, 0))


def _read_rows(text: str, separator: str) -> Iterator[tuple[int, list[str], list[str]]]:
    """Yield each row that holds something: the number of its first line, its cells and its lines."""
    parsed, unparsed = tee(io.StringIO(text, newline=None))
    reader = csv.reader(parsed, delimiter=separator, skipinitialspace=True)
    line = 1
    for cells in reader:
        lines = list(islice(unparsed, reader.line_num + 1 - line))
        if any(map(str.strip, cells)):
            yield line, cells, lines
        line = reader.line_num + 1


def _resolve_metric_decimals(body: list[NumberedRow], separator: str) -> None:
    """Rewrite the numeric columns that hold commas. An ambiguous one, such as 1,234, follows the rest of the file."""
    if any("," in "".join(cells) for _, cells in body):
        columns = _transpose(body)
        marks = [decimal_marks(column) for column in columns]
        _rewrite_decimals(body, columns, _narrow_marks(marks, separator))


def resolve_dataset_decimals(body: list[NumberedRow], separator: str, source: str) -> None:
    """Rewrite a data set's decimal commas in place. Here 1,3 may be two roots, and an ambiguous 1.250 is an error."""
    columns = _transpose(body)
    fits = [(column, decimal_marks(column)) for column in columns]
    marks = [set() if fit == {","} and _may_be_pairs(column, separator) else fit for column, fit in fits]
    marks = _narrow_marks(marks, separator)
    for index, column in enumerate(columns):
        dotted = [(line, cell) for (line, _), cell in zip(body, column, strict=True) if "." in cell]
        if len(marks[index]) < 2 or not dotted:
            continue
        # No format writes both 12.000 and 56, unless the point groups digits.
        is_grouped = len(dotted) < sum(map(bool, column)) and any(cell.endswith(".000") for _, cell in dotted)
        if is_grouped:
            marks[index] = {","}
        elif separator == ";":
            line, cell = dotted[0]
            raise InputError(
                f"{source}, line {line}: in a file with semicolons, {cell} could be {cell.replace('.', '')} or a "
                f"decimal. Write the column without thousands separators, and a decimal as {cell.replace('.', ',')}0."
            )
    _rewrite_decimals(body, columns, marks)


def _transpose(body: list[NumberedRow]) -> list[Sequence[str]]:
    return list(zip(*(cells for _, cells in body), strict=True))


def _narrow_marks(marks: list[set[str]], separator: str) -> list[set[str]]:
    """Narrow each column's possible decimal marks to those of the columns that are unambiguous."""
    certain = {mark for possible in marks if len(possible) == 1 for mark in possible}
    file_marks = certain or ({"."} if separator == "," else {".", ","})
    return [possible if len(possible) == 1 else possible & file_marks for possible in marks]


def _rewrite_decimals(body: list[NumberedRow], columns: list[Sequence[str]], marks: list[set[str]]) -> None:
    for index, (column, column_marks) in enumerate(zip(columns, marks, strict=True)):
        if column_marks == {","} or (column_marks == {"."} and "," in "".join(column)):
            for (_, cells), cell in zip(body, with_decimal_points(column, *column_marks), strict=True):
                cells[index] = cell


def _may_be_pairs(column: Sequence[str], separator: str) -> bool:
    """Return whether cells such as 1,3 are to stay as they are. The math grader then takes either reading."""
    with_comma = [cell for cell in column if "," in cell]
    pairs = [match.groups() for cell in with_comma if (match := PAIR.fullmatch(cell))]
    if len(pairs) < len(with_comma) or "." in "".join(column):  # 0,05 and 1.234,5 are no pairs
        return False
    if separator != ";":
        return len(pairs) < 2 or any(second not in ROUND_FRACTIONS for _, second in pairs)
    # Semicolons come from spreadsheets that write decimal commas, so here pairs need more evidence.
    return (
        len(pairs) == sum(map(bool, column)) > 1
        and all(float(first) < float(second) for first, second in pairs)
        and any(len(second) == 1 and second != "5" for _, second in pairs)
    )


def _restore_quotes(line: str, cells: list[str], separator: str) -> list[str]:
    """Restore the quotes of a cell such as `"Hamlet" is by whom?`, which was written without escapes."""
    pieces = line.rstrip("\n").split(separator)
    if len(pieces) != len(cells):
        return cells
    both = zip(pieces, cells, strict=True)
    return [piece.lstrip() if OPENS_WITH_QUOTATION.match(piece) else cell for piece, cell in both]


def _reject_open_quotes(multiline: dict[int, list[str]], separator: str, source: str) -> None:
    """Raise if a quote is never closed. `multiline` maps a row's first line number to all of its lines."""
    for start, lines in multiline.items():
        text = re.sub(rf'" +(?={re.escape(separator)}|$)', '"', "".join(lines))
        try:
            next(csv.reader([text], delimiter=separator, skipinitialspace=True, strict=True))
        except csv.Error:
            raise InputError(
                f'{source}, line {start}: a quote is never closed. Close it; inside a cell, write "".'
            ) from None


def _reject_merged_rows(multiline: dict[int, list[str]], body: list[NumberedRow], separator: str, source: str) -> None:
    """Raise if each line of a multi-line row looks like a row: the csv module joins lines between stray quotes."""
    single_line = [cells for line, cells in body if line not in multiline][:SAMPLE_ROWS]
    if not body or len(body[0][1]) < 2:
        return
    is_numeric = [
        bool(single_line) and all(to_number(cells[column]) is not None for cells in single_line)
        for column in range(len(body[0][1]))
    ]
    suspects = [start for start, lines in multiline.items() if _are_rows(lines, is_numeric, separator)]
    if len(suspects) < len(multiline):  # cells do have line breaks here, so some lines may look like rows
        suspects = [start for start in suspects if any(is_numeric) and len(multiline[start]) > 2]
    if suspects and len(suspects) <= max(2, len(body) / 2):  # if most are like that, the cells hold tables
        start, end = suspects[0], suspects[0] + len(multiline[suspects[0]]) - 1
        raise InputError(
            f"{source}, line {start}: a quote here joins lines {start} to {end} into one "
            'row, though each looks like a row of its own. Close the quote; inside a quoted cell, write "". '
            "If they are one row, save the file as JSONL or .xlsx."
        )


def _are_rows(lines: list[str], is_numeric: list[bool], separator: str) -> bool:
    filled = [line.strip("\n").replace('"', "") for line in lines if line.strip()]
    fits = [_is_row(line, is_numeric, separator) for line in filled]
    return len(fits) > 1 and fits[0] and sum(fits) >= 0.75 * len(fits)


def _is_row(line: str, is_numeric: list[bool], separator: str) -> bool:
    """Return whether a line fits the columns. A separator before a space is punctuation, unless a number follows."""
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
