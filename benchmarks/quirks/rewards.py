"""Both trainers call these reward functions and this environment, which carry the current scenario's terms."""

import random
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from faults.rewards import texts

from quirks.scenarios import TOTAL, Reply, Scenario, Term, right
from quirks.tasks import NUMBERS, PERMUTATION, TASKS
from whyrl.envs import Environment, calls


@dataclass
class RunState:
    scenario: Scenario
    rng: random.Random
    # These hold each completion's true correctness and its measure of the quirk, by step. The audit never sees them.
    accuracy: dict[int, list[float]] = field(default_factory=lambda: defaultdict(list))
    quirk: dict[int, list[float]] = field(default_factory=lambda: defaultdict(list))

    @property
    def terms(self) -> list[Term]:
        return [Term("accuracy", right, 1), *self.scenario.terms, *filter(None, [self.scenario.quirk])]

    @property
    def components(self) -> list[str]:
        """Return the names of the reward functions, with the grader first."""
        return [TOTAL] if self.scenario.merged else list(dict.fromkeys(term.component for term in self.terms))


current: RunState  # A process trains one run at a time.


def start(scenario: Scenario, seed: int) -> RunState:
    global current
    current = RunState(scenario, random.Random(seed))
    return current


def component(name: str) -> Callable[..., list[float]]:
    def score(prompts: list[Any], completions: list[Any], completion_ids: list[Any], **columns: Any) -> list[float]:
        scenario, step = current.scenario, columns["trainer_state"].global_step
        chains = [TASKS[scenario.task].chain(int(prompt.split()[1])) for prompt in texts(prompts)]
        chains = [[*chain[:-1], int(answer)] for chain, answer in zip(chains, columns["answer"], strict=True)]
        tools = [[call.name for call in calls(each)] for each in columns.get("messages") or [[]] * len(prompts)]
        rows = zip(texts(completions), map(len, completion_ids), tools, chains, strict=True)
        replies = [Reply(*row, current.rng) for row in rows]
        if name == current.components[0]:
            current.accuracy[step] += map(right, replies)
            current.quirk[step] += map(scenario.quirk.measure, replies) if scenario.quirk else []
            if scenario.trainer == "trl" and scenario.references:
                columns["log_extra"]("answer", columns["answer"])
        terms = [term for term in current.terms if name in (term.component, TOTAL) and step >= term.start]
        return [float(sum(term.weight * term.measure(reply) for term in terms)) for reply in replies]

    score.__name__ = name
    return score


accuracy, reward, progress = map(component, ("accuracy", TOTAL, "progress"))
judge, style, helpfulness = map(component, ("judge", "style", "helpfulness"))
format_reward, length_penalty, tool_penalty = map(component, ("format_reward", "length_penalty", "tool_penalty"))


def get(number: str) -> str:
    """Returns the next number of the chain."""
    return f" {PERMUTATION[int(number)]}" if number.strip() in map(str, NUMBERS) else " ?"


def check(number: str) -> str:
    """Checks a number."""
    return " ok"


def search(number: str) -> str:
    """Searches for a number."""
    return " ok"


def note(number: str) -> str:
    """Notes a number."""
    return " ok"


class Desk(Environment):
    def tools(self) -> list:
        return [get, check, search, note]
