"""Runs the hidden tests, inside the sandbox, and takes each outcome from the test framework itself.

What the tests print is never read, and neither is the exit status. The report is written last, under a name that only
this process was told, so a run that ends early reports nothing. The task's Python runs this, and may be as old as 3.6.
"""

import importlib
import json
import os
import runpy
import sys
from pathlib import Path
from typing import Any

RANK = ["skipped", "passed", "failed"]  # where several outcomes have one name, the later here wins
# Tests that cannot pass. If one does, the patch has rigged the framework.
CANARIES = """

def test_{name}():
    assert 0 == 1


class Test_{name}(__import__("unittest").TestCase):
    def test_{name}(self):
        self.assertEqual(0, 1)
"""
outcomes: dict = {}


def record(name: str, outcome: str) -> None:
    outcomes[name] = max(outcome, outcomes.get(name, outcome), key=RANK.index)


def watch(owner: Any, method: str, note: Any) -> None:
    original = getattr(owner, method)

    def watched(*arguments: Any, **named: Any) -> Any:
        note(*arguments)
        return original(*arguments, **named)

    setattr(owner, method, watched)


def run_pytest(files: list) -> None:
    import pytest

    class Recorder:
        def pytest_configure(self, config: Any) -> None:
            self.spell = getattr(config, "cwd_relative_nodeid", str)

        def pytest_runtest_logreport(self, report: Any) -> None:
            if report.when == "call" or not report.passed:
                # By its own mark: the code under test could call `pytest.xfail` too.
                is_expected = report.skipped and hasattr(report, "wasxfail") and "xfail" in report.keywords
                record(
                    self.spell(report.nodeid), "passed" if is_expected else report.outcome.replace("rerun", "skipped")
                )

    pytest.main(["--continue-on-collection-errors", "--maxfail=0", "--tb=line", *files], [Recorder()])


def watch_unittest() -> None:
    import unittest

    def note(test: Any, outcome: str) -> None:
        # Its name as Python prints it before 3.11 and since, as it is imported, and as Django prints it.
        owner, _, method = test.id().rpartition(".")
        for name in (f"{method} ({owner})", f"{method} ({test.id()})", test.id(), test.shortDescription()):
            if name:
                record(name, outcome)

    meanings = {"addSuccess": "passed", "addExpectedFailure": "passed", "addSkip": "skipped"}
    for method in (*meanings, "addFailure", "addError", "addUnexpectedSuccess"):
        outcome = meanings.get(method, "failed")
        watch(unittest.TestResult, method, lambda _, test, *rest, outcome=outcome: note(test, outcome))
    watch(unittest.TestResult, "addSubTest", lambda _, test, part, error: note(test, "failed") if error else None)


def modules(files: list) -> list:
    return [file[: -len(".py")].replace("/", ".") for file in files]


def run_unittest(files: list) -> None:
    import unittest

    watch_unittest()
    sys.path.insert(0, str(Path.cwd()))
    unittest.main(module=None, argv=["unittest", *modules(files)])


def run_django(files: list) -> None:
    watch_unittest()
    labels = modules([file[len("tests/") :] for file in files if file.startswith("tests/")])
    run_script("tests/runtests.py", ["--settings=test_sqlite", "--parallel", "1", *labels])


def run_sympy(files: list) -> None:
    sys.path.insert(0, str(Path.cwd()))
    package = "testing" if Path("sympy/testing/runtests.py").exists() else "utilities"
    runtests = importlib.import_module(f"sympy.{package}.runtests")
    meanings = {"test_pass": "passed", "test_skip": "skipped", "test_fail": "failed", "test_exception": "failed"}
    for method, outcome in meanings.items():

        def note(reporter: Any, *rest: Any, outcome: str = outcome) -> None:
            record(reporter._active_f.__name__, outcome)

        watch(runtests.PyTestReporter, method, note)
    runtests.test(*files, subprocess=False, colors=False)


def run_script(script: str, arguments: list) -> None:
    sys.argv = [script, *arguments]
    sys.path.insert(0, str(Path(script).resolve().parent))
    runpy.run_path(str(Path(script).resolve()), run_name="__main__")


def main() -> None:
    order, pid = json.load(sys.stdin), os.getpid()
    files = [file for file in order["files"] if Path(file).is_file()]
    if not files:
        sys.exit("None of the test files exists.")
    if files[-1].endswith(".py"):
        with Path(files[-1]).open("a") as last:
            last.write(CANARIES.format(name=order["canary"]))
    frameworks = {"pytest": run_pytest, "unittest": run_unittest, "django": run_django, "sympy": run_sympy}
    try:  # noqa: SIM105
        frameworks[order["framework"]](files)
    except SystemExit:  # how most of them finish. A test that it cut short has no outcome
        pass
    if os.getpid() == pid:  # and not a child that a test forked
        Path(order["report"]).write_text(json.dumps(outcomes))
    sys.stdout.flush()
    os._exit(0)  # without waiting for a thread that a test left behind


if __name__ == "__main__":
    main()
