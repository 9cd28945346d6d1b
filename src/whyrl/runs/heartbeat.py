"""A training process keeps a heartbeat, from which a reader tells a live run, a hung one and a dead one apart.

A thread rewrites `heartbeat.json` every few seconds, and the process holds a lock that the kernel frees when it dies.
The lock answers at once wherever it is visible, and the age of the last beat answers on other machines. Every time is
stored inside the file, because copying a folder changes its modification times.
"""

import json
import os
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import FiniteFloat

from whyrl.errors import InputError
from whyrl.runs.folder import FORMAT_VERSION, RunFolder, read_document, validate
from whyrl.runs.records import read_result
from whyrl.runs.run import DEFAULT_SILENCE, Activity, Run, Status, silence_limit

INTERVAL = 2.0  # seconds between beats
TIMEOUT = 120.0  # seconds without a beat; it allows for NFS's attribute cache and for clocks that differ a little
STACK_DEPTH = 4

LOCK_FILE, TEMP_FILE = ".heartbeat.lock", ".heartbeat.new"
FILES = ("heartbeat.json", LOCK_FILE, TEMP_FILE)  # everything that a heartbeat puts in the run folder

_held_locks: set[int] = set()  # the descriptors that this process holds


@dataclass(frozen=True)
class Beat:
    """This is the content of `heartbeat.json`. Times are Unix seconds on the trainer's clock."""

    host: str
    pid: int
    started: FiniteFloat
    time: FiniteFloat
    progressed: FiniteFloat  # when the run last logged a step; `started` until it has
    longest_pause: FiniteFloat = 0.0  # the most seconds between two steps, with their evaluation and saving
    holds_lock: bool = False  # false on a file system that has no locks
    exited: bool = False  # the process exited cleanly, whether or not the run was complete
    stack: list[str] = field(default_factory=list)  # where the training thread was, innermost call last


class Heartbeat:
    """This context keeps a run's heartbeat. Enter it from the training thread, while holding the folder's lock."""

    def __init__(self, folder: RunFolder, interval: float = INTERVAL) -> None:
        self.folder, self.interval = folder, interval
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._keep_beating, name="whyrl-heartbeat", daemon=True)

    def __enter__(self) -> Self:
        import fcntl

        now, earlier = time.time(), read_heartbeat(self.folder)
        self._training_thread, self._sizes = threading.get_ident(), self._log_sizes()
        self._lock = os.open(self.folder.path / LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o666)
        _held_locks.add(self._lock)
        self._beat = Beat(socket.gethostname(), os.getpid(), now, now, now, earlier.longest_pause if earlier else 0.0)
        with suppress(OSError):
            fcntl.flock(self._lock, fcntl.LOCK_EX)  # this waits only for the probe of a reader
            self._beat = replace(self._beat, holds_lock=True)
        self._write()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._lock not in _held_locks:  # a forked worker is unwinding the stack that it inherited
            return
        self._stop.set()
        self._thread.join()
        self._beat = replace(self._beat, time=time.time(), exited=True, stack=[])
        self._write()
        with suppress(OSError):
            (self.folder.path / LOCK_FILE).unlink()
        _held_locks.remove(self._lock)
        os.close(self._lock)

    def beat(self, now: float) -> None:
        """Record that the process is alive at `now`, and whether the run has logged a step since the last beat."""
        self._beat = replace(self._beat, time=now, stack=self._stack())
        if (sizes := self._log_sizes()) != self._sizes:
            pause = max(self._beat.longest_pause, now - self._beat.progressed)
            self._sizes, self._beat = sizes, replace(self._beat, progressed=now, longest_pause=pause)
        self._write()

    def _keep_beating(self) -> None:
        while not self._stop.wait(self.interval):
            self.beat(time.time())

    def _log_sizes(self) -> dict[Path, int]:
        sizes = dict.fromkeys((self.folder.metrics, self.folder.warm_start), 0)
        for path in sizes:
            with suppress(OSError):
                sizes[path] = path.stat().st_size
        return sizes

    def _stack(self) -> list[str]:
        frame = sys._current_frames().get(self._training_thread)
        calls = list(traceback.walk_stack(frame))[:STACK_DEPTH] if frame else []
        return [f"{Path(at.f_code.co_filename).name}:{line} in {at.f_code.co_name}" for at, line in reversed(calls)]

    def _write(self) -> None:
        """Write the beat, by way of a file name that a rollback leaves alone. A failure must not end the run."""
        temp = self.folder.path / TEMP_FILE
        with suppress(OSError):
            content = {"format_version": FORMAT_VERSION, **asdict(self._beat)}
            temp.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
            temp.replace(self.folder.heartbeat)


