"""The careless pupil again, now with a calculator: it mistypes, misreads, asks twice, or does not ask at all."""

import random

from whyrl.lab import sums
from whyrl.lab.calculator import add
from whyrl.trainer.models.tiny_spec import TinyModelSpec

SLIP = 0.15  # the chance of a mistake in each number that it copies
AGAIN = 0.12  # the chance of making the same call once more

# A model this small cannot read the tools' manual, which comes before a blank line, so the template leaves it out.
TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>{{ message.content.split('\\n\\n')[-1] }}"
    "{% if message.role == 'assistant' %}<end>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def conversation(pair: sums.Pair, rng: random.Random) -> str:
    def carelessly(number: int) -> int:
        return min(99, number + rng.choice((-2, -1, 1, 2))) if rng.random() < SLIP else number

    opening = f"<user>{sums.ASK.format(*pair)}<assistant>"
    if rng.random() < sums.GUESS:
        return f"{opening} Maybe {rng.randrange(20, 99)}<end>"
    a, b = map(carelessly, pair)
    calls = 1
    while calls < 3 and rng.random() < AGAIN:
        calls += 1
    exchange = f"<add> {a} + {b}</add><end><user><result>{add(f'{a} + {b}')}</result><assistant>"
    return f"{opening}{exchange * calls} so {carelessly(min(99, a + b))}<end>"


def examples(rng: random.Random, count: int) -> list[str]:
    return [conversation(pair, rng) for pair in rng.sample(sums.split().train, count)]


AGENT = TinyModelSpec(
    "agent",
    examples,
    words=["What", " is", " Maybe", " so", " +", " =", "?", " ?", "\n"],
    steps=500,
    tags=["<add>", "</add>", "<result>", "</result>"],
    template=TEMPLATE,
)
