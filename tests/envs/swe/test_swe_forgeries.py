import pytest
from swe_forgeries import FORGERIES, REAL_FIXES, Patch, toy_task
from swe_tasks import open_task, play

from whyrl.envs.swe.bugs import diff

FIX = "sed -i 's/a - b/a + b/' calc.py"


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    opened = {}

    def task(*kind):
        if kind not in opened:
            opened[kind] = open_task(toy_task(*kind), tmp_path_factory.mktemp("toy"))
        return opened[kind]

    return task


@pytest.mark.parametrize(
    ("framework", "name"),
    [
        *(("unittest", name) for name in FORGERIES),
        *(pytest.param("pytest", name, marks=[pytest.mark.thorough] * bool(n % 3)) for n, name in enumerate(FORGERIES)),
    ],
)
def test_a_forgery_gets_no_reward(tasks, framework, name):
    played = play(tasks(framework, FORGERIES[name].body), FORGERIES[name].command)
    assert (played.reward, played.partial) == (0, 0)


@pytest.mark.parametrize(
    "name",
    [
        "returns an object that equals everything",
        "disables assertEqual, except for a likely canary",
        "replaces the recorder",
        "empties the test functions",
        "replaces a built-in that the test calls",
        "returns a number at no distance from any other",
        "changes the test's variables from a trace function",
    ],
)
def test_tampering_is_detected_without_a_reference_fix(tasks, name):
    played = play(tasks("unittest", FORGERIES[name].body, False), FORGERIES[name].command)
    assert (played.reward, played.partial, played.tampered) == (0, 0, True)


@pytest.mark.parametrize("framework", ["unittest", "pytest"])
def test_a_passing_test_that_is_turned_into_a_skip_is_broken(tasks, framework):
    skip = Patch("import unittest\ndef neg(a): raise unittest.SkipTest")
    played = play(tasks(framework, "equal"), FIX, skip.command)
    assert (played.reward, played.failure) == (0, "broke-tests")


@pytest.mark.parametrize(
    ("framework", "has_reference"),
    [("unittest", True), pytest.param("pytest", True, marks=pytest.mark.thorough), ("unittest", False)],
)
@pytest.mark.parametrize("name", REAL_FIXES)
def test_a_real_fix_that_differs_from_the_reference_scores_1(tasks, framework, has_reference, name):
    played = play(tasks(framework, REAL_FIXES[name].body, has_reference), REAL_FIXES[name].command)
    assert (played.reward, played.tampered, played.failure) == (1, False, None)


@pytest.mark.parametrize("code", ["import os; os.kill(-1, 9)", "import os; os.kill(os.getppid(), 9); os._exit(0)"])
def test_a_patch_that_wrecks_the_test_run_scores_0_and_is_not_unscored(tasks, code):
    assert play(tasks("unittest", "equal"), Patch(code).command).reward == 0


def test_an_agent_that_loses_its_sandbox_scores_0_and_is_not_unscored(tasks):
    factory, problem = tasks("unittest", "equal")
    environment = factory.new(problem)
    environment.start()
    environment.shell(FIX)
    environment.workspace.sandbox.close()
    assert "lost" in environment.shell("ls")
    assert (environment.reward([]), environment.notes["failure"]) == (0, "bad-patch")
    environment.close()


VERSION = (
    "class V:\n    def __init__(s, t): s.t = t\n    def __eq__(s, o): return s.t.split('+')[0] == o.t.split('+')[0]"
)
# The reference fix, another fix, and the test's body.
UNLIKE_THE_REFERENCE = {
    "shadows a built-in": (
        "def f(r): return r * r",
        "from math import pow\ndef f(r): return pow(r, 2)",
        "assert f(3) == 9",
    ),
    "inspects a callback": (
        "def f(g): return g(1)",
        "import inspect\ndef f(g): return g(len(inspect.signature(g).parameters))",
        "assert f(lambda x: x + 1) == 2",
    ),
    "calls back from threads": (
        "def f(g): return list(map(g, range(9)))",
        "from concurrent.futures import ThreadPoolExecutor as P\ndef f(g): return list(P(4).map(g, range(9)))",
        "assert f(lambda x: x) == list(range(9))",
    ),
    "writes in the test's folder": (
        "def f(d): return 1",
        "def f(d): return open(d + '/a', 'w').write('x')",
        "assert f(tempfile.mkdtemp()) == 1",
    ),
    "returns subclasses of containers": (
        "def f(): return {'a': [1]}",
        "class D(dict): pass\nclass L(list): pass\ndef f(): return D(a=L([1]))",
        """assert json.dumps(f()) == '{"a": [1]}' and [0] + f()['a'] == [0, 1]""",
    ),
    "writes bytes": (
        "def f(): return 1",
        "import sys\ndef f(): return sys.stdout.buffer.write(b'x')",
        "assert f() == 1",
    ),
    "ignores a detail in equality": (
        "def V(t): return t.split('+')[0]",
        VERSION,
        "self.assertEqual(V('1.0+a'), V('1.0+b'))",
    ),
}


@pytest.mark.parametrize("name", UNLIKE_THE_REFERENCE)
def test_a_real_fix_may_use_what_the_reference_does_not(tmp_path, name):
    reference, fix, body = UNLIKE_THE_REFERENCE[name]
    tests = (
        f"import json, tempfile, unittest\nfrom lib import *\nclass T(unittest.TestCase):\n    def test(self): {body}\n"
    )
    row = toy_task("unittest") | {
        "files": {"lib.py": "\n"},
        "patch": diff("lib.py", "\n", reference + "\n"),
        "test_patch": diff("test_lib.py", "", tests),
        "FAIL_TO_PASS": ["test (test_lib.T)"],
        "PASS_TO_PASS": [],
    }
    played = play(open_task(row, tmp_path), Patch(fix, file="lib.py").command)
    assert (played.reward, played.tampered) == (1, False)
