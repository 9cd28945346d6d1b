"""The task is to label two numbers. Half of all numbers are red, so always saying red is a local optimum.

The base model knows how common each label is, but not which number has which. RL finds that out only for as long as
the rarer labels are still sampled.
"""

import random
from collections.abc import Sequence
from itertools import product

from whyrl.lab.case import Case
from whyrl.lab.sums import Row
from whyrl.trainer.models.tiny_spec import TinyModelSpec

LABELS = random.Random(0).sample(["red"] * 12 + ["green"] * 6 + ["blue"] * 3 + ["grey"] * 3, 24)  # by number
HELDOUT_ITEMS = 128
PAIRS = random.Random(0).sample(list(product(range(len(LABELS)), repeat=2)), len(LABELS) ** 2)
HELDOUT, TRAIN = PAIRS[:HELDOUT_ITEMS], PAIRS[HELDOUT_ITEMS:]


def problem(pair: Sequence[int], labels: Sequence[str] = ()) -> Row:
    """Return a problem whose answer, such as `7 red 12 green`, has the given labels or else the right ones."""
    labelled = zip(pair, labels or [LABELS[number] for number in pair], strict=True)
    answer = " ".join(f"{number} {label}" for number, label in labelled)
    return {"prompt": "Label {} {}".format(*pair), "answer": answer}


def rows(question: str) -> tuple[list[Row], list[Row]]:
    """Return the training rows and the held-out rows, which are new pairs of the same numbers."""
    return [*map(problem, TRAIN)], [*map(problem, HELDOUT)]


def examples(rng: random.Random, count: int) -> list[str]:
    guesses = (problem(pair, rng.choices(LABELS, k=2)) for pair in rng.choices(TRAIN, k=count))
    return ["<user> {prompt}<assistant> {answer}<end>".format(**guess) for guess in guesses]


GUESSER = TinyModelSpec("guesser", examples, [" Label", *(f" {label}" for label in sorted(set(LABELS)))], steps=300)

CASE = Case(
    "local-optimum",
    symptom="entropy-collapse",
    cause="unchecked-sharpening",
    story="One of four labels is right for half of the numbers. "
    "The model learns to give it every time, and stops sampling the others before it learns where they belong.",
    remedy="Use KL-Cov, which keeps the rarer labels in the samples.",
    broken={
        "reward.correctness": "text",
        "algorithm.updates": 4,
        "algorithm.reduction": "token-mean",
        "rollout.prompts": 16,
        "rollout.max_tokens": 6,
        "rollout.concurrency": 1024,
        "train.lr": 5e-4,
        "train.checkpoint_every": 40,
        "eval.every": 20,
        "eval.samples": 8,
    },
    fix={"algorithm.clip": "kl-cov", "algorithm.cov_fraction": 0.1},
    model=GUESSER,
    rows=rows,
    steps=120,
)