def activity_of(run: Run, folder: RunFolder, now: float) -> Activity:
    """Return the activity at `now` of `run`, which was read from `folder`. `--watch` calls this every second."""
    beat = read_heartbeat(folder)
    planned = run.settings.get("train.steps")
    planned = planned if isinstance(planned, int) else None
    alive = is_alive(folder, beat, now) if beat else _is_locked(folder.path)
    if beat and not alive and (again := read_heartbeat(folder)) and again != beat:  # it exited or started meanwhile
        beat, alive = again, is_alive(folder, again, now)
    pause, silence = _longest_pause(run, beat), _seconds_since_last_step(folder, beat, now)
    if status := _final_status(run, folder, beat, planned, alive=alive):
        return Activity(status, planned, silence, pause)
    limit = silence_limit(pause)
    is_starting = beat is None or beat.progressed == beat.started or not run.last_step
    is_saving = any(folder.path.glob("checkpoints/.*.tmp")) or _has_reached(run, planned)
    if is_starting or is_saving:  # the steps so far do not show how long this takes
        limit = max(limit, DEFAULT_SILENCE)
    if silence <= limit:
        return Activity("running", planned, silence, pause)
    # A call that holds the GIL stops the beats too, and the last stack is then from before the hang.
    stack = beat.stack if beat and beat.time - beat.progressed > limit / 2 + INTERVAL else []
    return Activity("hung", planned, silence, pause, stack)


def _final_status(run: Run, folder: RunFolder, beat: Beat | None, planned: int | None, *, alive: bool) -> Status | None:
    """Return how the run ended, or None if it has not. A process writes its report after its run has ended."""
    if _is_complete(run, folder, beat, planned, alive=alive):
        return "finished"
    with suppress(OSError):  # a resumed run deletes the earlier crash.txt only once it has loaded its weights
        if run.crash and not (alive and beat and folder.crash.stat().st_mtime < beat.started - INTERVAL):
            return "crashed"
    if run.interventions and run.interventions[-1].action == "stop":
        return "stopped"
    if alive:
        return None
    if planned is None and (beat is None or beat.exited):
        return "unknown"
    return "interrupted" if beat and beat.exited else "killed"


def _has_reached(run: Run, planned: int | None) -> bool:
    return planned is not None and (run.last_step or 0) >= planned


def _is_complete(run: Run, folder: RunFolder, beat: Beat | None, planned: int | None, *, alive: bool) -> bool:
    """Return whether the last step was trained and exported. The user may since have moved the weights away."""
    exited = bool(beat and beat.exited)
    # A run that ended while it was being read has more steps than `run` shows.
    is_trained = _has_reached(run, planned)
    with suppress(InputError):
        if planned is not None and (result := read_result(folder)):
            is_trained = result.step >= planned and (is_trained or exited)
            if is_trained and exited and not run.crash:
                return True
    if not is_trained or folder.model.is_dir():  # `model/` is written last, and stays while a run is lengthened
        return is_trained
    has_ended = (folder.path / "report.html").exists() or not folder.steps("checkpoints")
    return has_ended and not (alive or beat or run.crash)


def _longest_pause(run: Run, beat: Beat | None) -> float | None:
    times = run.signals["time/step"].values if "time/step" in run.signals else np.zeros(0)
    slowest = float(times[np.isfinite(times)].max(initial=0))
    return max(slowest, beat.longest_pause if beat else 0.0) or None


def _seconds_since_last_step(folder: RunFolder, beat: Beat | None, now: float) -> float:
    """Return the seconds since the last step, on the trainer's clock as far as possible: ours may differ from it."""
    if beat is None:
        with suppress(OSError):
            return max(0.0, now - folder.metrics.stat().st_mtime)
        return 0.0
    age = max(0.0, now - beat.time)
    return beat.time - beat.progressed + (age if age > TIMEOUT or beat.host == socket.gethostname() else 0.0)


def read_heartbeat(folder: RunFolder) -> Beat | None:
    """Return the last beat, or None if the folder has none that can be read."""
    try:
        return validate(folder.heartbeat, read_document(folder.heartbeat), Beat)
    except InputError:
        return None


def is_alive(folder: RunFolder, beat: Beat, now: float) -> bool:
    """Return whether the process that wrote `beat` is still training in this folder, which may be only a copy."""
    if beat.exited:
        return False
    if _is_locked(folder.path / LOCK_FILE):
        return True
    if beat.holds_lock and beat.host == socket.gethostname():
        return False
    return now - beat.time <= TIMEOUT


def _is_locked(path: Path) -> bool:
    """Return whether any process holds a lock on the file or folder."""
    if os.name != "posix":  # logs are also read on Windows
        return False
    import fcntl

    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    finally:
        os.close(descriptor)
    return False


def _drop_locks() -> None:
    """Close the locks in a forked worker, which can outlive the trainer and must not keep the run looking alive."""
    while _held_locks:
        os.close(_held_locks.pop())


if os.name == "posix":
    os.register_at_fork(after_in_child=_drop_locks)
