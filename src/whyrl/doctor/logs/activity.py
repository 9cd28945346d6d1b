"""From the files of another trainer's run: its planned steps, whether it is still going, and its checkpoints.

The checkpoints that lie beside a trainer's log.
"""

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

from whyrl.doctor.logs.folder import FileRun, run_root
from whyrl.doctor.logs.source import load
from whyrl.errors import InputError
from whyrl.runs import Run
from whyrl.runs.activity import UNTIMED_EVALUATION, Activity, Status, silence_limit

CHECKPOINT = re.compile(r"(?:checkpoint|global_step|ckpt|step|iter|_last_good_step)[-_]?(\d{1,12})")
WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".distcp")
NOT_WEIGHTS = ("training_args", "rng_state", "scheduler", "optim", "data.", "extra_state")

TAIL_BYTES = 2**20
RECENT_ROWS = 200
TIME_ZONES = 27 * 3600  # seconds by which two local times can differ
STATE_FILE = "trainer_state.json"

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
CLOCK = re.compile(
    r"(?:clock|time|timestamp|\bts)\"?[:=] ?(1\d{9}(?:\.\d+)?)(?!\d)|(\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d)",
)
EVENT_TIME = re.compile(rb"(?s)\0{6}.{4}\x09(.{7}\x41)")  # the end of a length, its checksum, and a Unix time


def checkpoints_in(folder: Path) -> dict[int, Path]:
    """Return by step the checkpoints in a trainer's output folder that still hold weights."""
    paths = sorted([*folder.glob("*"), *folder.glob("checkpoints/*")], reverse=True)
    return {int(match[1]): path for path in paths if (match := CHECKPOINT.fullmatch(path.name)) and holds_weights(path)}


def holds_weights(checkpoint: Path) -> bool:
    """People delete the weights of a checkpoint to make room, or copy only its log."""
    with suppress(OSError):  # a trainer deletes old checkpoints while we look
        return any(path.suffix in WEIGHTS and not path.name.startswith(NOT_WEIGHTS) for path in checkpoint.rglob("*"))
    return False


def with_activity(runs: Sequence[Run], merged: Sequence[FileRun], found: Sequence[FileRun]) -> list[Run]:
    """Add to each run what its files show. `merged` has an entry for each run, and `found` one for each file read."""
    at_home, logs_at_home = defaultdict(list), defaultdict(list)
    for entry in merged:
        at_home[run_root(entry.path)].append(entry)
    logs = [entry for entry in found if entry.run.signals or entry.run.crash]
    for entry in logs:
        logs_at_home[run_root(entry.path)].append(entry)
    described = []
    for run, entry in zip(runs, merged, strict=True):
        is_alone = len(at_home[run_root(entry.path)]) == 1
        own = logs if len(merged) == 1 else logs_at_home[run_root(entry.path)] if is_alone else [entry]
        files = [path for path in dict.fromkeys(each.path for each in own) if path.is_file()]
        with suppress(InputError, OSError):  # a trainer deletes old checkpoints while we look
            tops = sorted(set(map(run_root, files))) if is_alone else []
            saved = {step: path for top in tops for step, path in checkpoints_in(top).items()}
            run = replace(run, checkpoints=saved or None)
            if files and run.signals:
                run = replace(run, activity=_activity(run, files, time.time()))
        described.append(run)
    return described


def _activity(run: Run, files: list[Path], now: float) -> Activity:
    newest = sorted(files, key=lambda path: path.stat().st_mtime)[-4:]
    ends = [load(path).data[-TAIL_BYTES:] for path in newest]
    tails = [end.replace(b"\0", b"").decode(errors="replace") for end in ends]
    curve = run.signals.get("reward") or max(run.signals.values(), key=lambda signal: len(signal.steps))
    last, interval = run.last_step or 0, int(np.median(np.diff(curve.steps))) if len(curve.steps) > 1 else 1
    planned, reached, pace = _plan(run, tails, last, interval)
    # A log that counts from 0 ends one short of its plan, and one that skips steps may end short by less than a skip.
    is_done = planned is not None and max(reached, last + interval - 1 + (curve.steps[0] == 0)) >= planned
    pause = _longest_pause(run, newest, tails, curve.key, interval, pace) or _longest_gap(ends[-1])
    modified = newest[-1].stat().st_mtime
    # A copy has a new modification time, but the dates in its rows still show when it stopped.
    dated = max((clock for tail in tails for clock in _clocks(tail, curve.key)[-1:]), default=now)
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
    return Activity(status, planned, silence, pause, modified=modified)


