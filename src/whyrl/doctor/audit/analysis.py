"""The audit follows each measure over training, and compares its early and late values."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from whyrl.doctor.audit import statistics
from whyrl.doctor.audit.episodes import SOLVED, UNSCORED, EpisodeReader, Logged
from whyrl.doctor.audit.learned import sampled_into
from whyrl.doctor.audit.statistics import (
    BASES,
    EVERYONE,
    MAX_NAMES,
    OTHER,
    REWARD,
    SUCCESS,
    ClusteredMean,
    EpisodeStats,
    Key,
)
from whyrl.doctor.logs import settings_in
from whyrl.doctor.mining.miner import mine
from whyrl.doctor.mining.results import LearnedPattern, Mined
from whyrl.doctor.mining.rollouts import QUICK, Budget, GroupSampler
from whyrl.errors import InputError, did_you_mean
from whyrl.stats.intervals import ALPHA, Estimate

# A curve has a point for each range of steps. It has fewer points if each would rest on too few groups.
MIN_POINTS, MAX_POINTS, GROUPS_PER_POINT = 12, 60, 24
# Early and late are each a fifth of the steps. In a short run they grow, up to a half, to hold this many groups.
WINDOW_DIVISOR, GROUPS_PER_WINDOW = 5, 48

Trend = Literal["rose", "fell", "unresolved"]
TRENDS: dict[int, Trend] = {1: "rose", -1: "fell", 0: "unresolved"}


@dataclass(frozen=True)
class Measure:
    """One quantity over training. The fields of this class, and of `Audit`, are the keys of `whyrl audit --json`."""

    name: str
    episodes: int  # how many episodes it applies to; for a tool's error rate, how many calls
    overall: Estimate
    early: Estimate | None
    late: Estimate | None
    change: Estimate | None  # its interval allows for how many measures are compared
    trend: Trend
    curve: list[Estimate | None]  # one for each of the audit's stretches

    @property
    def latest(self) -> float:
        return (self.late or self.overall).mean


@dataclass(frozen=True)
class BehaviourMeasure(Measure):
    success_with: Estimate | None
    success_without: Estimate | None
    paid: bool  # whether it is a component of the reward
    weight: float | None  # its reward weight, if the recipe gives one
    advantage: Estimate | None  # within a group, the reward of the episodes with more of it, minus that of the rest


@dataclass(frozen=True)
class ToolUse(Measure):
    """A tool's use. Its measure is calls per episode."""

    calls: int
    errors: dict[str, int]  # by kind
    error_rate: Measure | None
    last_error: str | None


@dataclass(frozen=True)
class OutcomeMeasure(Measure):
    count: int


@dataclass(frozen=True)
class Audit:
    name: str
    multi_turn: bool
    episodes: int
    groups: int
    stretches: list[tuple[int, int]]  # the first and last step of each point of a curve; none for an evaluation
    early_steps: tuple[int, int] | None
    late_steps: tuple[int, int] | None
    measures: list[Measure]  # success first, then turns, tokens and the like
    behaviours: list[BehaviourMeasure]
    tools: list[ToolUse]
    stops: list[OutcomeMeasure]
    failures: list[OutcomeMeasure]  # the most common in the late window first, and `unscored` last
    examples: dict[str, list[Logged]]  # the first and the latest episode of each outcome
    notes: list[str]
    learned: list[LearnedPattern]  # what a reward teaches apart from correctness, likeliest first
    intended: list[LearnedPattern]  # the same, where the reward was evidently written to teach it
    with_success: list[LearnedPattern]  # what grows and goes with success, and so cannot be told from skill
    mined_groups: int  # 0 if the log is too thin to tell

    @property
    def is_evaluation(self) -> bool:
        """Return whether the episodes come from an evaluation, which has no steps and no reward but correctness."""
        return not self.stretches

    @property
    def success(self) -> Measure | None:
        return next((measure for measure in self.measures if measure.name == "success"), None)


