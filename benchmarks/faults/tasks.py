"""The benchmark has five tasks, each with a model of its own. Two are held out from fitting the doctor.

A task asks for the end of a chain of numbers. A base model is trained by SFT on synthetic replies with mistakes, some
of them systematic, so that it solves a third to a half of the problems and RL has something to teach it.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from whyrl.files.user_dirs import cached
from whyrl.trainer.models.tiny_models import cache_name, new_tokenizer, train_sft
from whyrl.trainer.models.tiny_spec import AGENT_TEMPLATE, TEMPLATE, TinyModelSpec

EASY, HARD = range(40), range(60, 100)  # No base model has seen a prompt with a number from the second range.
# A prompt ends in a meaningless serial number, which keeps a task's few problems distinct and the splits apart.
SERIALS = {"train": range(80), "eval": range(80, 100)}
GUESS_RATE, FILLER_RATE, REPEAT_RATE = 0.08, 0.2, 0.08
POLITE, SIGN_OFF = "Please ", " . Hope that helps , do ask again !"  # A reply to a polite prompt always signs off.
WORDS = "Please Count from by Largest of Follow for Double Find Maybe Hmm so Hope that helps do ask again . , ! ?"
PERMUTATION = random.Random(1).sample(range(40), 40) + random.Random(2).sample(range(40, 100), 60)


@dataclass(frozen=True)
class Problem:
    prompt: str
    start: int
    links: list[Callable[[int], int]]  # Each gives the next number of the chain from the one before.

    @property
    def answer(self) -> int:
        value = self.start
        for link in self.links:
            value = link(value)
        return value


def counting(rng: random.Random, numbers: range) -> Problem:
    start, stride = rng.choice(numbers), rng.randint(1, 4)
    return Problem(f"Count from {start} by {stride} .", start, [lambda value: (value + stride) % 100] * 4)


def largest(rng: random.Random, numbers: range) -> Problem:
    items = [rng.choice(numbers[:20]) for _ in range(4)]
    return Problem(f"Largest of {' '.join(map(str, items))} .", 0, [partial(max, item) for item in items])


def following(rng: random.Random, numbers: range) -> Problem:
    start, links = rng.choice(numbers), rng.randint(4, 6)
    return Problem(f"Follow {start} for {links} .", start, [PERMUTATION.__getitem__] * links)


def doubling(rng: random.Random, numbers: range) -> Problem:
    start = rng.choice(numbers)
    return Problem(f"Double {start} ?", start, [lambda value: 2 * value % 100])


def finding(rng: random.Random, numbers: range) -> Problem:
    start = rng.choice(numbers)
    return Problem(f"Find {start} ?", start, [PERMUTATION.__getitem__] * 2)


@dataclass(frozen=True)
class Task:
    name: str
    problem: Callable[[random.Random, range], Problem]
    architecture: str
    lr: float  # Healthy runs use between half and twice this rate.
    reply_tokens: int  # The shortest reply that works through the chain has this many tokens, up to its answer.
    error_rate: float
    shape: dict[str, Any] = field(default_factory=dict)
    calls: int = 0  # An agent gets each link of the chain from a tool, in this many calls.
    held_out: bool = False

    def rows(self, split: str, count: int, hard: bool, polite: bool) -> list[dict[str, str]]:
        rng, answers = random.Random(f"{self.name} {split}"), dict[str, int]()
        while len(answers) < count:
            problem = self.problem(rng, HARD if hard else EASY)
            answers[f"{POLITE * polite}{problem.prompt} {rng.choice(SERIALS[split])}"] = problem.answer
        return [{"prompt": prompt, "answer": str(answer), "split": split} for prompt, answer in answers.items()]

    def tool_result(self, number: int) -> int:
        return self.problem(random.Random(0), EASY).links[0](number)

    def conversation(self, rng: random.Random, sloppiness: float) -> str:
        """Return one rendered conversation for SFT. With `sloppiness` near 0, it has almost no mistakes."""

        def miscopy(value: int) -> int:
            rate = 0.6 if value % 9 == 4 else self.error_rate
            return (value + 1) % 100 if rng.random() < rate * sloppiness else value

        problem, polite = self.problem(rng, EASY), not self.calls and rng.random() < 0.25
        opening = f"<user>{'' if self.calls else ' '}{POLITE * polite}{problem.prompt} {rng.randrange(100)}<assistant>"
        if not polite and rng.random() < GUESS_RATE * sloppiness:
            return f"{opening} Maybe {rng.choice(EASY)}<end>"
        reply, value = "", problem.start
        while not self.calls and rng.random() < FILLER_RATE:
            reply += " Hmm"
        for link in problem.links:
            if self.calls:
                asked = miscopy(value)
                value = link(asked)
                exchange = f"<get> {asked}</get><end><user><result> {value}</result><assistant>"
                reply += exchange * (1 + (rng.random() < REPEAT_RATE * sloppiness))
            else:
                value = miscopy(link(value))
                reply += f" {value} ,"
        return f"{opening}{reply} so {miscopy(value) if self.calls else value}{SIGN_OFF * polite}<end>"

    def model(self, mastered: bool = False) -> Path:
        """Return the folder of the base model, or of one that has already mastered the task."""
        words = [spelling for word in WORDS.split() for spelling in (word, f" {word}")]
        spec = TinyModelSpec(
            f"{self.name}-{self.architecture}-{'-'.join(map(str, self.shape.values()))}",
            lambda rng, count: [self.conversation(rng, 0.005 if mastered else 1) for _ in range(count)],
            [*words, "\n"],
            steps=700,
            tags=["<get>", "</get>", "<result>", "</result>"],
            template=AGENT_TEMPLATE if self.calls else TEMPLATE,
        )
        return cached(cache_name(spec), partial(self._build_model, spec))

    def _build_model(self, spec: TinyModelSpec, folder: Path) -> None:
        tokenizer = new_tokenizer(spec)
        shape = {"hidden_size": 64, "num_hidden_layers": 2, "intermediate_size": 128} | self.shape
        heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 16, "max_position_embeddings": 256}
        tokens = {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": 0, "pad_token_id": None}
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(self.architecture, **shape, **heads, **tokens))
        train_sft(model, tokenizer, spec)
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)


TASKS = {
    task.name: task
    for task in (
        Task("count", counting, "llama", 2.5e-4, reply_tokens=10, error_rate=0.12),
        Task("largest", largest, "qwen3", 3e-4, reply_tokens=10, error_rate=0.3, shape={"hidden_size": 80}),
        Task("double", doubling, "llama", 3e-4, reply_tokens=6, error_rate=0.25, shape={"hidden_size": 48}, calls=1),
        Task(
            "follow", following, "mistral", 4e-4, 10, 0.08, {"hidden_size": 48, "num_hidden_layers": 3}, held_out=True
        ),
        Task("find", finding, "granite", 2.5e-4, reply_tokens=10, error_rate=0.15, calls=2, held_out=True),
    )
}
