"""A sparkline draws a signal as one line of characters. All of a run's share one step axis, so their onsets line up."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from rich.console import ConsoleOptions
from rich.table import Table
from rich.text import Text

from whyrl.doctor.diagnosis import Diagnosis
from whyrl.doctor.report import summary
from whyrl.doctor.report.curves import Floats, suits_log_scale, typical_value
from whyrl.doctor.report.rich_text import COLOURS, cut
from whyrl.formatting import number, sort_by_severity
from whyrl.runs import Run, Signal

BLOCKS = "▁▂▃▄▅▆▇"  # a full block would run into the line above
ASCII_BLOCKS = "_.-=+*#"
NON_FINITE = "!"
MAX_COLUMNS = 64
FRACTION_SIGNALS = ("truncated", "zero_variance", "unscored", "out_of_turns", "router/dead")


@dataclass(frozen=True)
class Axis:
    first: int
    last: int
    width: int  # in characters

    def column(self, steps: ArrayLike) -> NDArray[np.int64]:
        """Return the first column that shows each step. In a short run, a step has several columns."""
        fraction = (np.asarray(steps, dtype=np.float64) - self.first) / (self.last - self.first + 1)
        return np.clip(fraction * self.width, 0, self.width).astype(np.int64)


def render_signal_rows(run: Run, diagnosis: Diagnosis, names: list[str], options: ConsoleOptions) -> Table:
    """Return a row per signal with its sparkline, last value and range, above the step axis."""
    labels = [cut(name, max(20, options.max_width // 4)) for name in names]
    last_values = [Text(number(run.signals[name].values[-1])) for name in names] + [Text("last", "dim")]
    ranges = [Text(_format_range(run.signals[name].values), "dim") for name in names] + [Text("range", "dim")]
    used = sum(max(cell.cell_len for cell in column) + 2 for column in (labels, last_values, ranges))
    first, last = summary.step_span(run) or (0, 0)
    axis = Axis(first, last, width=max(8, min(MAX_COLUMNS, options.max_width - used, 8 * (last - first + 1))))
    sparklines = [_coloured_sparkline(name, run, diagnosis, axis, options) for name in names]
    sparklines.append(_draw_step_axis(axis, diagnosis))
    table = Table.grid(padding=(0, 2))
    for justify in ("left", "left", "right", "left"):
        table.add_column(justify=justify, no_wrap=True, overflow="crop")
    for row in zip([*labels, Text("step", "dim")], sparklines, last_values, ranges, strict=True):
        table.add_row(*row)
    return table


def _coloured_sparkline(name: str, run: Run, diagnosis: Diagnosis, axis: Axis, options: ConsoleOptions) -> Text:
    """Return the signal's sparkline, coloured by severity from the onset of each finding that involves it."""
    text = Text(sparkline(name, run.signals[name], axis, ascii_only=options.ascii_only), "cyan")
    for finding in reversed(sort_by_severity(summary.serious(diagnosis.findings))):
        if name in finding.signals:
            text.stylize(COLOURS[finding.severity], int(axis.column(finding.onset_step or axis.first)))
    return text


def _format_range(values: Floats) -> str:
    finite = values[np.isfinite(values)]
    if not len(finite):
        return ""
    return " to ".join(dict.fromkeys(map(number, (finite.min(), finite.max()))))


def _draw_step_axis(axis: Axis, diagnosis: Diagnosis) -> Text:
    """Return the step axis, which marks the first onset, and the first and last step unless they collide with it."""
    marks = [(0, str(axis.first))]
    if axis.last > axis.first:
        marks.append((axis.width - len(str(axis.last)), str(axis.last)))
    if first := summary.find_first_onset(diagnosis):
        step = str(first.onset_step)
        column = min(int(axis.column(int(step))), axis.width - 1)
        marks.insert(0, (column, f"^{step}") if column + len(step) < axis.width else (column - len(step), f"{step}^"))
    ruler = " " * axis.width
    for column, label in marks:
        if column >= 0 and not ruler[max(0, column - 1) : column + len(label) + 1].strip():
            ruler = ruler[:column] + label + ruler[column + len(label) :]
    return Text(ruler, "dim")


def sparkline(name: str, signal: Signal, axis: Axis, *, ascii_only: bool = False, top: float = 0) -> str:
    """Draw a signal. Heights span the signal's own range, or run from zero to `top` if that is given."""
    levels = _values_by_column(name, signal, axis)
    drawn = np.isfinite(levels)
    heights = np.zeros(axis.width)
    if drawn.any():
        heights[drawn] = np.clip(levels[drawn] / top, 0, 1) if top else _scale_heights(name, levels[drawn])
    blocks = ASCII_BLOCKS if ascii_only else BLOCKS
    marks = np.array(list(blocks))[(heights * (len(blocks) - 1)).round().astype(np.int64)]
    marks[np.isnan(levels)] = " "
    marks[np.isinf(levels)] = NON_FINITE
    return "".join(marks)


def _values_by_column(name: str, signal: Signal, axis: Axis) -> Floats:
    """Return a value per column: NaN outside the signal's steps, and infinity where any value is not finite."""
    levels = np.full(axis.width, np.nan)
    used, starts = np.unique(np.minimum(axis.column(signal.steps), axis.width - 1), return_index=True)
    end = max(used[-1] + 1, axis.column(int(signal.steps[-1]) + 1))
    for column, values in zip(used, np.split(signal.values, starts[1:]), strict=True):
        levels[column:end] = typical_value(name, values) if np.isfinite(values).all() else np.inf
    return levels


def _scale_heights(name: str, levels: Floats) -> Floats:
    """Scale to 0-1. A steady fraction is drawn at its own height, and any other constant but 0 half-way up."""
    if name in FRACTION_SIGNALS and np.ptp(levels) < 0.3:
        return np.clip(levels, 0, 1)
    if suits_log_scale(name, levels):
        floor = levels[levels > 0].min()
        levels = np.log(np.maximum(levels, floor)) - np.log(floor)
    scaled = levels / (np.abs(levels).max() or 1.0)  # the range of huge values could overflow
    if not scaled.any():
        return scaled
    # A score's zero is arbitrary. For the rest, a wobble of a few percent should not look like a collapse.
    min_range = 1e-9 if name.partition("/")[0] in ("reward", "eval") else 0.3
    return np.clip(0.5 + (scaled - (scaled.min() + scaled.max()) / 2) / max(np.ptp(scaled), min_range), 0, 1)