def _plan(run: Run, tails: list[str], last: int, interval: int) -> tuple[int | None, int, float]:
    """Return the planned steps, the step that a progress bar or counter has reached, and its seconds for a step."""
    latest = {total: (position, pace) for tail in tails for position, total, pace in _counters(tail)}
    stated = run.settings.get("train.steps") if run.step_key else None
    if stated not in latest:
        # Evaluations and downloads draw bars too. That of the training stands nearest to the last logged step.
        near = [total for total, (position, _) in latest.items() if last - 1 <= position <= 2 * (last + interval)]
        stated = min(near, key=lambda total: (abs(latest[total][0] - last), -total), default=stated)
    if not isinstance(stated, int) or last > stated + interval:  # `max_steps` may also mean an agent's turns
        return None, last, 0.0
    return stated, *latest.get(stated, (last, 0.0))


def _counters(tail: str) -> Iterator[tuple[int, int, float]]:
    """Yield the position, the total and the seconds for a step of each `36/100`, in order."""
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
    """Whether the marker is there with no training after it. A log may hold SFT first, or a run and its restart."""
    ends = [match.end() for match in marker.finditer(tail)]
    return bool(ends) and sum(key in line for line in tail[ends[-1] :].splitlines()[1:]) < 2


def _is_superseded(path: Path) -> bool:
    """Whether this is the log inside a checkpoint, and the run has since saved a later one or its final model."""
    if not (path.name == STATE_FILE and (own := CHECKPOINT.fullmatch(path.absolute().parent.name))):
        return False
    top = path.absolute().parent.parent
    later = any((match := CHECKPOINT.fullmatch(each.name)) and int(match[1]) > int(own[1]) for each in top.iterdir())
    return later or any(each.stat().st_mtime >= path.stat().st_mtime for each in top.glob("*.safetensors"))


def _longest_pause(run: Run, files: list[Path], tails: list[str], key: str, interval: int, pace: float) -> float | None:
    """Return the most seconds that normally pass between two writes of the log, if anything shows it."""
    if times := run.signals.get("time/step"):
        recent = times.values[-RECENT_ROWS:]
        pace = max(pace, float(recent[np.isfinite(recent)].max(initial=0)))
    if all(path.name == STATE_FILE for path in files):  # it is written only with a checkpoint
        interval = max(interval, run.settings.get("train.checkpoint_every") or run.last_step or 0)
        if not pace and len(states := list(run_root(files[-1]).glob(f"checkpoint-*/{STATE_FILE}"))) > 1:
            return float(np.diff(sorted(path.stat().st_mtime for path in states)).max()) or None
    gaps = [float(np.diff(clocks).max()) for tail in tails if len(clocks := _clocks(tail, key)) > 2]
    besides = max((float(match[1]) for tail in tails for match in DURATION.finditer(tail)), default=0.0)
    pause = max([pace * interval, *gaps])
    return pause + besides if pause > 0 else None


def _longest_gap(events: bytes) -> float | None:
    """Return the most seconds between two events of a TensorBoard file."""
    times = np.unique([round(struct.unpack("<d", time)[0]) for time in EVENT_TIME.findall(events)])
    return float(np.diff(times).max()) if len(times) > 2 else None


def _clocks(tail: str, key: str) -> list[float]:
    """Return the times that the latest rows carry. Their time zone is unknown."""
    clocks = []
    for line in [line for line in tail.splitlines() if key in line][-RECENT_ROWS:]:
        if match := CLOCK.search(line):
            with suppress(ValueError, OverflowError):
                clocks.append(float(match[1]) if match[1] else datetime.fromisoformat(match[2]).timestamp())
    return clocks
