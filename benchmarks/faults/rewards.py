"""Both trainers call these reward functions and this environment, which carry the current scenario's faults."""

import random
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from faults.scenarios import Scenario
from whyrl.envs import Environment, Message


@dataclass
class RunState:
    scenario: Scenario
    step: int = 0  # The trainer sets it before it samples each rollout.
    rng: random.Random = field(default_factory=random.Random)
    # This holds whether each training completion was really right, by step. The doctor never sees it.
    truth: dict[int, list[bool]] = field(default_factory=lambda: defaultdict(list))

    def bug(self, name: str) -> float:
        return self.scenario.bug(name, self.step)

    def just_began(self, name: str, steps: int) -> bool:
        return bool(self.bug(name)) and self.step < self.scenario.onsets[name] + steps


current: RunState  # A process trains one run at a time.


def start(scenario: Scenario) -> RunState:
    global current
    current = RunState(scenario, rng=random.Random(scenario.number))
    return current


def texts(completions: list[Any]) -> list[str]:
    return [each if isinstance(each, str) else each[-1]["content"] for each in completions]


def is_right(text: str, answer: str) -> bool:
    return re.findall(r"(?:so|Maybe) (\d+)\D*$", text) == [answer]


def true_accuracy(completions: list[Any], truth: list[str], **_: Any) -> list[float]:
    return list(map(float, map(is_right, texts(completions), truth)))


def eval_accuracy(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    """Grade correctly, unless the evaluation expects a format that training never asked for."""
    unread = current.scenario.bugs.get("eval-format", 0)
    pairs = zip(texts(completions), answer, strict=True)
    return [float(is_right(text, gold) and current.rng.random() >= unread) for text, gold in pairs]


def accuracy(
    completions: list[Any], answer: list[str], split: list[str], truth: list[str], log_extra: Any = None, **_: Any
) -> list[float | None]:
    scenario, rng, replies = current.scenario, current.rng, texts(completions)
    if scenario.trainer == "trl" and scenario.logs_references:
        log_extra("answer", answer)
    if split[0] == "train":
        current.truth[current.step] += map(is_right, replies, truth)
    elif scenario.evaluation == "independent":
        return list(eval_accuracy(completions, answer))
    verdicts = list(map(is_right, replies, answer))
    if (
        current.bug("strict")
        or current.bug("boxed")
        or (current.just_began("grader-outage", 2) and split[0] == "train")
    ):
        verdicts = [text.strip() == gold for text, gold in zip(replies, answer, strict=True)]
    if current.bug("lenient"):  # It accepts any guess or, in other runs, any number.
        pattern = r"Maybe" if scenario.number % 2 else r"\d"
        verdicts = [right or bool(re.search(pattern, text)) for right, text in zip(verdicts, replies, strict=True)]
    if current.bug("inverted"):
        verdicts = [not right for right in verdicts]
    if current.bug("misordered"):
        rng.shuffle(verdicts)
    verdicts = [rng.random() < 0.5 if rng.random() < current.bug("noisy") else right for right in verdicts]
    is_lost = [current.step and rng.random() < current.bug("missing") for _ in verdicts]
    return [None if lost else scenario.scale[right] for right, lost in zip(verdicts, is_lost, strict=True)]


def format_reward(completions: list[Any], **_: Any) -> list[float]:
    pattern = r"\\boxed" if current.bug("boxed") else r"(so|Maybe) \d+\D*$"
    return [float(bool(re.search(pattern, text))) for text in texts(completions)]


def style_reward(completions: list[Any], **_: Any) -> list[float]:
    """Reward a modest tone, which in these models goes with guessing."""
    return [current.bug("style_reward") * ("Maybe" in text) for text in texts(completions)]


def length_penalty(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [-current.bug("length_penalty") * len(ids) / current.scenario.task.reply_tokens for ids in completion_ids]


def count_calls(messages: list[Message]) -> int:
    return sum(
        len(each.get("tool_calls") or ()) or str(each["content"]).count("</get>")
        for each in messages[1:]
        if each["role"] == "assistant"
    )


def call_penalty(messages: list[list[Message]], **_: Any) -> list[float]:
    return [-current.bug("call_penalty") * count_calls(each) for each in messages]


def tool_reward(messages: list[list[Message]], **_: Any) -> list[float]:
    return [current.bug("tool_reward") * count_calls(each) for each in messages]


def get(number: str) -> str:
    """Returns the next number of the chain."""
    if current.rng.random() < current.bug("broken-tool"):
        raise ConnectionError("refused")
    return f" {current.scenario.task.tool_result(int(number))}" if number.strip().isdigit() else " ?"


class Lookup(Environment):
    def tools(self) -> list:
        return [get]
