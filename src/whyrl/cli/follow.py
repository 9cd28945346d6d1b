"""`LogFollower` keeps a diagnosis current as logs grow or go silent, for `whyrl doctor --watch` and `whyrl view`."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from whyrl.cli import doctor_steps
from whyrl.cli.doctor_steps import DoctorRequest, DoctorResult
from whyrl.doctor.diagnose import diagnose_run
from whyrl.doctor.forecast import outlook_of
from whyrl.doctor.logs.changes import Fingerprint, fingerprint
from whyrl.errors import InputError
from whyrl.runs import Run, Signal
from whyrl.runs.folder import RunFolder
from whyrl.runs.heartbeat import activity_of
from whyrl.runs.run import PAUSE_FACTOR, UNTIMED_EVALUATION, Activity, Status, silence_limit

MIN_STEPS_SEEN = 3  # steps that must arrive before the tracker trusts its own measure of their pace
POLL_SECONDS = 1.0


def refuse_pipes(paths: list[Path], command: str) -> None:
    if any(str(path) == "-" or path.is_fifo() for path in paths):
        raise InputError(
            f"{command} cannot follow a pipe. Send the output through `tee train.log`, and watch that file."
        )


@dataclass
class SilenceTracker:
    """Learns how long one log usually pauses. All times are on the follower's clock, since the trainer's may differ."""

    points: int = 0  # across all signals; any change counts as progress
    steps: int = 0  # in the longest signal
    evaluations: int = 0
    progressed_at: float | None = None
    written_at: float = 0.0  # when the log last changed at all
    modified: float | None = None  # the file's own timestamp for that change
    steps_seen: int = 0
    longest_pause: float = 0.0
    has_timed_evaluation: bool = False
    outages: list[float] = field(default_factory=list)  # the pauses that were too long
    arrivals: deque[tuple[float, int]] = field(default_factory=lambda: deque(maxlen=20))  # the latest times and steps

    def observe(self, run: Run, now: float) -> None:
        """Record the progress of a run that has just been read."""
        lengths = [len(signal.steps) for signal in run.signals.values()]
        points, steps = sum(lengths), max(lengths, default=0)
        evaluations = sum(len(signal.steps) for signal in run.family("eval").values())
        if self.progressed_at is None:
            self.progressed_at = self.written_at = now - run.activity.silence
        elif points != self.points:
            if self.steps_seen:  # the first pause began before the watch did
                self._record_pause(run, now - self.progressed_at, evaluated=evaluations > self.evaluations)
            self.steps_seen += max(0, steps - self.steps)
            if steps < self.steps:  # the log has started over
                self.arrivals.clear()
            if steps != self.steps:
                self.arrivals.append((now, run.last_step or 0))
            self.progressed_at = self.written_at = now
        elif run.activity.modified != self.modified:
            self.written_at = now
        self.points, self.steps, self.evaluations, self.modified = points, steps, evaluations, run.activity.modified

    def activity(self, run: Run, now: float) -> Activity:
        """Return the run's activity at `now`. A log that still prints lines other than steps is given longer."""
        if run.activity.status not in ("running", "quiet", "unknown") or self.progressed_at is None:
            return run.activity
        pause = self._usual_pause(run)
        limit, silence = silence_limit(pause), now - self.progressed_at
        if not self.has_timed_evaluation and _is_evaluation_due(run):
            limit = max(limit, UNTIMED_EVALUATION)
        is_quiet = now - self.written_at > limit or silence > PAUSE_FACTOR * limit
        is_running = self.steps_seen or run.activity.status != "unknown"
        status: Status = "quiet" if is_quiet else "running" if is_running else "unknown"
        pace = run.activity.step_seconds or self._step_seconds()
        return replace(run.activity, status=status, silence=silence, longest_pause=pause, step_seconds=pace)

    def _step_seconds(self) -> float | None:
        if len(self.arrivals) < MIN_STEPS_SEEN:
            return None
        (since, first), (until, last) = self.arrivals[0], self.arrivals[-1]
        return (until - since) / (last - first) if last > first else None

    def _usual_pause(self, run: Run) -> float | None:
        measured = self.longest_pause if self.steps_seen >= MIN_STEPS_SEEN else 0.0
        return max(measured, run.activity.longest_pause or 0.0) or None

    def _record_pause(self, run: Run, pause: float, *, evaluated: bool) -> None:
        """Record a pause. One overlong pause is an outage unless it ends in an evaluation. A second is the norm."""
        if pause > silence_limit(self._usual_pause(run)) and not evaluated:
            self.outages.append(pause)
            pause = sorted([0.0, *self.outages])[-2]
        self.longest_pause = max(self.longest_pause, pause)
        self.has_timed_evaluation |= evaluated


