"""This module reads tasks in SWE-bench's format, and writes an evaluation's patches for SWE-bench's harness."""

import hashlib
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import astuple, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from whyrl.envs.fields import as_text, decode_cell
from whyrl.envs.problems import Problem
from whyrl.envs.sources import read_source
from whyrl.errors import InputError
from whyrl.files.tables import find_column
from whyrl.files.targets import note_output
from whyrl.runs.folder import read_lines, write_lines

COLUMNS = (
    *("instance_id", "repo", "base_commit", "problem_statement", "patch", "test_patch"),
    *("FAIL_TO_PASS", "PASS_TO_PASS", "image", "files", "version", "eval_script", "log_parser"),
)
NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
REVISION = re.compile(r"\w[\w./~^-]*")
# SWE-bench read its lists from pytest's log, and took some progress marks, such as `[100%]`, for the names of tests.
PROGRESS_MARK = re.compile(r"\[( *\d+%\]\W*|\d+\])?")
TOUCHED = re.compile(r'^(?:---|\+\+\+) "?[ab]/([^\t\r\n"]+)|^diff --git a/(\S+) b/\2\r?$', re.MULTILINE)


@dataclass(frozen=True)
class SweTask:
    id: str
    repo: str
    base_commit: str
    statement: str
    patch: str  # This is the reference fix, and may be empty.
    test_patch: str
    fail_to_pass: tuple[str, ...]
    pass_to_pass: tuple[str, ...]
    image: str
    files: tuple[tuple[str, str], ...]  # A small repository may be given whole, in place of `repo`.
    version: str  # This is the repository's release, on which upstream's command may depend.
    eval_script: str  # It is read for its test command and its variables, and is never run.
    log_parser: str

    @property
    def tests(self) -> tuple[str, ...]:
        return self.fail_to_pass + self.pass_to_pass

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(astuple(self)).encode()).hexdigest()


def touched_files(patch: str) -> list[str]:
    """Return the files that one of the task's own patches names. An agent's patch is parsed only by git."""
    return list(dict.fromkeys(old or new for old, new in TOUCHED.findall(patch)))


def read_problems(source: str, split: str) -> list[Problem]:
    problems: dict[str, Problem] = {}
    for row in read_source(source, split):
        place = f"{source}, {row.place}"
        try:
            task = as_task(row.values)
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        if task.id in problems:
            raise InputError(f"{place}: `{task.id}` is also the id of {problems[task.id].place}. Remove one of them.")
        problems[task.id] = Problem(task.id, task.statement, None, dict(row.values), place)
    return list(problems.values())


def as_task(row: Mapping[str, Any]) -> SweTask:
    cells = {name: row[key] if (key := find_column(row, [name])) else None for name in COLUMNS}

    def text(name: str, shape: re.Pattern[str] | None = None, needed: bool = True) -> str:
        if isinstance(cells[name], dict | list | bytes):
            raise InputError(f"`{name}` holds a {type(cells[name]).__name__}. Give text.")
        value = as_text(cells[name]).strip()
        if needed and not value:
            raise InputError(f"`{name}` is missing or empty. A SWE-bench task has {', '.join(COLUMNS[:8])}.")
        if value and shape and not shape.fullmatch(value):
            example = "owner/name" if shape is NAME else "a commit's hash"
            raise InputError(f"`{name}` is {value[:60]!r}. Give {example}.")
        return value

    def diff(name: str) -> str:
        if not text(name, needed=False):
            return ""
        patch = as_text(cells[name])
        if re.search(r"^\+\+\+ .*\r$", patch, re.MULTILINE):  # git never writes this, so an editor added it.
            patch = patch.replace("\r\n", "\n")
        if not touched_files(patch):
            raise InputError(f"`{name}` is not a patch. Give the output of `git diff`.")
        return patch if patch.endswith("\n") else patch + "\n"

    def tests(name: str) -> tuple[str, ...]:
        listed = as_tests(cells[name], name)
        if as_text(cells["repo"]).strip() != "pytest-dev/pytest":
            return listed
        # pytest's tests run other tests in temporary folders, and SWE-bench read those names from the log too.
        return tuple(test for test in listed if test.startswith(("testing/", "src/", "doc/")))

    files = as_files(cells["files"])
    task = SweTask(
        text("instance_id"),
        text("repo", NAME, needed=not files),
        text("base_commit", REVISION, needed=not files),
        text("problem_statement"),
        diff("patch"),
        diff("test_patch"),
        tests("FAIL_TO_PASS"),
        tests("PASS_TO_PASS"),
        text("image", needed=False),
        files,
        *(text(name, needed=False) for name in ("version", "eval_script", "log_parser")),
    )
    if not task.fail_to_pass:
        raise InputError("`FAIL_TO_PASS` names no test, so doing nothing would resolve the task. Name one or more.")
    return task


def as_tests(cell: Any, column: str) -> tuple[str, ...]:
    tests = try_decode(cell)
    if not isinstance(tests or [], list) or not all(isinstance(test, str) and test for test in tests or ()):
        raise InputError(f'`{column}` is not a list of tests. Write it as ["tests/test_x.py::test_y"].')
    return tuple(test for test in tests or () if not PROGRESS_MARK.fullmatch(test))


def as_files(cell: Any) -> tuple[tuple[str, str], ...]:
    files = try_decode(cell) or {}
    if not isinstance(files, dict) or not all(isinstance(text, str | None) for text in files.values()):
        raise InputError('`files` is not a table of texts. Write it as {"calc.py": "..."}.')
    for path in files:
        if {"", ".", "..", ".git"} & set(path.split("/")):
            raise InputError(f"`files` has the path {path[:60]!r}. Give one inside the repository, like src/calc.py.")
    # Parquet gives each row the paths of all the others, with nothing under them.
    return tuple((path, as_text(text)) for path, text in files.items() if text is not None)


def try_decode(cell: Any) -> Any:
    """Decode a cell. One that cannot be decoded stays text, so that the caller can reject it by its column's name."""
    with suppress(InputError):
        cell = decode_cell(cell)
    return cell.strip() if isinstance(cell, str) else cell


def write_predictions(scores: Path, out: Path) -> int:
    """Write one patch per task. It is the first sample's, since choosing the best would use the hidden tests."""
    predictions = [
        {
            "instance_id": line["id"],
            "model_name_or_path": line["model"],
            "model_patch": line.get("extra", {}).get("patch", ""),
        }
        for line in read_lines(scores)
        if line["sample"] == 0
    ]
    try:
        write_lines(out, predictions)
        note_output(out, "predictions")
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. The patches are also in {scores}.") from None
    return len(predictions)
