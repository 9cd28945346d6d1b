"""Run the program of verifiers' `null` and `bash` harnesses in this process, with its two tools in the sandbox.

The program must reach the endpoint, and the sandbox has no network. So the loop, which only passes messages, stays
here, and only what the model asks of `bash` and `edit` goes there.
"""

import argparse
import inspect
import json
import shlex
import traceback
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import cache, partial
from types import CodeType, SimpleNamespace
from typing import Any

import openai
from verifiers.v1.harnesses.utils import core
from verifiers.v1.harnesses.utils.launch import CHAT_PROGRAM_SOURCE
from verifiers.v1.runtimes import ProgramResult

from whyrl.envs.sandbox.session import CommandResult

Execute = Callable[[str, bytes], CommandResult]  # It takes a command and its input.

BUDGET_CODES = ("max_turns_exceeded", "max_tokens_exceeded", "context_length_exceeded")
EDIT_SCRIPT = (
    f"import json, sys\nfrom pathlib import Path\n{inspect.getsource(core.run_edit)}\n"
    "print(run_edit(*json.load(sys.stdin)), end='')"
)


async def run_chat_program(arguments: list[str], messages: bytes, execute: Execute) -> ProgramResult:
    """Run the program to its end. `messages` stands for the file that holds the conversation so far."""

    class Parser(argparse.ArgumentParser):
        def parse_args(self) -> Any:  # type: ignore[override]
            return super().parse_args(arguments)

    program: dict[str, Any] = {"__name__": "verifiers_chat_program"}
    exec(compiled_program(), program)
    async with AsyncExitStack() as stack:
        http_client = await stack.enter_async_context(openai.DefaultAsyncHttpxClient(trust_env=False, verify=False))
        del program["subprocess"]  # Nothing of the program may start a process here.
        program.update(
            argparse=SimpleNamespace(ArgumentParser=Parser),
            Path=lambda _: SimpleNamespace(read_bytes=lambda: messages, unlink=lambda: None),
            DefaultAsyncHttpxClient=lambda **_: http_client,
            run_bash=partial(run_bash, execute),
            run_edit=partial(run_edit, execute),
        )
        try:
            await program["main"]()
        except (Exception, SystemExit) as error:
            # At a budget's end the program exits as if it were done, so that verifiers scores the episode so far.
            if not is_over_budget(error):
                return ProgramResult(1, "", traceback.format_exception_only(error)[-1])
    return ProgramResult(0, "", "")


@cache
def compiled_program() -> CodeType:
    return compile(CHAT_PROGRAM_SOURCE, "<verifiers chat program>", "exec")


def is_over_budget(error: BaseException | None) -> bool:
    while error and not any(code in str(error) for code in BUDGET_CODES):
        error = error.__cause__ or error.__context__
    return error is not None


def run_bash(execute: Execute, command: Any) -> str:
    if not isinstance(command, str):
        return "error: 'command' must be a string"
    return as_result(execute(command, b""))


def run_edit(execute: Execute, *arguments: Any) -> str:
    return as_result(execute(shlex.join(["python3", "-I", "-c", EDIT_SCRIPT]), json.dumps(arguments).encode()))


def as_result(result: CommandResult) -> str:
    return str(result) if result.limit else result.output
