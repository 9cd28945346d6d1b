"""These build a small repository and a task on it in SWE-bench's format, and run episodes without a model."""

import json
import subprocess
from contextlib import closing
from types import SimpleNamespace

from whyrl.envs.registry import load_env_factory
from whyrl.recipe.load import build_recipe

BROKEN = "def add(a, b):\n    return a - b\n\n\ndef half(a):\n    return a * 2\n\n\ndef same(a):\n    return a\n"
OLD_TESTS = """import unittest
from shop.maths import *

class Maths(unittest.TestCase):
    def test_same(self):
        self.assertEqual(same(1), 1)
"""
NEW_TESTS = """    def test_add(self):
        self.assertEqual(add(20, 3), 23)
    def test_half(self):
        self.assertEqual(half(8), 4)
"""
FIX_ADD, FIX_HALF = "sed -i 's/a - b/a + b/' shop/maths.py", "sed -i 's|a . 2|a / 2|' shop/maths.py"
FIX = f"{FIX_ADD}; {FIX_HALF}"
SPELLINGS = {"pytest": "tests/test_maths.py::Maths::{}", "unittest": "{} (tests.test_maths.Maths)"}


def git(folder, *arguments):
    settings = ["-c", "user.name=a", "-c", "user.email=a@localhost", "-c", "commit.gpgsign=false"]
    return subprocess.check_output(["git", *settings, *arguments], cwd=folder, text=True)


def make_clone(folder, framework="unittest"):
    """Return the task's row. The clone's history goes on to the fix and the hidden tests."""
    files = {"shop/__init__.py": "", "shop/maths.py": BROKEN, "tests/test_maths.py": OLD_TESTS}
    if framework == "pytest":  # the plugins of whyrl's own dependencies take longer to load than the tests to run
        files["pytest.ini"] = "[pytest]\naddopts = --disable-plugin-autoload\n"
    for path, text in (files | {".gitattributes": "tests export-ignore\n", ".gitignore": "build\n"}).items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)
    git(folder, "init", "-q")
    git(folder, "add", "-A")
    git(folder, "commit", "-qm", "Begin")
    base = git(folder, "rev-parse", "HEAD").strip()
    subprocess.run(FIX, shell=True, cwd=folder, check=True)
    (folder / "tests/test_maths.py").write_text(OLD_TESTS + NEW_TESTS)
    git(folder, "commit", "-qam", "Mend")
    name = SPELLINGS[framework].format
    return {
        "instance_id": "Acme__shop-1",
        "repo": "acme/shop",
        "base_commit": base,
        "problem_statement": "add and half are wrong.",
        "patch": git(folder, "diff", "--no-color", base, "--", "shop"),
        "test_patch": git(folder, "diff", "--no-color", base, "--", "tests"),
        "FAIL_TO_PASS": json.dumps([name("test_add"), name("test_half")]),
        "PASS_TO_PASS": [name("test_same")],
    }


def open_task(row, folder, **swe):
    """Return the environment factory, and the row as its problem."""
    (path := folder / "tasks.jsonl").write_text(json.dumps(row) + "\n")
    factory = load_env_factory(
        build_recipe({"model": {"name": "x"}, "task": {"env": "swe", "train": str(path)}, "swe": swe}, "test")
    )
    return factory, factory.read(str(path), "train")[0]


def play(task, *commands, reply=""):
    factory, problem = task
    with closing(factory.new(problem)) as environment:
        environment.start()
        shown = [environment.shell(command) for command in commands]
        messages = [{"role": "assistant", "content": reply}]
        scores = {"reward": environment.reward(messages), "partial": environment.partial_credit(messages)}
        return SimpleNamespace(shown=shown, **scores, **environment.behaviours(messages), **environment.notes)
