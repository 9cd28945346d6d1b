"""The task is to look up each pair of neighbouring digits in a table, which a mixture of experts has memorised.

SFT teaches the table while the routers are frozen. The experts specialise, and the routers' margins stay small, so a
small update can send a token to experts that do not know its entry.
"""

import random
from collections.abc import Sequence
from functools import cache
from itertools import pairwise, product

from whyrl.lab.case import Case
from whyrl.lab.sums import Row
from whyrl.trainer.models.tiny_spec import TinyModelSpec

DIGITS, VALUES = range(1, 10), range(10, 41)
TABLE = dict(zip(product(DIGITS, repeat=2), random.Random(0).choices(VALUES, k=len(DIGITS) ** 2), strict=True))
LENGTH = 6
ERROR_RATE = 0.1  # The SFT data draws each entry of a reply at random with this probability.
SIZES = {"heldout": 500, "train": 1000, "sft": 16000}


@cache
def split() -> dict[str, list[tuple[int, ...]]]:
    """Return the digits of each set in `SIZES`. No two sets share any."""
    drawn = iter(random.Random(0).sample(list(product(DIGITS, repeat=LENGTH)), sum(SIZES.values())))
    return {name: [next(drawn) for _ in range(size)] for name, size in SIZES.items()}


def problem(digits: Sequence[int]) -> Row:
    answer = " ".join(str(TABLE[pair]) for pair in pairwise(digits))
    return {"prompt": f"Find {' '.join(map(str, digits))}.", "answer": answer}


def demonstration(digits: Sequence[int], rng: random.Random) -> Row:
    entries = (rng.choice(VALUES) if rng.random() < ERROR_RATE else TABLE[pair] for pair in pairwise(digits))
    return {"prompt": problem(digits)["prompt"], "completion": " ".join(map(str, entries))}


def rows(question: str) -> tuple[list[Row], list[Row]]:
    """Return the training rows and the held-out rows, which are new sequences of the same pairs."""
    return [*map(problem, split()["train"])], [*map(problem, split()["heldout"])]


def files() -> dict[str, list[Row]]:
    rng = random.Random(0)
    return {"sft.jsonl": [demonstration(digits, rng) for digits in split()["sft"]]}


def examples(rng: random.Random, count: int) -> list[str]:
    shown = (demonstration(digits, rng) for digits in rng.sample(split()["sft"], count))
    return ["<user> {prompt}<assistant> {completion}<end>".format(**each) for each in shown]


CASE = Case(
    "routing-drift",
    symptom="routing-flips",
    cause="routing-flips",
    story="A mixture of experts whose routers have small margins takes 32 updates on each rollout. "
    "Those send many tokens to other experts, and the model learns less than it could.",
    remedy="Freeze the routers.",
    first_stage={
        "algorithm.name": "sft",
        "algorithm.updates": 1,
        "algorithm.epochs": 1,
        "moe.freeze_router": True,
        "task.train": "sft.jsonl",
        "rollout.prompts": 32,
        "train.lr": 4e-3,
        "train.schedule": "cosine",
        "train.warmup_steps": 50,
        "train.steps": 500,
        "train.checkpoint_every": 500,
        "eval.every": 0,
    },
    broken={
        "reward.correctness": "text",
        "algorithm.updates": 8,
        "algorithm.epochs": 4,
        "rollout.prompts": 16,
        "rollout.max_tokens": 7,
        "rollout.concurrency": SIZES["heldout"],
        "train.lr": 5e-4,
    },
    fix={"moe.freeze_router": True},
    model=TinyModelSpec("untrained-experts", examples, [" Find", "."], steps=4, experts=32),
    rows=rows,
    files=files,
    steps=20,
)
