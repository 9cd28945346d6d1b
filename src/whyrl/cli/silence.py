"""Learn from a watched log how long its pauses are, and tell when it has been silent for much longer."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from whyrl.runs import Run, Signal
from whyrl.runs.activity import PAUSE_FACTOR, UNTIMED_EVALUATION, Activity, Status, silence_limit

FEWEST_STEPS = 3  # that a watch must see arrive before it trusts its own measure of their pace


@dataclass
class Silence:
    """The pauses of one log. All times are on the watch's clock, so the trainer's may differ from it."""

    points: int = 0  # of all signals; any change is progress
    steps: int = 0  # of the longest signal
    evaluations: int = 0
    progressed: float | None = None
    written: float = 0.0  # when the log last changed at all
    modified: float | None = None  # the log's own time of that change
    steps_seen: int = 0
    longest_pause: float = 0.0
    has_timed_evaluation: bool = False
    outages: list[float] = field(default_factory=list)  # the pauses that were too long

    def observe(self, run: Run, now: float) -> None:
        """Take note of a run that has just been read."""
        lengths = [len(signal.steps) for signal in run.signals.values()]
        points, steps = sum(lengths), max(lengths, default=0)
        evaluations = sum(len(signal.steps) for signal in run.family("eval").values())
        if self.progressed is None:
            self.progressed = self.written = now - run.activity.silence
        elif points != self.points:
            if self.steps_seen:  # the first pause began before the watch did
                self._learn(run, now - self.progressed, evaluated=evaluations > self.evaluations)
            self.steps_seen += max(0, steps - self.steps)
            self.progressed = self.written = now
        elif run.activity.modified != self.modified:
            self.written = now
        self.points, self.steps, self.evaluations, self.modified = points, steps, evaluations, run.activity.modified

    def activity(self, run: Run, now: float) -> Activity:
        """Return the run's activity at `now`. A log that prints other things than steps is given longer."""
        if run.activity.status not in ("running", "quiet", "unknown") or self.progressed is None:
            return run.activity
        pause = self._pause(run)
        limit, silence = silence_limit(pause), now - self.progressed
        if not self.has_timed_evaluation and _is_evaluation_due(run):
            limit = max(limit, UNTIMED_EVALUATION)
        is_quiet = now - self.written > limit or silence > PAUSE_FACTOR * limit
        is_running = self.steps_seen or run.activity.status != "unknown"
        status: Status = "quiet" if is_quiet else "running" if is_running else "unknown"
        return replace(run.activity, status=status, silence=silence, longest_pause=pause)

    def _pause(self, run: Run) -> float | None:
        measured = self.longest_pause if self.steps_seen >= FEWEST_STEPS else 0.0
        return max(measured, run.activity.longest_pause or 0.0) or None

    def _learn(self, run: Run, pause: float, *, evaluated: bool) -> None:
        """One overlong pause is an outage, unless it ends in an evaluation. A second is how this run goes."""
        if pause > silence_limit(self._pause(run)) and not evaluated:
            self.outages.append(pause)
            pause = sorted([0.0, *self.outages])[-2]
        self.longest_pause = max(self.longest_pause, pause)
        self.has_timed_evaluation |= evaluated


def _most_steps(signals: Iterable[Signal]) -> list[int]:
    return max((list(map(int, signal.steps)) for signal in signals), key=len, default=[])


def _is_evaluation_due(run: Run) -> bool:
    """Whether the run's schedule has an evaluation after its last row, or with its next one."""
    evaluated = _most_steps(run.family("eval").values())
    every = evaluated[-1] - evaluated[-2] if len(evaluated) > 1 else run.settings.get("eval.every")
    if not isinstance(every, int) or every <= 0:
        return False
    *_, before, last = [0, 0, *_most_steps(run.signals.values())]
    return last <= max(evaluated, default=0) + every <= 2 * last - before
