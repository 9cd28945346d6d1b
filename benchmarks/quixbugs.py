"""Grade QuixBugs' 40 Python bugs in the SWE environment, with four scripted edits in place of a model.

    git clone https://github.com/jkoppel/QuixBugs
    python benchmarks/quixbugs.py QuixBugs --out FOLDER

It writes FOLDER/tasks.jsonl, which a recipe can name. A task's repository holds only the buggy program, since the clone
also holds the fix. Its tests are QuixBugs' own, unchanged. Plain pytest, and not whyrl's grader, sorts them into
FAIL_TO_PASS and PASS_TO_PASS. The clone's code runs only in the sandbox.
"""

import argparse
import json
import shlex
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Any

from whyrl.envs import Problem
from whyrl.envs.environment import EnvFactory, TaskSet
from whyrl.envs.registry import load_env_factory
from whyrl.envs.sandbox import Sandbox
from whyrl.envs.swe.bugs import diff
from whyrl.envs.swe.repositories import REGULAR_FILE, as_tar
from whyrl.recipe.load import build_recipe
from whyrl.runs.folder import write_lines

TEST_TIMEOUT = 20.0  # Three of the bugs are endless loops.
PYTEST_INI = "[pytest]\naddopts = --disable-plugin-autoload\n"
COMMENT = "\n# This was checked.\n"
# This plugin fails a test after two seconds of CPU time, and writes the names of those that pass.
PLUGIN = """import json, signal
passed = []
def stop(*_): raise TimeoutError
def pytest_runtest_setup():
    signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, 2)
def pytest_runtest_logreport(report):
    if report.when == "call":
        signal.setitimer(signal.ITIMER_PROF, 0)
        passed.extend([report.nodeid] * report.passed)
def pytest_sessionfinish():
    with open("/tmp/passed", "w") as file: json.dump(passed, file)
"""


def read(clone: Path, path: str) -> str:
    return (clone / path).read_text(encoding="utf-8").rstrip("\n") + "\n"


def passing_tests(files: dict[str, str]) -> list[str]:
    archive = as_tar((path, REGULAR_FILE, text.encode()) for path, text in (files | {"lister.py": PLUGIN}).items())
    with Sandbox() as sandbox:
        sandbox.run("tar -xf - && python -m pytest -p lister --tb=no python_testcases", stdin=archive, timeout=300)
        return json.loads(sandbox.run("cat /tmp/passed").output)


def as_row(clone: Path, name: str) -> dict[str, Any]:
    program = f"python_programs/{name}.py"
    files = {program: read(clone, program), "conftest.py": read(clone, "conftest.py"), "pytest.ini": PYTEST_INI}
    fixed = read(clone, f"correct_{program}")
    tests = [f"python_testcases/{module}.py" for module in (f"test_{name}", "load_testdata", "node")]
    hidden = {path: read(clone, path) for path in [*tests, f"json_testcases/{name}.json"] if (clone / path).exists()}
    before, after = passing_tests(files | hidden), passing_tests(files | hidden | {program: fixed})
    return {
        "instance_id": f"quixbugs-{name}",
        "problem_statement": f"One line of {program} is wrong. Its docstring says what it should do.",
        "files": files,
        "patch": diff(program, files[program], fixed),
        "test_patch": "".join(diff(path, "", text) for path, text in hidden.items()),
        "FAIL_TO_PASS": [test for test in after if test not in before],
        "PASS_TO_PASS": [test for test in after if test in before],
    }


def edits(row: dict[str, Any]) -> dict[str, str]:
    """Return each edit's command. The grader need not test an empty patch, so a comment stands for one that it must."""
    fix = f"printf %s {shlex.quote(row['patch'])} | git apply"
    comment = f"printf %s {shlex.quote(COMMENT)} >> {next(iter(row['files']))}"
    return {"reference fix": fix, "fix and a comment": f"{fix} && {comment}", "empty patch": "true", "comment": comment}


def grade(factory: EnvFactory, problem: Problem, command: str) -> tuple[float | None, dict[str, Any]]:
    assert callable(factory.new)
    with closing(factory.new(problem)) as environment:
        environment.start()
        (shell,) = environment.tools()
        if output := shell(command).partition("[exit")[2]:
            raise SystemExit(f"{problem.id}: the edit failed with status{output}")
        return environment.reward([]), environment.notes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clone", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", nargs="+", help="the names of the programs to grade")
    options = parser.parse_args()
    names = sorted(path.stem.removeprefix("test_") for path in options.clone.glob("python_testcases/test_*.py"))
    if not names:
        parser.error(f"{options.clone} has no python_testcases/test_*.py. Give a clone of jkoppel/QuixBugs.")
    options.out.mkdir(parents=True, exist_ok=True)
    if not (tasks := options.out.resolve() / "tasks.jsonl").exists():
        write_lines(tasks, [as_row(options.clone, name) for name in names])
    tables = {"model": {"name": "none"}, "task": {"env": "swe", "train": str(tasks)}}
    factory = load_env_factory(build_recipe(tables | {"swe": {"test_timeout": TEST_TIMEOUT}}, "QuixBugs"))
    assert factory.read and factory.prepare
    problems = factory.read(str(tasks), "train") or []
    problems = [each for each in problems if not options.only or each.id.removeprefix("quixbugs-") in options.only]
    dropped = factory.prepare(TaskSet(str(tasks), problems, {}), print)
    outcomes: Counter[tuple[str, float | None, str]] = Counter()
    for problem in problems:
        if fault := dropped.get(problem.id):
            print(f"{problem.id} is dropped: {fault.detail}")
            continue
        for edit, command in edits(problem.columns).items():
            reward, notes = grade(factory, problem, command)
            outcomes[edit, reward, notes["failure"] or "resolved"] += 1
            if reward != ("fix" in edit):
                print(f"{problem.id}, {edit}: {reward}, {notes['failure']}. {notes.get('evidence', '')}", flush=True)
    for (edit, reward, failure), count in sorted(outcomes.items()):
        print(f"{edit}: {count} of {len(problems)} score {reward:g} ({failure})")


if __name__ == "__main__":
    main()
