"""Infer from another trainer's files how many steps it planned, whether it is still going, and what it has saved."""

import re
import struct
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import numpy as np

from whyrl.doctor.logs.discovery import CHECKPOINT, STATE_FILE, find_checkpoints, run_root
from whyrl.doctor.logs.merge import FileRun
from whyrl.doctor.logs.rotation import find_parts
from whyrl.doctor.logs.source import load_source
from whyrl.errors import InputError
from whyrl.runs import Run
from whyrl.runs.run import UNTIMED_EVALUATION, Activity, Status, silence_limit

TAIL_BYTES = 2**20
RECENT_ROWS = 200
TIME_ZONES = 27 * 3600  # seconds by which two local times can differ

BAR = re.compile(r"%\|[^|\n]{0,300}\| *(\d{1,12})/(\d{1,12}) \[(?:((?:\d{1,6}:){1,2}\d\d)<)?")
NOT_TRAINING = re.compile(r"(?!.*(?:train|step|grpo|ppo))(?=.*[a-z]{3}).*: *\d+$|.*(?:epoch|eval|valid)", re.IGNORECASE)
COUNTER = re.compile(
    r"(?:step|iter|iteration|update)s?[\"':= \[]{1,4}(\d{1,12}) ?(?:/|of) ?(\d{1,12})|"
    r"<progress value='(\d{1,12})' max='(\d{1,12})'",
    re.IGNORECASE,
)
END = re.compile(
    r"train_runtime(?![\"']?: ?(?:NaN|null)|[\"']?[,;\t\r\n])|\"should_training_stop\": true|Final validation metrics|"
    r"[Tt]raining (?:is |has )?(?:[Cc]omplete|[Ff]inished|[Dd]one)|[Ff]inished [Tt]raining|"
    r"TRAINING (?:COMPLETE|FINISHED)"
)
INTERRUPT = re.compile(r"KeyboardInterrupt|CANCELLED AT|SIGTERM|SIGHUP|got signal: \d|^Terminated\r?$", re.MULTILINE)
DURATION = re.compile(
    r"(?:eval\w{0,40}[_/]runtime|timing_s/(?:testing|save_checkpoint))[\"': =]{1,4}(\d{1,7}(?:\.\d+)?)"
)
ROW_TIME = re.compile(
    r"(?:clock|time|timestamp|\bts)\"?[:=] ?(1\d{9}(?:\.\d+)?)(?!\d)|(\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d)",
)
EVENT_TIME = re.compile(rb"(?s)\0{6}.{4}\x09(.{7}\x41)")  # the end of a length, its checksum, and a Unix time


def add_activity(runs: Sequence[Run], merged: Sequence[FileRun], file_runs: Sequence[FileRun]) -> list[Run]:
    """Add status and checkpoints to each run. `merged` has one entry per run, and `file_runs` one per file."""
    runs_by_root, logs_by_root = defaultdict(list), defaultdict(list)
    for entry in merged:
        runs_by_root[run_root(entry.path)].append(entry)
    logs = [entry for entry in file_runs if entry.run.signals or entry.run.crash]
    for entry in logs:
        logs_by_root[run_root(entry.path)].append(entry)
    described = []
    for run, entry in zip(runs, merged, strict=True):
        is_alone = len(runs_by_root[run_root(entry.path)]) == 1
        own = logs if len(merged) == 1 else logs_by_root[run_root(entry.path)] if is_alone else [entry]
        paths = dict.fromkeys(each.path for each in own)
        files = [part for path in paths for part in ([path] if path.is_file() else find_parts(path)) if part.is_file()]
        with suppress(InputError, OSError):  # a trainer deletes old checkpoints while we look
            roots = sorted(set(map(run_root, files))) if is_alone else []
            saved = {step: path for root in roots for step, path in find_checkpoints(root).items()}
            run = replace(run, checkpoints=saved or None)
            if files and run.signals:
                run = replace(run, activity=_infer_activity(run, files, time.time()))
        described.append(run)
    return described


def _infer_activity(run: Run, files: list[Path], now: float) -> Activity:
    newest = sorted(files, key=lambda path: path.stat().st_mtime)[-4:]
    ends = [load_source(path).data[-TAIL_BYTES:] for path in newest]
    tails = [end.replace(b"\0", b"").decode(errors="replace") for end in ends]
    curve = run.signals.get("reward") or max(run.signals.values(), key=lambda signal: len(signal.steps))
    last, interval = run.last_step or 0, int(np.median(np.diff(curve.steps))) if len(curve.steps) > 1 else 1
    planned, reached, step_time = _infer_plan(run, tails, last, interval)
    # A log that counts from 0 ends one short of its plan, and one that skips steps may end short by less than a skip.
    is_done = planned is not None and max(reached, last + interval - 1 + (curve.steps[0] == 0)) >= planned
    pause = _longest_pause(run, newest, tails, curve.key, interval, step_time) or _longest_event_gap(ends[-1])
    modified = newest[-1].stat().st_mtime
    # A copy has a new modification time, but the dates in its rows still show when it stopped.
    dated = max((row_time for tail in tails for row_time in _row_times(tail, curve.key)[-1:]), default=now)
    silence = max(0.0, now - modified, now - dated if now - dated > TIME_ZONES else 0.0)
    status: Status
    if is_done or any(_ends_with(END, tail, curve.key) for tail in tails):
        status = "finished"
    elif run.crash:
        status = "crashed"
    elif planned is None or _is_superseded(newest[-1]):
        status = "unknown"
    elif _ends_with(INTERRUPT, tails[-1], curve.key):
        status = "interrupted"
    else:
        status = "quiet" if silence > max(UNTIMED_EVALUATION, silence_limit(pause)) else "running"
    gaps = [gap for tail in tails for gap in np.diff(_row_times(tail, curve.key)) if gap > 0]
    step_seconds = step_time or (float(np.median(gaps)) / interval if len(gaps) > 2 else None)
    return Activity(status, planned, silence, pause, modified=modified, step_seconds=step_seconds)


