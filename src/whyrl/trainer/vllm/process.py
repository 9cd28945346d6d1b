"""The process of a vLLM server that whyrl starts, and what its log says when it has ended."""

import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from whyrl.trainer.vllm import watchdog

LOGGED_ERROR = re.compile(r"(\b\w*(Error|Exception): |\berror: |Value error, |No module named ).*")
SECONDARY_ERROR = re.compile(
    r"root cause|initialization failed|EngineDeadError|validation errors? for|Engine process failed"
)


@dataclass
class VllmProcess:
    command: list[str]
    environment: dict[str, str]
    socket: Path
    log: Path
    watchdog: subprocess.Popen[bytes] = field(init=False)
    log_offset: int = 0  # This process's output starts at this byte of the log.

    @property
    def is_running(self) -> bool:
        return self.watchdog.poll() is None

    def start(self) -> None:
        self.socket.unlink(missing_ok=True)  # A server that was killed leaves it behind.
        with self.log.open("ab") as file:
            self.log_offset = file.tell()
            self.watchdog = subprocess.Popen(
                [sys.executable, "-I", watchdog.__file__, str(os.getpid()), *self.command],
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,  # Ctrl-C must reach only the trainer, which may still need the server.
            )

    def stop(self) -> None:
        """Stop the server, and wait for its workers: they hold their GPU memory until they have gone."""
        self.watchdog.terminate()
        self.watchdog.wait()
        deadline = time.monotonic() + watchdog.GRACE
        with suppress(ProcessLookupError, PermissionError):
            while time.monotonic() < deadline:
                os.killpg(self.watchdog.pid, 0)
                time.sleep(0.05)

    def describe_exit(self) -> str:
        """Return sentences that name the log and, if the process has ended, the error that it logged."""
        if self.is_running:
            return f" Its log is {self.log}"
        with self.log.open("rb") as file:
            file.seek(max(self.log_offset, self.log.stat().st_size - 2**24))  # Each waiting request adds a traceback.
            lines = file.read().decode(errors="replace").strip().splitlines()
        errors = [hit[0] for line in lines if (hit := LOGGED_ERROR.search(line)) and not SECONDARY_ERROR.search(line)]
        cause = (errors or lines or ["it printed nothing"])[-1]
        return f" It has ended: {cause.strip()[:600].rstrip('.')}. Its log is {self.log}"
