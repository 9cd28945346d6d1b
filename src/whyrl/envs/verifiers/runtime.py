"""The runtimes that verifiers gets: whyrl's sandbox for an episode, and a plain process for a permitted tool server."""

import asyncio
import hashlib
import os
import shlex
import sys
import threading
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from verifiers.v1.errors import SandboxError
from verifiers.v1.harnesses.utils.launch import CHAT_PROGRAM_SOURCE
from verifiers.v1.runtimes import DockerRuntimeInfo, ProgramResult, Runtime, SubprocessConfig, SubprocessRuntime

from whyrl.envs.sandbox import Sandbox
from whyrl.envs.sandbox.session import CommandResult
from whyrl.envs.verifiers.chat_program import run_chat_program

CHAT_PROGRAM = "verifiers-chat-program"  # This stands first in the arguments of the harnesses `null` and `bash`.
MAX_OUTPUT = 32 * 2**20  # bytes
SEPARATOR = b"\0whyrl: standard error follows\0"


@dataclass(frozen=True)
class Timeouts:
    tool: float  # These seconds are for a command of the model's,
    command: float  # and these for one of the task set's.
    on_command: Callable[[float], None] = lambda _: None  # It is told each command's limit as the command begins.


timeouts: ContextVar[Timeouts] = ContextVar("timeouts")


class SandboxRuntime(Runtime):
    """Commands and files go to a sandbox, which starts when it is first used. Nothing is installed or downloaded."""

    def __init__(self, config: Any, name: str | None = None) -> None:
        super().__init__(name)
        self.config, self.info = config, DockerRuntimeInfo(id=self.name)
        self._sandbox: Sandbox | None = None
        self._starting, self._messages = threading.Lock(), b""

    async def start(self) -> None:
        pass

    def cleanup(self) -> None:
        with self._starting:
            self.stopped = True
            if self._sandbox:
                self._sandbox.close()

    def execute(
        self, command: str, timeout: float, stdin: bytes = b"", env: dict[str, str] | None = None
    ) -> CommandResult:
        timeouts.get().on_command(timeout)
        with self._starting:
            if self.stopped:
                raise SandboxError("The episode has ended.")
            self._sandbox = self._sandbox or Sandbox()
        exports = "".join(
            f"export {shlex.quote(f'{key}={value}')}; " for key, value in self.process_env(env or {}).items()
        )
        return self._sandbox.run(exports + command, timeout=timeout, stdin=stdin, max_output=MAX_OUTPUT)

    async def run(self, argv: list[str], env: dict[str, str]) -> ProgramResult:
        """Run a command of the task set's. The sandbox joins the two streams, so standard error is held back."""
        separator = shlex.quote(SEPARATOR.decode().replace("\0", r"\0"))
        command = f'e=$(mktemp); {shlex.join(argv)} 2>"$e"; s=$?; printf {separator}; cat "$e"; rm -f "$e"; exit $s'
        result = await asyncio.to_thread(self.execute, command, timeouts.get().command, env=env)
        stdout, _, stderr = (part.decode(errors="replace") for part in result.data.partition(SEPARATOR))
        if result.limit:
            return ProgramResult(result.status or 137, stdout, f"{stderr}[stopped at the {result.limit} limit]")
        return ProgramResult(result.status, stdout, stderr)

    async def _read(self, path: str, max_bytes: int | None = None) -> bytes:
        command = "cat" if max_bytes is None else f"head -c {max_bytes}"
        return await asyncio.to_thread(self.on_file, f"{command} -- {shlex.quote(path)}")

    async def write(self, path: str, data: bytes) -> None:
        if path.startswith(".vf-initial-messages-"):  # The chat program reads this, and runs outside the sandbox.
            self._messages = data
            return
        command = f'mkdir -p -- "$(dirname -- {shlex.quote(path)})" && cat > {shlex.quote(path)}'
        await asyncio.to_thread(self.on_file, command, data)

    def on_file(self, command: str, data: bytes = b"") -> bytes:
        result = self.execute(command, timeouts.get().tool, data)
        if result.status or result.limit:
            raise SandboxError(str(result)[-500:])
        return result.data

    async def prepare_uv_script(
        self, script: str | bytes, env: dict[str, str] | None = None, *, activate: bool = True
    ) -> list[str]:
        """Run a script with whyrl's own Python and packages. verifiers would download uv and the script's packages."""
        if script == CHAT_PROGRAM_SOURCE:
            return [CHAT_PROGRAM]
        data = script.encode() if isinstance(script, str) else script
        await self.write(path := f"{self.scripts_dir}/{hashlib.sha256(data).hexdigest()}.py", data)
        return ["python3", path]

    async def run_program(self, argv: list[str], env: dict[str, str]) -> ProgramResult:
        if argv[0] != CHAT_PROGRAM:
            return await self.run(argv, env)
        return await run_chat_program(
            argv[1:], self._messages, lambda command, stdin: self.execute(command, timeouts.get().tool, stdin, env)
        )


class HostConfig(SubprocessConfig):
    """Only a permitted tool server is given this, and nothing else runs outside the sandbox."""


class HostRuntime(SubprocessRuntime):
    def process_env(self, env: dict[str, str]) -> dict[str, str]:
        """Let a tool server import its module from wherever this process did."""
        return {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))} | super().process_env(env)
