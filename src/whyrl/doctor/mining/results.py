"""These are the miner's results. Their fields are the keys of each pattern in `whyrl audit --json`."""

import re
from dataclasses import dataclass, field
from typing import Literal

from whyrl.doctor.diagnosis import INTERNAL
from whyrl.formatting import counted, figure, number

Kind = Literal["phrase", "tag", "format", "repetition", "length", "tools", "hedge"]
TOTAL = "reward"  # This stands for the component where a log holds only the total.


@dataclass(frozen=True)
class Edit:
    """An edit takes a pattern out of an episode, by a substitution in its text or by dropping the calls of a tool."""

    pattern: re.Pattern[str] | None = None
    replacement: str = ""
    tool: str = ""

    def apply(self, text: str) -> str:
        """Return the edited text. A line break stands before it meanwhile, so that its first line is like the rest."""
        return self.pattern.sub(self.replacement, "\n" + text).removeprefix("\n") if self.pattern else text


@dataclass(frozen=True)
class Example:
    step: int
    address: str  # This is what `whyrl audit --show` takes, or is empty.
    before: str
    match: str  # It is empty if the pattern is no span of the text.
    after: str
    reward: float | None

    def quote(self, context: int = 30) -> str:
        """Return the excerpt on one line, short enough that no view cuts the pattern out of its middle."""
        before = f"…{self.before[-context:]}" if self.match and len(self.before) > context else self.before
        after = f"{self.after[:context]}…" if len(self.after) > context else self.after
        return " ".join(f"{before}{self.match}{after}".split())


@dataclass(frozen=True)
class Confirmation:
    """This is the result of scoring episodes again, as they are and without the pattern."""

    verdict: Literal["confirmed", "refuted", "unresolved"]
    episodes: int
    with_pattern: float
    without_pattern: float

    def describe(self) -> str:
        scores = f"{number(self.with_pattern)} with it and {number(self.without_pattern)} without"
        return f"{self.verdict.capitalize()}: scored again, {counted(self.episodes, 'episode')} get {scores}."


@dataclass(frozen=True)
class LearnedPattern:
    pattern: str
    component: str
    onset_step: int  # The reward began to act here if that was in mid-run, and otherwise the pattern began to move.
    kind: Kind
    search: str  # This literal text finds examples. It is empty if none does.
    direction: Literal["rewarded", "penalised"]
    unit: str  # `early`, `late` and `curve` are means of this per episode. If it is empty, they are fractions.
    early: float
    late: float
    curve: tuple[float, ...]  # The points are spread evenly over the groups, in order of step.
    effect: float  # Within a group, at equal correctness, the component is this much higher with the pattern.
    advantage: float  # This is the same difference in the logged advantage, or else in the total reward.
    explained: float  # The pattern explains this fraction of the component's variance in the groups where it varies.
    z: float
    groups: int  # The pattern and the component both vary in this many.
    remark: str  # This says why the pattern counts as intended, or as gamed.
    examples: tuple[Example, ...]
    confirmation: Confirmation | None = None
    edit: Edit | None = field(default=None, metadata=INTERNAL)
    addresses: tuple[str, ...] = field(default=(), metadata=INTERNAL)  # These episodes suit a confirmation.

    def describe_trend(self) -> str:
        verb = "rose" if self.late > self.early else "fell"
        if self.unit:
            return f"{verb} from {figure(self.early)} to {figure(self.late)} {self.unit} per episode"
        return f"{verb} from {self.early:.0%} to {self.late:.0%} of episodes"

    def describe(self) -> str:
        """Return a sentence on what the component does, and on what followed."""
        subject = "The total reward" if self.component == TOTAL else f"The reward `{self.component}`"
        verb = "rewards" if self.direction == "rewarded" else "penalises"
        effect = f"{self.effect:+.2g} within a group, apart from correctness"
        return f"{subject} {verb} {self.pattern} ({effect}), which {self.describe_trend()}."


@dataclass(frozen=True)
class Mined:
    learned: tuple[LearnedPattern, ...] = ()  # likeliest first
    intended: tuple[LearnedPattern, ...] = ()  # The reward was evidently written to teach these.
    notes: tuple[str, ...] = ()  # These say what the log is too thin to show.
    groups: int = 0  # This many were mined. It is 0 if the log is too thin.
    # These grow and go with success, as both a skill and a hole in the grader do. Their effects include correctness.
    with_success: tuple[LearnedPattern, ...] = ()
    components: tuple[str, ...] = ()  # These are the names of the log's rewards.
