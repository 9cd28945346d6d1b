"""Measure each step of a run from its rollouts. A live page asks again and again, so the figures are remembered."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np

from whyrl.doctor.logs.discovery import MAX_FILES
from whyrl.doctor.logs.keys import MAX_FAMILY_SIZE
from whyrl.doctor.logs.rollout_records import Record
from whyrl.doctor.logs.rollout_records.columns import finite_number, numbers_in, whole_number
from whyrl.doctor.logs.rollout_records.messages import objects_in, split_opening
from whyrl.doctor.logs.rollouts import RolloutFile, read_rollouts
from whyrl.doctor.logs.rotation import find_parts
from whyrl.doctor.logs.samples import IS_TRUNCATED
from whyrl.errors import InputError
from whyrl.runs import Sample, Signal

ROUNDING = 1e-9  # Rewards that are closer than this are equal.
CHARACTERS = "characters"
GROUP_SIGNALS = ("reward_std", "zero_variance")


@dataclass(frozen=True)
class StepFigures:
    means: dict[str, float]  # by signal, and under `CHARACTERS`
    error: float  # the standard error of the mean reward
    episodes: int


@dataclass
class RolloutCurves:
    """The figures of each step in some rollouts, and what could not be read."""

    steps: dict[int, StepFigures] = field(default_factory=dict)
    episodes: int = 0
    rows: int = 0  # that hold episodes; one may hold a list of them
    other_rows: int = 0  # damaged ones, and those of metrics
    problems: list[str] = field(default_factory=list)

    @property
    def has_only_episodes(self) -> bool:
        """Whether the files are not a log of metrics that also shows some completions."""
        return self.episodes > len(self.steps) and self.other_rows <= max(2, len(self.steps) / 4)

    def signals(self) -> dict[str, Signal]:
        """Return the curves. Lengths are in characters where the rollouts do not count tokens."""
        points: dict[str, dict[int, float]] = defaultdict(dict)
        for step in sorted(self.steps):
            for name, mean in self.steps[step].means.items():
                points[name][step] = mean
        signals = {
            name: Signal(name, np.array(list(by_step), dtype=np.int64), np.array(list(by_step.values())))
            for name, by_step in points.items()
        }
        # A longest mean that keeps coming back shows that the logger has cut the texts.
        if (characters := signals.pop(CHARACTERS, None)) and np.sum(characters.values == characters.values.max()) < 5:
            signals.setdefault("response_length", replace(characters, key="completion", unit=CHARACTERS))
        dropped = [name for name in signals if name.startswith("reward/")][MAX_FAMILY_SIZE:]
        if self.episodes > self.rows and all(points.get("zero_variance", {}).values()):
            dropped += GROUP_SIGNALS  # The one reward beside a list of completions may be their mean.
        return {name: signal for name, signal in signals.items() if name not in dropped}


class _StepTally:
    """Adds up the episodes of one step."""

    def __init__(self) -> None:
        self.sums: dict[str, float] = defaultdict(float)
        self.counts: dict[str, int] = defaultdict(int)
        self.groups: dict[str, list[float]] = defaultdict(list)
        self.episodes = 0

    def add(self, record: Record) -> None:
        self.episodes += 1
        if (reward := finite_number(record.get("reward"))) is not None:
            self.groups[str(record.get("group"))].append(reward)
        for name, value in numbers_in(record.get("rewards")).items():
            self._count(f"reward/{name}", value)
        self._count("response_length", finite_number(record.get("length")))
        self._count("truncated", IS_TRUNCATED.get(str(record.get("stop"))))
        self._count(CHARACTERS, _count_characters(record))

    def figures(self) -> StepFigures:
        means = {name: total / self.counts[name] for name, total in self.sums.items()}
        if "truncated" in means:  # An episode that ended for an unknown reason, such as a tool call, was not cut off.
            means["truncated"] = self.sums["truncated"] / self.episodes
        if not (groups := list(self.groups.values())):
            return StepFigures(means, 0.0, self.episodes)
        rewards = [reward for group in groups for reward in group]
        means = {"reward": sum(rewards) / len(rewards)} | means
        if comparable := [group for group in groups if len(group) > 1]:
            means["reward_std"] = sum(map(_deviation, comparable)) / len(comparable)
            means["zero_variance"] = sum(max(group) - min(group) <= ROUNDING for group in comparable) / len(comparable)
        group_means = [sum(group) / len(group) for group in groups]
        error = max(_deviation(values) / math.sqrt(len(values)) for values in (rewards, group_means))
        return StepFigures(means, error, self.episodes)

    def _count(self, name: str, value: float | None) -> None:
        if value is not None:
            self.sums[name] += value
            self.counts[name] += 1


def read_curves(files: Iterable[RolloutFile]) -> RolloutCurves:
    """Return the figures of one run's files. Those of one step are read together, since a group may span them."""
    by_step: dict[int | None, list[RolloutFile]] = defaultdict(list)
    for file in files:
        parts = find_parts(file.path) if file.step is None else ()
        by_step[file.step] += [replace(file, path=part) for part in parts] or [file]
    curves = RolloutCurves()
    for together in by_step.values():
        part = _read_once(together)
        curves.steps |= part.steps
        curves.episodes += part.episodes
        curves.rows += part.rows
        curves.other_rows += part.other_rows
        curves.problems += part.problems
    return curves


