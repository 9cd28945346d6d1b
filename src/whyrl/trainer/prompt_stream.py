"""The stream of prompts says which problem comes at each position: by the sources' weights, and by the curriculum.

Each source is an endless series of shuffled epochs. Without a curriculum, a position alone decides its problem.
"""

import math
import random
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import lru_cache
from statistics import fmean
from typing import TypeVar

from whyrl.envs import Problem
from whyrl.rewards.scoring import CORRECT
from whyrl.trainer.inference.sampler import derive_seed
from whyrl.trainer.rollout.episode import Episode, by_group
from whyrl.trainer.setup import RunSetup

Item = TypeVar("Item")

MEMORY = 0.5  # A problem's pass rate keeps this much of its earlier value when a new group is measured.


@dataclass
class PromptStream:
    """This is a run's place in its data. A checkpoint stores it, and each rollout moves on from a copy."""

    consumed: int = 0
    cursors: dict[str, int] = field(
        default_factory=dict
    )  # The curriculum has taken or skipped this many of each source.
    pass_rates: dict[str, float] = field(default_factory=dict)
    chances: dict[int, float] = field(default_factory=dict)  # The curriculum took this step's groups with these.

    def for_next_step(self) -> "PromptStream":
        return replace(self, cursors=dict(self.cursors), pass_rates=dict(self.pass_rates), chances={})

    def take(self, setup: RunSetup, count: int) -> dict[int, Problem]:
        """Return the next problems by their positions, which become the ids of their groups."""
        start, self.consumed = self.consumed, self.consumed + count
        if setup.recipe.task.curriculum == "none":
            self.cursors, self.pass_rates = {}, {}  # A fork may have turned it off.
            return next_problems(setup, start, count)
        turns = source_turns(setup.weights, start, count)
        return {position: self.next_by_pass_rate(setup, position, *turn) for position, turn in turns.items()}

    def take_examples(self, setup: RunSetup, count: int) -> dict[int, Episode]:
        start, self.consumed = self.consumed, self.consumed + count
        if not any(source.examples for source in setup.mixture.values()):
            return {at: item_at(setup.examples, at, setup.recipe.seed) for at in range(start, start + count)}
        return {
            position: item_at(setup.mixture[name].examples, index, setup.recipe.seed, name)
            for position, (name, index) in source_turns(setup.weights, start, count).items()
        }

    def next_by_pass_rate(self, setup: RunSetup, position: int, source: str, index: int) -> Problem:
        """Go on through the source's epochs, and take each problem with a chance that its pass rate decides."""
        recipe, problems, cursor = setup.recipe, setup.problems_of(source), self.cursors.get(source, index)
        rng = random.Random(derive_seed(recipe.seed, "curriculum", position))
        while True:
            problem, cursor = item_at(problems, cursor, recipe.seed, source), cursor + 1
            rate = self.pass_rates.get(key_of(problem), 0.5)  # So a problem that is not yet measured is always taken.
            chance = max(recipe.task.curriculum_floor, 4 * rate * (1 - rate))
            if rng.random() < chance:
                self.cursors[source], self.chances[position] = cursor, chance
                return problem

    def record(self, episodes: list[Episode]) -> None:
        """Update the pass rates from the groups that the curriculum chose. An unscored episode says nothing."""
        for group in by_group(episodes):
            scores = [min(1.0, max(0.0, e.rewards[CORRECT] or 0.0)) for e in group if e.reward is not None]
            if scores and group[0].group in self.chances:
                key, rate = key_of(group[0].problem), fmean(scores)
                self.pass_rates[key] = MEMORY * self.pass_rates.get(key, rate) + (1 - MEMORY) * rate


def key_of(problem: Problem) -> str:
    return f"{problem.source}/{problem.id}"


def next_problems(setup: RunSetup, start: int, count: int) -> dict[int, Problem]:
    """Return `count` problems by position, as a run without a curriculum draws them."""
    return {
        position: item_at(setup.problems_of(name), index, setup.recipe.seed, name)
        for position, (name, index) in source_turns(setup.weights, start, count).items()
    }


def source_turns(weights: Mapping[str, float], start: int, count: int) -> dict[int, tuple[str, int]]:
    """Return each position's source, and how many positions that source has had before it.

    A source's turn n falls at the time (n + 1/2) / share, so every stretch of the stream keeps close to the weights.
    """
    total, half = sum(map(Fraction, weights.values())), Fraction(1, 2)
    shares = {name: Fraction(weight) / total for name, weight in weights.items()}
    earlier = max(0, start - len(shares))  # No more than `start` turns fall up to this time.
    taken = {name: math.floor(earlier * share + half) for name, share in shares.items()}
    turns = {}
    for position in range(sum(taken.values()), start + count):
        name = min(shares, key=lambda each: (taken[each] + half) / shares[each])
        if position >= start:
            turns[position] = name, taken[name]
        taken[name] += 1
    return turns


def item_at(items: Sequence[Item], index: int, seed: int, source: str = "") -> Item:
    epoch, place = divmod(index, len(items))
    return items[epoch_order(len(items), seed, epoch, source)[place]]


@lru_cache(maxsize=512)
def epoch_order(size: int, seed: int, epoch: int, source: str) -> Sequence[int]:
    order = random.Random(derive_seed(seed, "order", epoch, *filter(None, [source]))).sample(range(size), size)
    return array("I", order)
