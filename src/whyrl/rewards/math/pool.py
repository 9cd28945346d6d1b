"""Worker processes do the symbolic work, so that a deadline and a memory limit hold whatever the model wrote.

Signals reach only the main thread, and nothing interrupts a large multiplication, so the only deadline that always
holds is to kill a process. `subprocess` starts them: `multiprocessing` would rerun the user's script, and refuses to
work in a daemon.
"""

import atexit
import json
import os
import subprocess
import sys
import threading
from multiprocessing.connection import Pipe

MAX_WORKERS = min(8, os.cpu_count() or 1)
START_SECONDS = 120.0

_BOOT = (
    "import sys; sys.path += sys.argv[2:]; from whyrl.rewards.math.worker_main import serve; serve(int(sys.argv[1]))"
)


class GraderUnavailable(Exception):
    """No worker would start. That is no fault of the completion."""


class MathWorker:
    def __init__(self) -> None:
        try:
            self.connection, child_end = Pipe()
            with child_end:
                self.process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _BOOT, str(child_end.fileno()), *filter(None, sys.path)],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[child_end.fileno()],
                    start_new_session=True,  # Ctrl-C does not reach it outside the terminal's process group.
                )
        except OSError as error:
            raise GraderUnavailable(f"its process did not start: {error}") from error
        self._ready = False

    def ask(self, request: list[str], timeout: float) -> bool:
        """Return the verdict. Raise TimeoutError at the deadline, and EOFError or an OSError if the worker dies."""
        if not self._ready:
            self._wait_for_start()
        self.connection.send_bytes(json.dumps([timeout, *request]).encode())
        return self._receive(timeout) == b"true"

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self.connection.close()

    def _wait_for_start(self) -> None:
        try:
            greeting = self._receive(START_SECONDS).decode()
        except (EOFError, OSError) as error:
            raise GraderUnavailable("its process died or hung while starting") from error
        if greeting != "ready":
            raise GraderUnavailable(greeting)
        self._ready = True

    def _receive(self, timeout: float) -> bytes:
        if not self.connection.poll(timeout):
            raise TimeoutError
        return self.connection.recv_bytes()


class MathWorkerPool:
    """The pool starts workers on demand. Starting one, or waiting for a free one, does not count as grading time."""

    def __init__(self) -> None:
        self._slots = threading.BoundedSemaphore(MAX_WORKERS)
        self._idle: list[MathWorker] = []
        self.workers: set[MathWorker] = set()

    def ask(self, request: list[str], timeout: float) -> bool:
        """Return a worker's verdict, or False if the request exceeds `timeout` or crashes the worker."""
        with self._slots:
            # A worker may have been killed from outside. Only if a new one dies too is the request to blame.
            for fresh in (False, True):
                try:
                    return self._ask_one(request, timeout, fresh)
                except TimeoutError:
                    break
                except (EOFError, OSError):
                    continue
        return False

    def close(self) -> None:
        for worker in list(self.workers):
            worker.process.kill()
            worker.process.wait()

    def reset_after_fork(self) -> None:
        """Forget the workers and the locks, which belong to the parent process."""
        for worker in self.workers:
            worker.connection.close()
            worker.process.poll()  # This shows that it is not our child, which avoids a ResourceWarning.
        MathWorkerPool.__init__(self)

    def _ask_one(self, request: list[str], timeout: float, fresh: bool) -> bool:
        try:
            worker = MathWorker() if fresh else self._idle.pop()
        except IndexError:
            worker = MathWorker()
        self.workers.add(worker)
        try:
            verdict = worker.ask(request, timeout)
        except BaseException:  # After Ctrl-C too, a late reply would be taken for the next request's.
            self.workers.discard(worker)
            worker.stop()
            raise
        self._idle.append(worker)
        return verdict


POOL = MathWorkerPool()
atexit.register(POOL.close)
os.register_at_fork(after_in_child=POOL.reset_after_fork)
