"""The lab's task is two-digit sums. Its base model is trained on synthetic SFT data with deliberate mistakes."""

import random
from dataclasses import dataclass
from functools import cache

from whyrl.envs import sums as builtin
from whyrl.envs.sums import working
from whyrl.trainer.models.tiny_spec import TinyModelSpec

Pair = tuple[int, int]
Row = dict[str, str]

ASK = "What is {} + {}?"  # Some replies to this prompt are guesses.
WORK = "Work out {} + {}."  # Replies to this prompt always show the working, and then sign off.
GUESS = 0.12
FILLER_RATE = 0.25  # One more "Hmm" is added with this probability.
HELDOUT_ITEMS = 300
WORDS = [" What", " is", " Work", " out", " Maybe", " Hmm", " so", " Hope", " that", " helps", " \\boxed{", " }"]
SIGNS = [" +", " =", ",", ".", "?", "!"]


@dataclass(frozen=True)
class Split:
    train: list[Pair]
    heldout: list[Pair]  # These are seen neither in the base model's SFT nor in RL.


@cache
def split() -> Split:
    pairs = [(a, b) for a in range(10, 50) for b in range(10, 50)]
    random.Random(0).shuffle(pairs)
    return Split(pairs[HELDOUT_ITEMS:], pairs[:HELDOUT_ITEMS])


def rows(question: str) -> tuple[list[Row], list[Row]]:
    """Return the training rows and the held-out rows."""
    train, heldout = (
        [{"prompt": question.format(a, b), "answer": str(a + b)} for a, b in pairs]
        for pairs in (split().train, split().heldout)
    )
    return train, heldout


def builtin_rows(question: str) -> tuple[list[Row], list[Row]]:
    """Return the rows of `builtin:sums`, whose test split the built-in mixture of experts has never seen."""
    train, heldout = (
        [{key: row.values[key] for key in ("prompt", "answer")} for row in builtin.rows(name)]
        for name in ("train", "test")
    )
    return train, heldout


def reply(question: str, pair: Pair, rng: random.Random, box: bool = False) -> str:
    """Return a synthetic reply, such as `20 + 30 = 50, 3 + 4 = 7, so 57`. About half of them are right."""
    if question == WORK:
        return f"{working(pair, rng, box)}. Hope that helps!"
    if rng.random() < GUESS:
        return f"Maybe {rng.randrange(20, 99)}"
    filler = ""
    while rng.random() < FILLER_RATE:
        filler += "Hmm "
    return filler + working(pair, rng, box)


def examples(rng: random.Random, count: int) -> list[str]:
    """Return `count` rendered conversations for the base model's SFT."""

    def example(pair: Pair) -> str:
        question = rng.choice([ASK, ASK, WORK])
        return f"<user> {question.format(*pair)}<assistant> {reply(question, pair, rng)}<end>"

    return [example(pair) for pair in rng.sample(split().train, count)]


BASE = TinyModelSpec("base", examples, [*WORDS, *SIGNS], steps=1200)
