"""The heartbeat of a training process, from which a reader tells a live run, a hung one and a dead one apart.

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

from pydantic import FiniteFloat

from whyrl.errors import InputError
from whyrl.runs.folder import FORMAT_VERSION, RunFolder, read_document, validate

INTERVAL = 2.0  # seconds between beats
TIMEOUT = 120.0  # seconds without a beat; it allows for NFS's attribute cache and for clocks that differ a little
STACK_DEPTH = 4

LOCK, DRAFT = ".heartbeat.lock", ".heartbeat.new"
FILES = ("heartbeat.json", LOCK, DRAFT)  # everything that a heartbeat puts in the run folder

_locks: set[int] = set()  # the descriptors that this process holds


@dataclass(frozen=True)
class Beat:
    """The content of `heartbeat.json`. Times are Unix seconds on the trainer's clock."""

    host: str
    pid: int
    started: FiniteFloat
    time: FiniteFloat
    progressed: FiniteFloat  # when the run last logged a step; `started` until it has
    longest_pause: FiniteFloat = 0.0  # the most seconds between two steps, with their evaluation and saving
    holds_lock: bool = False  # false on a file system that has no locks
    exited: bool = False  # the process left in an orderly way, whether or not the run was complete
    stack: list[str] = field(default_factory=list)  # where the training thread was, innermost call last


class Heartbeat:
    """Keeps the heartbeat of a run folder. Enter it from the training thread, while holding the folder's lock."""

    def __init__(self, folder: RunFolder, interval: float = INTERVAL) -> None:
        self.folder, self.interval = folder, interval
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._keep_beating, name="whyrl-heartbeat", daemon=True)

    def __enter__(self) -> Self:
        import fcntl

        now, earlier = time.time(), read_heartbeat(self.folder)
        self._trainer, self._sizes = threading.get_ident(), self._log_sizes()
        self._lock = os.open(self.folder.path / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        _locks.add(self._lock)
        self._beat = Beat(socket.gethostname(), os.getpid(), now, now, now, earlier.longest_pause if earlier else 0.0)
        with suppress(OSError):
            fcntl.flock(self._lock, fcntl.LOCK_EX)  # this waits only for the probe of a reader
            self._beat = replace(self._beat, holds_lock=True)
        self._write()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._lock not in _locks:  # a forked worker is unwinding the stack that it inherited
            return
        self._stop.set()
        self._thread.join()
        self._beat = replace(self._beat, time=time.time(), exited=True, stack=[])
        self._write()
        with suppress(OSError):
            (self.folder.path / LOCK).unlink()
        _locks.remove(self._lock)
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
        frame = sys._current_frames().get(self._trainer)
        calls = list(traceback.walk_stack(frame))[:STACK_DEPTH] if frame else []
        return [f"{Path(at.f_code.co_filename).name}:{line} in {at.f_code.co_name}" for at, line in reversed(calls)]

    def _write(self) -> None:
        """A beat that cannot be written must not end the run. The draft's name is one that a rollback leaves alone."""
        draft = self.folder.path / DRAFT
        with suppress(OSError):
            content = {"format_version": FORMAT_VERSION, **asdict(self._beat)}
            draft.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
            draft.replace(self.folder.heartbeat)


def read_heartbeat(folder: RunFolder) -> Beat | None:
    """Return the last beat, or None if the folder has none that can be read."""
    try:
        return validate(folder.heartbeat, read_document(folder.heartbeat), Beat)
    except InputError:
        return None


def is_alive(folder: RunFolder, beat: Beat, now: float) -> bool:
    """Whether the process that wrote `beat` is still training in this very folder, and not in its original."""
    if beat.exited:
        return False
    if is_locked(folder.path / LOCK):
        return True
    if beat.holds_lock and beat.host == socket.gethostname():
        return False
    return now - beat.time <= TIMEOUT


def is_locked(path: Path) -> bool:
    """Whether any process holds a lock on the file or folder."""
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
    """A forked worker can outlive the trainer, and must not keep the run looking alive."""
    while _locks:
        os.close(_locks.pop())


if os.name == "posix":
    os.register_at_fork(after_in_child=_drop_locks)
