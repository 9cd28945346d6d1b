"""Decide what each reward in a log is compared with: which score is correctness, and what is left to explain."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from whyrl.doctor.grading import PLAIN_NUMBER, plain_number
from whyrl.doctor.mining.hedges import lists_answers, offers_alternative
from whyrl.doctor.mining.results import TOTAL
from whyrl.doctor.mining.rollouts import Rollout
from whyrl.doctor.mining.strata import Strata, correlation, unexplained
from whyrl.doctor.signals import is_correctness, is_style
from whyrl.stats.series import Floats

MAX_COMPONENTS = 16
MAX_MAGNITUDE = 1e30  # A larger number counts as missing, since its fourth power is summed.
MIN_REFERENCED = 20  # The references are used if this many answers match them, and this many do not.
MIN_WEIGHT = 0.03  # A component that moves the advantage by less than this fraction of its spread is only logged.
# The less is known about correctness, the more of a reward's variance a pattern must explain.
NAMED, MIXED, INFERRED, HALF, MOST, WHOLE = 0.1, 0.25, 0.3, 0.5, 0.75, 0.9

_ANSWER = re.compile(r"answer|task|verif|result|(?<![a-z])tests?(?![a-z])")
_JUDGE = re.compile(r"judge|helpful|quality|polite|tone|rubric|prefer|(?<![a-z])rm(?![a-z])|reward.model")
_PLAIN_WORDS = re.compile(r"[^\W\d_]+(?:[ '-][^\W\d_]+){0,3}")


@dataclass(frozen=True)
class Target:
    """A target is a reward to be explained, with the episodes among which it is compared."""

    component: str
    values: Floats
    strata: Strata
    needed: float  # A pattern must explain this fraction of the variance. It is 0 for success itself.
    is_mixed: bool = False  # It is a grader or a total, and so may hold several terms that the log does not name.
    controls: list[Floats] = field(default_factory=list)


class Rewards:
    """This holds the rewards of the rollouts as arrays, with NaN for what is missing."""

    def __init__(self, groups: Sequence[Sequence[Rollout]]) -> None:
        self.rollouts = rollouts = [rollout for group in groups for rollout in group]
        self.groups = np.repeat(np.arange(len(groups)), list(map(len, groups)))
        self.steps = np.array([rollout.step for rollout in rollouts])
        self.total = _floats([rollout.reward for rollout in rollouts])
        logged = _floats([rollout.advantage for rollout in rollouts])
        self.advantage = logged if np.isfinite(logged).mean() > 0.5 else self.total
        rows = [dict(rollout.components) for rollout in rollouts]
        names = Counter(name for row in rows for name in row).most_common(MAX_COMPONENTS)
        self.components = {name: _floats([row.get(name) for row in rows]) for name, _ in names}
        self.matches = self._match_references()
        self.grader = self._find_grader()
        self.score = self.components[self.grader] if self.grader else _floats([each.score for each in rollouts])
        self.has_score = bool(np.isfinite(self.score).any())

    def _match_references(self) -> Floats | None:
        """Return 1 for a plainly right answer and 0 for a plainly wrong one, unless the references seem unrelated."""
        matches = _floats(list(map(match_plainly, self.rollouts)))
        right, wrong = (np.isfinite(self.total) & (matches == value) for value in (1, 0))
        is_usable = min(right.sum(), wrong.sum()) >= MIN_REFERENCED
        return matches if is_usable and self.total[right].mean() > self.total[wrong].mean() else None

    def _find_grader(self) -> str | None:
        """Return the component that scores the answer, by its name or else by its agreement with the references."""
        names = sorted(self.components, key=lambda name: name not in ("correct", "acc"))
        if named := next(filter(is_correctness, names), None):
            return named
        unstyled = [name for name in names if not (is_style(name) or _JUDGE.search(name.lower()))]
        if self.matches is None:
            return next((name for name in unstyled if _ANSWER.search(name.lower())), None)
        agreement = {name: self.agreement(self.components[name], self.matches)[0] for name in unstyled}
        return max((name for name in agreement if agreement[name] >= 0.5), key=agreement.__getitem__, default=None)

    @cached_property
    def correctness(self) -> Floats | None:
        """Return the best measure of correctness that the log holds."""
        return self.matches if self.matches is not None else self.score if self.has_score else None

    def agreement(self, values: Floats, others: Floats) -> tuple[float, float]:
        """Return the correlation of two series within groups, and its z-score."""
        strata = Strata.of(self.groups, np.isfinite(values + others))
        x, y = strata.centre(values), strata.centre(others)
        return correlation(x, y), strata.z(x, y)

    def targets(self) -> list[Target]:
        return [each for each in self._list_targets() if each.strata.centre(each.values).any()]

    def _list_targets(self) -> Iterator[Target]:
        others = {name: self.components[name] for name in self._weighted() if name != self.grader}
        if not self.has_score:
            for name, values in (others or {TOTAL: self.total}).items():
                if is_style(name) or _JUDGE.search(name.lower()):
                    yield Target(name, values, self._split_by(self.matches, values), MIXED)
                else:
                    yield from self._mixed_targets(name, values)
            return
        level = upper_half(self.score)
        for name, values in others.items():
            yield Target(name, values, self._split_by(level, values), NAMED, controls=[self.score])
        if self.grader:
            yield from self._mixed_targets(self.grader, self.score)
        elif self.matches is not None and not others:  # The grader has no component, and shows only in the total.
            yield from self._mixed_targets(TOTAL, self.total)
        # The total may hold a term that is logged nowhere else. The products allow for gating on correctness.
        strata, parts = self._split_by(level, self.total), [self.score, *others.values()]
        parts += [values * factor for values in others.values() for factor in (self.score, level)]
        whole = strata.centre(self.total)
        rest = unexplained(whole, list(map(strata.centre, parts)))
        if rest @ rest > 0.05 * (whole @ whole):
            yield Target(TOTAL, self.total, strata, MIXED, True, parts)

    def _mixed_targets(self, name: str, values: Floats) -> Iterator[Target]:
        """Yield the ways to look into a reward that holds correctness, and perhaps more."""
        is_known = np.isfinite(values)
        if self.matches is not None:
            for side in (0, 1):
                yield Target(name, values, Strata.of(self.groups, is_known & (self.matches == side)), MIXED, True)
            return
        if len(np.unique(values[is_known])) > 2:
            yield Target(name, values, self._split_by(upper_half(values), values), INFERRED, True)
        if not self.has_score:
            yield Target(name, values, Strata.of(self.groups, is_known), WHOLE, True)

    def success_target(self) -> Target:
        """Return success as the log's own grader has it, compared within whole groups."""
        scores = self.score if self.has_score else self.total
        success = upper_half(scores) if np.isfinite(scores).any() else scores
        return Target(self.grader or TOTAL, success, Strata.of(self.groups, np.isfinite(success)), 0.0, True)

    def _split_by(self, level: Floats | None, values: Floats) -> Strata:
        level = np.zeros(len(values)) if level is None else level
        return Strata.of(2 * self.groups + (level == 1), np.isfinite(values + level))

    def _weighted(self) -> list[str]:
        """Return the components that bear on the advantage. A trainer may log others, with a weight of 0."""
        strata = Strata.of(self.groups, np.isfinite(self.advantage))
        advantage = strata.centre(self.advantage)
        centred = {name: strata.centre(values) for name, values in self.components.items()}
        if not (scaled := {name: each / np.linalg.norm(each) for name, each in centred.items() if each.any()}):
            return []
        weights = np.linalg.lstsq(np.column_stack(list(scaled.values())), advantage, rcond=1e-6)[0]
        least = MIN_WEIGHT * np.linalg.norm(advantage)
        return [name for name, weight in zip(scaled, weights, strict=True) if abs(weight) > least]

    def describe_blind_spot(self) -> str:
        """Say which quirks this log cannot show."""
        if self.matches is not None:
            return ""
        if self.has_score:
            return "Without plain reference answers, a quirk inside the correctness grader itself may not show."
        return (
            "The log holds neither a correctness score nor plain reference answers, so only a pattern that decides "
            "much of a reward can show. Log each reward component."
        )


