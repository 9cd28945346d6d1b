"""This is the host's side of the hidden tests: the plain run, the control run and the isolated run."""

import hashlib
import json
import os
import re
import shlex
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from whyrl.envs.sandbox.backend import MB
from whyrl.envs.swe.commands import command_of
from whyrl.envs.swe.harness.runner import OUTCOME_ORDER
from whyrl.envs.swe.protected import select_test_code
from whyrl.envs.swe.repositories import REGULAR_FILE, as_tar
from whyrl.envs.swe.rewriting import TestSource, assertion_helpers
from whyrl.envs.swe.tasks import SweTask, touched_files
from whyrl.envs.swe.workspace import Workspace

START = b"import runpy, sys\nrunpy.run_module('_whyrl.' + sys.argv[1], run_name='__main__', alter_sys=True)\n"
SOURCES = sorted(Path(__file__).with_name("harness").glob("*.py"))
PACKAGE = [(f"_whyrl/{path.name}", REGULAR_FILE, path.read_bytes()) for path in SOURCES]
HARNESS = as_tar([("run.py", REGULAR_FILE, START), *PACKAGE])
RUN_HARNESS = "python3 /tmp/.runner/run.py"
MAX_REPORT = 64 * MB

ISOLATED_FRAMEWORKS = ("pytest", "unittest")
MAX_LINE = 16 * MB
MAX_REQUESTS = 100_000  # This limit is for the reference fix. Tests that need more are too slow to isolate.


@dataclass(frozen=True)
class TestRun:
    __test__ = False

    unexpected: dict[str, str]  # These tests did not pass or, in a control run, did not reach the planted failure.
    failure: str = ""  # This is the failure class if the whole run is invalid.
    log: str = ""  # Only the end is kept.
    tampering: frozenset[str] = frozenset()  # These names were replaced, or these comparisons accepted anything.
    rewritten: frozenset[str] = frozenset()  # A control run added a failure to these tests.
    exports: dict[str, list[str]] = field(default_factory=dict)  # `import *` bound these in an isolated run.


def invalid_run(task: SweTask, failure: str, log: str = "") -> TestRun:
    return TestRun(dict.fromkeys(task.tests, "missing"), failure, log)


def run_hidden_tests(clean: Workspace, patch: str, timeout: float, is_control: bool = False) -> TestRun:
    """Run the tests in the patched code's process. A control run plants failures, to expose a patch that hides them."""
    task, report = clean.task, f"/tmp/{uuid.uuid4().hex}"
    if not install_harness(clean, patch, task.test_patch):
        return invalid_run(task, "bad-patch", "`patch` or `test_patch` does not apply.")
    sources = read_tests(clean) if is_control else {}
    for path, source in sources.items():
        clean.run(f"cat > {shlex.quote(path)}", stdin=source.as_control())
    config = json.dumps(runner_config(task, patch, "control") | {"report": report})
    command = f"{command_of(task).exports}{RUN_HARNESS} runner > /tmp/.runner/log 2>&1"
    if (result := clean.run(command, timeout, config)).limit:
        return invalid_run(task, "timeout" if result.limit == "time" else "over-limit", str(result))
    # The patch may have left anything under these names, such as a pipe that never ends.
    raw_report = clean.sandbox.run(f"[ -f {report} ] && cat {report}", max_output=MAX_REPORT).data
    run = read_report(task, raw_report, "planted" if is_control else "passed")
    tail = "[ -f /tmp/.runner/log ] && tail -c 300 /tmp/.runner/log"
    log = clean.sandbox.run(tail).output if run.unexpected else ""
    return replace(run, log=log, rewritten=frozenset().union(*(source.defined_tests() for source in sources.values())))


def install_harness(clean: Workspace, *patches: str) -> bool:
    """Unpack the harness, apply the patches, and return whether they applied."""
    clean.run("mkdir /tmp/.runner && tar -xf - -C /tmp/.runner", stdin=HARNESS)
    return all(map(clean.apply, patches))


def runner_config(task: SweTask, patch: str, salt: str) -> dict[str, Any]:
    """Each run that offers decoys has its own `salt`, so that a patch which is lucky in one is not so in the other."""
    command, seed = command_of(task), hashlib.sha256((task.digest + patch + salt).encode()).hexdigest()
    selection = {"framework": command.framework, "files": command.files, "options": command.options}
    return selection | {"seed": seed, "has_reference": bool(task.patch)}


def read_tests(clean: Workspace) -> dict[str, TestSource]:
    sources = {}
    for path in command_of(clean.task).files:
        if path.endswith(".py") and not (file := clean.run(f"cat < {shlex.quote(path)}")).status:
            with suppress(SyntaxError, ValueError, RecursionError):  # It may be written for a newer Python.
                sources[path] = TestSource(file.data, clean.task.tests)
    return sources


