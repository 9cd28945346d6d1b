"""From the ledger to the audit: each measure over training, early against late."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from whyrl.doctor.audit.episodes import SOLVED, UNSCORED, EpisodeReader, Logged
from whyrl.doctor.audit.statistics import (
    BASES,
    EVERYONE,
    MAX_NAMES,
    OTHER,
    SUCCESS,
    ClusteredMean,
    EpisodeStats,
    Key,
    difference,
    direction,
    total,
)
from whyrl.doctor.logs import settings_in
from whyrl.errors import InputError
from whyrl.stats.intervals import ALPHA, Estimate

# A curve has a point for each stretch of steps. It has fewer where each would rest on too few groups to tell much.
FEWEST_STRETCHES, MOST_STRETCHES, GROUPS_A_STRETCH = 12, 60, 24
# Early and late are each a fifth of the steps. In a short run they grow, up to a half, to hold this many groups.
WINDOW, GROUPS_A_WINDOW = 5, 48

Trend = Literal["rose", "fell", "unresolved"]
TRENDS: dict[int, Trend] = {1: "rose", -1: "fell", 0: "unresolved"}


@dataclass(frozen=True)
class Measure:
    name: str
    episodes: int  # to which it applies; for a tool's errors, calls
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
class Behaviour(Measure):
    success_with: Estimate | None
    success_without: Estimate | None
    paid: bool
    weight: float | None  # where the recipe gives one
    advantage: Estimate | None  # the reward of a group's episodes with more of it, less that of the rest


@dataclass(frozen=True)
class Tool(Measure):
    """The measure is calls an episode."""

    calls: int
    errors: dict[str, int]  # by kind
    error_rate: Measure | None
    last_error: str | None


@dataclass(frozen=True)
class OutcomeStats(Measure):
    count: int


@dataclass(frozen=True)
class Audit:
    name: str
    multi_turn: bool
    episodes: int
    groups: int
    stretches: list[tuple[int, int]]  # the first and last step of each; none for an evaluation
    early_steps: tuple[int, int] | None
    late_steps: tuple[int, int] | None
    measures: list[Measure]  # success first, then turns, tokens and the like
    behaviours: list[Behaviour]
    tools: list[Tool]
    stops: list[OutcomeStats]
    failures: list[OutcomeStats]  # the commonest late first, and `unscored` last
    examples: dict[str, list[Logged]]  # the first and the latest episode of each outcome
    notes: list[str]

    @property
    def is_evaluation(self) -> bool:
        """Then there are no steps, and no reward but correctness."""
        return not self.stretches

    @property
    def success(self) -> Measure | None:
        return next((measure for measure in self.measures if measure.name == "success"), None)


@dataclass
class WindowedStats:
    """Reads the ledger over stretches of steps."""

    ledger: EpisodeStats
    steps: list[int]
    stretches: list[list[int]] = field(init=False)
    windows: list[list[int]] = field(init=False)  # early and late, or none

    def __post_init__(self) -> None:
        steps, groups = self.steps, self.tally(EVERYONE).groups
        size = min(len(steps) // 2, max(round(len(steps) / WINDOW), math.ceil(len(steps) * GROUPS_A_WINDOW / groups)))
        count = min(len(steps), MOST_STRETCHES, max(FEWEST_STRETCHES, groups // GROUPS_A_STRETCH))
        self.stretches = [part.tolist() for part in np.array_split(steps, count)] if steps else []
        self.windows = [steps[:size], steps[-size:]] if len(steps) > 1 else []

    def tally(self, key: Key, steps: list[int] | None = None) -> ClusteredMean:
        by_step = self.ledger.tallies[key]
        summed = total(by_step.values() if steps is None else (by_step[step] for step in steps if step in by_step))
        return summed.among(self.tally(BASES[key[0]], steps)) if key[0] in BASES else summed

    def measure(self, key: Key) -> dict[str, Any]:
        """The fields of a `Measure`."""
        whole = self.tally(key)
        windows = [self.tally(key, steps) for steps in self.windows] or [ClusteredMean(), ClusteredMean()]
        early, late = (window.estimate(whole.is_share) for window in windows)
        # Among twenty measures that never moved, one would otherwise be called a change. Success is asked about first.
        alpha = ALPHA if key == SUCCESS else ALPHA / (len(self.ledger.tallies) - 1)
        before, after = (window.estimate(whole.is_share, alpha) for window in windows)
        change = difference(before, after) if before and after else None
        return {
            "name": key[1],
            "episodes": whole.n,
            "overall": whole.estimate(whole.is_share),
            "early": early,
            "late": late,
            "change": change,
            "trend": TRENDS[direction(change)],
            "curve": [self.tally(key, steps).estimate(whole.is_share) for steps in self.stretches],
        }

    def keys(self, kind: str) -> list[Key]:
        return [key for key in self.ledger.tallies if key[0] == kind]

    def behaviour(self, key: Key, settings: dict[str, Any]) -> Behaviour:
        payoff = self.ledger.payoffs[key[1]]
        weight = settings.get(f"reward.weights.{key[1].removeprefix('reward/')}")
        return Behaviour(
            **self.measure(key),
            success_with=payoff.shown.estimate(is_share=True),
            success_without=payoff.absent.estimate(is_share=True),
            paid=payoff.is_rewarded and weight != 0,
            weight=weight if isinstance(weight, int | float) else None,
            advantage=payoff.advantage.estimate(is_share=False, alpha=ALPHA / len(self.ledger.payoffs)),
        )

    def tool(self, key: Key) -> Tool:
        errors = ("errors", key[1])
        return Tool(
            **self.measure(key),
            calls=round(self.tally(key).y),
            errors=dict(self.ledger.errors[key[1]].most_common()),
            error_rate=Measure(**self.measure(errors)) if errors in self.ledger.tallies else None,
            last_error=self.ledger.last_errors.get(key[1]),
        )

    def outcomes(self, kind: str) -> list[OutcomeStats]:
        found = [OutcomeStats(**self.measure(key), count=round(self.tally(key).y)) for key in self.keys(kind)]
        return sorted(found, key=lambda outcome: (-outcome.latest, -outcome.count))


def audit(logbook: EpisodeReader) -> Audit:
    ledger = EpisodeStats.of(logbook)
    if not ledger.tallies:
        raise InputError(nothing_in(logbook))
    if not ledger.has_partial_scores:  # it would repeat `success`
        ledger.tallies.pop(("overall", "score"), None)
    gauge = WindowedStats(ledger, sorted(step for step in ledger.tallies[EVERYONE] if step is not None))
    settings = settings_in(logbook.path, []) if logbook.path.is_dir() else {}
    early, late = [(steps[0], steps[-1]) for steps in gauge.windows] or (None, None)
    everyone = gauge.tally(EVERYONE)
    audited = Audit(
        name=logbook.path.resolve().name,
        multi_turn=ledger.has_agent,
        episodes=everyone.n,
        groups=everyone.groups,
        stretches=[(steps[0], steps[-1]) for steps in gauge.stretches],
        early_steps=early,
        late_steps=late,
        measures=[
            Measure(**gauge.measure(key)) for key in sorted(gauge.keys("overall"), key=lambda key: key != SUCCESS)
        ],
        behaviours=[gauge.behaviour(key, settings) for key in gauge.keys("behaviour")],
        tools=sorted(map(gauge.tool, gauge.keys("tool")), key=lambda tool: -tool.calls),
        stops=gauge.outcomes("stop"),
        failures=gauge.outcomes("failure") + gauge.outcomes(UNSCORED),
        examples=ledger.examples,
        notes=[],
    )
    return replace(audited, notes=_notes(audited, logbook, ledger))


def _notes(audited: Audit, logbook: EpisodeReader, ledger: EpisodeStats) -> list[str]:
    notes = []
    if logbook.damaged:
        first, count = next(iter(logbook.damaged)), sum(logbook.damaged.values())
        notes.append(f"Skipped what is not a whole episode: {first}" + f" and {count - 1:,} more" * (count > 1) + ".")
    if len(logbook.files) < logbook.steps_logged:
        notes.append(f"From {len(logbook.files):,} of {logbook.steps_logged:,} steps. `whyrl audit` reads them all.")
    if not audited.multi_turn:
        notes.append("These episodes have one turn and no environment, so they have no tools or behaviours.")
    if audited.success and SOLVED not in ledger.examples and ledger.has_partial_scores:
        notes.append("Success is a score of 1 or more, and no episode has that. See `score`.")
    if any(len(names) == MAX_NAMES for names in ledger.names.values()):
        notes.append(f"Past {MAX_NAMES} names of a kind, behaviours are left out, and the rest count as {OTHER}.")
    return notes


def nothing_in(logbook: EpisodeReader) -> str:
    path = logbook.path
    if logbook.damaged:
        return (
            f"{path}: no line is an episode (see {next(iter(logbook.damaged))}). Give a run folder, or JSON lines "
            "with `messages` or `completion`, as `whyrl eval` writes. For a log of metrics, use `whyrl doctor`."
        )
    if evaluated := next(iter(sorted(path.glob("evals/*/*.jsonl"))), None):
        return f"{path} has logged no training episodes so far. Its evaluation can be audited: whyrl audit {evaluated}"
    return f"{path} holds no episodes. Give a run folder with steps in rollouts/, or a file of `whyrl eval`."
