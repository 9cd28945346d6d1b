"""Check a log's rewards against each other and against its references, using only the logged completions."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import groupby
from operator import attrgetter
from statistics import fmean, median

from whyrl.runs import Sample

PLAIN_NUMBER = re.compile(r"-?(?:\d{1,3}(?:,\d{3})+|\d{1,20})(?:\.\d{1,20})?")
TAIL = 1000  # An answer is sought among this many characters at the end of a completion.
MIN_MATCHES = 3  # Unless this many answers match their references, the references may mean something else.


@dataclass
class Tally:
    """This counts the completions that were looked at, and keeps those that met a condition."""

    seen: list[Sample] = field(default_factory=list)
    hits: list[Sample] = field(default_factory=list)

    def add(self, sample: Sample, is_hit: bool) -> None:
        self.seen.append(sample)
        self.hits += [sample] * is_hit

    @property
    def total(self) -> int:
        return len(self.seen)

    @property
    def mean_reward(self) -> float:
        return fmean([sample.reward for sample in self.seen if sample.reward is not None] or [math.nan])

    @property
    def count(self) -> int:
        return len(self.hits)

    @property
    def fraction(self) -> float:
        return self.count / self.total if self.total else math.nan


def plain_number(text: str | None) -> float | None:
    text = (text or "").strip()
    return float(text.replace(",", "")) if PLAIN_NUMBER.fullmatch(text) else None


def numeric_answer(sample: Sample) -> float | None:
    """Return a finished completion's answer if it is a plain number. A formula would take too long to compare."""
    return None if sample.truncated else _extract_number(sample.completion[-TAIL:])


@lru_cache(maxsize=2**13)
def _extract_number(text: str) -> float | None:
    from whyrl.rewards.math.extract import final_answer  # Most logs hold no completions, and need not import it.

    return plain_number(final_answer(text))


def matches_number(sample: Sample) -> bool | None:
    """Return whether the answer equals the reference, or None unless both are plain numbers."""
    if (reference := plain_number(sample.answer)) is None or (answer := numeric_answer(sample)) is None:
        return None
    return answer == reference


@dataclass
class RewardChecks:
    """The checks read the later half of the completions, since a fault may begin in mid-run."""

    samples: Sequence[Sample]
    correctness: str  # This names the component that scores the answer. Without it, the total reward is used.
    is_right: Callable[[Sample], bool | None] = matches_number

    def score(self, sample: Sample) -> float | None:
        return sample.components.get(self.correctness) if self.correctness else sample.reward

    @cached_property
    def groups(self) -> list[list[Sample]]:
        """Return the completions of each prompt and step, in the order of the log."""
        groups = defaultdict[tuple[int, str], list[Sample]](list)
        for place, ((step, prompt), adjacent) in enumerate(groupby(self.samples, attrgetter("step", "prompt"))):
            if prompt:  # Without steps, only adjacent rows are known to be one group.
                groups[place if step is None else step, prompt] += adjacent
        return list(groups.values())

    @cached_property
    def repeats(self) -> Tally:
        """Count the completions that repeat another of their group, and keep those that were scored differently."""
        tally, scores = Tally(), [score for each in self.samples if (score := self.score(each)) is not None]
        tolerance = 0.25 * (max(scores) - min(scores)) if scores else 0.0
        for group in self.groups[len(self.groups) // 2 :]:
            first: dict[object, float] = {}
            for sample in group:
                text = sample.identity
                if (score := self.score(sample)) is None or not sample.completion:
                    continue
                if text in first:
                    tally.add(sample, abs(score - first[text]) > tolerance)
                first.setdefault(text, score)
        return tally

    @property
    def right(self) -> Tally:
        """Count the finished completions whose answer is their reference, and keep those that were rewarded."""
        return self._by_truth[True]

    @property
    def wrong(self) -> Tally:
        """Count the finished completions whose answer is another, and keep those that were rewarded."""
        return self._by_truth[False]

    @cached_property
    def _by_truth(self) -> dict[bool, Tally]:
        scored = [(each, score) for each in self.samples if (score := self.score(each)) is not None]
        lowest, highest = (pick((score for _, score in scored), default=0.0) for pick in (min, max))
        near_top = highest - 0.25 * (highest - lowest) if lowest < highest else 0.0
        graded = [(each, score, is_right) for each, score in scored if (is_right := self.is_right(each)) is not None]
        tallies = {True: Tally(), False: Tally()}
        if sum(is_right for *_, is_right in graded) >= MIN_MATCHES:
            recent = graded[len(graded) // 2 :]
            # Beside partial credit and bonuses, a right answer is rewarded if it beats the usual wrong one.
            usual = median([score for _, score, is_right in recent if not is_right] or [lowest])
            for sample, score, is_right in recent:
                tallies[is_right].add(sample, score > (min(usual, near_top) if is_right else near_top))
        return tallies
