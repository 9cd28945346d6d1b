"""CSV and Parquet: a row a step, a row a value, a row a completion, or the exports of W&B and TensorBoard."""

import csv
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

from whyrl.doctor.logs.formats.jsonl import add_row
from whyrl.doctor.logs.key_heuristics import step_rank
from whyrl.doctor.logs.notation import parse_number
from whyrl.doctor.logs.omissions import counted
from whyrl.doctor.logs.raw_log import RawLog, limit_runs
from whyrl.doctor.logs.samples import completion_key
from whyrl.doctor.logs.source import Source, plain, without_cut_line
from whyrl.errors import InputError
from whyrl.files.delimited import SEPARATOR_LINE, SEPARATORS, parse_table
from whyrl.files.header import Record
from whyrl.files.numbers import to_number
from whyrl.files.tables import is_binary_table, parse_binary_table
from whyrl.files.text import MAX_BYTES

NAME = re.compile(r"[^\W\d][^:={}\[\]]{0,199}|")
ROW = re.compile(rf'"?\d[^{SEPARATORS}]{{0,40}}[{SEPARATORS}].{{0,40}}\d')
WANDB_BOUNDS = ("__MIN", "__MAX")
SUMMARY = re.compile(r"(?:(?:grand )?totals?|sum|average|avg|mean|median|std|min|max):?", re.IGNORECASE)


def is_parquet(source: Source) -> bool:
    return is_binary_table(source.data)


def read_parquet(source: Source) -> list[RawLog]:
    rows = [row.values for row in parse_binary_table(source.data, str(source.path))]
    return _logs(source, list(rows[0]) if rows else [], [list(row.values()) for row in rows])


def is_csv(source: Source) -> bool:
    """Whether an early line is a row of names, and the lines under it have as many cells."""
    lines = [line for line in plain(source.head()).split("\n")[:200] if line.strip(" ,;\t")]
    if len(lines) > 2 and NAME.fullmatch(lines[0]) and all(map(_is_number, lines[1:-1])):
        return True  # one column
    csv.field_size_limit(MAX_BYTES)
    for separator in SEPARATORS:
        for index, line in enumerate(lines[:12]):
            names = next(csv.reader([line[:50_000].replace("\0", "")], delimiter=separator))
            if len(names) < 2 or line.startswith("|") or not all(_is_name(name) for name in names):
                continue
            below = lines[index + 1 :]
            rows = list(csv.reader([f"{row[:50_000]}\n".replace("\0", "") for row in below], delimiter=separator))
            fitting = [row for row in rows if len(row) >= len(names) and any(map(_is_number, row))]
            # A completion may be longer than all that was looked at.
            if len(fitting) > len(rows) / 2 or (completion_key(tuple(names)) and any(len(row) > 1 for row in rows[:1])):
                return True
    return False


def _is_number(cell: str) -> bool:
    return parse_number("", cell) is not None


def _is_name(cell: str) -> bool:
    return " - " in cell or bool(NAME.fullmatch(cell.strip())) or cell.startswith(("Unnamed", "#"))


def read_csv(source: Source) -> list[RawLog]:
    source, notes = without_cut_line(source)
    text = plain(source.text()).rstrip()
    if _ends_short(text):
        text = text.rpartition("\n")[0]
        notes.append("Skipped the last row, which has fewer cells than the header.")
    names, records = parse_table(text, str(source.path))
    _refuse_second_header(names, records, source)
    if summary := _summary_rows(records):
        notes.append(f"Skipped the summary from line {records[-summary][0]} on: {counted(summary, 'row')}.")
        del records[-summary:]
    _refuse_swallowed_rows(names, records, source)
    if above := _above_header(text, records):
        notes.append(f"Skipped {counted(len(above), 'line')} above the header of {source.path.name}.")
    logs = _logs(source, names, [cells for _, cells in records])
    for log in logs:
        log.notes += notes
        log.lost += [-0.5 for line in above if ROW.match(line)]
    return logs


def _above_header(text: str, records: list[Record]) -> list[str]:
    """A title, or the rows of an earlier and narrower table."""
    lines = text.split("\n", records[0][0] - 1)[:-1] if records else []
    return [line for line in lines if line.strip(' "' + SEPARATORS) and not SEPARATOR_LINE.match(f"{line}\n")][:-1]


def _refuse_swallowed_rows(names: list[str], records: list[Record], source: Source) -> None:
    """Two stray quotes make one cell of the rows between them. Only a completion is expected to span lines."""
    if completion_key(tuple(names)):
        return
    for (line, cells), (next_line, _) in pairwise([*records, (math.inf, [])]):
        inner = [row for cell in cells for row in cell.split("\n")[1:]] if next_line > line + 1 else []
        if any(ROW.match(row) and max(map(row.count, SEPARATORS)) >= len(names) - 1 for row in inner):
            raise InputError(
                f"{source.path}, line {line}: a quote that opens here takes in the rows below. "
                'Close it; inside a cell, write "".'
            )


def _ends_short(text: str) -> bool:
    """A torn row, or a summary written without regard to the header, would put values under the wrong names."""
    rest, _, last = text.rpartition("\n")
    header, above = text.lstrip().partition("\n")[0], rest.rstrip().rpartition("\n")[2]
    separator = max(SEPARATORS, key=header.count)
    return '"' not in last and 0 < last.count(separator) < header.count(separator) == above.count(separator)


def _refuse_second_header(names: list[str], records: list[Record], source: Source) -> None:
    """A resumed run may write its columns in another order. A mere copy of the header is already gone."""
    header = {name for name in names if to_number(name) is None}
    for line, cells in records:
        if len(header.intersection(cells)) > max(len(names) / 2, 1):
            raise InputError(f"{source.path}, line {line}: a second header, with other columns. Split the file there.")


def _summary_rows(records: list[Record]) -> int:
    """How many of the last rows are a spreadsheet's totals. A label that also stands higher up is data."""
    labels = [next((cell.strip() for cell in cells if cell.strip()), "") for _, cells in records]
    count = next((count for count, label in enumerate(reversed(labels)) if not SUMMARY.fullmatch(label)), 0)
    return count if count and len(set(labels[-count:]) - set(labels[:-count])) == count else 0


def _logs(source: Source, names: list[str], rows: Sequence[Sequence[Any]]) -> list[RawLog]:
    if [name.lower() for name in names] == ["wall time", "step", "value"]:
        # TensorBoard exports one tag a file, and names it only in the file's name.
        run, _, tag = source.path.name.removesuffix(".gz").removeprefix("run-").rpartition("-tag-")
        return [_log(source, run, ({"step": step, tag.removesuffix(".csv"): value} for _, step, value in rows))]
    if not (runs := _charted_runs(names)):
        return [_log(source, "", (dict(zip(names, row, strict=True)) for row in rows))]
    limit_runs(len(runs), source.path)
    return [
        _log(source, run, ({key: row[column] for key, column in columns.items()} for row in rows))
        for run, columns in runs.items()
    ]


def _charted_runs(names: list[str]) -> dict[str, dict[str, int]]:
    """A W&B chart exports its x axis, and a column "run - key" for each line. Each run's keys, with their columns."""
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


def _log(source: Source, label: str, rows: Iterable[dict[str, Any]]) -> RawLog:
    log = RawLog(source.path, label)
    misfits = 0
    for row in rows:
        size = log.size
        add_row(log, row)
        if log.size == size and any(isinstance(cell, str) and ROW.match(cell) for cell in row.values()):
            misfits += 1
            log.lose()
    if misfits:
        log.notes.append(f"Skipped {counted(misfits, 'row')} of {source.path.name} with another separator.")
    return log
