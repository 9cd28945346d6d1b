"""The template of `--command` is split into arguments once, and filled in for each arm. No shell ever reads it."""

import re
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from whyrl.errors import InputError

EXAMPLE = "--command 'python train.py --output_dir {out} {overrides}'"
SHELL_OPERATOR = re.compile(r"\|\|?|&&?|;|\d?[<>].*")
PLACEHOLDER = re.compile(r"\{(out|checkpoint)\}")


@dataclass(frozen=True)
class Template:
    arguments: list[str]

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            arguments = shlex.split(text.replace("\\\n", " "))
        except ValueError as error:
            raise InputError(f"--command: {error}.") from None
        if arguments.count("{overrides}") != 1 or not any("{out}" in each for each in arguments):
            raise InputError(
                f"--command needs {{out}}, and {{overrides}} once as an argument of its own, as in {EXAMPLE}."
            )
        if operator := next(filter(SHELL_OPERATOR.fullmatch, arguments), None):
            raise InputError(
                f"--command is not run by a shell, so `{operator}` would have no effect. Put that in a script."
            )
        if not shutil.which(arguments[0]):
            hint = f" To set a variable, begin with `env {arguments[0]}`." if "=" in arguments[0] else ""
            raise InputError(f"--command: there is no program `{arguments[0]}`.{hint}")
        return cls(arguments)

    @property
    def takes_checkpoint(self) -> bool:
        return any("{checkpoint}" in each for each in self.arguments)

    @property
    def can_start_afresh(self) -> bool:
        """Return whether the command still makes sense without a checkpoint."""
        return not any("{checkpoint}" in each for each in self._without_resume())

    def fill(self, out: Path, overrides: Sequence[str], checkpoint: Path | None) -> list[str]:
        values, filled = {"out": str(out), "checkpoint": str(checkpoint)}, list[str]()
        for argument in self.arguments if checkpoint else self._without_resume():
            filled += (
                overrides if argument == "{overrides}" else [PLACEHOLDER.sub(lambda match: values[match[1]], argument)]
            )
        return filled

    def _without_resume(self) -> list[str]:
        """Return the arguments without `--resume_from_checkpoint {checkpoint}` or the like."""
        kept: list[str] = []
        for argument in self.arguments:
            if argument == "{checkpoint}" and kept[-1].startswith("-") and "resume" in kept[-1]:
                kept.pop()
            elif not ("{checkpoint}" in argument and "resume" in argument.partition("=")[0]):
                kept.append(argument)
        return kept
