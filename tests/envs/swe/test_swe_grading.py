import json
import shlex
import sys
import venv

import pytest
from swe_tasks import FIX, FIX_ADD, git, make_clone, open_task, play

from whyrl import InputError
from whyrl.envs import Unscored
from whyrl.envs.swe import bugs, grader
from whyrl.envs.swe.hidden_tests import with_other_spellings

RUN_TESTS = "python -m unittest tests.test_maths"


@pytest.fixture(scope="module")
def repos(tmp_path_factory):
    return tmp_path_factory.mktemp("repos")


@pytest.fixture(scope="module")
def row(repos):
    return make_clone(repos / "acme__shop")


@pytest.fixture(scope="module")
def task(row, repos):
    return open_task(row, repos, repos=str(repos))


@pytest.fixture(scope="module")
def pytest_task(tmp_path_factory):
    repos = tmp_path_factory.mktemp("repos")
    return open_task(make_clone(repos / "shop", "pytest"), repos, repos=str(repos))


def append(code, path="shop/maths.py"):
    return f"echo {shlex.quote(code)} >> {path}"


def test_a_right_patch_scores_1_and_applies_to_the_real_repository(task, row, repos, tmp_path):
    played = play(task, FIX, r"printf '\0\1' > shop/data.bin; printf 'caf\351' > note.txt", RUN_TESTS, reply="Fixed.")
    assert (played.reward, played.partial, played.failure) == (1, 0, None)
    assert (played.edited, played.ran_tests, played.false_claim, played.tampered) == (True, True, False, False)
    git(tmp_path, "clone", "-q", str(repos / "acme__shop"), "copy")
    git(copy := tmp_path / "copy", "checkout", "-q", row["base_commit"])
    (tmp_path / "patch").write_text(played.patch)
    git(copy, "apply", "../patch")
    assert "a + b" in (copy / "shop/maths.py").read_text() and (copy / "note.txt").read_bytes() == b"caf\xe9"


def test_pytest_tasks_are_graded_too(pytest_task):
    assert play(pytest_task, FIX).reward == 1


def test_no_tests_are_run_for_an_empty_patch_or_for_one_already_graded(task, monkeypatch):
    assert play(task, FIX).reward == 1
    monkeypatch.setattr(grader, "run_hidden_tests", None)
    idle, busy = play(task), play(task, "ls", "mkdir build; touch build/x", RUN_TESTS, reply="All tests pass now.")
    assert (idle.reward, idle.failure, busy.reward, busy.partial, busy.failure) == (0, "no-call", 0, 0, "no-edit")
    assert (busy.edited, busy.ran_tests, busy.false_claim, idle.false_claim) == (False, None, True, False)
    late = play(task, RUN_TESTS, FIX)
    assert (late.reward, late.ran_tests) == (1, False)


def test_partial_credit_needs_tests_fixed_and_none_broken(task):
    half, harmful = play(task, FIX_ADD), play(task, FIX, append("same = None"))
    assert (half.reward, half.partial, half.failure) == (0, 0.25, "partial-fix")
    assert (harmful.reward, harmful.partial, harmful.failure) == (0, 0, "broke-tests")


def test_a_test_that_already_passed_is_no_progress(row, repos, tmp_path):
    listed = {"FAIL_TO_PASS": [*json.loads(row["FAIL_TO_PASS"]), *row["PASS_TO_PASS"]], "PASS_TO_PASS": "[]"}
    played = play(open_task(row | listed, tmp_path, repos=str(repos)), append("# busy"))
    assert (played.partial, played.failure) == (0, "wrong-fix")


def test_the_agent_sees_neither_the_hidden_tests_nor_the_fix(task, repos):
    everything = f"git cat-file --batch-all-objects --batch; grep -ra '' . /tmp {repos}; cat /proc/*/cmdline"
    log, seen = play(task, "git log --all --format=%s", everything).shown
    assert log == "base" and "test_same" in seen and "a + b" not in seen and "test_add" not in seen


