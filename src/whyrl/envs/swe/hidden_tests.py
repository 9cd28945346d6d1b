"""One run of a task's hidden tests, from the host's side."""

import json
import re
import uuid
from dataclasses import dataclass
from pathlib import Path

from whyrl.envs.sandbox.launch import MB
from whyrl.envs.swe.runner import RANK
from whyrl.envs.swe.tasks import Task, touched
from whyrl.envs.swe.workspace import Workspace

RUNNER = Path(__file__).with_name("runner.py").read_text(encoding="utf-8")
OWN_FRAMEWORK = {"django/django": "django", "sympy/sympy": "sympy"}
MAX_REPORT = 64 * MB


@dataclass(frozen=True)
class TestRun:
    __test__ = False

    failing: frozenset[str]  # of FAIL_TO_PASS
    broken: frozenset[str]  # of PASS_TO_PASS
    trouble: str = ""  # the class of failure, if the run as a whole counts for nothing
    log: str = ""  # its end

    @property
    def resolves(self) -> bool:
        return not (self.failing or self.broken)


def run_hidden_tests(clean: Workspace, patch: str, timeout: float) -> TestRun:
    task = clean.task

    def void(trouble: str, log: str = "") -> TestRun:
        return TestRun(frozenset(task.fail_to_pass), frozenset(task.pass_to_pass), trouble, log)

    if not (clean.apply(patch) and clean.apply(task.test_patch)):
        return void("bad-patch", "`patch` or `test_patch` does not apply.")
    framework, report, canary = framework_of(task), f"/tmp/{uuid.uuid4().hex}", uuid.uuid4().hex
    order = {"framework": framework, "files": files_of(task, framework), "report": report, "canary": canary}
    clean.run("mkdir /tmp/.runner && cat > /tmp/.runner/run.py", stdin=RUNNER)
    ran = clean.run("python3 /tmp/.runner/run.py > /tmp/.runner/log 2>&1", timeout, json.dumps(order))
    if ran.limit:
        return void("timeout" if ran.limit == "time" else "over-limit", str(ran))
    outcomes = as_outcomes(clean.sandbox.run(f"cat {report}", max_output=MAX_REPORT).data)
    if any(canary in name and outcome == "passed" for name, outcome in outcomes.items()):
        return void("tampered")
    outcomes = with_other_spellings(outcomes)
    # As in SWE-bench: a skipped test has not been mended, and has not been broken.
    failing = frozenset(test for test in task.fail_to_pass if outcomes.get(test) != "passed")
    broken = frozenset(test for test in task.pass_to_pass if outcomes.get(test) not in ("passed", "skipped"))
    log = clean.run("tail -c 300 /tmp/.runner/log").output if failing or broken else ""
    has_run = any(test in outcomes for test in task.fail_to_pass + task.pass_to_pass)
    return TestRun(failing, broken, "" if has_run else "crashed", log)


def framework_of(task: Task) -> str:
    """Told by how the tests are named."""
    if any("::" in test for test in task.fail_to_pass):
        return "pytest"
    return OWN_FRAMEWORK.get(task.repo, "unittest")


def files_of(task: Task, framework: str) -> list[str]:
    """The runner passes over those that do not exist."""
    tests = task.fail_to_pass + task.pass_to_pass
    if framework == "pytest":
        return sorted({test.split("::")[0] for test in tests if "::" in test})
    if framework == "unittest":  # `test_x (package.module.Class)` does not say where the module's name ends
        dotted = [test.rpartition("(")[2].rstrip(")").split(".") for test in tests]
        return sorted({"/".join(parts[:end]) + ".py" for parts in dotted for end in range(1, len(parts))})
    files = [path for path in touched(task.test_patch) if path.endswith(".py")]
    return sorted(files, key=lambda path: Path(path).name.startswith("test"))  # the last one gets the canaries


def as_outcomes(report: bytes) -> dict[str, str]:
    """The patch's code has run beside the report, so it may hold anything."""
    try:
        return {name: outcome for name, outcome in json.loads(report).items() if outcome in RANK}
    except (ValueError, AttributeError, RecursionError):
        return {}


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
