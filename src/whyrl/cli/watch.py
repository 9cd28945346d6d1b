"""`whyrl doctor --watch` diagnoses a log again whenever it changes, and alerts on new findings and on silence."""

import contextlib
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from rich.console import Group
from rich.text import Text

from whyrl.cli import doctor_steps
from whyrl.cli.doctor_steps import DoctorRequest, DoctorResult, ReadError
from whyrl.cli.output import console, print_json, print_status
from whyrl.cli.webhook import Webhook
from whyrl.doctor.diagnose import diagnose_run
from whyrl.doctor.diagnosis import Diagnosis
from whyrl.doctor.forecast import Outlook
from whyrl.doctor.logs.changes import Fingerprint, fingerprint
from whyrl.doctor.report import summary
from whyrl.doctor.report.alerts import Alert, Alerts
from whyrl.doctor.report.findings import render_findings
from whyrl.doctor.report.rich_text import Trimmed, indented, line
from whyrl.doctor.report.terminal import render_outlook, render_title
from whyrl.errors import InputError
from whyrl.runs import Run, Signal
from whyrl.runs.folder import RunFolder
from whyrl.runs.heartbeat import activity_of
from whyrl.runs.run import PAUSE_FACTOR, UNTIMED_EVALUATION, Activity, Status, silence_limit

MIN_STEPS_SEEN = 3  # steps that must arrive before the watcher trusts its own measure of their pace
POLL_SECONDS = 1.0
SLEEP_FACTOR = 4  # sleep this many times as long as a poll took, so that a huge log takes only a fifth of a core


def watch_logs(request: DoctorRequest, url: str | None) -> int:
    """Watch until Ctrl-C or SIGTERM, and return the exit status of the last verdict."""
    if request.until is not None:
        raise InputError("--until diagnoses a past step, and --watch follows a live log. Use one of them.")
    if any(str(path) == "-" or path.is_fifo() for path in request.paths):
        raise InputError("--watch cannot follow a pipe. Send the output through `tee train.log`, and watch that file.")
    webhook = None if url is None else Webhook(url)
    watcher = LogWatcher(request, webhook)
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        print_status(f"watching {', '.join(map(str, request.paths))}. Ctrl-C ends it.")
        while True:
            started = time.monotonic()
            watcher.poll()
            busy = time.monotonic() - started
            if webhook:
                webhook.deliver()
            time.sleep(max(POLL_SECONDS, SLEEP_FACTOR * busy))
    with contextlib.suppress(KeyboardInterrupt):  # a second Ctrl-C skips the last poll
        watcher.poll()
        if webhook:
            webhook.deliver()
    return watcher.finish()


@dataclass
class SilenceTracker:
    """Learns how long one log usually pauses. All times are on the watcher's clock, since the trainer's may differ."""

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
        return replace(run.activity, status=status, silence=silence, longest_pause=pause)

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


class LogWatcher:
    """Polls the logs, and reports what is new."""

    def __init__(
        self, request: DoctorRequest, webhook: Webhook | None = None, clock: Callable[[], float] = time.time
    ) -> None:
        self.clock = clock
        self.silences: dict[str, SilenceTracker] = defaultdict(SilenceTracker)  # by run
        self.last_read: DoctorResult | None = None  # as read, before `_as_of_now`
        self.request = request
        self.webhook = webhook
        self.alerts = Alerts()
        self.fingerprint: Fingerprint | None = None
        self.latest: DoctorResult | None = None  # the last reported result that had any run
        self.errors: list[ReadError] = []  # from the last read

    def poll(self) -> None:
        """Read the logs again if they have changed. Otherwise report only a change of status, such as going quiet."""
        current = fingerprint(self.request.paths)  # taken before reading, so that no later write is missed
        if current != self.fingerprint:
            self.fingerprint, self.last_read = current, doctor_steps.read_and_diagnose(self.request)
            for run in self.last_read.runs:
                self.silences[run.name].observe(run, self.clock())
            self._report(self._as_of_now(self.last_read))
        elif self.last_read and self.latest and self.last_read.runs:
            statuses = [self._activity(run).status for run in self.last_read.runs]
            if statuses != [run.activity.status for run in self.latest.runs]:
                self._report(self._as_of_now(self.last_read))

    def finish(self) -> int:
        """Show where the runs stand, and return the exit status."""
        if self.latest is None:
            return doctor_steps.EXIT_STATUS["inconclusive"]
        if self.request.as_json:
            print_json({**self.latest.to_json(), "alerts": []}, one_line=True)
        else:
            console().print()
            doctor_steps.show_result(self.latest, self.request)
        doctor_steps.write_files(self.latest, self.request)
        return doctor_steps.exit_status(self.latest.diagnoses)

    def _activity(self, run: Run) -> Activity:
        if run.folder is None:
            return self.silences[run.name].activity(run, self.clock())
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
        return replace(result, runs=runs, diagnoses=diagnoses)

    def _report(self, result: DoctorResult) -> None:
        """Print and post what has changed since the last report, and rewrite the HTML page."""
        for error in result.errors:
            if error not in self.errors:
                print_status(f"waiting: {error.message}")
        self.errors = result.errors
        if not result.runs:
            return
        before = {each.name: _reported_state(each) for each in self.latest.diagnoses} if self.latest else {}
        self.latest = result
        pairs = list(zip(result.runs, result.diagnoses, strict=True))
        alerts = [alert for run, diagnosis in pairs for alert in self.alerts.new(run, diagnosis)]
        if self.webhook:
            self.webhook.outbox.extend(alerts)
        alerted = {alert.run for alert in alerts}
        changed = [
            (run, each) for run, each in pairs if each.name in alerted or _reported_state(each) != before.get(each.name)
        ]
        if not changed:
            return
        if self.request.as_json:
            new_alerts = [{"run": alert.run, "step": alert.step, "finding": alert.finding} for alert in alerts]
            print_json({**result.to_json(), "alerts": new_alerts}, one_line=True)
        else:
            outlooks = {run.name: each for run, each in zip(result.runs, result.asked_outlooks, strict=False)}
            for run, diagnosis in changed:
                _print_update(run, diagnosis, [each for each in alerts if each.run == run.name], outlooks.get(run.name))
        try:
            doctor_steps.write_files(result, replace(self.request, postmortem=None))
        except InputError as error:
            print_status(str(error))


def _reported_state(diagnosis: Diagnosis) -> tuple[str, bool]:
    """Return the facts whose change is worth a printed line."""
    return diagnosis.verdict, diagnosis.status == "finished"


def _print_update(run: Run, diagnosis: Diagnosis, alerts: list[Alert], outlook: Outlook | None) -> None:
    clock = Text(time.strftime("%H:%M:%S"), "dim")
    findings = render_findings([alert.finding for alert in alerts], causes=1)
    body = Group(line(summary.describe_next_step(diagnosis), "bold"), findings) if alerts else line(diagnosis.summary)
    if outlook:
        body = Group(body, render_outlook(outlook))
    console().print(Trimmed(Group(Text(" ").join([clock, render_title(run, diagnosis)]), indented(body), Text())))
