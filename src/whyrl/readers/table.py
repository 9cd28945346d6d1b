"""CSV and Parquet: a row a step, a row a value, a row a completion, or the exports of W&B and TensorBoard."""

import csv
import re
from collections import defaultdict
from typing import Any

from whyrl.files.tables import parse_csv, read_rows, to_number
from whyrl.files.text import MAX_BYTES
from whyrl.readers.jsonl import add_row
from whyrl.readers.log import Log
from whyrl.readers.samples import completion_key
from whyrl.readers.source import Source
from whyrl.readers.words import step_rank

Rows = list[dict[str, Any]]

NAME = re.compile(r"[^\W\d][^:={}\[\]]{0,199}|")
WANDB_BOUNDS = ("__MIN", "__MAX")


def is_parquet(source: Source) -> bool:
    return source.data.startswith(b"PAR1")


def read_parquet(source: Source) -> list[Log]:
    return _logs(source, [row.values for row in read_rows(source.path)])


def is_csv(source: Source) -> bool:
    """Whether an early line is a row of names, and the lines under it have as many cells."""
    lines = [line for line in source.head().split("\n")[:200] if line.strip(" ,;\t")]
    if len(lines) > 2 and NAME.fullmatch(lines[0]) and all(to_number(line) is not None for line in lines[1:-1]):
        return True  # one column
    csv.field_size_limit(MAX_BYTES)
    for separator in ",;\t|":
        for index, line in enumerate(lines[:12]):
            names = next(csv.reader([line[:50_000].replace("\0", "")], delimiter=separator))
            if len(names) < 2 or line.startswith("|") or not all(_is_name(name) for name in names):
                continue
            below = lines[index + 1 :]
            rows = list(csv.reader([f"{row[:50_000]}\n".replace("\0", "") for row in below], delimiter=separator))
            fitting = [
                row for row in rows if len(row) >= len(names) and any(to_number(cell) is not None for cell in row)
            ]
            # A completion may be longer than all that was looked at.
            if len(fitting) > len(rows) / 2 or (completion_key(tuple(names)) and any(len(row) > 1 for row in rows[:1])):
                return True
    return False


def _is_name(cell: str) -> bool:
    return " - " in cell or bool(NAME.fullmatch(cell.strip())) or cell.startswith(("Unnamed", "#"))


def read_csv(source: Source) -> list[Log]:
    text = source.text().rstrip()
    header, body, last = text.partition("\n")[0], *text.rpartition("\n")[::2]
    # A torn row, or a summary written without regard to the header, would put values under the wrong names.
    separator = max(",;\t|", key=header.count)
    is_short = '"' not in last and 0 < last.count(separator) < header.count(separator) == body.rpartition("\n")[
        2
    ].count(separator)
    logs = _logs(source, [row.values for row in parse_csv(body if is_short else text, str(source.path))])
    for log in logs if is_short else ():
        log.notes.append("Skipped the last row, which has fewer cells than the header.")
    return logs


def _logs(source: Source, rows: Rows) -> list[Log]:
    names = list(rows[0]) if rows else []
    if [name.lower() for name in names] == ["wall time", "step", "value"]:
        # TensorBoard exports one tag a file, and names it only in the file's name.
        run, _, tag = source.path.stem.removeprefix("run-").rpartition("-tag-")
        return [_log(source, run, [{"step": row[names[1]], tag: row[names[2]]} for row in rows])]
    runs: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names[1:]:
        run, _, key = name.rpartition(" - ")
        if run and not key.endswith(WANDB_BOUNDS):
            runs[run][name] = key
    if not runs or not step_rank(names[0]):
        return [_log(source, "", rows)]
    # A W&B chart exports a column "run - key" for each line, after its x axis.
    return [
        _log(source, run, [{"step": row[names[0]]} | {key: row[name] for name, key in keys.items()} for row in rows])
        for run, keys in runs.items()
    ]


def _log(source: Source, label: str, rows: Rows) -> Log:
    log = Log(source.path, label)
    for row in rows:
        add_row(log, row)
    return log
