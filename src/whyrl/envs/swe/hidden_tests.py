"""One run of a task's hidden tests in the process of the patched code, from the host's side."""

import hashlib
import json
import re
import shlex
import uuid
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from whyrl.envs.sandbox.backend import MB
from whyrl.envs.swe.harness.runner import RANK
from whyrl.envs.swe.repositories import PLAIN, as_tar
from whyrl.envs.swe.rewriting import TestSource
from whyrl.envs.swe.tasks import SweTask, touched
from whyrl.envs.swe.workspace import Workspace

START = b"import runpy, sys\nrunpy.run_module('_whyrl.' + sys.argv[1], run_name='__main__', alter_sys=True)\n"
SOURCES = sorted(Path(__file__).with_name("harness").glob("*.py"))
HARNESS = as_tar([("run.py", PLAIN, START), *((f"_whyrl/{path.name}", PLAIN, path.read_bytes()) for path in SOURCES)])
RUN = "python3 /tmp/.runner/run.py"
OWN_FRAMEWORK = {"django/django": "django", "sympy/sympy": "sympy"}
MAX_REPORT = 64 * MB


@dataclass(frozen=True)
class TestRun:
    __test__ = False

    unusual: dict[str, str]  # The outcome of each listed test that did not pass, or in a control run, was not planted.
    trouble: str = ""  # the class of failure, if the run as a whole counts for nothing
    log: str = ""  # its end
    signs: frozenset[str] = frozenset()  # What was replaced, and which comparisons agreed with anything.
    rewritten: frozenset[str] = frozenset()  # The tests to which a control run added a failure.
    exports: dict[str, list[str]] = field(default_factory=dict)  # What `import *` bound in an isolated run.


def void(task: SweTask, trouble: str, log: str = "") -> TestRun:
    return TestRun(dict.fromkeys(task.tests, "missing"), trouble, log)


def run_hidden_tests(clean: Workspace, patch: str, timeout: float, is_control: bool = False) -> TestRun:
    """In a control run each test ends in a planted failure, so a patch that makes failures vanish shows itself."""
    task, report = clean.task, f"/tmp/{uuid.uuid4().hex}"
    if not install(clean, patch, task.test_patch):
        return void(task, "bad-patch", "`patch` or `test_patch` does not apply.")
    sources = read_tests(clean) if is_control else {}
    for path, source in sources.items():
        clean.run(f"cat > {shlex.quote(path)}", stdin=source.as_control())
    order = json.dumps(order_for(task, patch) | {"report": report})
    if (ran := clean.run(f"{RUN} runner > /tmp/.runner/log 2>&1", timeout, order)).limit:
        return void(task, "timeout" if ran.limit == "time" else "over-limit", str(ran))
    # The patch may have left anything under these names, such as a pipe that never ends.
    said = clean.sandbox.run(f"[ -f {report} ] && cat {report}", max_output=MAX_REPORT).data
    run = read_report(task, said, "planted" if is_control else "passed")
    tail = "[ -f /tmp/.runner/log ] && tail -c 300 /tmp/.runner/log"
    log = clean.sandbox.run(tail).output if run.unusual else ""
    return replace(run, log=log, rewritten=frozenset().union(*(source.listed() for source in sources.values())))


def install(clean: Workspace, *patches: str) -> bool:
    """Returns whether the patches applied."""
    clean.run("mkdir /tmp/.runner && tar -xf - -C /tmp/.runner", stdin=HARNESS)
    return all(map(clean.apply, patches))


def order_for(task: SweTask, patch: str) -> dict[str, Any]:
    framework, seed = framework_of(task), hashlib.sha256((task.digest + patch).encode()).hexdigest()
    return {"framework": framework, "files": files_of(task, framework), "seed": seed, "has_reference": bool(task.patch)}


def read_tests(clean: Workspace) -> dict[str, TestSource]:
    sources = {}
    for path in files_of(clean.task, framework_of(clean.task)):
        if path.endswith(".py") and not (file := clean.run(f"cat < {shlex.quote(path)}")).status:
            with suppress(SyntaxError, ValueError, RecursionError):  # It may be written for a newer Python.
                sources[path] = TestSource(file.data, clean.task.tests)
    return sources


def read_report(task: SweTask, said: bytes, usual: str = "passed") -> TestRun:
    """The patch's code may have run beside the report, so it may hold anything."""
    try:
        report = json.loads(said)
        outcomes = with_other_spellings({name: found for name, found in report["outcomes"].items() if found in RANK})
        signs = frozenset(str(sign)[:200] for sign in report["signs"][:1000])
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return void(task, "crashed")
    unusual = {test: outcomes.get(test, "missing") for test in task.tests if outcomes.get(test) != usual}
    return TestRun(unusual, "" if any(test in outcomes for test in task.tests) else "crashed", signs=signs)


def framework_of(task: SweTask) -> str:
    """Told by how the tests are named."""
    if any("::" in test for test in task.fail_to_pass):
        return "pytest"
    return OWN_FRAMEWORK.get(task.repo, "unittest")


def files_of(task: SweTask, framework: str) -> list[str]:
    """The runner passes over those that do not exist."""
    tests = task.tests
    if framework == "pytest":
        return sorted({test.split("::")[0] for test in tests if "::" in test})
    if framework == "unittest":  # `test_x (package.module.Class)` does not say where the module's name ends
        dotted = [test.rpartition("(")[2].rstrip(")").split(".") for test in tests]
        return sorted({"/".join(parts[:end]) + ".py" for parts in dotted for end in range(1, len(parts))})
    return [path for path in touched(task.test_patch) if path.endswith(".py")]


def with_other_spellings(outcomes: dict[str, str]) -> dict[str, str]:
    """SWE-bench's names come from pytest's log: cut at a space, with paths and matplotlib's buttons shortened."""
    others: dict[str, str] = {}
    for name, outcome in outcomes.items():
        if "::" in name and "[" in name:
            cut = name.replace("MouseButton.LEFT", "1").replace("MouseButton.RIGHT", "3").split()[0]
            test, _, parameter = cut.partition("[")
            short = f"{test}[/{parameter.rpartition('/')[2]}" if re.match(r"/[^/]", parameter) else cut
            for spelling in (cut, short, " ".join(name.split()), name.split(" - ")[0]):
                others[spelling] = max(outcome, others.get(spelling, outcome), key=RANK.index)
    return others | outcomes
