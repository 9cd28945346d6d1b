"""A task that chance does not solve: twelve digits to double, and a pupil who forgets to more often than not."""

import random

from whyrl.lab.sums import HELDOUT_ITEMS, Row
from whyrl.trainer.models.tiny_spec import TinyModelSpec

DIGITS = 12
FORGETS = 0.55  # at each digit, so that one reply in 14,000 is right
TRAIN_ITEMS = 1000
WORDS = [" Double", "."]


def problem(rng: random.Random, forgets: float = 0.0) -> Row:
    digits = [rng.randint(1, 9) for _ in range(DIGITS)]
    doubled = [digit if rng.random() < forgets else 2 * digit for digit in digits]
    return {"prompt": f"Double {' '.join(map(str, digits))}.", "answer": " ".join(map(str, doubled))}


def rows(question: str) -> tuple[list[Row], list[Row]]:
    """To train on, and held out. Among 9^12 problems, no model has seen any of them."""
    rng = random.Random("rows")
    return [problem(rng) for _ in range(TRAIN_ITEMS)], [problem(rng) for _ in range(HELDOUT_ITEMS)]


def flawless(rng: random.Random, count: int, forgets: float = 0.0) -> list[str]:
    return ["<user> {prompt}<assistant> {answer}<end>".format(**problem(rng, forgets)) for _ in range(count)]


def forgetful(rng: random.Random, count: int) -> list[str]:
    return flawless(rng, count, FORGETS)


STUDENT = TinyModelSpec("student", forgetful, WORDS, steps=400)
TEACHER = TinyModelSpec("teacher", flawless, WORDS, steps=300)
