"""The library runs in a process of its own, with a fixed hash seed, since some tasks iterate over sets of strings."""

import atexit
import json
import os
import select
import shlex
import subprocess
import sys
import threading
from functools import cache
from pathlib import Path
from typing import Any

from whyrl.envs.environment import Unscored
from whyrl.envs.sandbox.session import Sandbox
from whyrl.errors import require

SCRIPT = Path(__file__).with_name("worker_main.py")
TIMEOUT = 300.0  # The library has this many seconds to load, or to generate one problem.
SANDBOX_SECONDS = 365 * 86_400.0
MAX_REPLY = 2**24
VARIABLES = {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MPLBACKEND": "Agg"}


class LibraryFault(Exception):
    """The library raised an error."""


class WorkerLost(LibraryFault):
    """The library's process ended, or stopped answering. The next call starts another."""


class HostProcess:
    """This process has the part of `Sandbox`'s interface that a worker uses."""

    def __init__(self) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", str(SCRIPT)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | VARIABLES,
            start_new_session=True,  # Ctrl-C is for the trainer. The process ends when its input does.
        )

    def exchange_line(self, line: bytes, max_size: int) -> bytes:
        assert self.process.stdin and self.process.stdout
        try:
            self.process.stdin.write(line)
            self.process.stdin.flush()
        except OSError:
            return b""
        is_ready = select.select([self.process.stdout], [], [], TIMEOUT)[0]
        return self.process.stdout.readline(max_size) if is_ready else b""

    def close(self) -> None:
        self.process.kill()
        self.process.communicate()


def start_in_sandbox() -> Sandbox:
    sandbox = Sandbox()
    variables = " ".join(f"{name}={value}" for name, value in VARIABLES.items())
    python = shlex.join([sys.executable, "-c", SCRIPT.read_text(encoding="utf-8")])
    sandbox.attach(f"{variables} exec {python}", SANDBOX_SECONDS)
    return sandbox


class Worker:
    def __init__(self, is_sandboxed: bool) -> None:
        self.is_sandboxed, self.lock = is_sandboxed, threading.RLock()
        self.process: HostProcess | Sandbox | None = None
        atexit.register(self.close)

    def call(self, function: str, *arguments: Any) -> Any:
        """Call a function of `worker_main.py`, and return its result."""
        with self.lock:
            try:
                self.process = self.process or (start_in_sandbox() if self.is_sandboxed else HostProcess())
                reply = json.loads(
                    self.process.exchange_line(json.dumps([function, arguments]).encode() + b"\n", MAX_REPLY)
                )
            except Unscored as error:
                raise LibraryFault(str(error)) from None
            except BaseException as error:  # After Ctrl-C, this reply would be taken for the next one.
                self.close()
                if isinstance(error, ValueError):
                    raise WorkerLost("its process ended, or stopped answering") from None
                raise
        if "error" in reply:
            raise LibraryFault(reply["error"])
        return reply["result"]

    def close(self) -> None:
        process, self.process = self.process, None
        if process:
            process.close()


def worker(is_sandboxed: bool = False) -> Worker:
    require("reasoning-gym", "reasoning_gym")
    return _worker_of(os.getpid(), is_sandboxed)


@cache
def _worker_of(pid: int, is_sandboxed: bool) -> Worker:
    """Return this process's worker. A forked process must not share its parent's."""
    return Worker(is_sandboxed)
