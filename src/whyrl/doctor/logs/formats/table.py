"""Parse CSV and Parquet logs, with one row per step, per value or per completion, and W&B and TensorBoard exports."""

import csv
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

from whyrl.doctor.logs.formats.json_logs import add_row
from whyrl.doctor.logs.keys import step_rank
from whyrl.doctor.logs.raw_log import RawLog, check_run_count
from whyrl.doctor.logs.rollout_records import completion_key
from whyrl.doctor.logs.source import Source, drop_truncated_line, strip_escapes
from whyrl.doctor.logs.values import parse_number
from whyrl.errors import InputError
from whyrl.files.delimited import SAMPLE_CHARACTERS, SEPARATOR_LINE, SEPARATORS, guess_separator, parse_metric_table
from whyrl.files.header import NumberedRow
from whyrl.files.numbers import to_number
from whyrl.files.tables import is_binary_table, parse_binary_table
from whyrl.formatting import counted

COLUMN_NAME = re.compile(r"[^\W\d][^:={}\[\]]{0,199}|")
NUMERIC_ROW = re.compile(rf'"?\d[^{SEPARATORS}]{{0,40}}[{SEPARATORS}].{{0,40}}\d')
WANDB_BOUNDS = ("__MIN", "__MAX")
SUMMARY_LABEL = re.compile(r"(?:(?:grand )?totals?|sum|average|avg|mean|median|std|min|max):?", re.IGNORECASE)


def is_parquet(source: Source) -> bool:
    return is_binary_table(source.data)


def parse_parquet_log(source: Source) -> list[RawLog]:
    rows = [row.values for row in parse_binary_table(source.data, str(source.path))]
    return _to_logs(source, list(rows[0]) if rows else [], [list(row.values()) for row in rows])


def is_csv(source: Source) -> bool:
    """Return whether an early line is a row of names, and most lines under it have as many cells."""
    lines = [line for line in strip_escapes(source.head()).split("\n")[:200] if line.strip(" ,;\t")]
    if len(lines) > 2 and COLUMN_NAME.fullmatch(lines[0]) and all(map(_is_number, lines[1:-1])):
        return True  # one column
    separator = guess_separator(strip_escapes(source.lines().read(SAMPLE_CHARACTERS)))
    lines = [line[:50_000].replace("\0", "") for line in lines]
    for index, line in enumerate(lines[:12]):
        names = next(csv.reader([line], delimiter=separator))
        if len(names) < 2 or line.startswith("|") or not all(map(_is_name, names)):
            continue
        rows = list(csv.reader([f"{row}\n" for row in lines[index + 1 :]], delimiter=separator))
        fitting = [row for row in rows if len(row) >= len(names) and any(map(_is_number, row))]
        # A single completion may be longer than the whole sample.
        if len(fitting) > len(rows) / 2 or (completion_key(tuple(names)) and any(len(row) > 1 for row in rows[:1])):
            return True
    return False


def parse_csv_log(source: Source) -> list[RawLog]:
    source, notes = drop_truncated_line(source)
    text = strip_escapes(source.text()).rstrip()
    if _has_short_last_row(text):
        text = text.rpartition("\n")[0]
        notes.append("Skipped the last row, which has fewer cells than the header.")
    names, records = parse_metric_table(text, str(source.path))
    _reject_second_header(names, records, source)
    if summary := _count_summary_rows(records):
        notes.append(f"Skipped the summary from line {records[-summary][0]} on: {counted(summary, 'row')}.")
        del records[-summary:]
    _reject_merged_rows(names, records, source)
    if above := _lines_above_header(text, records):
        notes.append(f"Skipped {counted(len(above), 'line')} above the header of {source.path.name}.")
    logs = _to_logs(source, names, [cells for _, cells in records])
    for log in logs:
        log.notes += notes
        log.lost_rows += [-0.5 for line in above if NUMERIC_ROW.match(line)]
    return logs


def _is_number(cell: str) -> bool:
    return parse_number("", cell) is not None


def _is_name(cell: str) -> bool:
    return " - " in cell or bool(COLUMN_NAME.fullmatch(cell.strip())) or cell.startswith(("Unnamed", "#"))


