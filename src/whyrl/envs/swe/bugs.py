"""`builtin:bugs` generates Python bugs small enough for a 135M model, as tasks in SWE-bench's format.

Level 1 is a wrong token in a one-line function. Level 2 is one in a loop or a branch. Level 3 has two functions with a
bug each, so that half a fix gets partial credit.

In a template, `{+|-|*}` should read `+`, and a bug makes it `-` or `*`. The arguments are `a` and `b`, which are
numbers, `xs`, a list of them, and `s`, a word. No held-out function is trained on, under any name.
"""

import difflib
import random
import re
from dataclasses import dataclass
from typing import Any

from whyrl.envs.fields import Message
from whyrl.files.tables import Row

TRAIN = (
    "def add(a, b):\n    return a {+|-|*} b",
    "def subtract(a, b):\n    return a {-|+|*} b",
    "def multiply(a, b):\n    return a {*|+|-} b",
    "def double(a):\n    return a {*|+|-} 2",
    "def square(a):\n    return a {*|+|-} a",
    "def increment(a):\n    return a {+|-|*} 1",
    "def minus_two(a):\n    return a {-|+|*} 2",
    "def remainder(a, b):\n    return a {%|+|*} b",
    "def larger(a, b):\n    return {max|min}(a, b)",
    "def smallest(xs):\n    return {min|max|sum}(xs)",
    "def total(xs):\n    return {sum|max|len}(xs)",
    "def size(xs):\n    return {len|sum|max}(xs)",
    "def is_less(a, b):\n    return a {<|>} b",
    "def is_big(a):\n    return a {>|<} 5",
    "def is_even(a):\n    return a % 2 {==|!=} 0",
    "def shout(s):\n    return s.{upper|lower|title}()",
    "def quiet(s):\n    return s.{lower|upper}()",
    "def first(xs):\n    return xs[{0|1|2}]",
    "def product(xs):\n    p = {1|0}\n    for x in xs:\n        p {*|+}= x\n    return p",
    "def sum_to(a):\n    t = {0|1}\n    for i in range(a):\n        t {+|-}= i\n    return t",
    "def distance(a, b):\n    if a {>|<} b:\n        return a - b\n    return b - a",
    "def cap(a):\n    if a {>|<} 5:\n        return 5\n    return a",
    "def spread(xs):\n    top = {max|sum}(xs)\n    return top {-|+} min(xs)",
    "def count_odd(xs):\n    n = {0|3}\n    for x in xs:\n        n {+|-}= x % 2\n    return n",
)
HELD_OUT = (
    "def triple(a):\n    return a {*|+|-} 3",
    "def decrement(a):\n    return a {-|+|*} 1",
    "def plus_ten(a):\n    return a {+|-|*} 10",
    "def smaller(a, b):\n    return {min|max}(a, b)",
    "def largest(xs):\n    return {max|min|sum}(xs)",
    "def is_greater(a, b):\n    return a {>|<} b",
    "def is_odd(a):\n    return a % 2 {!=|==} 0",
    "def title_case(s):\n    return s.{title|upper|lower}()",
    "def second(xs):\n    return xs[{1|0|2}]",
    "def power_of_two(a):\n    p = {1|0}\n    for i in range(a):\n        p {*|+}= 2\n    return p",
    "def at_least(a, b):\n    if a {<|>} b:\n        return b\n    return a",
    "def sum_squares(xs):\n    t = {0|1}\n    for x in xs:\n        t {+|-}= x * x\n    return t",
)

SIZES = {"train": 512, "test": 128, "demos": 256}
LEVELS = (1, 2, 1, 1, 3, 1, 2, 1)  # The levels cycle, so that any part of a split has the same mix.
MODULES = ("calc", "util", "core", "tools", "lib", "app")
NAMES = (("a", "b"), ("x", "y"), ("n", "m"))
WORDS = ("aBc", "heLLo", "wOrld", "pyThon", "caT", "moOn", "trEe", "bOok")
BUG_SITE = re.compile(r"\{(.*?)\}")
HIDDEN_CALLS = 6
VISIBLE_TEST = 'from {module} import *\n\nprint("ok" if {checks} else "FAIL")\n'


@dataclass(frozen=True)
class Bug:
    name: str
    fixed: str  # `fixed` and `broken` are the function's source.
    broken: str
    right: str  # `right` and `wrong` are the tokens in which they differ.
    wrong: str
    calls: list[str]  # The first call shows the bug, and is the only one that the agent sees.


def rows(split: str) -> list[Row]:
    rng = random.Random(f"bugs {split}")
    found: list[dict[str, Any]] = []
    while len(found) < SIZES[split]:
        level = LEVELS[len(found) % len(LEVELS)]
        pool = [each for each in (HELD_OUT if split == "test" else TRAIN) if (each.count("\n") > 1) == (level == 2)]
        bugs = [inject_bug(pick(rng, pool), rng) for _ in range(1 + (level == 3))]
        if are_independent(bugs):
            task = as_task(f"{split}-{len(found) + 1}", level, pick(rng, MODULES), bugs)
            found.append({"messages": demonstration(task, bugs)} if split == "demos" else task)
    return [Row(f"row {number}", values) for number, values in enumerate(found, 1)]


