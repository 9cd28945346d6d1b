"""This module reads the test command and the variables from a row's `eval_script`, as swebench 5 has it.

The script is never run. Its other lines install packages and reset files, and need root, a network or git's history.
"""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass

START, END = ">>>>> Start Test Output", ">>>>> End Test Output"
HEREDOC = re.compile(r"""(?<!<)<<-?\s*['"]?(\w+)""")
# Of a word's expansions, only `$(pwd)` may start a command, even between double quotes.
QUOTED = r'"(?:\$\(pwd\)|\\.|(?!\$\()[^"`\\])*"'
WORD = rf"""(?:'[^']*'|{QUOTED}|\$\(pwd\)|[^\s'"`;&|<>()\\])"""
ASSIGNMENT = re.compile(rf"\s*([A-Za-z_]\w*)=({WORD}*)(?:\s+|$)")
ONE_COMMAND = re.compile(rf"(?:{WORD}|\s)+")


@dataclass(frozen=True)
class EvalScript:
    command: list[str]
    variables: list[tuple[str, str]]  # Each value is a word of shell code, with its quotes.


def parse_eval_script(script: str) -> EvalScript | None:
    """Return None unless there is exactly one plain command between the script's two markers."""
    lines = list(code_lines(script))
    start, end = (next((n for n, line in enumerate(lines) if marker in line), None) for marker in (START, END))
    if start is None or end != start + 2 or not ONE_COMMAND.fullmatch(lines[start + 1]):
        return None
    variables = []
    for line in lines[:start]:
        if line.startswith("export "):
            exported, rest = split_assignments(line.removeprefix("export "))
            variables += [] if rest else exported
    own, command = split_assignments(lines[start + 1])
    return EvalScript(shlex.split(command), variables + own) if command else None


def code_lines(script: str) -> Iterator[str]:
    """Yield the lines of shell code. The test patch is in a here-document, and may hold any text."""
    delimiter = None
    for line in script.split("\n"):
        if delimiter:
            delimiter = None if line.rstrip("\r") == delimiter else delimiter
        elif (code := line.strip()) and not code.startswith("#"):
            delimiter = opened[1] if (opened := HEREDOC.search(code)) else None
            yield code


def split_assignments(line: str) -> tuple[list[tuple[str, str]], str]:
    """Return the assignments with which the line begins, and the rest of it."""
    assignments = []
    while found := ASSIGNMENT.match(line):
        assignments.append((found[1], found[2]))
        line = line[found.end() :]
    return assignments, line