def read_report(task: SweTask, raw_report: bytes, expected: str = "passed") -> TestRun:
    """Parse the runner's report. The patch's code may have run beside it, so it may hold anything."""
    try:
        report = json.loads(raw_report)
        known = {name: outcome for name, outcome in report["outcomes"].items() if outcome in OUTCOME_ORDER}
        outcomes = with_other_spellings(known)
        tampering = frozenset(str(sign)[:200] for sign in report["tampering"][:1000])
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return invalid_run(task, "crashed")
    # Where Django printed no result after a test, SWE-bench joined its name to the next one's, which the result is for.
    found = {test: outcomes.get(test) or outcomes.get(test.rpartition(") ... ")[2], "missing") for test in task.tests}
    unexpected = {test: outcome for test, outcome in found.items() if outcome != expected}
    return TestRun(unexpected, "crashed" if set(found.values()) == {"missing"} else "", tampering=tampering)


def with_other_spellings(outcomes: dict[str, str]) -> dict[str, str]:
    """Add the names that SWE-bench takes from pytest's log: cut at a space, with paths and mouse buttons shortened."""
    others: dict[str, str] = {}
    for name, outcome in outcomes.items():
        if "::" in name and "[" in name:
            cut = name.replace("MouseButton.LEFT", "1").replace("MouseButton.RIGHT", "3").split()[0]
            test, _, parameter = cut.partition("[")
            short = f"{test}[/{parameter.rpartition('/')[2]}" if re.match(r"/[^/]", parameter) else cut
            for spelling in (cut, short, " ".join(name.split()), name.split(" - ")[0]):
                others[spelling] = max(outcome, others.get(spelling, outcome), key=OUTCOME_ORDER.index)
    return others | outcomes


def run_isolated(tests: Workspace, code: Workspace, patch: str, timeout: float, reference: TestRun | None) -> TestRun:
    """Run the tests and the patched code in two sandboxes, with only lines of JSON passing between them.

    The tests' copy has the reference fix and nothing of the patch. The code's copy has the patch and no hidden test.
    `reference` is the result of this run with the reference fix, unless this is that run.
    """
    task = tests.task
    if not (install_harness(tests, task.patch, task.test_patch) and install_harness(code, patch)):
        return invalid_run(task, "bad-patch")
    paths = os.fsdecode(tests.sandbox.run("find . -name '*.py' -printf '%P\\0'", max_output=MAX_LINE).data).split("\0")
    sources = list(read_tests(tests).values())
    process_bound = [test for source in sources for test in source.process_bound_tests()]
    if set(process_bound) == set(task.tests):
        return invalid_run(task, "")
    config = runner_config(task, patch, "isolated") | {
        "test_code": select_test_code(paths, task) + helper_files(tests, sources),
        "exports": reference.exports if reference else {},
        "max_requests": MAX_REQUESTS * (100 if reference else 1),
    }
    deadline, exports = time.monotonic() + timeout, command_of(task).exports
    tests.sandbox.attach(f"{tests.prelude}{exports}exec {RUN_HARNESS} runner isolated", timeout)
    code.sandbox.attach(f"{code.prelude}{exports}exec {RUN_HARNESS} worker", timeout)
    message = tests.sandbox.exchange_line(json.dumps(config).encode() + b"\n", MAX_LINE)
    while message.startswith(b"["):  # A request is a list, and the report is not.
        message = tests.sandbox.exchange_line(code.sandbox.exchange_line(message, MAX_LINE) or b"null\n", MAX_LINE)
    if (run := read_report(task, message)).failure or time.monotonic() >= deadline:
        return invalid_run(task, "timeout" if time.monotonic() >= deadline else run.failure)
    unexpected = run.unexpected | dict.fromkeys(process_bound, "missing")
    return replace(run, unexpected=unexpected, exports=json.loads(message)["exports"])


def helper_files(tests: Workspace, sources: list[TestSource]) -> list[str]:
    """Return the files whose assertion helpers the tests call. They decide outcomes, so they run with the tests."""
    called = {name for source in sources for name in source.called_for_effect()}
    found = tests.run("grep -rlZF --include='*.py' -f - .", stdin="\n".join(f"def {name}(" for name in called))
    paths = {path.removeprefix("./") for path in os.fsdecode(found.data).split("\0")[:-1]}
    return [
        path
        for path in sorted(paths - set(touched_files(tests.task.patch)))
        if called & assertion_helpers(tests.run(f"cat < {shlex.quote(path)}").data)
    ]
