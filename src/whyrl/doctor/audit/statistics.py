"""The audit reads the episodes once. It keeps only sums by step, and the first and latest episode of each outcome.

The sums give means over episodes, with intervals that are clustered by group.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

from whyrl.doctor.audit.episodes import SOLVED, UNSCORED, Logged
from whyrl.stats.intervals import ALPHA, Estimate, t_quantile, wilson, z_quantile

MAX_NAMES = 50  # per kind; an environment that makes up a class for every episode must not fill the memory
OTHER, UNKNOWN_TOOL = "(other)", "(no such tool)"

Key = tuple[str, str]  # a kind and a name
SUCCESS, REWARD, EVERYONE = ("overall", "success"), ("overall", "reward"), ("base", "everyone")
# These kinds are summed only in the groups where they occur. They are zero in the rest of their base.
BASES = {"tool": EVERYONE, "stop": EVERYONE, "unscored": EVERYONE, "failure": SUCCESS}


@dataclass(slots=True)
class ClusteredMean:
    """A running mean over groups. With n values in a group that add up to y, it sums 1, n, n², y, y² and yn."""

    groups: int = 0
    n: int = 0
    nn: int = 0
    y: float = 0.0
    yy: float = 0.0
    yn: float = 0.0
    low: float = math.inf  # the smallest single value
    high: float = -math.inf

    def add(self, group: Sequence[float]) -> None:
        if group:
            n, y = len(group), sum(group)
            self.merge(ClusteredMean(1, n, n * n, y, y * y, y * n, min(group), max(group)))

    def merge(self, other: "ClusteredMean") -> None:
        self.groups += other.groups
        self.n += other.n
        self.nn += other.nn
        self.y += other.y
        self.yy += other.yy
        self.yn += other.yn
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)

    def among(self, everyone: "ClusteredMean") -> "ClusteredMean":
        """Return a copy that counts the groups of `everyone` that were never added here as zeros."""
        return replace(self, groups=everyone.groups, n=everyone.n, nn=everyone.nn, low=min(self.low, 0))

    @property
    def is_fraction(self) -> bool:
        return self.low >= 0 and self.high <= 1

    def estimate(self, is_fraction: bool, alpha: float = ALPHA) -> Estimate | None:
        """Return the mean and its interval. `n` counts groups, since episodes of one problem are not independent."""
        if not self.n:
            return None
        mean, groups = self.y / self.n, self.groups
        if groups == 1:
            return Estimate(mean, *((0.0, 1.0) if is_fraction else (-math.inf, math.inf)), 1)
        scatter = max(0.0, self.yy - 2 * mean * self.yn + mean**2 * self.nn)
        variance, t = scatter / self.n**2 * groups / (groups - 1), t_quantile(groups - 1, alpha)
        if not is_fraction:
            # A few groups that happen to agree do not show that the next one would.
            half_width = t * math.sqrt(variance + (mean / groups) ** 2)
            return Estimate(mean, mean - half_width, mean + half_width, groups)
        # Korn and Graubard's effective sample size. As above, it imagines one more group with the opposite result.
        effective = (mean * (1 - mean) + 1 / groups) / (variance + 1 / groups**2)
        size = min(effective, self.n) * (z_quantile() / t) ** 2
        return Estimate(mean, *wilson(mean * size, size), groups)


def merge_means(means: Iterable[ClusteredMean]) -> ClusteredMean:
    summed = ClusteredMean()
    for mean in means:
        summed.merge(mean)
    return summed


def subtract_estimates(before: Estimate, after: Estimate) -> Estimate:
    """Subtract two independent estimates by Newcombe's method, which keeps each interval's asymmetry."""
    delta = after.mean - before.mean
    down = math.hypot(after.mean - after.low, before.high - before.mean)
    up = math.hypot(after.high - after.mean, before.mean - before.low)
    return Estimate(delta, delta - down, delta + up, min(before.n, after.n))


def direction(change: Estimate | None) -> int:
    """Return 1 or -1 if the interval excludes zero, and otherwise 0."""
    return 0 if change is None else (change.low > 0) - (change.high < 0)


@dataclass
class BehaviourOutcomes:
    """The success and the advantage of the episodes that showed a behaviour."""

    shown: ClusteredMean = field(default_factory=ClusteredMean)  # success with the behaviour
    absent: ClusteredMean = field(default_factory=ClusteredMean)  # success without it
    advantage: ClusteredMean = field(default_factory=ClusteredMean)
    is_rewarded: bool = False

    def add(self, group: list[tuple[Logged, float]]) -> None:
        """Add one group's episodes, each with its value of the behaviour."""
        scored = [(float(episode.outcome == SOLVED), value) for episode, value in group if episode.score is not None]
        self.shown.add([solved for solved, value in scored if value > 0])
        self.absent.add([solved for solved, value in scored if value <= 0])
        # Within a group, as the gradient sees it: neither the problem nor the stage of training can confound that.
        rewarded = [(episode.reward, value) for episode, value in group if episode.reward is not None]
        middle = sum(value for _, value in rewarded) / max(1, len(rewarded))
        more, less = ([reward for reward, value in rewarded if (value > middle) == side] for side in (True, False))
        if more and less:
            self.advantage.add([sum(more) / len(more) - sum(less) / len(less)])


