"""This is the host's side of a running sandbox."""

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
from whyrl.envs.sandbox.backend import MB, WORK_DIR, SandboxLimits

SUPERVISOR = Path(__file__).with_name("supervisor.py").read_text(encoding="utf-8")
GRACE = 120.0  # A busy machine may take this many seconds beyond a command's timeout.
MAX_COMMAND = 100_000  # This is in bytes. Linux passes no argument over 128 KiB.
ENVIRONMENT = {
    "HOME": "/tmp/home",
    "LANG": "C.UTF-8",
    "TZ": "UTC",
    "PYTHONHASHSEED": "0",  # Commands print the same each time, so a resumed run repeats itself.
    "PYTHONDONTWRITEBYTECODE": "1",  # A cached file would hide an edit of the same size within the same second.
    "OMP_NUM_THREADS": "1",  # Otherwise NumPy starts a thread per core, and each counts as a process.
}


@dataclass(frozen=True)
class CommandResult:
    data: bytes  # Standard output and error are interleaved as they were written.
    status: int
    limit: Literal["time", "memory", "processes", "output", "disk"] | None = None  # This limit stopped it.

    @property
    def output(self) -> str:
        return self.data.decode(errors="replace")

    def __str__(self) -> str:
        """Format the result as the model sees it."""
        status = f"[exit {self.status}]" if self.status else ""
        ending = f"[stopped at the {self.limit} limit]" if self.limit else status
        return "\n".join(filter(None, [self.output.rstrip("\n"), ending]))


class Sandbox:
    """A sandbox is an empty folder with a shell, cut off from the network and the user's files.

    Files last until it is closed. If the sandbox itself fails, it raises `Unscored`. Whatever a command does, it gets a
    `CommandResult`.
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
        limits = SandboxLimits(memory_mb * MB, disk_mb * MB, processes)
        if min(memory_mb, disk_mb, processes) < 1:  # To a tmpfs, a size of 0 means no limit.
            raise ValueError("A sandbox's limits must be 1 or more.")
        hidden = map(Path, [hide] if isinstance(hide, str | Path) else hide)
        launch = containers.launch(limits, engine, image) if image else bubblewrap.launch(limits, python, hidden)
        settings = vars(limits) | {
            "folder": WORK_DIR,
            "writable": [WORK_DIR, "/tmp", "/dev/shm"],
            "environment": ENVIRONMENT | launch.environment,
            "rlimits": {"RLIMIT_DATA": limits.memory, "RLIMIT_NOFILE": 1024, "RLIMIT_CORE": 0} | launch.rlimits,
        }
        self._remove_command, self._lock = launch.remove_command, threading.Lock()
        # Unlike a pipe, a socket can be shut while another thread waits on it.
        self._socket, child_end = socket.socketpair()
        self._replies = self._socket.makefile("rb")
        with child_end, tempfile.TemporaryFile() as errors:
            self._process = subprocess.Popen(
                [*launch.command, "-I", "-S", "-c", SUPERVISOR, json.dumps(settings)],
                stdin=child_end.fileno(),
                stdout=child_end.fileno(),
                stderr=errors,
                env=launch.host_environment,
                start_new_session=True,  # It gets no terminal to type into.
            )
            child_end.close()
            try:
                self._exchange(b"", 0, 0)
            except Unscored:
                errors.seek(0)
                stderr = errors.read().decode(errors="replace").strip()[-300:].rstrip(".")
                raise Unscored(f"The sandbox does not start: {stderr}. {launch.fix_hint(stderr)}") from None

    def run(
        self, command: str, *, timeout: float = 60.0, stdin: str | bytes = b"", max_output: int = MB
    ) -> CommandResult:
        """Run `command` in a new bash in the working folder, and kill whatever it leaves running."""
        if "\0" in command or len(command.encode(errors="replace")) > MAX_COMMAND:
            return CommandResult(f"A command holds no NUL, and at most {MAX_COMMAND:,} bytes.".encode(), 126)
        input_bytes = stdin.encode(errors="replace") if isinstance(stdin, str) else stdin
        request = {"command": command.encode(errors="replace").decode(), "timeout": timeout, "max_output": max_output}
        with self._lock:
            line = json.dumps(request | {"size": len(input_bytes)}).encode() + b"\n"
            reply, data = self._exchange(line + input_bytes, timeout, max_output)
        return CommandResult(data, reply["status"], reply["limit"])

    def attach(self, command: str, timeout: float) -> None:
        """Start a last command for `exchange_line` to talk to. The sandbox ends with it, or at any limit."""
        with self._lock:
            request = {"attach": True, "command": command, "timeout": timeout}
            self._exchange(json.dumps(request).encode() + b"\n", timeout, 0)

    def exchange_line(self, line: bytes, max_size: int) -> bytes:
        """Send a line to the attached command, and return its next line, which is empty if it is incomplete."""
        with self._lock, suppress(OSError, ValueError):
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
        except BaseException:  # After Ctrl-C, this command's reply would be taken for the next one's.
            self.close()
            raise
        return reply, data

    def close(self) -> None:
        """End every process and free every file. Any thread may call this at any time, more than once."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        try:
            self._process.wait(10)
        except subprocess.TimeoutExpired:
            if self._remove_command:
                subprocess.run(self._remove_command, capture_output=True)
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._replies.close()
        self._socket.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
