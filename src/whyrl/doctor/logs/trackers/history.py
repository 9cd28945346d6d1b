"""A `History` is one run as a tracker holds it. `to_runs` reads it as any other log, and dates it by its rows."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from whyrl.doctor.logs.activity import RECENT_ROWS
from whyrl.doctor.logs.formats.wandb import add_history_row
from whyrl.doctor.logs.normalize import normalize
from whyrl.doctor.logs.raw_log import RawLog, flatten_config
from whyrl.errors import InputError
from whyrl.formatting import counted
from whyrl.runs import Run, Signal
from whyrl.runs.run import UNTIMED_EVALUATION, Activity, Status, silence_limit

MAX_ROWS = 500_000
STEP, CLOCK = "_step", "_timestamp"  # the tracker's own counter and the Unix time, under W&B's names


@dataclass(frozen=True)
class History:
    name: str
    config: Mapping[str, Any] = field(default_factory=dict)
    rows: list[dict[str, Any]] = field(default_factory=list)  # a damaged one is empty
    status: Status = "unknown"  # as the tracker reports it
    delay: float = 0.0  # the seconds that a row may take to arrive


def check_row_count(count: int, source: object) -> None:
    if count > MAX_ROWS:
        raise InputError(f"{source}: holds more than the limit of {MAX_ROWS:,} rows. Export the metrics as CSV.")


def without_media(row: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out empty cells, and the tables, images and histograms, whose sizes would be taken for metrics."""
    media = {key for key, value in row.items() if isinstance(value, dict) and "_type" in value}
    return {key: value for key, value in row.items() if value is not None and key not in media}


def to_runs(history: History, path: Path, mapping: Mapping[str, str]) -> list[Run]:
    log = RawLog(path, config=dict(flatten_config(history.config)))
    for row in history.rows:
        if row:
            add_history_row(log, row)
        else:
            log.mark_lost()
    if log.lost_rows:
        log.notes.append(f"Skipped {counted(len(log.lost_rows), 'row')} that could not be read.")
    runs = [replace(run, name=f"{history.name} {run.name}".strip()) for run in normalize(log, mapping)]
    return [_add_times(run, history) if run.signals else run for run in runs]


def _add_times(run: Run, history: History) -> Run:
    """Add the run's activity and, unless the trainer logged it, the duration of its steps."""
    curve = run.signals.get("reward") or max(run.signals.values(), key=lambda signal: len(signal.steps))
    dated = [row for row in history.rows if isinstance(row.get(CLOCK), int | float)]
    rows = [row for row in dated if curve.key in row and isinstance(row.get(run.step_key), int | float)]
    clocks = {row[run.step_key]: row[CLOCK] for row in rows}  # a step that was trained again has its later time
    steps = np.array([step for step in curve.steps if step in clocks], dtype=np.int64)
    gaps = np.diff([float(clocks[step]) for step in steps])
    if "time/step" not in run.signals and (gaps > 0).any():
        pace = Signal(CLOCK, steps[1:][gaps > 0], (gaps / np.diff(steps))[gaps > 0], "seconds, with evaluation")
        run = replace(run, signals=run.signals | {"time/step": pace})

    longest = float(gaps[-RECENT_ROWS:].max(initial=0))
    pause = longest + history.delay if longest > 0 else None
    modified = float(dated[-1][CLOCK]) if dated else None
    silence = 0.0 if modified is None else max(0.0, time.time() - modified)
    planned = planned if isinstance(planned := run.settings.get("train.steps"), int) else None
    status = history.status
    if status == "unknown":
        status = _infer_status(history, curve, planned)
    if status == "running" and silence > max(UNTIMED_EVALUATION, silence_limit(pause)):
        status = "quiet"
    return replace(run, activity=Activity(status, planned, silence, pause, modified=modified))


def _infer_status(history: History, curve: Signal, planned: int | None) -> Status:
    """Judge by the rows alone, for a tracker that does not record how a run ended."""
    if any(key.endswith("train_runtime") for key in history.rows[-1]):  # the Hugging Face Trainer's closing row
        return "finished"
    if planned is None:
        return "unknown"
    interval = int(np.diff(curve.steps[-2:]).max(initial=1))
    return "finished" if curve.steps[-1] + interval - 1 + (curve.steps[0] == 0) >= planned else "running"