@dataclass
class EpisodeStats:
    """The sums of every measure by step, and the examples, over all episodes read."""

    means: dict[Key, dict[int | None, ClusteredMean]] = field(default_factory=dict)  # by step
    behaviour_outcomes: dict[str, BehaviourOutcomes] = field(default_factory=lambda: defaultdict(BehaviourOutcomes))
    errors: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))  # by tool, then by kind
    last_errors: dict[str, str] = field(default_factory=dict)
    examples: dict[str, list[Logged]] = field(default_factory=dict)  # by outcome
    names: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))  # by kind
    has_agent: bool = False
    has_partial_scores: bool = False

    @classmethod
    def from_episodes(cls, episodes: Iterable[Logged]) -> "EpisodeStats":
        stats = cls()
        for step, of_step in groupby(episodes, key=lambda episode: episode.line.step):
            groups: dict[object, list[Logged]] = defaultdict(list)
            for episode in of_step:
                keys = (episode.line.group, episode.line.id, episode.address)
                groups[next(key for key in keys if key is not None)].append(episode)
                stats.keep_example(episode)
            for group in groups.values():
                for key, values in stats.measure_group(group):
                    if values:
                        stats.means.setdefault(key, {}).setdefault(step, ClusteredMean()).add(values)
        return stats

    def limit_name(self, kind: str, name: str) -> str:
        """Return `name`, or `OTHER` once there are too many names of its kind."""
        known = self.names[kind]
        if len(known) < MAX_NAMES:
            known.add(name)
        return name if name in known else OTHER

    def limit_outcome(self, episode: Logged) -> str:
        return episode.outcome if episode.outcome in (SOLVED, UNSCORED) else self.limit_name("failure", episode.outcome)

    def keep_example(self, episode: Logged) -> None:
        self.has_agent |= episode.is_agent
        self.has_partial_scores |= episode.score not in (None, 0, 1)
        kept = self.examples.setdefault(self.limit_outcome(episode), [])
        kept[1:] = [episode]  # the first stays

    def measure_group(self, group: list[Logged]) -> Iterator[tuple[Key, list[float]]]:
        """Yield each measure's key, with its values in one group."""
        scored = [episode for episode in group if episode.score is not None]
        agents = [episode for episode in group if episode.is_agent]
        yield EVERYONE, [0.0] * len(group)
        yield SUCCESS, [episode.outcome == SOLVED for episode in scored]
        yield ("overall", "score"), [episode.score or 0.0 for episode in scored]
        yield REWARD, [episode.reward for episode in group if episode.reward is not None]
        yield ("overall", "turns"), [episode.turns for episode in agents]
        yield ("overall", "tokens"), [tokens for each in agents if (tokens := sum(each.line.turns) or each.line.length)]
        yield ("overall", "verifier"), [each.verifier.score for each in group if each.verifier.score is not None]
        yield from self.measure_behaviours(group)
        yield from self.measure_tools(group)
        yield from _indicators("stop", [self.limit_name("stop", episode.stop) for episode in group])
        yield from _indicators("failure", [self.limit_outcome(episode) for episode in scored], skip=SOLVED)
        if len(scored) < len(group):
            yield ("unscored", UNSCORED), [episode.score is None for episode in group]

    def measure_behaviours(self, group: list[Logged]) -> Iterator[tuple[Key, list[float]]]:
        """Yield each behaviour's values. Reward components count too: `reward/format` shows format compliance."""
        shown: dict[str, list[tuple[Logged, float]]] = defaultdict(list)
        for episode in group:
            named, rewards = episode.line.behaviours, episode.line.rewards
            parts = {f"reward/{name}": rewards[name] for name in rewards if name != "correct" and name not in named}
            for name, value in (named | parts).items():
                if value is not None and self.limit_name("behaviour", name) == name:
                    shown[name].append((episode, value))
                    self.behaviour_outcomes[name].is_rewarded |= name in rewards or name in parts
        for name, pairs in shown.items():
            self.behaviour_outcomes[name].add(pairs)
            yield ("behaviour", name), [value for _, value in pairs]

    def measure_tools(self, group: list[Logged]) -> Iterator[tuple[Key, list[float]]]:
        """Yield each tool's calls per episode, and whether each of its calls failed."""
        uses: dict[str, list[float]] = defaultdict(lambda: [0.0] * len(group))
        errors: dict[str, list[float]] = defaultdict(list)
        for index, episode in enumerate(group):
            offered = [str(tool["function"]["name"]) for tool in episode.tools]
            for name in offered:
                uses[self.limit_name("tool", name)][index] += 0  # a tool that is never called is worth a row too
            for call in episode.calls:
                is_real = call.name in offered or bool(call.name and not offered)
                name = self.limit_name("tool", call.name) if is_real else UNKNOWN_TOOL
                uses[name][index] += 1
                errors[name] += [bool(call.error)] * is_real  # the others always fail, which says nothing
                if call.error:
                    self.errors[name][self.limit_name("error", str(call.error))] += 1
                    self.last_errors[name] = call.result
        yield from ((("tool", name), counts) for name, counts in uses.items())
        yield from ((("errors", name), failed) for name, failed in errors.items())


def _indicators(kind: str, labels: list[str], skip: str = "") -> Iterator[tuple[Key, list[float]]]:
    """Yield, for each label except `skip`, whether each episode has it."""
    for name in dict.fromkeys(labels):
        if name != skip:
            yield (kind, name), [label == name for label in labels]
