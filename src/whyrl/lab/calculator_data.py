"""This is the lab agent's synthetic SFT data. It may mistype or misread a number, repeat a call, or make no call."""

import random

from whyrl.lab import sums
from whyrl.lab.calculator import add
from whyrl.trainer.models.tiny_spec import AGENT_TEMPLATE, TinyModelSpec

COPY_ERROR_RATE = 0.15  # Each number is miscopied with this probability.
REPEAT_CALL_RATE = 0.12  # A call is repeated with this probability.


def conversation(pair: sums.Pair, rng: random.Random) -> str:
    """Return one rendered conversation about a sum, with random mistakes."""

    def noisy_copy(number: int) -> int:
        return min(99, number + rng.choice((-2, -1, 1, 2))) if rng.random() < COPY_ERROR_RATE else number

    opening = f"<user>{sums.ASK.format(*pair)}<assistant>"
    if rng.random() < sums.GUESS:
        return f"{opening} Maybe {rng.randrange(20, 99)}<end>"
    a, b = map(noisy_copy, pair)
    calls = 1
    while calls < 3 and rng.random() < REPEAT_CALL_RATE:
        calls += 1
    exchange = f"<add> {a} + {b}</add><end><user><result>{add(f'{a} + {b}')}</result><assistant>"
    return f"{opening}{exchange * calls} so {noisy_copy(min(99, a + b))}<end>"


def examples(rng: random.Random, count: int) -> list[str]:
    return [conversation(pair, rng) for pair in rng.sample(sums.split().train, count)]


AGENT = TinyModelSpec(
    "agent",
    examples,
    words=["What", " is", " Maybe", " so", " +", " =", "?", " ?", "\n"],
    steps=500,
    tags=["<add>", "</add>", "<result>", "</result>"],
    template=AGENT_TEMPLATE,
)
