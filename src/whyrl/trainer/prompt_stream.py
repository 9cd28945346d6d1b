"""The stream of prompts says which problem comes at each position: by the sources' weights, and by the curriculum.

Each source is an endless series of shuffled epochs. With one source and no curriculum, a position decides its problem.
"""

import heapq
import math
import random
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import lru_cache
from itertools import islice
from statistics import fmean
from typing import TypeVar

from whyrl.envs import Problem
from whyrl.rewards.scoring import CORRECT
from whyrl.trainer.inference.sampler import derive_seed
from whyrl.trainer.objectives.advantages import ZERO_VARIANCE_TOLERANCE
from whyrl.trainer.rollout.episode import Episode, by_group
from whyrl.trainer.setup import RunSetup

Item = TypeVar("Item")

HALF = Fraction(1, 2)
MEMORY = 0.5  # A problem's pass rate keeps this much of its earlier value when a new group is measured.
MIDPOINT = 0.5  # Until a problem's rewards have varied, one at or above this counts as a pass.


@dataclass
class PromptStream:
    """This is a run's place in its data. A checkpoint stores it, and each rollout moves on from a copy."""

    consumed: int = 0
    cursors: dict[str, int] = field(default_factory=dict)  # This many rows of each source were taken or skipped.
    pass_rates: dict[str, float] = field(default_factory=dict)
    midpoints: dict[str, float] = field(default_factory=dict)  # These replace `MIDPOINT`, by problem.
    chances: dict[int, float] = field(default_factory=dict)  # The curriculum took this step's groups with these.

    def for_next_step(self) -> "PromptStream":
        return PromptStream(self.consumed, dict(self.cursors), dict(self.pass_rates), dict(self.midpoints))

    def take(self, setup: RunSetup, count: int) -> dict[int, Problem]:
        """Return the next problems by their positions, which become the ids of their groups."""
        if not setup.mixture and setup.recipe.task.curriculum == "none" and not self.cursors:
            self.consumed += count
            return next_problems(setup, self.consumed - count, count)
        turns = self.next_sources(setup, count)
        if setup.recipe.task.curriculum == "none":
            self.pass_rates, self.midpoints = {}, {}  # A fork may have turned it off.
            return {at: self.next_of(setup.problems_of(name), setup, name) for at, name in turns.items()}
        return {at: self.next_by_pass_rate(setup, at, name) for at, name in turns.items()}

    def take_examples(self, setup: RunSetup, count: int) -> dict[int, Episode]:
        if not any(source.examples for source in setup.mixture.values()):
            start, self.consumed = self.consumed, self.consumed + count
            return {at: item_at(setup.examples, at, setup.recipe.seed) for at in range(start, start + count)}
        turns = self.next_sources(setup, count)
        return {at: self.next_of(setup.mixture[name].examples, setup, name) for at, name in turns.items()}

    def next_sources(self, setup: RunSetup, count: int) -> dict[int, str]:
        """Return the source of each next position. The cursors keep each one's place if a fork changes the weights."""
        start, self.consumed = self.consumed, self.consumed + count
        if not self.cursors:
            self.cursors = turns_before(shares_of(setup.weights), start)
        return {position: name for position, (name, _) in source_turns(setup.weights, start, count).items()}

    def next_of(self, items: Sequence[Item], setup: RunSetup, source: str) -> Item:
        cursor = self.cursors.get(source, 0)
        self.cursors[source] = cursor + 1
        return item_at(items, cursor, setup.recipe.seed, source)

    def next_by_pass_rate(self, setup: RunSetup, position: int, source: str) -> Problem:
        """Go on through the source's epochs, and take each problem with a chance that its pass rate decides."""
        recipe = setup.recipe
        rng = random.Random(derive_seed(recipe.seed, "curriculum", position))
        while True:
            problem = self.next_of(setup.problems_of(source), setup, source)
            rate = self.pass_rates.get(key_of(problem), 0.5)  # So a problem that is not yet measured is always taken.
            chance = max(recipe.task.curriculum_floor, 4 * rate * (1 - rate))
            if rng.random() < chance:
                self.chances[position] = chance
                return problem

    def record(self, episodes: list[Episode]) -> None:
        """Update the pass rates from the groups that the curriculum chose. An unscored episode says nothing."""
        for group in by_group(episodes):
            scores = [e.rewards[CORRECT] or 0.0 for e in group if e.reward is not None]
            if scores and group[0].group in self.chances:
                rate = self.measure(key := key_of(group[0].problem), scores)
                self.pass_rates[key] = MEMORY * self.pass_rates.get(key, rate) + (1 - MEMORY) * rate

    def measure(self, key: str, scores: list[float]) -> float:
        """Return a group's pass rate, for rewards of any scale. It is 0 or 1 exactly if the group has no variance."""
        low, high = min(scores), max(scores)
        if high - low <= ZERO_VARIANCE_TOLERANCE:
            return float(low >= self.midpoints.get(key, MIDPOINT))
        if (midpoint := (low + high) / 2) != self.midpoints.get(key, MIDPOINT):
            self.midpoints[key] = midpoint
        return fmean((score - low) / (high - low) for score in scores)


def key_of(problem: Problem) -> str:
    return f"{problem.source}/{problem.id}"


def next_problems(setup: RunSetup, start: int, count: int) -> dict[int, Problem]:
    """Return `count` problems by position, as a new run without a curriculum draws them."""
    return {
        position: item_at(setup.problems_of(name), index, setup.recipe.seed, name)
        for position, (name, index) in source_turns(setup.weights, start, count).items()
    }


def source_turns(weights: Mapping[str, float], start: int, count: int) -> dict[int, tuple[str, int]]:
    """Return each position's source, and how many positions that source has had before it.

    A source's turn n falls at the time (n + 1/2) / share, so every stretch of the stream keeps close to the weights.
    """
    shares = shares_of(weights)
    return dict(enumerate(islice(turns_from(shares, turns_before(shares, start)), count), start))


def shares_of(weights: Mapping[str, float]) -> dict[str, Fraction]:
    total = sum(map(Fraction, weights.values()))
    return {name: Fraction(weight) / total for name, weight in weights.items()}


def turns_before(shares: Mapping[str, Fraction], start: int) -> dict[str, int]:
    """Count each source's turns before the position `start`."""
    earlier = max(0, start - len(shares))  # No more than `start` turns fall up to this time.
    taken = {name: math.floor(earlier * share + HALF) for name, share in shares.items()}
    return taken | {name: turn + 1 for name, turn in islice(turns_from(shares, taken), start - sum(taken.values()))}


def turns_from(shares: Mapping[str, Fraction], taken: Mapping[str, int]) -> Iterator[tuple[str, int]]:
    """Yield the turns that follow those `taken`, without end. The source that is listed first wins a tie."""
    due = sorted(((taken[name] + HALF) / shares[name], rank, name, taken[name]) for rank, name in enumerate(shares))
    while True:
        time, rank, name, turn = due[0]
        heapq.heapreplace(due, (time + 1 / shares[name], rank, name, turn + 1))
        yield name, turn


def item_at(items: Sequence[Item], index: int, seed: int, source: str = "") -> Item:
    epoch, place = divmod(index, len(items))
    return items[epoch_order(len(items), seed, epoch, source)[place]]


@lru_cache(maxsize=512)
def epoch_order(size: int, seed: int, epoch: int, source: str) -> Sequence[int]:
    order = random.Random(derive_seed(seed, "order", epoch, *filter(None, [source]))).sample(range(size), size)
    return array("I", order)
