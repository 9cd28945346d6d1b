"""Numbers, durations and quotations are formatted here, so that every message and report writes them alike."""

import math

QUOTE_LENGTH = 240


def number(value: float | None) -> str:
    """Three significant digits, in at most nine characters."""
    if value is None:
        return "-"
    if math.isnan(value):
        return "NaN"
    if 999.5 <= abs(value) < 1e6:
        return f"{value:,.0f}"
    return f"{value + 0.0:.3g}"  # adding 0 turns -0 into 0


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    """Return the time in the largest unit of which it holds at least two."""
    for unit, size in (("day", 86_400), ("hour", 3600), ("minute", 60)):
        if seconds >= 2 * size:
            return counted(round(seconds / size), unit)
    return counted(max(1, round(seconds)), "second")


def quote(text: str) -> str:
    """A completion on one line, with its middle left out if it is long: the answer is at the end."""
    line = " ".join(text.split())
    if len(line) <= QUOTE_LENGTH:
        return line or "(empty)"
    return f"{line[: QUOTE_LENGTH // 3]} … {line[-2 * QUOTE_LENGTH // 3 :]}"