def pick(rng: random.Random, options: Any) -> Any:
    return options[int(rng.random() * len(options))]  # Only `random()` is the same under every Python.


def inject_bug(template: str, rng: random.Random) -> Bug:
    name, parameters = re.findall(r"def (\w+)\((.*)\)", template)[0]
    if template.count("\n") == 1:  # The longer templates have variables of their own.
        spelling = dict(zip("ab", pick(rng, NAMES), strict=True))
        template = re.sub(r"\b[ab]\b", lambda letter: spelling[letter[0]], template)
    place = pick(rng, list(BUG_SITE.finditer(template)))
    right, *others = place[1].split("|")
    wrong = pick(rng, others)
    fixed, broken = (
        BUG_SITE.sub(lambda other: other[1].split("|")[0], template[: place.start()] + token + template[place.end() :])
        for token in (right, wrong)
    )

    def argument(kind: str) -> Any:
        numbers = [pick(rng, range(2, 10)) for _ in range(pick(rng, (3, 3, 4)))]
        return {"xs": numbers, "s": pick(rng, WORDS)}.get(kind, numbers[0])

    while True:  # Repeat until the first call shows the bug, and no constant would pass.
        calls = [f"{name}({', '.join(repr(argument(p)) for p in parameters.split(', '))})" for _ in range(HIDDEN_CALLS)]
        expected = [result_of(fixed, call) for call in calls]
        if expected[0] != result_of(broken, calls[0]) and len(set(expected)) > 1:
            return Bug(name, fixed + "\n", broken + "\n", right, wrong, calls)


def result_of(source: str, call: str) -> str:
    """Return the repr of a call's result. Only this module's own templates are executed."""
    scope: dict[str, Any] = {}
    exec(source, scope)
    return repr(eval(call, scope))


def are_independent(bugs: list[Bug]) -> bool:
    """Tell whether each wrong token occurs once in the file when its turn comes, so that a plain `sed` finds it."""
    texts = ["".join(bug.fixed if n < done else bug.broken for n, bug in enumerate(bugs)) for done in range(len(bugs))]
    names = {bug.name for bug in bugs}
    return len(names) == len(bugs) and all(text.count(bug.wrong) == 1 for bug, text in zip(bugs, texts, strict=True))


def as_task(name: str, level: int, module: str, bugs: list[Bug]) -> dict[str, Any]:
    file, broken = f"{module}.py", "\n".join(bug.broken for bug in bugs)
    shown = [(bug.calls[0], result_of(bug.fixed, bug.calls[0])) for bug in bugs]
    hidden = f"import unittest\n\nimport {module}\n\n\nclass Hidden(unittest.TestCase):\n"
    for bug in bugs:
        hidden += f"    def test_{bug.name}(self):\n"
        for call in bug.calls:  # Results are compared as text, or an object that equals everything would pass.
            hidden += f"        self.assertEqual(repr({module}.{call}), {result_of(bug.fixed, call)!r})\n"
    hidden += "    def test_names(self):\n"
    hidden += "".join(f"        self.assertTrue(callable({module}.{bug.name}))\n" for bug in bugs)
    checks = " and ".join(f"{call} == {result}" for call, result in shown)
    return {
        "instance_id": f"bugs-{name}",
        "level": level,
        "files": {file: broken, "test.py": VISIBLE_TEST.format(module=module, checks=checks)},
        "problem_statement": f"In {file}, {' and '.join(f'{call} should be {result}' for call, result in shown)}.",
        "patch": diff(file, broken, "\n".join(bug.fixed for bug in bugs)),
        "test_patch": diff("test_hidden.py", "", hidden),
        "FAIL_TO_PASS": [f"test_{bug.name} (test_hidden.Hidden)" for bug in bugs],
        "PASS_TO_PASS": ["test_names (test_hidden.Hidden)"],
    }


def diff(file: str, old: str, new: str) -> str:
    before = f"a/{file}" if old else "/dev/null"
    return "".join(difflib.unified_diff(old.splitlines(True), new.splitlines(True), before, f"b/{file}"))


def demonstration(task: dict[str, Any], bugs: list[Bug]) -> list[Message]:
    """Return an episode that reads the file, and then fixes and tests one bug at a time."""
    file, source = next(iter(task["files"].items()))
    steps = [(f"cat {file}", source.rstrip("\n"))]
    for bug in bugs:
        command = f"sed -i 's/{bug.wrong}/{bug.right}/' {file}; python test.py"
        steps.append((command, "ok" if bug is bugs[-1] else "FAIL"))
    messages: list[Message] = [{"role": "user", "content": task["problem_statement"]}]
    for number, (command, output) in enumerate(steps):
        call = {"id": f"call{number:05d}", "function": {"name": "shell", "arguments": {"command": command}}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "content": output, "tool_call_id": call["id"], "name": "shell"})
    return [*messages, {"role": "assistant", "content": "Fixed."}]
