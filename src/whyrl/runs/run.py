"""A `Run` is a training run as the doctor sees it, whichever framework logged it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from whyrl.runs.lineage import Fork
from whyrl.runs.records import Intervention, PreflightFinding, RunResult
from whyrl.runs.signals import is_signal

# `stopped` means that the guard stopped it. `quiet` is for another trainer's log, where a hang looks like a kill.
Status = Literal["running", "finished", "stopped", "crashed", "interrupted", "killed", "hung", "quiet", "unknown"]
UNFINISHED: tuple[Status, ...] = ("crashed", "interrupted", "killed", "hung", "quiet")

PAUSE_FACTOR = 4  # a run may be silent for this many times its longest ordinary pause
MIN_SILENCE = 30.0  # seconds
UNTIMED_EVALUATION = 600.0  # seconds, where the silence may be an evaluation whose time the log does not show
DEFAULT_SILENCE = 3600.0  # seconds, while nothing shows how long the run's steps take


@dataclass(frozen=True)
class Activity:
    status: Status = "unknown"
    planned_steps: int | None = None
    silence: float = 0.0  # seconds since the last logged step
    longest_pause: float | None = None  # seconds between two logged steps, with evaluation and saving
    stack: list[str] = field(default_factory=list)  # where a hung run is stuck, innermost call last
    modified: float | None = None  # the newest modification time among the files of another trainer's log
    step_seconds: float | None = None  # the usual time of a step, by a progress bar or by the times of the rows

    @property
    def is_unfinished(self) -> bool:
        return self.status in UNFINISHED


def silence_limit(longest_pause: float | None) -> float:
    """Return the seconds of silence after which a run is taken to have stopped."""
    return DEFAULT_SILENCE if longest_pause is None else max(MIN_SILENCE, PAUSE_FACTOR * longest_pause)


@dataclass(frozen=True)
class Signal:
    key: str  # as the log spells it
    steps: NDArray[np.int64]  # [points], strictly increasing
    values: NDArray[np.float64]  # [points]; a logged NaN or infinity is kept
    unit: str = ""  # set only where it differs from the unit in SIGNALS, or the key needs a caveat

    def until(self, step: int) -> "Signal":
        known = self.steps <= step
        return replace(self, steps=self.steps[known], values=self.values[known])


@dataclass(frozen=True)
class Sample:
    """A sample is one logged completion."""

    step: int | None
    prompt: str
    completion: str
    reward: float | None = None
    components: dict[str, float] = field(default_factory=dict)
    answer: str | None = None  # the reference, where the log holds it
    truncated: bool | None = None
    calls: list[str] | None = None  # an agent's tool calls, with results. `completion` is then only its last turn
    invalid_calls: int = 0
    advantage: float | None = None  # where the log holds it
    checksum: int = 0  # of every turn, before any was shortened

    @property
    def identity(self) -> tuple[str | int, ...]:
        """Return what two samples share only if they are the same throughout."""
        return self.checksum, self.completion, *(self.calls or ())


@dataclass(frozen=True)
class Crash:
    """A crash is an error that the run did not train past."""

    step: int | None  # the last step logged before it
    error: str  # the line that names it
    traceback: str = ""


@dataclass(frozen=True)
class Run:
    name: str
    framework: str
    signals: dict[str, Signal]
    method: Literal["rl", "distill", "sft", "dpo", "unknown"] = "unknown"
    settings: dict[str, Any] = field(default_factory=dict)  # under whyrl's recipe keys, such as "train.lr"
    eval_items: dict[str, int] = field(default_factory=dict)  # the size of each "eval/<set>", where known
    samples: list[Sample] = field(default_factory=list)
    crash: Crash | None = None
    restarts: list[int] = field(default_factory=list)  # steps at which the log starts over
    unmapped: list[str] = field(default_factory=list)  # numeric keys that became no signal
    notes: list[str] = field(default_factory=list)  # what the reader assumed or skipped
    unread: str = ""  # how much the reader had to leave out, where that is too much to judge the run by the rest
    step_key: str = ""  # the key that counts steps, as the log spells it
    interventions: list[Intervention] = field(default_factory=list)  # what the guard did, in order
    abandoned: dict[int, "Run"] = field(default_factory=dict)  # the log up to each rollback, counting from 1
    folder: Path | None = None  # set for whyrl's own runs, whose full episodes are stored there
    activity: Activity = field(default_factory=Activity)  # unknown for a log that is read from inside its trainer
    checkpoints: dict[int, Path] | None = None  # the weights that exist, by step; None if the files do not show
    preflight: list[PreflightFinding] = field(default_factory=list)  # what `train` found before step 1
    result: RunResult | None = None  # set while the run folder has a `model/` whose step is known
    lineage: list[Fork] = field(default_factory=list)  # the forks that led to this run, oldest first
    config: dict[str, Any] = field(default_factory=dict)  # all of another trainer's settings, under its own names
    log: Path | None = None  # the file that another trainer's run was mainly read from

    @classmethod
    def of_rows(cls, name: str, framework: str, rows: Sequence[Mapping[str, Any]]) -> "Run":
        """Build a run from rows of metrics under whyrl's own names, in increasing order of `step`."""
        signals = {}
        for key in filter(is_signal, dict.fromkeys(key for row in rows for key in row)):
            logged = [row for row in rows if key in row]
            steps, values = [row["step"] for row in logged], [float(row[key]) for row in logged]
            signals[key] = Signal(key, np.array(steps, dtype=np.int64), np.array(values))
        return cls(name, framework, signals, "rl")

    @property
    def last_step(self) -> int | None:
        return max((int(signal.steps[-1]) for signal in self.signals.values() if len(signal.steps)), default=None)

    @property
    def columns(self) -> list[str]:
        """The keys under which the log holds numbers, apart from the step."""
        return [*(signal.key for signal in self.signals.values()), *self.unmapped]

    def family(self, name: str) -> dict[str, Signal]:
        """Return every `<name>/...` signal, such as the reward components or the eval sets."""
        return {key: signal for key, signal in self.signals.items() if key.startswith(f"{name}/")}

    def without_timings(self) -> "Run":
        """Return the run without what depends on the machine, for a decision that a resumed run must repeat."""
        kept = [name for name in self.signals if not name.startswith(("time/", "memory"))]
        return replace(self, signals={name: self.signals[name] for name in kept})

    def until(self, step: int) -> "Run":
        """Return the run as it was known at `step`."""
        signals = {name: signal.until(step) for name, signal in self.signals.items()}
        known = list(self.interventions)
        undone: dict[str, Any] = {}
        while known and _is_after(known[-1], step):
            undone |= known.pop().before
        return replace(
            self,
            settings=self.settings | undone,
            interventions=known,
            abandoned={number: run for number, run in self.abandoned.items() if number <= len(known)},
            signals={name: signal for name, signal in signals.items() if len(signal.steps)},
            samples=[sample for sample in self.samples if sample.step is None or sample.step <= step],
            crash=self.crash if self.crash and (self.crash.step or 0) <= step else None,
            restarts=[restart for restart in self.restarts if restart <= step],
            activity=self.activity if step > (self.last_step or 0) else Activity(),
            checkpoints=self.checkpoints and {saved: path for saved, path in self.checkpoints.items() if saved <= step},
            result=self.result if self.result and self.result.step <= step else None,
        )


def _is_after(intervention: Intervention, step: int) -> bool:
    """Return whether the guard acted after `step`. A rollback counts as just after the step that it went back to."""
    return intervention.step > step if intervention.action == "stop" else (intervention.back_to or 0) >= step
