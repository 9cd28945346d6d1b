"""These are the doctor's results, whose fields are the keys of its JSON, and the phrases that its findings share."""

from dataclasses import dataclass, field
from enum import StrEnum, auto
from pathlib import Path
from typing import Literal

from whyrl.formatting import number
from whyrl.runs.lineage import Fork
from whyrl.runs.records import PreflightFinding, RunResult
from whyrl.runs.run import Status
from whyrl.stats.series import Change

Verdict = Literal["healthy", "at-risk", "stalled", "broken", "inconclusive", "not-rl"]
Severity = Literal["info", "warning", "critical"]
Action = Literal["continue", "watch", "change-settings", "rollback", "stop", "resume", "log-more", "none"]

NO_EVIDENCE = "A usual cause of these symptoms; nothing else in this log speaks for it."
STATED = 0.6  # From this probability, the doctor states a cause. Below it, it says that the log cannot tell.
INTERNAL = {"internal": True}  # A field with this metadata is left out of the JSON.


class Tag(StrEnum):
    """A tag tells apart findings of one id. Code tests the tag and never the sentence, which may be reworded."""

    EMPTY_REWARDED = auto()
    WRONG_ANSWER_REWARDED = auto()
    RIGHT_ANSWER_REJECTED = auto()
    WORDING_DECIDES_REWARD = auto()  # A mined word or format explains most of a reward.
    HEDGE_REWARDED = auto()
    IDENTICAL_COMPLETIONS = auto()
    REWARDS_MISSING = auto()
    AGENT_NEVER_SUCCEEDS = auto()
    EVAL_AT_FLOOR = auto()
    FALLING = auto()
    LOW_SCORE = auto()
    TOO_NOISY = auto()  # The reward looks flat, but its noise could hide a useful gain.
    ALREADY_PENALISED = auto()  # The reward has the penalty that the catalogue advises.
    REASSURANCE = auto()  # It says that something is normal, so it is dropped if the run is broken.


@dataclass(frozen=True)
class Cause:
    id: str
    why: str  # what in this log supports it
    check: str  # what would tell it from the other causes
    fix: str  # in the settings of the run's own framework
    is_guess: bool = field(default=False, metadata=INTERNAL)  # It is too unlikely to be stated.


@dataclass(frozen=True)
class RankedCause(Cause):
    """This is an explanation of the whole run."""

    probability: float = field(kw_only=True)
    direction: Literal["high", "low"] = field(default="high", metadata=INTERNAL)  # for a setting that errs either way


@dataclass(frozen=True)
class Finding:
    id: str
    severity: Severity
    onset_step: int | None
    evidence: str
    causes: list[Cause] = field(default_factory=list)  # likeliest first
    signals: list[str] = field(default_factory=list)  # where to look, the most relevant first
    examples: list[str] = field(default_factory=list)  # quoted completions or error lines
    searches: list[str] = field(default_factory=list, metadata=INTERNAL, kw_only=True)  # texts that find more examples
    tag: Tag | None = field(default=None, metadata=INTERNAL)


@dataclass(frozen=True)
class StartupFinding(Finding):
    """A check before step 1 gave this critical finding. It is no reason to stop or to roll back."""


@dataclass(frozen=True)
class Checkpoint:
    step: int
    path: Path


@dataclass(frozen=True)
class Unchecked:
    id: str
    needs: str


@dataclass(frozen=True)
class SignalSummary:
    key: str
    points: int
    mean: float | None  # of the finite values


@dataclass(frozen=True)
class Diagnosis:
    name: str
    framework: str
    verdict: Verdict
    action: Action
    last_good_step: int | None
    summary: str  # the reason for the verdict, in a sentence
    story: list[str]  # what moved first, and what followed
    signals: dict[str, SignalSummary]
    findings: list[Finding]  # in order of onset
    unchecked: list[Unchecked]
    notes: list[str] = field(default_factory=list)
    status: Status = "unknown"
    planned_steps: int | None = None
    checkpoint: Checkpoint | None = None  # the one to continue from, if the run is broken or unfinished
    checkpoint_steps: list[int] | None = None  # all that exist; None if the log's folder does not show them
    preflight: list[PreflightFinding] = field(default_factory=list)
    result: RunResult | None = None
    last_step: int | None = None
    causes: list[RankedCause] = field(default_factory=list)  # likeliest first; the rest is "something else"
    next_check: str = ""  # what would tell the causes apart, if none is stated
    lineage: list[Fork] = field(default_factory=list)

    @property
    def stated_cause(self) -> RankedCause | None:
        return next((cause for cause in self.causes[:1] if cause.probability >= STATED), None)

    @property
    def is_unfinished(self) -> bool:
        return any(finding.id == "unfinished" for finding in self.findings)


def describe_change(change: Change) -> str:
    """Describe a change between two levels. Each is a mean over neighbouring steps, which the log may never show."""
    verb = "rose" if change.after > change.before else "fell"
    return f"{verb} from a mean of {number(change.before)} to {number(change.after)}"


def capitalize_signal(signal: str) -> str:
    """Return a signal's name as the start of a sentence. A key such as eval/math keeps its case."""
    spelled_out = {"teacher_kl": "Teacher KL", "grad_norm": "The gradient norm", "kl": "KL"}
    return spelled_out.get(signal) or (signal if "/" in signal else signal.capitalize())
