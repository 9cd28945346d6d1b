"""One pass over the episodes. It keeps sums by step, and the first and the latest episode of each outcome."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby

from whyrl.audit.episodes import SOLVED, UNSCORED, Logged
from whyrl.audit.tally import Tally

MAX_NAMES = 50  # of each kind; an environment that makes up a class for every episode must not fill the memory
OTHER, UNKNOWN_TOOL = "(other)", "(no such tool)"

Key = tuple[str, str]  # a kind and a name
SUCCESS, EVERYONE = ("overall", "success"), ("base", "everyone")
# These kinds are tallied only in the groups where they occur. They are zero in the rest of their base.
BASES = {"tool": EVERYONE, "stop": EVERYONE, "unscored": EVERYONE, "failure": SUCCESS}


@dataclass
class Payoff:
    """What became of the episodes that showed a behaviour."""

    shown: Tally = field(default_factory=Tally)  # their success
    absent: Tally = field(default_factory=Tally)  # that of the others
    advantage: Tally = field(default_factory=Tally)
    is_rewarded: bool = False

    def add(self, group: list[tuple[Logged, float]]) -> None:
        scored = [(float(episode.outcome == SOLVED), value) for episode, value in group if episode.score is not None]
        self.shown.add([solved for solved, value in scored if value > 0])
        self.absent.add([solved for solved, value in scored if value <= 0])
        # Within a group, as the gradient sees it: neither the problem nor the stage of training can confound that.
        paid = [(episode.reward, value) for episode, value in group if episode.reward is not None]
        middle = sum(value for _, value in paid) / max(1, len(paid))
        more, less = ([reward for reward, value in paid if (value > middle) == side] for side in (True, False))
        if more and less:
            self.advantage.add([sum(more) / len(more) - sum(less) / len(less)])


@dataclass
class Ledger:
    tallies: dict[Key, dict[int | None, Tally]] = field(default_factory=dict)  # by step
    payoffs: dict[str, Payoff] = field(default_factory=lambda: defaultdict(Payoff))
    errors: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))  # of each tool, by kind
    last_errors: dict[str, str] = field(default_factory=dict)
    examples: dict[str, list[Logged]] = field(default_factory=dict)  # by outcome
    names: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))  # by kind
    has_agent: bool = False
    has_partial_scores: bool = False

    @classmethod
    def of(cls, episodes: Iterable[Logged]) -> "Ledger":
        ledger = cls()
        for step, of_step in groupby(episodes, key=lambda episode: episode.line.step):
            groups: dict[object, list[Logged]] = defaultdict(list)
            for episode in of_step:
                keys = (episode.line.group, episode.line.id, episode.address)
                groups[next(key for key in keys if key is not None)].append(episode)
                ledger.remember(episode)
            for group in groups.values():
                for key, values in ledger.measure(group):
                    if values:
                        ledger.tallies.setdefault(key, {}).setdefault(step, Tally()).add(values)
        return ledger

    def bounded(self, kind: str, name: str) -> str:
        known = self.names[kind]
        if len(known) < MAX_NAMES:
            known.add(name)
        return name if name in known else OTHER

    def outcome(self, episode: Logged) -> str:
        return episode.outcome if episode.outcome in (SOLVED, UNSCORED) else self.bounded("failure", episode.outcome)

    def remember(self, episode: Logged) -> None:
        self.has_agent |= episode.is_agent
        self.has_partial_scores |= episode.score not in (None, 0, 1)
        kept = self.examples.setdefault(self.outcome(episode), [])
        kept[1:] = [episode]  # the first stays

    def measure(self, group: list[Logged]) -> Iterator[tuple[Key, list[float]]]:
        scored = [episode for episode in group if episode.score is not None]
        played = [episode.line.turns for episode in group if episode.line.turns]
        yield EVERYONE, [0.0] * len(group)
        yield SUCCESS, [episode.outcome == SOLVED for episode in scored]
        yield ("overall", "score"), [episode.score or 0.0 for episode in scored]
        yield ("overall", "turns"), [len(turns) for turns in played]
        yield ("overall", "tokens"), [sum(turns) for turns in played]
        yield ("overall", "verifier"), [each.verifier.score for each in group if each.verifier.score is not None]
        yield from self.behaviours(group)
        yield from self.tools(group)
        yield from _shares("stop", [self.bounded("stop", episode.stop) for episode in group])
        yield from _shares("failure", [self.outcome(episode) for episode in scored], but=SOLVED)
        if len(scored) < len(group):
            yield ("unscored", UNSCORED), [episode.score is None for episode in group]

    def behaviours(self, group: list[Logged]) -> Iterator[tuple[Key, list[float]]]:
        """A part of the reward counts as one too: `reward/format` tells how often the format was kept."""
        shown: dict[str, list[tuple[Logged, float]]] = defaultdict(list)
        for episode in group:
            named, rewards = episode.line.behaviours, episode.line.rewards
            parts = {f"reward/{name}": rewards[name] for name in rewards if name != "correct" and name not in named}
            for name, value in (named | parts).items():
                if value is not None and self.bounded("behaviour", name) == name:
                    shown[name].append((episode, value))
                    self.payoffs[name].is_rewarded |= name in rewards or name in parts
        for name, pairs in shown.items():
            self.payoffs[name].add(pairs)
            yield ("behaviour", name), [value for _, value in pairs]

    def tools(self, group: list[Logged]) -> Iterator[tuple[Key, list[float]]]:
        uses: dict[str, list[float]] = defaultdict(lambda: [0.0] * len(group))
        errors: dict[str, list[float]] = defaultdict(list)
        for index, episode in enumerate(group):
            offered = [str(tool["function"]["name"]) for tool in episode.tools]
            for name in offered:
                uses[self.bounded("tool", name)][index] += 0  # a tool that is never called is worth a row too
            for call in episode.calls:
                is_real = call.name in offered or bool(call.name and not offered)
                name = self.bounded("tool", call.name) if is_real else UNKNOWN_TOOL
                uses[name][index] += 1
                errors[name] += [bool(call.error)] * is_real  # the others always fail, which is no news
                if call.error:
                    self.errors[name][self.bounded("error", str(call.error))] += 1
                    self.last_errors[name] = call.result
        yield from ((("tool", name), counts) for name, counts in uses.items())
        yield from ((("errors", name), failed) for name, failed in errors.items())


def _shares(kind: str, labels: list[str], but: str = "") -> Iterator[tuple[Key, list[float]]]:
    for name in dict.fromkeys(labels):
        if name != but:
            yield (kind, name), [label == name for label in labels]