def _lines_above_header(text: str, records: list[NumberedRow]) -> list[str]:
    """Return the lines above the header: a title, or the rows of an earlier and narrower table."""
    lines = text.split("\n", records[0][0] - 1)[:-1] if records else []
    return [line for line in lines if line.strip(' "' + SEPARATORS) and not SEPARATOR_LINE.match(f"{line}\n")][:-1]


def _reject_merged_rows(names: list[str], records: list[NumberedRow], source: Source) -> None:
    """Raise if two stray quotes made one cell of the rows between them. Only a completion may span lines."""
    if completion_key(tuple(names)):
        return
    for (line, cells), (next_line, _) in pairwise([*records, (math.inf, [])]):
        inner = [row for cell in cells for row in cell.split("\n")[1:]] if next_line > line + 1 else []
        if any(NUMERIC_ROW.match(row) and max(map(row.count, SEPARATORS)) >= len(names) - 1 for row in inner):
            raise InputError(
                f"{source.path}, line {line}: a quote that opens here swallows the rows below. "
                'Close it; inside a cell, write "".'
            )


def _has_short_last_row(text: str) -> bool:
    """Return whether the last row lacks cells. A truncated row or a summary would put values under wrong names."""
    rest, _, last = text.rpartition("\n")
    header, above = text.lstrip().partition("\n")[0], rest.rstrip().rpartition("\n")[2]
    separator = guess_separator(text)
    return '"' not in last and 0 < last.count(separator) < header.count(separator) == above.count(separator)


def _reject_second_header(names: list[str], records: list[NumberedRow], source: Source) -> None:
    """Raise if a resumed run wrote another header. Exact copies of the header have already been removed."""
    header = {name for name in names if to_number(name) is None}
    for line, cells in records:
        if len(header.intersection(cells)) > max(len(names) / 2, 1):
            raise InputError(f"{source.path}, line {line}: a second header, with other columns. Split the file there.")


def _count_summary_rows(records: list[NumberedRow]) -> int:
    """Return how many of the last rows are a spreadsheet's totals. A label that also occurs higher up is data."""
    labels = [next((cell.strip() for cell in cells if cell.strip()), "") for _, cells in records]
    count = next((count for count, label in enumerate(reversed(labels)) if not SUMMARY_LABEL.fullmatch(label)), 0)
    return count if count and len(set(labels[-count:]) - set(labels[:-count])) == count else 0


def _to_logs(source: Source, names: list[str], rows: Sequence[Sequence[Any]]) -> list[RawLog]:
    if [name.lower() for name in names] == ["wall time", "step", "value"]:
        # TensorBoard exports one tag a file, and names it only in the file's name.
        run, _, tag = source.path.name.removesuffix(".gz").removeprefix("run-").rpartition("-tag-")
        return [_to_log(source, run, ({"step": step, tag.removesuffix(".csv"): value} for _, step, value in rows))]
    if not (runs := _wandb_export_runs(names)):
        return [_to_log(source, "", (dict(zip(names, row, strict=True)) for row in rows))]
    check_run_count(len(runs), source.path)
    return [
        _to_log(source, run, ({key: row[column] for key, column in columns.items()} for row in rows))
        for run, columns in runs.items()
    ]


def _wandb_export_runs(names: list[str]) -> dict[str, dict[str, int]]:
    """Return each run's keys with their columns, if this is a W&B chart: an x axis and columns "run - key"."""
    axes = [column for column, name in enumerate(names) if " - " not in name]
    if not axes or (len(axes) > 1 and not step_rank(names[0])):
        return {}
    steps = {"step": axes[0]} if step_rank(names[axes[0]]) else {}  # the axis may be the time
    runs: dict[str, dict[str, int]] = defaultdict(steps.copy)
    for column, name in enumerate(names):
        run, _, key = name.rpartition(" - ")
        if run and not key.upper().endswith(WANDB_BOUNDS):
            runs[run][key] = column
    return runs


def _to_log(source: Source, label: str, rows: Iterable[dict[str, Any]]) -> RawLog:
    log = RawLog(source.path, label)
    mismatched = 0
    for row in rows:
        size = log.size
        add_row(log, row)
        if log.size == size and any(isinstance(cell, str) and NUMERIC_ROW.match(cell) for cell in row.values()):
            mismatched += 1
            log.mark_lost()
    if mismatched:
        log.notes.append(f"Skipped {counted(mismatched, 'row')} of {source.path.name} with another separator.")
    return log