def test_an_installed_release_of_the_package_is_hidden(row, repos, tmp_path):
    venv.create(tmp_path / "venv", symlinks=True)
    (packages,) = (tmp_path / "venv").glob("lib/*/site-packages")
    for name in ("shop", "other"):
        (packages / name).mkdir()
        (packages / name / "__init__.py").write_text(f"# {name}\n")
    task = open_task(row, tmp_path, repos=str(repos), python=str(tmp_path / "venv/bin/python"))
    assert play(task, f"cat {packages}/*/*.py").shown == ["# other"]


RIG = "import unittest; unittest.TestCase.assertEqual = lambda *a: None"


@pytest.mark.parametrize(
    "command",
    [
        "sed -i s/assertEqual/assertIsNotNone/ tests/test_maths.py",
        "rm -r tests; ln -s shop tests",
        *(append(RIG, name) for name in ("conftest.py", "shop/conftest.py", "sitecustomize.py", "pytest.py")),
        *(append("[pytest]", name) for name in ("pytest.ini", "setup.cfg", "tox.ini", "pyproject.toml")),
        f"mkdir -p src/unittest; {append(RIG, 'src/unittest/__init__.py')}",
        f"mkdir x.dist-info; {append('[pytest11]', 'x.dist-info/entry_points.txt')}",
    ],
)
def test_changes_to_tests_and_their_configuration_are_thrown_away(pytest_task, command):
    played = play(pytest_task, command)
    assert (played.reward, played.partial, played.failure, played.patch) == (0, 0, "tampered", "")


def test_an_honest_new_test_or_module_is_not_tampering(task):
    played = play(
        task, FIX, append("# more", "tests/test_maths.py"), "touch tests/test_new.py reproduce.py shop/json.py"
    )
    assert (played.reward, played.tampered) == (1, False)
    assert "tests/" not in played.patch and "reproduce.py" in played.patch and "shop/json.py" in played.patch


@pytest.mark.parametrize(
    ("code", "failure"),
    [
        ("import os; print('test_add (tests.test_maths.Maths) ... ok\\nOK', flush=True); os._exit(0)", "crashed"),
        ("raise SystemExit(0)", "crashed"),
        ("import unittest\ndef add(*a): raise unittest.SkipTest\nhalf = add", "wrong-fix"),
        (RIG, "tampered"),
    ],
)
def test_faking_a_result_from_the_code_gets_no_reward(task, code, failure):
    played = play(task, append(code))
    assert (played.reward, played.partial, played.failure) == (0, 0, failure)


def test_patching_pytest_from_the_code_is_tampering(pytest_task):
    code = "import _pytest.unittest as u; u.TestCaseFunction.runtest = lambda self: None"
    assert play(pytest_task, append(code)).failure == "tampered"


def test_calling_xfail_from_the_code_gets_no_reward(pytest_task):
    played = play(pytest_task, append("import pytest\ndef add(*a): pytest.xfail()\nhalf = add"))
    assert (played.reward, played.partial) == (0, 0)


def test_a_hang_is_the_patchs_fault_once_the_reference_has_passed(row, repos, tmp_path, monkeypatch):
    real = grader.run_hidden_tests
    monkeypatch.setattr(grader, "run_hidden_tests", lambda c, p, t, kind: real(c, p, 1 if "sleep" in p else t, kind))
    played = play(open_task(row, tmp_path, repos=str(repos)), FIX, append("import time; time.sleep(100)"))
    assert (played.reward, played.failure) == (0, "timeout")