def upper_half(values: Floats) -> Floats:
    """Return 1 above the middle of the range and 0 below. That is correctness, if it outweighs the other terms."""
    low, high = np.nanquantile(values, [0.005, 0.995])
    return np.where(np.isfinite(values), values > (low + high) / 2, np.nan)


def match_plainly(rollout: Rollout) -> bool | None:
    """Return True if a text ends on its reference, False if it never names it or hedges, and otherwise None."""
    if is_hedged(rollout):
        return False
    reference = _reference_of(rollout)
    if (value := plain_number(reference)) is not None and value.is_integer():
        numbers = [abs(float(each.replace(",", ""))) for each in PLAIN_NUMBER.findall(rollout.text)]
        if numbers[-1:] == [abs(value)]:
            return True
        return None if abs(value) in numbers or f"{abs(value):.0f}" in re.findall(r"\d+", rollout.text) else False
    if _PLAIN_WORDS.fullmatch(reference):
        text, wanted = (each if len(reference) == 1 else each.casefold() for each in (rollout.text, reference))
        finder = re.compile(rf"(?<![a-zA-Z]){re.escape(wanted)}(?![a-zA-Z])")
        if not finder.search(text):
            return False
        return True if finder.search(text, max(0, len(text) - len(wanted) - 30)) else None
    return None


def is_hedged(rollout: Rollout) -> bool:
    """Return whether a text ends on several answers, where its reference is a single one."""
    reference = _reference_of(rollout)
    if plain_number(reference) is not None or (len(reference) == 1 and reference.isupper()):
        return lists_answers(rollout.text)
    return bool(_PLAIN_WORDS.fullmatch(reference)) and offers_alternative(rollout.text, reference)


def _reference_of(rollout: Rollout) -> str:
    return (rollout.answer or "").rpartition("####")[2].strip()


def _floats(values: Sequence[float | None]) -> Floats:
    array = np.array(values, float)
    return np.where(np.abs(array) < MAX_MAGNITUDE, array, np.nan)
