"""A running sandbox, as the host sees it."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from whyrl.envs.environment import Unscored
from whyrl.envs.sandbox import bubblewrap, containers
from whyrl.envs.sandbox.backend import FOLDER, MB, Limits

SUPERVISOR = Path(__file__).with_name("supervisor.py").read_text(encoding="utf-8")
GRACE = 120.0  # seconds that a busy machine may take over and above a command's own
MAX_COMMAND = 100_000  # bytes. Linux passes no argument over 128 KiB
ENVIRONMENT = {
    "HOME": "/tmp/home",
    "LANG": "C.UTF-8",
    "TZ": "UTC",
    "PYTHONHASHSEED": "0",  # the same commands print the same, so a resumed run repeats itself
    "PYTHONDONTWRITEBYTECODE": "1",  # a cached file would hide an edit of the same size within the same second
    "OMP_NUM_THREADS": "1",  # or NumPy starts a thread a core, and each counts as a process
}


@dataclass(frozen=True)
class CommandResult:
    data: bytes  # standard output and error, in the order in which they were written
    status: int
    limit: Literal["time", "memory", "processes", "output", "disk"] | None = None  # the one at which it was stopped

    @property
    def output(self) -> str:
        return self.data.decode(errors="replace")

    def __str__(self) -> str:
        """For a model to read."""
        ending = (
            f"[stopped at the {self.limit} limit]" if self.limit else f"[exit {self.status}]" if self.status else ""
        )
        return "\n".join(filter(None, [self.output.rstrip("\n"), ending]))


class Sandbox:
    """An empty folder with a shell, cut off from the network and the user's files. Files last until it is closed.

    If the sandbox itself fails, that is `Unscored`. Whatever a command does, it has a `Result`.
    """

    def __init__(
        self,
        *,
        memory_mb: int = 2048,
        disk_mb: int = 1024,
        processes: int = 128,
        python: str = sys.executable,
        hide: str | Path | Iterable[str | Path] = (),
        image: str = "",
        engine: str = "docker",
    ) -> None:
        limits = Limits(memory_mb * MB, disk_mb * MB, processes)
        if min(memory_mb, disk_mb, processes) < 1:  # to a tmpfs, a size of 0 means no limit
            raise ValueError("A sandbox's limits must be 1 or more.")
        hidden = map(Path, [hide] if isinstance(hide, str | Path) else hide)
        launch = containers.launch(limits, engine, image) if image else bubblewrap.launch(limits, python, hidden)
        settings = vars(limits) | {
            "folder": FOLDER,
            "writable": [FOLDER, "/tmp", "/dev/shm"],
            "environment": ENVIRONMENT | launch.environment,
            "rlimits": {"RLIMIT_DATA": limits.memory, "RLIMIT_NOFILE": 1024, "RLIMIT_CORE": 0} | launch.rlimits,
        }
        self._removal, self._turn = launch.removal, threading.Lock()
        # Unlike a pipe, a socket can be shut while another thread waits on it.
        self._socket, theirs = socket.socketpair()
        self._replies = self._socket.makefile("rb")
        with theirs, tempfile.TemporaryFile() as errors:
            self._process = subprocess.Popen(
                [*launch.command, "-I", "-S", "-c", SUPERVISOR, json.dumps(settings)],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=errors,
                env=launch.host_environment,
                start_new_session=True,  # no terminal to type into
            )
            theirs.close()
            try:
                self._exchange(b"", 0, 0)
            except Unscored:
                errors.seek(0)
                said = errors.read().decode(errors="replace").strip()[-300:].rstrip(".")
                raise Unscored(f"The sandbox does not start: {said}. {launch.cure(said)}") from None

    def run(
        self, command: str, *, timeout: float = 60.0, stdin: str | bytes = b"", max_output: int = MB
    ) -> CommandResult:
        """Runs `command` in a new bash in the working folder. Whatever it leaves running is ended."""
        if "\0" in command or len(command.encode(errors="replace")) > MAX_COMMAND:
            return CommandResult(f"A command holds no NUL, and at most {MAX_COMMAND:,} bytes.".encode(), 126)
        given = stdin.encode(errors="replace") if isinstance(stdin, str) else stdin
        request = {"command": command.encode(errors="replace").decode(), "timeout": timeout, "max_output": max_output}
        with self._turn:
            line = json.dumps(request | {"size": len(given)}).encode() + b"\n"
            reply, data = self._exchange(line + given, timeout, max_output)
        return CommandResult(data, reply["status"], reply["limit"])

    def attach(self, command: str, timeout: float) -> None:
        """Starts a last command, with which `converse` then talks. The sandbox ends with it, or at any limit."""
        with self._turn:
            request = {"attach": True, "command": command, "timeout": timeout}
            self._exchange(json.dumps(request).encode() + b"\n", timeout, 0)

    def converse(self, line: bytes, max_size: int) -> bytes:
        """Sends a line to the attached command, and returns its next line. That is empty if it gives no whole line."""
        with self._turn, suppress(OSError, ValueError):
            self._socket.sendall(line)
            if (answer := self._replies.readline(max_size)).endswith(b"\n"):
                return answer
        return b""

    def _exchange(self, request: bytes, timeout: float, max_output: int) -> tuple[dict[str, Any], bytes]:
        try:
            self._socket.settimeout(timeout + GRACE)
            if request:
                self._socket.sendall(request)
            reply = json.loads(self._replies.readline(1000))
            if len(data := self._replies.read(min(reply["size"], max_output))) < reply["size"]:
                raise EOFError
        except (OSError, ValueError, EOFError):
            self.close()
            raise Unscored("The sandbox was closed, or has stopped answering.") from None
        except BaseException:  # after a Ctrl-C, the next reply would belong to this command
            self.close()
            raise
        return reply, data

    def close(self) -> None:
        """Ends every process and frees every file. Any thread may call it, at any time, and again."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        try:
            self._process.wait(10)
        except subprocess.TimeoutExpired:
            if self._removal:
                subprocess.run(self._removal, capture_output=True)
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._replies.close()
        self._socket.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
