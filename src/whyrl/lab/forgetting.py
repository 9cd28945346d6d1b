"""A first stage of RL teaches doubling, and a second, which teaches reversing, damages it."""

import random

from whyrl.lab import digits
from whyrl.lab.case import Case
from whyrl.lab.digits import DOUBLE, REVERSE, Digits
from whyrl.lab.sums import Row
from whyrl.trainer.models.tiny_spec import TinyModelSpec

# The SFT data ignores the instruction this often, and picks a skill at random. The two skills therefore compete.
INATTENTION = 0.2


def examples(rng: random.Random, count: int) -> list[str]:
    """Return `count` rendered conversations for the base model's SFT."""

    def example(numbers: Digits) -> str:
        asked = rng.choice([DOUBLE, REVERSE])
        used = rng.choice([DOUBLE, REVERSE]) if rng.random() < INATTENTION else asked
        return f"<user> {digits.ask(asked, numbers)}<assistant> {digits.solve(used, digits.misread(numbers, rng))}<end>"

    return [example(numbers) for numbers in rng.sample(digits.split("train"), count)]


def files() -> dict[str, list[Row]]:
    return dict(zip(("first_train.jsonl", "first.jsonl"), digits.rows(DOUBLE), strict=True))


CASE = Case(
    "forgetting",
    symptom="eval-regression",
    cause="forgetting",
    story="A first stage of RL teaches the model to double digits, and a second teaches it to reverse them. "
    "Nothing in the second stage rewards doubling, so the model gets worse at it while its reward rises.",
    remedy="Mix the first task back in, as a quarter of the prompts.",
    first_stage={"task.train": "first_train.jsonl", "task.eval": "first.jsonl", "train.steps": 20},
    broken={
        **digits.SETTINGS,
        "reward.correctness": "text",
        "task.eval": {"heldout": "heldout.jsonl", "first": "first.jsonl"},
    },
    fix={"task.train": [{"data": "train.jsonl", "weight": 3}, {"data": "first_train.jsonl", "weight": 1}]},
    model=TinyModelSpec("two-skills", examples, digits.WORDS, steps=600),
    rows=digits.rows,
    question=REVERSE,
    files=files,
    regression_set="first",
    steps=80,
)