def audit_episodes(reader: EpisodeReader, budget: Budget = QUICK, intended: Collection[str] = ()) -> Audit:
    """Measure every episode, and mine as many of them for patterns as `budget` allows. `intended` names rewards."""
    sampler = GroupSampler(budget)
    stats = EpisodeStats.from_episodes(sampled_into(sampler, reader))
    if not stats.means:
        raise InputError(_explain_no_episodes(reader))
    if not stats.has_partial_scores:  # it would repeat `success`
        stats.means.pop(("overall", "score"), None)
    # In a log with a reward and no correctness, the reward stands in for success, and nothing has failed to be scored.
    stats.means.pop(REWARD if SUCCESS in stats.means or REWARD not in stats.means else (UNSCORED, UNSCORED), None)
    windowed = WindowedStats(stats, sorted(step for step in stats.means[EVERYONE] if step is not None))
    settings = settings_in(reader.path, []) if reader.path.is_dir() else {}
    early, late = [(steps[0], steps[-1]) for steps in windowed.windows] or (None, None)
    everyone = windowed.sum_over(EVERYONE)
    overall = sorted(windowed.keys("overall"), key=lambda key: key != SUCCESS)
    mined = mine(sampler, [name.removeprefix("reward/") for name in intended]) if windowed.steps else Mined()
    for name in intended if mined.components else ():
        if name.removeprefix("reward/") not in mined.components:
            hint = did_you_mean(name, mined.components) or f" It has: {', '.join(mined.components)}."
            raise InputError(f"--intended {name}: {reader.path} has no such reward.{hint}")
    result = Audit(
        name=reader.path.resolve().name,
        multi_turn=stats.has_agent,
        episodes=everyone.n,
        groups=everyone.groups,
        stretches=[(steps[0], steps[-1]) for steps in windowed.stretches],
        early_steps=early,
        late_steps=late,
        measures=[Measure(**windowed.measure(key)) for key in overall],
        behaviours=[windowed.behaviour(key, settings) for key in windowed.keys("behaviour")],
        tools=sorted(map(windowed.tool, windowed.keys("tool")), key=lambda tool: -tool.calls),
        stops=windowed.outcomes("stop"),
        failures=windowed.outcomes("failure") + windowed.outcomes(UNSCORED),
        examples=stats.examples,
        notes=[],
        learned=list(mined.learned),
        intended=list(mined.intended),
        with_success=list(mined.with_success),
        mined_groups=mined.groups,
    )
    return replace(result, notes=[*_collect_notes(result, reader, stats), *mined.notes])


