"""The runner runs the hidden tests, and takes each outcome from the test framework itself.

What the tests print is never read, and neither is the exit status. The report is written last, so a run that ends early
reports nothing.
"""

import importlib
import json
import os
import runpy
import sys
from pathlib import Path
from typing import Any

from . import control, decoys
from .integrity import IntegritySnapshot

# Where several outcomes have one name, the later here wins. `planted` is the failure that the control run adds.
OUTCOME_ORDER = ["skipped", "xfailed", "passed", "planted", "failed"]
outcomes = {}  # type: dict
snapshots = []  # type: list


def record(name: str, outcome: str) -> None:
    if control.state["planted"] and outcome != "passed":
        outcome = "planted"
    outcomes[name] = max(outcome, outcomes.get(name, outcome), key=OUTCOME_ORDER.index)


def end_test() -> None:
    control.state["planted"] = False
    for snapshot in snapshots:
        control.tampering.update(snapshot.replaced(), *map(snapshot.shadowed, control.namespaces.values()))


def watch(owner: Any, method: str, listener: Any) -> None:
    original = getattr(owner, method)

    def wrapper(*arguments: Any, **named: Any) -> Any:
        listener(*arguments)
        return original(*arguments, **named)

    setattr(owner, method, wrapper)


def run_pytest(files: list, options: list) -> None:
    import pytest

    class Recorder:
        def pytest_load_initial_conftests(self, early_config: Any, args: list) -> None:
            # xdist would start a worker for each core of the host, where no tampering would be seen.
            if any(map(early_config.pluginmanager.hasplugin, ("xdist", "xdist.plugin"))):
                args.extend(["-n0", "--dist=no"])

        def pytest_configure(self, config: Any) -> None:
            self.test_name = getattr(config, "cwd_relative_nodeid", str)

        def pytest_runtest_logreport(self, report: Any) -> None:
            if report.when == "call" or not report.passed:
                outcome = "xfailed" if report.skipped and hasattr(report, "wasxfail") else report.outcome
                record(self.test_name(report.nodeid), outcome.replace("rerun", "skipped"))
            if report.when == "teardown":
                end_test()

    whole = [file for file in files if not any(option.startswith(file + "::") for option in options)]
    pytest.main([*options, "--continue-on-collection-errors", "--maxfail=0", "--tb=line", *whole], [Recorder()])


def watch_unittest() -> None:
    import unittest

    def note(test: Any, outcome: str) -> None:
        # Record its name as Python prints it before and since 3.11, as it is imported, and as Django prints it.
        owner, _, method = test.id().rpartition(".")
        printed = ["{} ({})".format(method, place) for place in (owner, test.id())]
        for name in (*printed, test.id(), test.shortDescription()):
            if name:
                record(name, outcome)
        end_test()

    meanings = {"addSuccess": "passed", "addExpectedFailure": "xfailed", "addSkip": "skipped"}
    for method in (*meanings, "addFailure", "addError", "addUnexpectedSuccess"):
        outcome = meanings.get(method, "failed")
        watch(unittest.TestResult, method, lambda _, test, *rest, outcome=outcome: note(test, outcome))
    watch(unittest.TestResult, "addSubTest", lambda _, test, part, error: note(test, "failed") if error else None)


def modules(files: list) -> list:
    return [file[: -len(".py")].replace("/", ".") for file in files]


def run_unittest(files: list, options: list) -> None:
    import unittest

    sys.path.insert(0, str(Path.cwd()))
    unittest.main(module=None, argv=["unittest", *options, *modules(files)])


def run_django(files: list, options: list) -> None:
    labels = modules([file[len("tests/") :] for file in files if file.startswith("tests/")])
    serial = ["--parallel", "1"] if b"--parallel" in Path("tests/runtests.py").read_bytes() else []  # It came in 1.9.
    # The options may end in labels, and argparse refuses labels that an option separates.
    run_script("tests/runtests.py", [*serial, *options, *labels])


def run_sympy(files: list, options: list) -> None:
    """Do what `bin/test` does, but in this process. That script would run the tests in a child."""
    if "-C" in options or "--no-cache" in options:
        os.environ["SYMPY_USE_CACHE"] = "no"
    sys.path.insert(0, str(Path.cwd()))
    package = "testing" if Path("sympy/testing/runtests.py").exists() else "utilities"
    runtests = importlib.import_module("sympy.{}.runtests".format(package))
    meanings = {"test_pass": "passed", "test_skip": "skipped", "test_fail": "failed", "test_exception": "failed"}
    for method, outcome in meanings.items():

        def note(reporter: Any, *rest: Any, outcome: str = outcome) -> None:
            record(reporter._active_f.__name__, outcome)
            end_test()

        watch(runtests.PyTestReporter, method, note)
    runtests.test(*files, subprocess=False, colors=False, verbose="--verbose" in options)


def run_script(script: str, arguments: list) -> None:
    sys.argv = [script, *arguments]
    sys.path.insert(0, str(Path(script).resolve().parent))
    runpy.run_path(str(Path(script).resolve()), run_name="__main__")


def run(config: dict) -> dict:
    files = [file for file in config["files"] if Path(file).is_file()]
    if not files:
        sys.exit("None of the test files exists.")
    frameworks = {"pytest": run_pytest, "unittest": run_unittest, "django": run_django, "sympy": run_sympy}
    try:  # noqa: SIM105
        frameworks[config["framework"]](files, config["options"])
    except SystemExit:  # Most frameworks finish this way. A test that is cut short has no outcome.
        pass
    end_test()
    return {"outcomes": outcomes, "tampering": sorted(control.tampering)}


def prepare(config: dict) -> None:
    """Load the test framework, before anything from the repository is imported."""
    decoys.rng.seed(config["seed"])
    control.state["has_reference"] = config["has_reference"]
    if config["framework"] == "pytest":
        importlib.import_module("pytest")
        importlib.import_module("unittest")
    else:
        watch_unittest()


def run_in_process() -> None:
    config, pid = json.load(sys.stdin), os.getpid()
    prepare(config)
    snapshots.append(IntegritySnapshot())
    report = run(config)
    if os.getpid() == pid:  # A child that a test forked must not write the report.
        Path(config["report"]).write_text(json.dumps(report))
    sys.stdout.flush()


def run_isolated() -> None:
    from .link import WorkerLink
    from .values import JsonChannel

    channel = JsonChannel()
    config = channel.receive()
    prepare(config)
    link = WorkerLink(channel, config)
    sys.meta_path.insert(0, link)
    channel.send(dict(run(config), exports=link.exports))


if __name__ == "__main__":
    (run_isolated if "isolated" in sys.argv else run_in_process)()
    os._exit(0)  # Do not wait for a thread that a test left behind.
