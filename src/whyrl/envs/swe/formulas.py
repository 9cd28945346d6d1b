"""`builtin:formulas` generates bugs small enough for a two-layer model, as tasks in SWE-bench's format.

A formula has one function, one operator and one number. The issue says which of them is wrong, but not what it should
be, so only the test can tell. A held-out formula has a layout that training never shows, and its three tokens are
never the right answer there.
"""

import random
from dataclasses import dataclass
from itertools import product

from whyrl.envs.swe.bugs import as_task, inject_bug, pick
from whyrl.files.tables import Row

TOKENS = {"function": ("max", "min", "sum", "len"), "operator": ("+", "-", "*"), "number": tuple("23456789")}
LAYOUTS = {
    "train": (
        "return {function}(xs) {operator} {number}",
        "return {number} {operator} {function}(xs)",
        "t = {function}(xs)\n    return t {operator} {number}",
        "t = {number}\n    return t {operator} {function}(xs)",
        "t = {function}(xs) {operator} {number}\n    return t",
        "t = {number}\n    u = {function}(xs)\n    return u {operator} t",
        "u = xs\n    return ({number} {operator} {function}(u))",
        "u = {function}(xs)\n    t = {number}\n    u = u {operator} t\n    return u",
    ),
    "test": (
        "t = {function}(xs)\n    return {number} {operator} t",
        "u = {number}\n    return {function}(xs) {operator} u",
        "t = xs\n    u = {number} {operator} {function}(t)\n    return u",
        "t = {function}(xs)\n    u = {number}\n    return (t {operator} u)",
    ),
}
SIZES = {"train": 128, "test": 128}
MODULE = "calc"


@dataclass(frozen=True)
class FormulaFunction:
    layout: str
    tokens: dict[str, str]  # These are the right ones, by kind.

    def source(self, **changed: str) -> str:
        return f"def f(xs):\n    {self.layout.format(**self.tokens | changed)}"


def formulas(split: str) -> list[FormulaFunction]:
    """Return every formula of a split. A third of the triples of tokens are held out."""
    triples = [
        {kind: TOKENS[kind][place] for kind, place in zip(TOKENS, places, strict=True)}
        for places in product(*(range(len(each)) for each in TOKENS.values()))
        if (sum(places) % 3 == 0) == (split == "test")
    ]
    return [FormulaFunction(layout, tokens) for tokens in triples for layout in LAYOUTS[split]]


def issue(kind: str) -> str:
    return f"In {MODULE}.py, the {kind} is wrong."


def rows(split: str) -> list[Row]:
    """Return tasks on distinct formulas. The kinds of bug take turns."""
    rng, pool, found = random.Random(f"formulas {split}"), formulas(split), []
    for number in range(1, SIZES[split] + 1):
        formula, kind = pool.pop(pick(rng, range(len(pool)))), list(TOKENS)[number % len(TOKENS)]
        site = "|".join(sorted(TOKENS[kind], key=lambda token: token != formula.tokens[kind]))
        bug = inject_bug(formula.source(**{kind: f"{{{site}}}"}), rng)
        own = {"instance_id": f"formulas-{split}-{number}", "problem_statement": issue(kind), "kind": kind}
        found.append(Row(f"row {number}", as_task("", 1, MODULE, [bug]) | own))
    return found
