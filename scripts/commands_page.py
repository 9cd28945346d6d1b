"""Write docs/commands.md from the command line's own help: `python scripts/commands_page.py`."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer.main

from whyrl.cli import app

PAGE = Path(__file__).parent.parent / "docs/commands.md"
INTRODUCTION = """\
# Command reference

<!-- Written by scripts/commands_page.py from the commands' help texts. -->

`whyrl COMMAND --help` prints the same information, and `whyrl --version` prints the version.

With `--json`, standard output holds only JSON, and progress goes to standard error. Scores and their differences are
fractions, and a number that is not finite is `null`. Each command's guide lists its JSON keys. Bad input gives
exit status 2 and a message that names the cause.

`check`, `train`, `eval`, `probe`, `vet`, `ablate` without `--command` and running a `lab` case need
`pip install ".[train]"`. The other commands need no PyTorch."""
ARGUMENT_TYPE = re.compile(r"(?<=[A-Z.]) <.*>$")  # the Python type that typer prints after an argument's name
GUIDES = {
    "doctor": "doctor.md",
    "view": "view.md",
    "explain": "catalogue.md",
    "ablate": "ablate.md",
    "recipes": "recipe.md",
    "check": "check.md",
    "train": "resume-and-recover.md",
    "eval": "evaluation.md",
    "compare": "evaluation.md",
    "promote": "evaluation.md",
    "budget": "evaluation.md",
    "audit": "audit.md",
    "probe": "evaluation.md",
    "vet": "vllm.md",
    "lab": "resume-and-recover.md",
}


def page() -> str:
    commands = typer.main.get_command(app).commands
    index = [
        (f"[`{name}`](#whyrl-{name})", command.short_help, f"[{GUIDES[name]}]({GUIDES[name]})")
        for name, command in commands.items()
    ]
    blocks = [INTRODUCTION, format_table(("Command", "Purpose", "Guide"), index)]
    for name, command in commands.items():
        blocks += describe_command(name, command)
    return "\n\n".join(blocks) + "\n"


def describe_command(name: str, command: Any) -> Iterator[str]:
    """Yield a command's heading, description, examples and table of parameters."""
    description, _, examples = inspect.cleandoc(command.help).partition("\b\nExamples:\n")
    yield f"## whyrl {name}"
    yield description.strip()
    yield textwrap.indent(textwrap.dedent(examples), "    ")
    context = command.context_class(command, info_name=name)
    records = (parameter.get_help_record(context) for parameter in command.params)
    rows = [(f"`{ARGUMENT_TYPE.sub('', spelling)}`", " ".join(text.split())) for spelling, text in records]
    yield format_table(("Argument", "Description"), rows)


def format_table(header: tuple[str, ...], rows: list[Any]) -> str:
    lines = [header, ("---",) * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
