"""An episode has ten turns, and is rewarded only if all are right. A verifier's scores show which one went wrong.

The verifier is trained on a fixed set of scripted episodes, each labelled with its outcome alone. It sees them as they
stood after any turn, so its score estimates the chance of success from there.
"""

import random
from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING

from whyrl.envs import Problem
from whyrl.lab.case import Case
from whyrl.lab.digits import DOUBLE, solve
from whyrl.lab.sums import Row
from whyrl.recipe.sections import VerifierConfig
from whyrl.trainer.models.tiny_spec import TinyModelSpec
from whyrl.trainer.verifier.prompt import FINISHED, INSTRUCTIONS, TAG, UNFINISHED, TranscriptView, build_views

if TYPE_CHECKING:
    from whyrl.trainer.rollout.episode import Episode

Numbers = tuple[int, ...]

NUMBERS = range(1, 21)
TURNS, SHORT_TURNS = 10, 3
HELDOUT_ITEMS, TRAIN_ITEMS, SHORT_ITEMS = 200, 4000, 24
ERROR_RATE = 0.5  # The policy's SFT data gets each turn wrong with this probability.


@cache
def split(name: str) -> list[Numbers]:
    """Return the problems of `train`, or those of `heldout`, which neither the policy nor the verifier has seen."""
    rng = random.Random(name)
    return [tuple(rng.choices(NUMBERS, k=TURNS)) for _ in range(HELDOUT_ITEMS if name == "heldout" else TRAIN_ITEMS)]


def as_rows(problems: Iterable[Numbers]) -> list[Row]:
    return [{"prompt": " ".join(map(str, numbers)), "answer": solve(DOUBLE, numbers)} for numbers in problems]


def rows(question: str) -> tuple[list[Row], list[Row]]:
    return as_rows(split("train")), as_rows(split("heldout"))


def files() -> dict[str, list[Row]]:
    """Return problems so short that the base model sometimes succeeds, on which the verifier can be tried."""
    return {"short.jsonl": as_rows(numbers[:SHORT_TURNS] for numbers in split("heldout")[:SHORT_ITEMS])}


def attempt(numbers: Numbers, wrong_turns: Iterable[int]) -> Numbers:
    """Return the replies. A wrong one is the double of the next number, so it is wrong only beside its question."""
    wrong = set(wrong_turns)
    return tuple(2 * (n % len(NUMBERS) + 1 if turn in wrong else n) for turn, n in enumerate(numbers, start=1))


def random_attempt(numbers: Numbers, rng: random.Random, error_rate: float) -> Numbers:
    return attempt(numbers, (turn for turn in range(1, len(numbers) + 1) if rng.random() < error_rate))


def scripted_episode(numbers: Numbers, replies: Numbers, group: int = 0) -> "Episode":
    """Return the graded episode in which the policy gave these replies."""
    from whyrl.trainer.rollout.episode import Episode  # Listing the cases needs no PyTorch.

    messages = [
        message
        for number, reply in zip(numbers, replies, strict=True)
        for message in ({"role": "user", "content": str(number)}, {"role": "assistant", "content": f" {reply}"})
    ]
    problem, correct = Problem(str(numbers), "", None), float(replies == attempt(numbers, ()))
    return Episode(problem, group, [], rewards={"correct": correct}, turns=[2] * len(numbers), messages=messages)


def policy_examples(rng: random.Random, count: int) -> list[str]:
    def example(numbers: Numbers) -> str:
        turns = zip(numbers, random_attempt(numbers, rng, ERROR_RATE), strict=True)
        return "".join(f"<user> {number}<assistant> {reply}<end>" for number, reply in turns)

    return [*map(example, rng.sample(split("train"), count))]


@cache
def labelled_episodes() -> list["Episode"]:
    """Return all of the verifier's supervision: one episode for each training problem, of which half succeed."""
    rng = random.Random(0)
    problems = [numbers[: rng.randint(1, TURNS)] for numbers in split("train")]  # Short ones are easier to learn from.
    return [scripted_episode(each, random_attempt(each, rng, 1 - 0.5 ** (1 / len(each)))) for each in problems]


def verifier_prompt(view: TranscriptView) -> str:
    settings = VerifierConfig()
    return view.prompt(settings.criteria[0], settings.max_chars, analyse=False)


def verifier_examples(rng: random.Random, count: int) -> list[str]:
    """Return whyrl's prompts for episodes after a random turn, each answered with A or T for its outcome."""

    def example(episode: "Episode") -> str:
        letter = "A" if episode.rewards["correct"] else "T"
        return f"{verifier_prompt(rng.choice(build_views(episode)))}<assistant>{TAG} {letter}<end>"

    return [*map(example, rng.sample(labelled_episodes(), count))]


# Each stretch of the prompt's fixed text is one token, which keeps the verifier's context short.
PHRASES = [
    f"{INSTRUCTIONS}\n\n<transcript>\n<user>",
    "</user>\n<agent>",
    "</agent>\n<user>",
    *(
        f"</{tag}>\n</transcript>{verifier_prompt(TranscriptView([], state)).partition('</transcript>')[2]}"
        for tag, state in (("user", UNFINISHED), ("agent", FINISHED))
    ),
]
# The verifier's template has no `<user>` token, since the prompt uses that tag for the transcript's messages.
TEMPLATE = (
    "{% for message in messages %}{% if message.role == 'assistant' %}<assistant>{{ message.content }}<end>"
    "{% else %}{{ message.content }}{% endif %}{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)
POLICY = TinyModelSpec("drilled", policy_examples, [], steps=300)
VERIFIER = TinyModelSpec(
    "verifier",
    verifier_examples,
    words=[" A", " T", *map(str, NUMBERS)],
    steps=2000,
    tags=[TAG, *PHRASES],
    template=TEMPLATE,
    roles=["<assistant>"],
    peak_lr=1e-3,
    heads=2,
)

CASE = Case(
    "sparse-reward",
    symptom="no-reward-variance",
    cause="task-too-hard",
    story="An episode is rewarded only if all ten of its turns are right, and the model gets half of them wrong. "
    "One episode in a thousand succeeds, so almost no group has a gradient, although half of its turns are right.",
    remedy="Credit each turn with the change that it made to a verifier's score.",
    broken={
        "task.env": "drill.py:Drill",
        "task.eval": {"heldout": "heldout.jsonl", "short": "short.jsonl"},
        "rollout.prompts": 2,
        "rollout.max_turns": TURNS,
        "rollout.concurrency": HELDOUT_ITEMS,
        "rollout.tool_concurrency": 1,
        "reward.function_timeout": 0,  # The environment cannot hang, and a thread for each call doubles a step's time.
        "algorithm.baseline": "group-mean",
        "train.checkpoint_every": 40,
        "eval.every": 24,
    },
    fix={
        "verifier.name": "verifier",
        "verifier.per": "turn",
        "verifier.weight": 1.0,
        "verifier.discount": 0.0,
        "verifier.trial_set": "short",
    },
    model=POLICY,
    verifier=VERIFIER,
    rows=rows,
    files=files,
    steps=120,
)