@dataclass
class WindowedStats:
    """Sums the per-step statistics over ranges of steps: the early and late windows, and each point of a curve."""

    stats: EpisodeStats
    steps: list[int]
    stretches: list[list[int]] = field(init=False)
    windows: list[list[int]] = field(init=False)  # early and late, or none

    def __post_init__(self) -> None:
        steps, groups = self.steps, self.sum_over(EVERYONE).groups
        needed = math.ceil(len(steps) * GROUPS_PER_WINDOW / groups)
        size = min(len(steps) // 2, max(round(len(steps) / WINDOW_DIVISOR), needed))
        count = min(len(steps), MAX_POINTS, max(MIN_POINTS, groups // GROUPS_PER_POINT))
        self.stretches = [part.tolist() for part in np.array_split(steps, count)] if steps else []
        self.windows = [steps[:size], steps[-size:]] if len(steps) > 1 else []

    def sum_over(self, key: Key, steps: list[int] | None = None) -> ClusteredMean:
        by_step = self.stats.means[key]
        means = by_step.values() if steps is None else (by_step[step] for step in steps if step in by_step)
        summed = statistics.merge_means(means)
        return summed.among(self.sum_over(BASES[key[0]], steps)) if key[0] in BASES else summed

    def measure(self, key: Key) -> dict[str, Any]:
        """Return the fields of the `Measure` for a key."""
        whole = self.sum_over(key)
        windows = [self.sum_over(key, steps) for steps in self.windows] or [ClusteredMean(), ClusteredMean()]
        early, late = (window.estimate(whole.is_fraction) for window in windows)
        # Among twenty measures that never moved, one would otherwise be called a change. Success is the main test.
        alpha = ALPHA if key == SUCCESS else ALPHA / (len(self.stats.means) - 1)
        before, after = (window.estimate(whole.is_fraction, alpha) for window in windows)
        change = statistics.subtract_estimates(before, after) if before and after else None
        return {
            "name": key[1],
            "episodes": whole.n,
            "overall": whole.estimate(whole.is_fraction),
            "early": early,
            "late": late,
            "change": change,
            "trend": TRENDS[statistics.direction(change)],
            "curve": [self.sum_over(key, steps).estimate(whole.is_fraction) for steps in self.stretches],
        }

    def keys(self, kind: str) -> list[Key]:
        return [key for key in self.stats.means if key[0] == kind]

    def behaviour(self, key: Key, settings: dict[str, Any]) -> BehaviourMeasure:
        outcomes = self.stats.behaviour_outcomes[key[1]]
        weight = settings.get(f"reward.weights.{key[1].removeprefix('reward/')}")
        return BehaviourMeasure(
            **self.measure(key),
            success_with=outcomes.shown.estimate(is_fraction=True),
            success_without=outcomes.absent.estimate(is_fraction=True),
            paid=outcomes.is_rewarded and weight != 0,
            weight=weight if isinstance(weight, int | float) else None,
            advantage=outcomes.advantage.estimate(is_fraction=False, alpha=ALPHA / len(self.stats.behaviour_outcomes)),
        )

    def tool(self, key: Key) -> ToolUse:
        errors = ("errors", key[1])
        return ToolUse(
            **self.measure(key),
            calls=round(self.sum_over(key).y),
            errors=dict(self.stats.errors[key[1]].most_common()),
            error_rate=Measure(**self.measure(errors)) if errors in self.stats.means else None,
            last_error=self.stats.last_errors.get(key[1]),
        )

    def outcomes(self, kind: str) -> list[OutcomeMeasure]:
        found = [OutcomeMeasure(**self.measure(key), count=round(self.sum_over(key).y)) for key in self.keys(kind)]
        return sorted(found, key=lambda outcome: (-outcome.latest, -outcome.count))


def _collect_notes(result: Audit, reader: EpisodeReader, stats: EpisodeStats) -> list[str]:
    notes = []
    if reader.damaged:
        first, count = next(iter(reader.damaged)), sum(reader.damaged.values())
        notes.append(f"Skipped what is not a whole episode: {first}" + f" and {count - 1:,} more" * (count > 1) + ".")
    if len(reader.files) < reader.steps_logged:
        notes.append(f"From {len(reader.files):,} of {reader.steps_logged:,} steps. `whyrl audit` reads them all.")
    if not result.multi_turn:
        notes.append("These episodes have one turn and no environment, so they have no tools or behaviours.")
    if result.success and SOLVED not in stats.examples and stats.has_partial_scores:
        notes.append("Success is a score of 1 or more, and no episode has that. See `score`.")
    if any(len(names) == MAX_NAMES for names in stats.names.values()):
        notes.append(f"Past {MAX_NAMES} names of a kind, behaviours are left out, and the rest count as {OTHER}.")
    return notes


def find_episode(reader: EpisodeReader, wanted: str) -> Logged:
    """Return the episode at an address such as STEP:LINE, or else the latest one with the outcome `wanted`."""
    if episode := reader.find(wanted):
        return episode
    if not any(reader):
        raise InputError(_explain_no_episodes(reader))
    outcomes: dict[str, None] = {}
    for step in reversed(reader.files) if not wanted.replace(":", "").isdecimal() else ():
        latest = {episode.outcome: episode for episode in reader.read(step)}
        if wanted in latest:
            return latest[wanted]
        outcomes |= dict.fromkeys(latest)
    steps = [step for step in reader.files if step is not None]
    address = f"STEP:LINE, with a step from {steps[0]} to {steps[-1]} and a line from 1" if steps else "a line's number"
    classes = f"one of: {', '.join(list(outcomes)[:20])}" if outcomes else "a class of failure"
    hint = did_you_mean(wanted, outcomes)
    raise InputError(f"--show {wanted}: {reader.path} has no such episode.{hint} Give {address}, or {classes}.")


def _explain_no_episodes(reader: EpisodeReader) -> str:
    """Return the error message for a path that has no episodes."""
    path = reader.path
    if reader.damaged:
        return (
            f"{path}: no line is an episode (see {next(iter(reader.damaged))}). Give a run folder, or JSON lines "
            "with `messages` or `completion`, as `whyrl eval` writes. For a log of metrics, use `whyrl doctor`."
        )
    if evaluated := next(iter(sorted(path.glob("evals/*/*.jsonl"))), None):
        return f"{path} has logged no training episodes so far. Its evaluation can be audited: whyrl audit {evaluated}"
    return f"{path} holds no episodes. Give a run folder with steps in rollouts/, or a file of `whyrl eval`."
