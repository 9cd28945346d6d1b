"""An arm is one candidate's training, from the fork. A `Runner` does that training, for whyrl or another trainer."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from whyrl.doctor.experiment.candidates import Candidate, Changes
from whyrl.doctor.experiment.scores import Difference, HeldOutScore
from whyrl.errors import InputError
from whyrl.runs.folder import read_document, write_document

# An arm that `held` escaped a collapse without learning more, and one that `learns` is such a change tried from step 0.
# One that was `dropped` was still undecided, and one that `failed` could not be trained or judged.
ArmStatus = Literal["control", "works", "held", "learns", "no-gain", "collapsed", "dropped", "failed"]
CONTROL = Candidate({}, None, 0.0, "it shows whether the failure repeats")


@dataclass(frozen=True)
class Look:
    """This is what is known of an arm once it has been trained to a step, or has failed on the way."""

    step: int
    # These are by step. They include the weights that it started from, scored under the arm's own limits.
    scores: Mapping[int, HeldOutScore] = field(default_factory=dict)
    is_broken: bool = False  # The doctor would stop it.
    error: str = ""


@dataclass
class Arm:
    name: str
    candidate: Candidate
    fork_step: int
    looks: list[Look] = field(default_factory=list)
    status: ArmStatus = "dropped"

    @property
    def step(self) -> int:
        return self.looks[-1].step if self.looks else self.fork_step

    @property
    def error(self) -> str:
        return self.looks[-1].error if self.looks else ""

    @property
    def scores(self) -> dict[int, HeldOutScore]:
        """Return the held-out scores by step, from the fork on."""
        scores = {step: score for look in self.looks for step, score in look.scores.items()}
        return {step: scores[step] for step in sorted(scores)}

    @property
    def score(self) -> HeldOutScore:
        return self.scores[max(self.scores)]

    def gain(self, comparisons: int = 1) -> Difference:
        """Return what it has learned since the fork."""
        return self.score.minus(self.scores[self.fork_step], comparisons)

    def lead(self, other: "Arm", comparisons: int = 1) -> Difference:
        return self.score.minus(self.score_to_beat(other), comparisons)

    def score_to_beat(self, other: "Arm") -> HeldOutScore:
        """Return another arm's score at the same step, or else at the other's last one before it."""
        is_paired = self.fork_step == other.fork_step
        return other.scores[max(step for step in other.scores if step <= self.step or not is_paired)]


def arm_folder(parent: Path, arm: Arm, seed: int, seeds: int) -> Path:
    """Return the folder of one seed of an arm, under the ablation's `arms` or `scores`."""
    return parent / arm.name / f"seed-{seed}" if seeds > 1 else parent / arm.name


def require_control(look: Look) -> None:
    if look.error:
        raise InputError(f"The control arm failed. {look.error}")


class Runner(Protocol):
    def accepts(self, changes: Changes) -> bool:
        """Return whether the trainer can make these changes together."""

    def train(self, arms: Sequence[Arm], until: int) -> list[Look]:
        """Train each arm to a step, and evaluate it there. A result that is already stored is only read."""

    def discard(self, arm: Arm) -> None:
        """Delete the weights of an arm that will not be trained further."""


@dataclass
class Arms:
    """This starts and trains arms, and counts the steps that they take."""

    runner: Runner
    budget: int
    seeds: int
    on_look: Callable[[Arm], None]
    names: Path | None = None  # This file keeps the order in which arms first started.
    started: list[Arm] = field(default_factory=list)
    known: list[str] = field(default_factory=list)

    @property
    def steps_spent(self) -> int:
        return self.seeds * sum(arm.step - arm.fork_step for arm in self.started)

    def new(self, candidate: Candidate, fork_step: int) -> Arm:
        """Start an arm under the name that it had before, since a failed arm that now trains can change the order."""
        known = read_document(self.names)["arms"] if self.names and self.names.exists() else self.known
        identity = hashlib.sha256(repr((fork_step, sorted(candidate.changes.items()))).encode()).hexdigest()[:16]
        self.known = list(dict.fromkeys([*known, identity]))
        if self.names:
            write_document(self.names, {"arms": self.known})
        number = self.known.index(identity)
        self.started.append(Arm(f"arm-{number}" if number else "control", candidate, fork_step))
        return self.started[-1]

    def can_afford(self, *stages: tuple[Sequence[Arm], int]) -> bool:
        """Return whether the budget covers each stage, which is some arms and the step that they must reach."""
        goals = {arm.name: (arm, step) for arms, step in sorted(stages, key=lambda stage: stage[1]) for arm in arms}
        cost = self.seeds * sum(max(0, step - arm.step) for arm, step in goals.values())
        return self.steps_spent + cost <= self.budget

    def train(self, arms: Sequence[Arm], until: int) -> None:
        behind = [arm for arm in arms if arm.step < until]
        for arm, look in zip(behind, self.runner.train(behind, until) if behind else (), strict=True):
            arm.looks.append(look)
            self.on_look(arm)
        for arm in behind:
            if arm.candidate is CONTROL:
                require_control(arm.looks[-1])

    def end(self, arm: Arm, status: ArmStatus) -> None:
        arm.status = status
        self.runner.discard(arm)

    def discard_losers(self) -> None:
        for arm in self.started:
            if arm.status != "works":
                self.runner.discard(arm)