def _infer_plan(run: Run, tails: list[str], last: int, interval: int) -> tuple[int | None, int, float]:
    """Return the planned steps, the step that a progress bar or counter has reached, and its seconds per step."""
    latest = {total: (position, seconds) for tail in tails for position, total, seconds in _find_counters(tail)}
    stated = run.settings.get("train.steps") if run.step_key else None
    if stated not in latest:
        # Evaluations and downloads draw bars too. The training bar is the one nearest to the last logged step.
        near = [total for total, (position, _) in latest.items() if last - 1 <= position <= 2 * (last + interval)]
        stated = min(near, key=lambda total: (abs(latest[total][0] - last), -total), default=stated)
    if not isinstance(stated, int) or last > stated + interval:  # `max_steps` may also mean an agent's turns
        return None, last, 0.0
    return stated, *latest.get(stated, (last, 0.0))


def _find_counters(tail: str) -> Iterator[tuple[int, int, float]]:
    """Yield the position, the total and the seconds per step of each counter such as `36/100`, in order."""
    for line in re.split("[\r\n]", tail):
        for match in COUNTER.finditer(line) if "/" in line or " of " in line or "<progress" in line else ():
            yield int(match[1] or match[3]), int(match[2] or match[4]), 0.0
        end = 0
        for bar in BAR.finditer(line):
            label, end = line[max(end, bar.start() - 80) : bar.start()].rpartition("]")[2], bar.end()
            if not NOT_TRAINING.match(label):
                elapsed = sum(int(part) * 60**place for place, part in enumerate((bar[3] or "0").split(":")[::-1]))
                yield int(bar[1]), int(bar[2]), elapsed / max(int(bar[1]), 1)


def _ends_with(marker: re.Pattern[str], tail: str, key: str) -> bool:
    """Return whether no training follows the marker. A log may hold SFT first, or a run and its restart."""
    ends = [match.end() for match in marker.finditer(tail)]
    return bool(ends) and sum(key in line for line in tail[ends[-1] :].splitlines()[1:]) < 2


def _is_superseded(path: Path) -> bool:
    """Return whether this is the log inside a checkpoint, and the run has since saved a later one or its model."""
    if not (path.name == STATE_FILE and (own := CHECKPOINT.fullmatch(path.absolute().parent.name))):
        return False
    root = path.absolute().parent.parent
    later = any((match := CHECKPOINT.fullmatch(each.name)) and int(match[1]) > int(own[1]) for each in root.iterdir())
    return later or any(each.stat().st_mtime >= path.stat().st_mtime for each in root.glob("*.safetensors"))


def _longest_pause(
    run: Run, files: list[Path], tails: list[str], key: str, interval: int, step_time: float
) -> float | None:
    """Return the most seconds that normally pass between two writes of the log, if anything shows it."""
    if times := run.signals.get("time/step"):
        recent = times.values[-RECENT_ROWS:]
        step_time = max(step_time, float(recent[np.isfinite(recent)].max(initial=0)))
    if all(path.name == STATE_FILE for path in files):  # it is written only with a checkpoint
        interval = max(interval, run.settings.get("train.checkpoint_every") or run.last_step or 0)
        if not step_time and len(states := list(run_root(files[-1]).glob(f"checkpoint-*/{STATE_FILE}"))) > 1:
            return float(np.diff(sorted(path.stat().st_mtime for path in states)).max()) or None
    gaps = [float(np.diff(row_times).max()) for tail in tails if len(row_times := _row_times(tail, key)) > 2]
    eval_seconds = max((float(match[1]) for tail in tails for match in DURATION.finditer(tail)), default=0.0)
    pause = max([step_time * interval, *gaps])
    return pause + eval_seconds if pause > 0 else None


def _longest_event_gap(events: bytes) -> float | None:
    """Return the most seconds between two events of a TensorBoard file."""
    times = np.unique([round(struct.unpack("<d", time)[0]) for time in EVENT_TIME.findall(events)])
    return float(np.diff(times).max()) if len(times) > 2 else None


def _row_times(tail: str, key: str) -> list[float]:
    """Return the times that the latest rows carry. Their time zone is unknown."""
    row_times = []
    for line in [line for line in tail.splitlines() if key in line][-RECENT_ROWS:]:
        if match := ROW_TIME.search(line):
            with suppress(ValueError, OverflowError):
                row_times.append(float(match[1]) if match[1] else datetime.fromisoformat(match[2]).timestamp())
    return row_times
