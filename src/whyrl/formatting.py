"""Numbers, intervals, quotations and findings are formatted and ordered here, so that every report shows them alike."""

import math
from collections.abc import Iterable
from typing import Protocol, TypeVar

QUOTE_LENGTH = 240
SEVERITIES = ("critical", "warning", "info")


class HasInterval(Protocol):
    @property
    def mean(self) -> float: ...
    @property
    def low(self) -> float: ...
    @property
    def high(self) -> float: ...


class HasSeverity(Protocol):
    @property
    def severity(self) -> str: ...


AnyFinding = TypeVar("AnyFinding", bound=HasSeverity)


def number(value: float | None) -> str:
    """Format a value with three significant digits, in at most nine characters."""
    if value is None:
        return "-"
    if math.isnan(value):
        return "NaN"
    if 999.5 <= abs(value) < 1e6:
        return f"{value:,.0f}"
    return f"{value + 0.0:.3g}"  # adding 0 turns -0 into 0


def figure(value: float, spec: str = "") -> str:
    """Format a value by `spec`, or as "-" if it is not finite. With no precision in `spec`, use up to two decimals."""
    if "." not in spec:
        size = abs(value)
        spec += ".2g" if size >= 1e5 else ",.2f" if size < 9.995 else ",.1f" if size < 99.95 else ",.0f"
    return format(value + 0.0, spec) if math.isfinite(value) else "-"


def interval(low: float, high: float, spec: str = "") -> str:
    return f"{figure(low, spec)} to {figure(high, spec)}"


def mean_with_interval(estimate: HasInterval, spec: str = "") -> str:
    """Format an estimate as "0.50 (0.40 to 0.60)", or as its mean alone if the interval is not finite."""
    mean, low, high = figure(estimate.mean, spec), estimate.low, estimate.high
    return f"{mean} ({interval(low, high, spec)})" if math.isfinite(low + high) else mean


def step_range(first: int, last: int) -> str:
    return f"step {first}" if first == last else f"steps {first}-{last}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    """Return the time in the largest unit of which it holds at least two."""
    for unit, size in (("day", 86_400), ("hour", 3600), ("minute", 60)):
        if seconds >= 2 * size:
            return counted(round(seconds / size), unit)
    return counted(max(1, round(seconds)), "second")


def quote(text: str) -> str:
    """Put a completion on one line. A long one loses its middle, because the answer is at the end."""
    line = " ".join(text.split())
    if len(line) <= QUOTE_LENGTH:
        return line or "(empty)"
    return f"{line[: QUOTE_LENGTH // 3]} … {line[-2 * QUOTE_LENGTH // 3 :]}"


def abridge(text: str, limit: int) -> str:
    """Keep both ends of a long text, and its line breaks, and say how many characters are left out between them."""
    if len(text) <= limit:
        return text
    kept = limit // 2
    return f"{text[:kept]} [... {len(text) - 2 * kept:,} characters ...] {text[-kept:]}"


def join_to_fit(items: Iterable[str], limit: int) -> str:
    """Join as many whole items as fit in `limit` characters, and count the rest. The first is kept even if too long."""
    names, text = list(items), ""
    for count in range(min(len(names), max(1, limit)), 0, -1):
        text = ", ".join(names[:count]) + (f" and {len(names) - count} more" if count < len(names) else "")
        if len(text) <= limit:
            break
    return text


def sort_by_severity(findings: Iterable[AnyFinding]) -> list[AnyFinding]:
    """Put the most severe findings first. Ties keep their order, since what moved first says most about the cause."""
    return sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity))
