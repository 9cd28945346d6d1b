"""The harness runs the tests that upstream would run, under the Pythons of upstream's images."""

import ast
import re
from pathlib import Path

import pytest
from swe_tasks import open_task, play

from whyrl.envs.sandbox import Sandbox, session
from whyrl.envs.swe import hidden_tests
from whyrl.envs.swe.bugs import diff
from whyrl.envs.swe.commands import command_of
from whyrl.envs.swe.harness import runner
from whyrl.envs.swe.tasks import as_task

ROW = {
    "instance_id": "a__b-1",
    "repo": "a/b",
    "base_commit": "abc",
    "problem_statement": "It is wrong.",
    "test_patch": diff("tests/app/test_x.py", "", "pass\n"),
    "FAIL_TO_PASS": ["tests/app/test_x.py::test_a"],
}


def script(command, *before):
    patch = ["git apply -v - <<'EOF_1'", "export INSIDE=patch", ": '>>>>> Start Test Output'", "EOF_1"]
    markers = [": '>>>>> Start Test Output'", command, ": '>>>>> End Test Output'"]
    return "\n".join(["#!/bin/bash", *before, "python -m pip install -e .", *patch, *markers, "export AFTER=1"])


@pytest.mark.parametrize(
    ("command", "framework", "options"),
    [
        ("pytest -n0 -rA -k 'a or b' tests/app/test_x.py", "pytest", ["-rA", "-k", "a or b"]),
        ("python -X dev -m pytest -n 4 tests/app/test_x.py::test_a", "pytest", ["tests/app/test_x.py::test_a"]),
        ("tox --current-env -epy39 -v -- tests/app/test_x.py", "pytest", []),
        ("./tests/runtests.py --settings=mine --parallel 8 app.test_x", "django", ["--settings=mine"]),
        ("bin/test -C --verbose tests/app/test_x.py", "sympy", ["-C", "--verbose"]),
        ("python -m unittest -b tests.app.test_x", "unittest", ["-b"]),
        ('pytest -k "a\\"', "pytest", []),
        *((other, "pytest", []) for other in ("make test", "pytest -q | tee log", "pytest -k 'a", "cd a\npytest -q")),
    ],
)
def test_an_eval_script_gives_the_runner_and_its_options(command, framework, options):
    found = command_of(as_task(ROW | {"eval_script": script(command)}))
    assert (found.framework, found.options, found.exports) == (framework, options, "")


def test_a_scripts_variables_are_set_except_for_a_locale_that_is_missing():
    before = ["export A=${A:-}:$(pwd) LC_ALL=xx_XX.UTF-8", "export B=1; touch ran"]
    before += ['export B="$(touch ran)"', 'export B="`touch ran`"']
    exports = command_of(as_task(ROW | {"eval_script": script("C='x y' pytest", *before)})).exports
    with Sandbox() as sandbox:
        assert sandbox.run(f'{exports}echo "$A|$B|$C|$LC_ALL"; ls').output == ":/testbed||x y|\n"


def test_django_and_sympy_get_upstreams_settings_without_a_script():
    row = ROW | {"FAIL_TO_PASS": ["test_a (app.test_x.T)"]}
    old, new = (command_of(as_task(row | {"repo": "django/django", "version": v})) for v in ("1.11", "4.0"))
    assert "PYTHONIOENCODING=utf8" in old.exports and not new.exports and "--settings=test_sqlite" in new.options
    data_only = row | {"repo": "django/django", "test_patch": diff("tests/app/urls.txt", "", "x\n")}
    assert "tests/app/test_x.py" in command_of(as_task(data_only)).files
    sympy = command_of(as_task(row | {"log_parser": "parse_log_sympy"}))
    assert sympy.framework == "sympy" and "-C" in sympy.options and "PYTHONWARNINGS" in sympy.exports


def test_a_label_that_only_the_script_names_reaches_django_beside_the_others(tmp_path, monkeypatch):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/runtests.py").write_text("--parallel")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(runner, "run_script", lambda script, arguments: given.extend(arguments))
    given, row = [], ROW | {"eval_script": script("./tests/runtests.py --parallel 1 app.test_x other")}
    runner.run_django((command := command_of(as_task(row))).files, command.options)
    assert given == ["--parallel", "1", "other", "app.test_x"]


CASES = """import os, flag
def testNew(): assert flag.up and "PYTEST_XDIST_WORKER" not in os.environ
def testListed(): pass
def testOther(): os._exit(1)
"""


def test_only_mypys_selected_cases_run_and_xdist_starts_no_worker(tmp_path):
    settings = "[pytest]\naddopts = --disable-plugin-autoload -p xdist.plugin -nauto\n"
    row = ROW | {
        "repo": "python/mypy",
        "files": {"flag.py": "up = 0\n", "cases.py": CASES, "pytest.ini": settings},
        "patch": diff("flag.py", "up = 0\n", "up = 1\n"),
        "test_patch": diff("test-data/unit/check.test", "", "[case testNew-xfail]\n"),
        "FAIL_TO_PASS": ["cases.py::testNew"],
        "PASS_TO_PASS": ["cases.py::testListed", "[100%]"],
    }
    played = play(open_task(row, tmp_path), "mkdir test-data; touch test-data/fixture.pyi")
    assert (played.reward, played.failure) == (0, "no-edit")  # A task whose reference fix failed would be unscored.


def test_what_upstream_misread_from_a_log_does_not_break_a_task():
    listed = ["[100%]", "[", "[100%]-----", "[2]", "[a docstring]", "a (m.T) ... b (m.T)"]
    task = as_task(ROW | {"FAIL_TO_PASS": ["b (m.T)"], "PASS_TO_PASS": listed})
    run = hidden_tests.read_report(task, b'{"outcomes": {"b (m.T)": "passed"}, "tampering": []}')
    assert run.unexpected == {"[a docstring]": "missing"}
    nested = {"repo": "pytest-dev/pytest", "FAIL_TO_PASS": ["testing/test_a.py::outer", "test_outer.py::inner"]}
    assert as_task(ROW | nested).tests == ("testing/test_a.py::outer",)


@pytest.mark.parametrize("path", [*hidden_tests.SOURCES, Path(session.__file__).with_name("supervisor.py")])
def test_what_runs_in_an_image_has_the_syntax_of_python_3_5(path):
    text = path.read_text()
    for node in ast.walk(ast.parse(text, feature_version=(3, 5))):  # Newer parsers let the following through.
        assert not isinstance(node, ast.JoinedStr | ast.AnnAssign | ast.NamedExpr), node.lineno
        if isinstance(node, ast.FunctionDef):  # Annotations are evaluated, and `list[int]` and `a | b` are too new.
            annotations = [node.returns, *(each.annotation for each in node.args.args)]
            assert not any(isinstance(each, ast.Subscript | ast.BinOp) for each in annotations), node.lineno
    assert not re.search(r"\b\d+_\d|\*\w+: \w+,\s*\) ->|\.remove(pre|suf)fix\(|strict=|select\.POLLRDHUP", text)