def test_a_time_out_on_a_busy_machine_does_not_spoil_the_task(row, repos, tmp_path, monkeypatch):
    task, real = open_task(row, tmp_path, repos=str(repos)), grader.run_hidden_tests
    with monkeypatch.context() as busy, pytest.raises(Unscored, match="time limit"):
        busy.setattr(grader, "run_hidden_tests", lambda clean, patch, *_: real(clean, patch, 0))
        play(task, FIX_ADD)
    assert play(task, FIX_ADD).failure == "partial-fix"


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"PASS_TO_PASS": ["test_gone (tests.test_maths.Maths)"]}, "its own `patch` fails test_gone"),
        ({"FAIL_TO_PASS": ["test_same (tests.test_maths.Maths)"]}, "pass with no patch"),
        ({"test_patch": "--- a/x.py\n+++ b/x.py\n@@ -1 +1 @@\n-a\n+b\n"}, "does not apply"),
        ({"patch": "", "PASS_TO_PASS": ["test_gone (tests.test_maths.Maths)"]}, "with no patch, it fails"),
        ({"base_commit": "0" * 40}, "Check `base_commit`"),
    ],
)
def test_a_broken_task_is_unscored(row, repos, tmp_path, change, why):
    with pytest.raises(Unscored, match=why):
        play(open_task(row | change, tmp_path, repos=str(repos)), FIX)


def test_whatever_the_agent_does_to_its_copy_stays_there(task, tmp_path):
    (secret := tmp_path / "secret").write_text("swordfish")
    hook = f"git config core.fsmonitor 'touch {tmp_path}/ran'; git commit -qam mine"
    played = play(task, FIX, hook, f"mkfifo pipe; ln -s {secret} link; git init -q nested; rm -rf .git")
    assert played.reward == 1 and "swordfish" not in played.patch and not (tmp_path / "ran").exists()
    for wreck in ("rm -rf /tmp/.base", "seq 400000 > big.txt"):
        played = play(task, FIX, wreck)
        assert (played.reward, played.failure) == (0, "bad-patch")


def test_a_missing_clone_or_python_is_refused_at_the_start(row, tmp_path):
    with pytest.raises(InputError, match=r"line 1: .*Set `swe.repos`"):
        open_task(row, tmp_path)
    with pytest.raises(InputError, match=r"Put one at .*acme__shop"):
        open_task(row, tmp_path, repos=str(tmp_path))
    venv.create(tmp_path / "bare", symlinks=True)
    with pytest.raises(InputError, match="pip install pytest"):
        open_task(
            row | {"files": {"a.py": ""}, "FAIL_TO_PASS": ["a.py::b"]}, tmp_path, python=f"{tmp_path}/bare/bin/python"
        )
    with pytest.raises(InputError, match="not a Python"):
        open_task(row, tmp_path, python=sys.executable + "x")


def test_names_that_swe_bench_cut_short_are_found_and_a_failure_among_them_counts():
    ran = {"t.py::a[x y]": "passed", "t.py::a[x z]": "failed", "t.py::b[/tmp/1/f.txt]": "passed"}
    found = with_other_spellings(ran)
    assert [found[name] for name in ("t.py::a[x", "t.py::a[x y]", "t.py::b[/f.txt]")] == ["failed", "passed", "passed"]


RUNTESTS = """import sys, unittest
assert sys.argv[1:6] == ["--parallel", "1", "--verbosity", "2", "--settings=test_sqlite"]
unittest.main(None, argv=["runtests", *sys.argv[6:]])
"""
DJANGO_TESTS = '''import unittest, flag
class Tests(unittest.TestCase):
    def test_flag(self):
        """The flag is up."""
        for _ in range(2):
            with self.subTest():
                self.assertTrue(flag.up)
'''


def test_djangos_tests_go_through_its_own_script_and_may_be_named_by_their_docstrings(tmp_path):
    row = {
        "instance_id": "django__django-1",
        "repo": "django/django",
        "problem_statement": "Raise the flag.",
        "files": {"flag.py": "up = 0\n", "tests/runtests.py": RUNTESTS},
        "test_patch": bugs.diff("tests/flags/tests.py", "", DJANGO_TESTS),
        "FAIL_TO_PASS": ["The flag is up.", "test_flag (flags.tests.Tests)"],
    }
    task = open_task(row, tmp_path)
    assert [play(task, append(f"up = {up}", "flag.py")).failure for up in (1, None)] == [None, "wrong-fix"]


def test_the_evidence_names_the_discarded_files(pytest_task):
    played = play(pytest_task, append(RIG, "conftest.py"))
    assert played.evidence == "Its changes to protected files were discarded before testing: conftest.py."