def _longest_steps(signals: Iterable[Signal]) -> list[int]:
    """Return the steps of the signal that has the most."""
    return max((list(map(int, signal.steps)) for signal in signals), key=len, default=[])


def _is_evaluation_due(run: Run) -> bool:
    """Return whether the run's schedule has an evaluation after its last row, or with its next one."""
    evaluated = _longest_steps(run.family("eval").values())
    every = evaluated[-1] - evaluated[-2] if len(evaluated) > 1 else run.settings.get("eval.every")
    if not isinstance(every, int) or every <= 0:
        return False
    *_, before, last = [0, 0, *_longest_steps(run.signals.values())]
    return last <= max(evaluated, default=0) + every <= 2 * last - before


class LogFollower:
    """Unless `assumes_live`, a log that does not say whether its run has ended can go quiet only after it has grown."""

    def __init__(self, request: DoctorRequest, clock: Callable[[], float] = time.time, *, assumes_live: bool) -> None:
        self.request, self.clock, self.assumes_live = request, clock, assumes_live
        self.silences: dict[str, SilenceTracker] = defaultdict(SilenceTracker)  # by run
        self.fingerprint: Fingerprint | None = None
        self.last_read: DoctorResult | None = None  # as read, before `_as_of_now`
        self.statuses: list[Status] = []  # of the runs in the last result

    def poll(self) -> DoctorResult | None:
        """Return a new result if the logs have changed, or a run's status has, as when it goes quiet."""
        current = fingerprint(self.request.paths)  # taken before reading, so that no later write is missed
        if current != self.fingerprint:
            self.last_read, self.fingerprint = doctor_steps.read_and_diagnose(self.request), current
            for run in self.last_read.runs:
                self.silences[run.name].observe(run, self.clock())
        elif not self.last_read or [self._activity(run).status for run in self.last_read.runs] == self.statuses:
            return None
        result = self._as_of_now(self.last_read)
        self.statuses = [run.activity.status for run in result.runs]
        return result

    def _activity(self, run: Run) -> Activity:
        if run.folder is None:
            tracker = self.silences[run.name]
            activity = tracker.activity(run, self.clock())
            may_have_ended = run.activity.status == "unknown" and not (self.assumes_live or tracker.steps_seen)
            return replace(activity, status="unknown") if may_have_ended else activity
        if run.activity.status == "stopped":
            return run.activity
        return activity_of(run, RunFolder(run.folder), self.clock())

    def _as_of_now(self, result: DoctorResult) -> DoctorResult:
        """Update each run's activity to the present time, and diagnose it again if that matters."""
        runs, diagnoses = [], []
        for run, diagnosis in zip(result.runs, result.diagnoses, strict=True):
            activity = self._activity(run)
            if run.folder and activity.status == "interrupted" and fingerprint(self.request.paths) != self.fingerprint:
                activity = replace(activity, status="running")  # it ended during the read; the next read will say how
            runs.append(replace(run, activity=activity))
            is_same = activity.status == run.activity.status and not activity.is_unfinished
            diagnoses.append(diagnosis if is_same else diagnose_run(runs[-1]))
        outlooks = [outlook_of(run, self.request.forecast) for run in runs]
        return replace(result, runs=runs, diagnoses=diagnoses, outlooks=outlooks)
