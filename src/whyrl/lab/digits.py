"""These tasks are to double or to reverse four digits. The cases about forgetting and abstention share them."""

import random
from functools import cache
from itertools import product

from whyrl.lab.sums import Row

Digits = tuple[int, ...]

DOUBLE, REVERSE = "Double", "Reverse"
LENGTH = 4
HELDOUT_ITEMS = 500  # `whyrl promote` asks for this many.
TRAIN_ITEMS = 1000
ERROR_RATE = 0.15  # The SFT data draws each digit of a reply again with this probability.
WORDS = [f" {DOUBLE}", f" {REVERSE}", "."]
SETTINGS = {"rollout.max_tokens": 8, "rollout.concurrency": HELDOUT_ITEMS, "eval.every": 20}


@cache
def split(name: str) -> list[Digits]:
    """Return the digits of `train`, or those of `heldout`, which are seen neither in SFT nor in RL."""
    every = list(product(range(1, 10), repeat=LENGTH))
    random.Random(0).shuffle(every)
    return every[:HELDOUT_ITEMS] if name == "heldout" else every[HELDOUT_ITEMS:]


def ask(skill: str, digits: Digits, hidden: int | None = None) -> str:
    """Return the question, with `x` in place of the digit at the position `hidden`."""
    return f"{skill} {' '.join('x' if index == hidden else str(digit) for index, digit in enumerate(digits))}."


def solve(skill: str, digits: Digits) -> str:
    return " ".join(map(str, reversed(digits) if skill == REVERSE else (2 * digit for digit in digits)))


def misread(digits: Digits, rng: random.Random) -> Digits:
    return tuple(rng.randint(1, 9) if rng.random() < ERROR_RATE else digit for digit in digits)


def rows(skill: str) -> tuple[list[Row], list[Row]]:
    """Return the training rows and the held-out rows of a skill."""
    train, heldout = (
        [{"prompt": ask(skill, digits), "answer": solve(skill, digits)} for digits in split(name)[:TRAIN_ITEMS]]
        for name in ("train", "heldout")
    )
    return train, heldout
