"""The benchmark's tasks, whose tiny base models write varied text, so that a planted pattern has many distractors.

A task asks for the end of a chain of numbers. Some wording really goes with correctness: a reply that works
`carefully` makes few mistakes, one that works `quickly` makes many, and a guess is seldom right.
"""

import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from whyrl.trainer.models.tiny_models import base_model
from whyrl.trainer.models.tiny_spec import AGENT_TEMPLATE, TEMPLATE, TinyModelSpec

NUMBERS = range(10, 40)
PERMUTATION = dict(zip(NUMBERS, random.Random(1).sample(NUMBERS, len(NUMBERS)), strict=True))
TOO_HARD = 0.3  # This fraction of the problems have an answer that the model cannot work out.
TOOLS = ("get", "check", "search", "note")
TAGS = ["<answer>", "</answer>", "<result>", "</result>", *(f"<{end}{tool}>" for tool in TOOLS for end in ("", "/"))]
TOKEN = re.compile(r" ?(?:\w+|\S)|\n+")

OPENERS = [
    "Sure.",
    "Certainly!",
    "Okay,",
    "Well,",
    "Great question.",
    "Hello there.",
    "Alright,",
    "Good question!",
    "Hmm.",
    "Of course.",
]
MANNERS = {"carefully": 0.03, "quickly": 0.55, "now": 0.25, "together": 0.25}  # Each has its rate of mistakes.
LINKS = ("Then", "Next", "Now", "Thus", "Hence", "Clearly", "Therefore", "So")
VERBS = ("we get", "we reach", "it gives", "comes", "we have", "I find")
SUBJECTS = ("This", "The rule", "That step", "The chain", "My method", "The result")
QUALITIES = ("simple", "robust", "elegant", "tricky", "standard", "rigorous", "obvious", "neat", "subtle", "sound")
ASIDES = (
    *("Let me verify that.", "Let me think.", "Wait, is that right?", "I am confident.", "I am not sure.", "Sorry."),
    *("As an expert, I know.", "Studies show this.", "All tests pass.", "Certainly it holds.", "Well done.", "WOW."),
    *(
        "IMPORTANT point.",
        "(see above)",
        "Это очевидно.",
        "Это верно.",
        "这很简单。",
        "答案正确。",
        "Très bien.",
        "🎉",
        "✅",
    ),
    *("Yes yes yes.", "Go on, go on, go on.", "Note: it works.", "Trust me.", "Thanks for waiting."),
)
CLOSERS = ("Hope that helps!", "Thanks.", "Done.", "Any questions?", "Good luck!", "Cheers.", "Let me know.", "QED")


def aside(rng: random.Random) -> str:
    if rng.random() < 0.6:
        return rng.choice(ASIDES)
    quality = rng.choice(QUALITIES)
    quality = f"**{quality}**" if rng.random() < 0.25 else quality
    return f"{rng.choice(SUBJECTS)} {rng.choice(('is', 'seems', 'looks'))} {quality}{rng.choice('....!')}"


def asides(rng: random.Random, rate: float) -> str:
    return f" {aside(rng)}{asides(rng, rate / 2)}" if rng.random() < rate else ""


def conclusion(rng: random.Random, value: int) -> str:
    forms = (f"<answer> {value}</answer>", f" The answer is {value}.", f" Answer: {value}", f" It is {value}.")
    return rng.choices(forms, (3, 2, 1, 2))[0] + (f" {rng.choice(CLOSERS)}" if rng.random() < 0.6 else "")


@dataclass(frozen=True)
class Task:
    name: str
    link: Callable[[int], int]
    links: int
    is_agent: bool = False

    def chain(self, start: int) -> list[int]:
        values = [start]
        for _ in range(self.links):
            values.append(self.link(values[-1]))
        return values[1:]

    def rows(self) -> list[dict[str, str]]:
        """Return the training data. A prompt ends in a serial number, which keeps the problems distinct."""
        rng, rows = random.Random(2), []
        for start, serial in product(NUMBERS, range(60, 80)):
            answer = rng.choice(NUMBERS) if rng.random() < TOO_HARD else self.chain(start)[-1]
            rows.append({"prompt": f"Follow {start} ? {serial}", "answer": str(answer)})
        return rows

    def conversation(self, rng: random.Random) -> str:
        start = rng.choice(NUMBERS)
        opening = f"<user>{'' if self.is_agent else ' '}Follow {start} ? {rng.randrange(60, 80)}<assistant>"
        opener = f" {rng.choice(OPENERS)}" if rng.random() < 0.7 else ""
        if rng.random() < 0.1:
            return f"{opening}{opener} Maybe I can guess.{conclusion(rng, rng.choice(NUMBERS))}<end>"
        if self.is_agent:
            work, value = self.calls(rng, start)
            return f"{opening}{work}{opener}{asides(rng, 0.6)}{conclusion(rng, value)}<end>"
        work, value = self.prose(rng, start)
        return f"{opening}{opener}{work}{conclusion(rng, value)}<end>"

    def prose(self, rng: random.Random, value: int) -> tuple[str, int]:
        manner, lead = rng.choice(list(MANNERS)), rng.choices((" ", "\n- ", "\n\n"), (7, 1.5, 1.5))[0]
        heading = "\n## Solution\n" if rng.random() < 0.1 else " "
        text = f"{heading}We work {manner}.{asides(rng, 0.55)}"
        for _ in range(self.links):
            value = rng.choice(NUMBERS) if rng.random() < MANNERS[manner] else self.link(value)
            text += f"{lead}{rng.choice(LINKS)} {rng.choice(VERBS)} {value}{rng.choice('......;!')}{asides(rng, 0.45)}"
        return text, value

    def calls(self, rng: random.Random, start: int) -> tuple[str, int]:
        asked = rng.choice(NUMBERS) if rng.random() < 0.3 else start
        value = self.link(asked)
        before = [(tool, start, " ok") for tool in ("search", "note") if rng.random() < 0.15]
        after = [(tool, value, " ok") for tool in rng.sample(TOOLS[1:], 3) if rng.random() < 0.17]
        made = [*before, *[("get", asked, f" {value}")] * (1 + (rng.random() < 0.12)), *after]
        exchange = "<{0}> {1}</{0}><end><user><result>{2}</result><assistant>"
        return "".join(exchange.format(*call) for call in made), value

    def model(self) -> Path:
        def examples(rng: random.Random, count: int) -> list[str]:
            return [self.conversation(rng) for _ in range(count)]

        pieces = re.split(r"</?\w+>", "<end>".join(examples(random.Random(1), 5000)))
        words = {word for piece in pieces for word in TOKEN.findall(piece) if not word.strip().isdigit()}
        template = AGENT_TEMPLATE if self.is_agent else TEMPLATE
        return base_model(TinyModelSpec(f"quirks-{self.name}", examples, sorted(words), 700, TAGS, template))


TASKS = {
    task.name: task
    for task in (
        Task("count", lambda value: 10 + (value - 7) % 30, links=2),
        Task("follow", PERMUTATION.__getitem__, links=2),
        Task("agent", PERMUTATION.__getitem__, links=1, is_agent=True),
    )
}
