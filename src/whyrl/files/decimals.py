"""Settle what the commas and points in a CSV file's columns of numbers mean."""

import re
from collections.abc import Sequence

from whyrl.errors import InputError
from whyrl.files.header import Record
from whyrl.files.numbers import decimal_marks, with_decimal_points

PAIR = re.compile(r"\s*([+-]?\d+),(0|[1-9]\d*)\s*")
ROUND_FRACTIONS = frozenset({"5", "50", "25", "75", "125", "375", "625", "875"})


def settle_measurements(body: list[Record], separator: str) -> None:
    """Rewrite the columns of numbers that hold commas. One such as 1,234 alone follows the rest of the file."""
    if any("," in "".join(cells) for _, cells in body):
        columns = _columns(body)
        marks = [decimal_marks(column) for column in columns]
        _rewrite(body, columns, _followed(marks, separator))


def settle_data(body: list[Record], separator: str, source: str) -> None:
    """Like `settle_measurements`, for a data set: there 1,3 may be two roots, and a doubtful 1.250 is refused."""
    columns = _columns(body)
    fits = [(column, decimal_marks(column)) for column in columns]
    marks = [set() if fit == {","} and _may_be_pairs(column, separator) else fit for column, fit in fits]
    marks = _followed(marks, separator)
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
    _rewrite(body, columns, marks)


def _columns(body: list[Record]) -> list[Sequence[str]]:
    return list(zip(*(cells for _, cells in body), strict=True))


def _followed(marks: list[set[str]], separator: str) -> list[set[str]]:
    """Each column's marks, narrowed by those of the columns that leave no doubt."""
    evident = {mark for fitting in marks if len(fitting) == 1 for mark in fitting}
    usual = evident or ({"."} if separator == "," else {".", ","})
    return [fitting if len(fitting) == 1 else fitting & usual for fitting in marks]


def _rewrite(body: list[Record], columns: list[Sequence[str]], marks: list[set[str]]) -> None:
    for index, (column, settled) in enumerate(zip(columns, marks, strict=True)):
        if settled == {","} or (settled == {"."} and "," in "".join(column)):
            for (_, cells), cell in zip(body, with_decimal_points(column, *settled), strict=True):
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