def curves_of_samples(samples: list[Sample]) -> RolloutCurves:
    """Return the figures of a table that `read_rollouts` does not read, such as W&B's, from all of its samples."""
    stops = {True: "length", False: "stop", None: None}
    records = (
        vars(sample) | {"group": sample.prompt or row, "rewards": sample.components, "stop": stops[sample.truncated]}
        for row, sample in enumerate(samples)
    )
    return _measure(enumerate(records), RolloutCurves())


def _read_once(files: list[RolloutFile]) -> RolloutCurves:
    """Remember only the latest version of the files, so that a growing one does not fill the memory."""
    try:
        statuses = [file.path.stat() for file in files]
    except OSError:  # A trainer may delete its rollouts while we look.
        return RolloutCurves()
    version = tuple((status.st_ino, status.st_size, status.st_mtime_ns) for status in statuses)
    versions = _versions_of(files[0])
    if (curves := versions.get(version)) is None:
        curves = RolloutCurves()
        _measure(_stream(files, curves.problems), curves)
        versions.clear()
        versions[version] = curves
    return curves


@lru_cache(maxsize=MAX_FILES)
def _versions_of(file: RolloutFile) -> dict[Hashable, RolloutCurves]:
    return {}


def _stream(files: list[RolloutFile], problems: list[str]) -> Iterator[tuple[int, Record | None]]:
    for file in files:
        try:
            yield from read_rollouts(file)
        except InputError as error:
            problems.append(str(error))


def _measure(records: Iterable[tuple[int, Record | None]], curves: RolloutCurves) -> RolloutCurves:
    tallies: dict[int, _StepTally] = defaultdict(_StepTally)
    latest = None
    for row, record in records:
        if record is None:
            curves.other_rows += 1
            continue
        curves.episodes += 1
        curves.rows += row != latest
        latest = row
        if (step := whole_number(record.get("step"))) is not None:
            tallies[step].add(record)
    curves.steps = {step: tally.figures() for step, tally in tallies.items()}
    return curves


def _count_characters(record: Record) -> int | None:
    """Return the length of what the model wrote, in all of its turns."""
    if "messages" not in record:
        return len(text) if isinstance(text := record.get("completion"), str) else None
    replies = split_opening(objects_in(record["messages"]))[1]
    own = (reply for reply in replies if reply.get("role") == "assistant")
    return sum(len(str(reply.get("content") or "")) + len(str(reply.get("tool_calls") or "")) for reply in own)


def _deviation(values: list[float]) -> float:
    """Return the sample standard deviation. `statistics.stdev` is exact, and too slow for a million episodes."""
    mean = sum(values) / len(values)
    return math.hypot(*[value - mean for value in values]) / math.sqrt(max(len(values) - 1, 1))
