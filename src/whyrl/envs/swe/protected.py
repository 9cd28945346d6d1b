"""A patch's changes to protected files are dropped, because they could change the verdict without fixing anything."""

import json
import re
import shlex
from typing import Literal

from whyrl.envs.swe.tasks import SweTask, touched_files
from whyrl.envs.swe.workspace import FileChange, Workspace, top_name

TESTS = re.compile(r"(^|/)(tests?|testing|unit_?tests|test-data)(/|$)|(^|/)(test_[^/]*|[^/]*_tests?|tests?)\.py$")
HOOKS = re.compile(r"(^|/)(conftest|sitecustomize|usercustomize)([./]|$)|\.(pth|pyc|egg-link)$|\.(dist|egg)-info(/|$)")
CONFIGURATION = re.compile(
    r"(^|/)(\.?pytest\.(ini|toml)|tox\.ini|setup\.cfg|pyproject\.toml|noxfile\.py|runtests\.py|\.coveragerc)$"
    r"|(^|/)\.git(attributes|modules)$"
)
MODULE = re.compile(r"\w+(\.py|\.(.+\.)?so)?")
# This script runs outside the repository, and imports nothing that it finds.
IMPORTABLE = """import importlib.util, json, sys
print(json.dumps([name for name in json.load(sys.stdin) if name in sys.modules or importlib.util.find_spec(name)]))"""


def filter_protected_paths(changes: list[FileChange], task: SweTask, clean: Workspace) -> tuple[list[str], bool]:
    """Return the paths to leave unchanged, and whether any was tampered with. Adding a test is not tampering."""
    hidden = hidden_files(task)
    # A package or an extension module would be imported in place of a test file of the same name.
    lookalikes = tuple(path.removesuffix(".py") + ending for path in hidden if path.endswith(".py") for ending in "/.")
    reference = set(touched_files(task.patch))
    new_paths = [change.path for change in changes if change.is_new and change.path not in reference]
    shadows = find_shadowing_paths(new_paths, clean)

    def kind(path: str) -> Literal["test", "rigging"] | None:
        if HOOKS.search(path):
            return "rigging"
        if path in hidden:
            return "test"
        if path.startswith(lookalikes):
            return "rigging"
        if path in reference:  # Some fixes do belong in a package called `test`, or in setup.cfg.
            return None
        if CONFIGURATION.search(path):
            return "rigging"
        return "test" if TESTS.search(path) else "rigging" if path in shadows else None

    kinds = {change: kind(change.path) for change in changes}
    tampered = any(found == "rigging" or (found and change.removes) for change, found in kinds.items())
    return [change.path for change, found in kinds.items() if found], tampered


def hidden_files(task: SweTask) -> set[str]:
    return {*touched_files(task.test_patch), *(test.split("::")[0] for test in task.tests)}


def select_test_code(paths: list[str], task: SweTask) -> list[str]:
    """Return those of the paths that are test code, which no patch can change."""
    hidden, reference = hidden_files(task), set(touched_files(task.patch))
    return [p for p in paths if p in hidden or HOOKS.search(p) or (TESTS.search(p) and p not in reference)]


def find_shadowing_paths(new_paths: list[str], clean: Workspace) -> set[str]:
    """Return the new modules and packages that would be imported in place of standard or installed ones."""
    names = {}
    for path in new_paths:
        top = top_name(path)
        if re.fullmatch(rf"(\w+/)?{re.escape(top)}(/__init__\..+)?", path) and MODULE.fullmatch(top):
            names[path] = top.partition(".")[0]
    if not names:
        return set()
    command = f"cd /tmp && python3 -I -c {shlex.quote(IMPORTABLE)} 2>/dev/null"
    result = clean.run(command, stdin=json.dumps([*names.values()]))
    taken = names.values() if result.status else json.loads(result.output.splitlines()[-1])
    return {path for path, name in names.items() if name in taken}
