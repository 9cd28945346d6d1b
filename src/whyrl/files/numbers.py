"""Parse numbers as spreadsheets and people write them."""

import re
from collections.abc import Sequence
from itertools import filterfalse
from typing import Any

TYPOGRAPHY = str.maketrans({"−": "-", "–": "-", "\u00a0": " ", "\u202f": " ", "\u2009": " ", "’": "'", "．": "."})
TAIL = r"(?:[eE][+-]?\d+)?\s?%?"
# 1,234.5 and 1.234,5. A space or an apostrophe may group the digits of either.
POINT_STYLE = re.compile(rf"[+-]?(?:(?:[1-9]\d{{0,2}}(?:[, ']\d{{3}})+|\d+)(?:\.\d*)?|\.\d+){TAIL}")
COMMA_STYLE = re.compile(rf"[+-]?(?:[1-9]\d{{0,2}}(?:[. ']\d{{3}})+|\d+)(?:,\d+)?{TAIL}")
FROM_POINT_STYLE = str.maketrans("", "", ", '")
FROM_COMMA_STYLE = str.maketrans(",", ".", ". '")
MISSING = frozenset({"", "-", "—", "na", "n/a", "#n/a", "nan", "null", "none"})
WITHOUT_DIGITS = MISSING | {"inf", "+inf", "-inf", "infinity", "-infinity"}


def to_number(cell: Any) -> float | None:
    """Return the number in a cell, or None for text and an ambiguous 1,234. 12% is 0.12, True is 1, "nan" is NaN."""
    try:
        return None if isinstance(cell, str) and "_" in cell else float(cell)
    except (TypeError, ValueError, OverflowError):
        if not isinstance(cell, str):
            return None
    text = _normalize_typography(cell)
    styles = ((POINT_STYLE, FROM_POINT_STYLE), (COMMA_STYLE, FROM_COMMA_STYLE))
    readings = {float(text.rstrip("%").translate(table)) for style, table in styles if style.fullmatch(text)}
    if len(readings) != 1:
        return None
    return readings.pop() / (100 if text.endswith("%") else 1)


def decimal_marks(column: Sequence[str]) -> set[str]:
    """Return the decimal marks under which every cell of the column is a number or missing: none, one, or both."""
    return {mark for mark, style in ((".", POINT_STYLE), (",", COMMA_STYLE)) if _fits_style(column, style)}


def _fits_style(column: Sequence[str], style: re.Pattern[str]) -> bool:
    others = (_normalize_typography(cell).lower() for cell in filterfalse(style.fullmatch, column))
    return all(text in WITHOUT_DIGITS or style.fullmatch(text) for text in others)


def with_decimal_points(column: Sequence[str], mark: str) -> list[str]:
    """Rewrite numbers that use the decimal `mark` with a point, and without digit grouping."""
    joined = "|".join(column).translate(TYPOGRAPHY)  # one pass is many times faster than one per cell
    return joined.translate(FROM_COMMA_STYLE if mark == "," else FROM_POINT_STYLE).split("|")


def _normalize_typography(cell: str) -> str:
    # Spreadsheets put an apostrophe before a number that is stored as text.
    return cell.translate(TYPOGRAPHY).strip().removeprefix("'")
