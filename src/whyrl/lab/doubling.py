"""The task is to double twelve digits, which chance does not solve. The student's SFT data gets most digits wrong."""

import random

from whyrl.lab.sums import HELDOUT_ITEMS, Row
from whyrl.trainer.models.tiny_spec import TinyModelSpec

DIGITS = 12
FORGETS = 0.55  # This is the error rate per digit, so one reply in 14,000 is right.
TRAIN_ITEMS = 1000
WORDS = [" Double", "."]


def problem(rng: random.Random, error_rate: float = 0.0) -> Row:
    """Return one problem, whose answer leaves each digit undoubled with probability `error_rate`."""
    digits = [rng.randint(1, 9) for _ in range(DIGITS)]
    doubled = [digit if rng.random() < error_rate else 2 * digit for digit in digits]
    return {"prompt": f"Double {' '.join(map(str, digits))}.", "answer": " ".join(map(str, doubled))}


def rows(question: str) -> tuple[list[Row], list[Row]]:
    """Return the training rows and the held-out rows. Among 9^12 problems, no model has seen any of them."""
    rng = random.Random("rows")
    return [problem(rng) for _ in range(TRAIN_ITEMS)], [problem(rng) for _ in range(HELDOUT_ITEMS)]


def examples(rng: random.Random, count: int, error_rate: float = 0.0) -> list[str]:
    return ["<user> {prompt}<assistant> {answer}<end>".format(**problem(rng, error_rate)) for _ in range(count)]


def noisy_examples(rng: random.Random, count: int) -> list[str]:
    return examples(rng, count, FORGETS)


STUDENT = TinyModelSpec("student", noisy_examples, WORDS, steps=400)
TEACHER = TinyModelSpec("teacher", examples, WORDS, steps=300)
