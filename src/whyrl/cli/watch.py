"""`whyrl doctor --watch`: visit again whenever a log changes, and alert on what is new and on silence.

Learn from a watched log how long its pauses are, and tell when it has been silent for much longer.
"""

import contextlib
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from rich.console import Group
from rich.text import Text

from whyrl.cli.output import console, print_json, tell
from whyrl.cli.visit import (
    EXIT_STATUS,
    DoctorRequest,
    DoctorResult,
    ReadError,
    examine_paths,
    exit_status,
    show_on_terminal,
    write_files,
)
from whyrl.cli.webhook import Webhook
from whyrl.doctor.diagnose import diagnose_run
from whyrl.doctor.diagnosis import Diagnosis
from whyrl.doctor.logs.run_folder import is_run_folder
from whyrl.doctor.report import summary
from whyrl.doctor.report.alerts import Alert, Alerts
from whyrl.doctor.report.findings import render_findings
from whyrl.doctor.report.rich_text import Trimmed, indented, line
from whyrl.doctor.report.terminal import title
from whyrl.errors import InputError
from whyrl.runs import Run, Signal, heartbeat
from whyrl.runs.activity import PAUSE_FACTOR, UNTIMED_EVALUATION, Activity, Status, silence_limit
from whyrl.runs.folder import RunFolder
from whyrl.runs.heartbeat import activity_of

FEWEST_STEPS = 3  # that a watch must see arrive before it trusts its own measure of their pace

POLL_SECONDS = 1.0
REST = 4  # times as long as the last visit took, so that a huge log takes a fifth of a core from the training

NOT_LOGS = (".html", ".md", ".tmp")  # our own reports, and their drafts, may lie in a watched folder

Fingerprint = set[tuple[Path, int, int, int]]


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


class Watch:
    def __init__(
        self, request: DoctorRequest, webhook: Webhook | None = None, clock: Callable[[], float] = time.time
    ) -> None:
        self.clock = clock
        self.silences: dict[str, Silence] = defaultdict(Silence)  # by run
        self.reading: DoctorResult | None = None  # the last, before the passing of time is taken into account
        self.request = request
        self.webhook = webhook
        self.alerts = Alerts()
        self.fingerprint: Fingerprint | None = None
        self.latest: DoctorResult | None = None  # that read any run
        self.unread: list[ReadError] = []  # at the last visit

    def poll(self) -> None:
        fingerprint = self._fingerprint()  # taken before reading, so that what is written meanwhile is not missed
        if fingerprint != self.fingerprint:
            self.fingerprint, self.reading = fingerprint, examine_paths(self.request)
            for run in self.reading.runs:
                self.silences[run.name].observe(run, self.clock())
            self._report(self._as_of_now(self.reading))
        elif self.reading and self.latest and self.reading.runs:
            statuses = [self._activity(run).status for run in self.reading.runs]
            if statuses != [run.activity.status for run in self.latest.runs]:
                self._report(self._as_of_now(self.reading))

    def finish(self) -> int:
        """Show where the runs stand, and return the exit status."""
        if self.latest is None:
            return EXIT_STATUS["inconclusive"]
        if self.request.as_json:
            print_json({**self.latest.document(), "alerts": []}, one_line=True)
        else:
            console().print()
            show_on_terminal(self.latest, verbose=self.request.verbose)
        write_files(self.latest, self.request)
        return exit_status(self.latest.diagnoses)

    def _activity(self, run: Run) -> Activity:
        if run.folder is None:
            return self.silences[run.name].activity(run, self.clock())
        if run.activity.status == "stopped":
            return run.activity
        return activity_of(run, RunFolder(run.folder), self.clock())

    def _as_of_now(self, visit: DoctorResult) -> DoctorResult:
        runs, diagnoses = [], []
        for run, diagnosis in zip(visit.runs, visit.diagnoses, strict=True):
            activity = self._activity(run)
            if run.folder and activity.status == "interrupted" and self._fingerprint() != self.fingerprint:
                activity = replace(activity, status="running")  # it ended during the reading; the next will say how
            runs.append(replace(run, activity=activity))
            is_same = activity.status == run.activity.status and not activity.is_unfinished
            diagnoses.append(diagnosis if is_same else diagnose_run(runs[-1]))
        return replace(visit, runs=runs, diagnoses=diagnoses)

    def _fingerprint(self) -> Fingerprint:
        files: Fingerprint = set()
        for given in self.request.paths:
            # whyrl's metrics.jsonl stands for its whole run folder.
            path = given.parent if given.name == "metrics.jsonl" and is_run_folder(given.parent) else given
            with contextlib.suppress(OSError):  # a trainer deletes old checkpoints while we look
                for file in path.rglob("*") if path.is_dir() else [path]:
                    is_log = file.suffix not in NOT_LOGS and file.name not in heartbeat.FILES
                    if file.is_file() and (file == path or is_log):
                        status = file.stat()
                        files.add((file, status.st_ino, status.st_size, status.st_mtime_ns))
        return files

    def _report(self, visit: DoctorResult) -> None:
        for unread in visit.unread:
            if unread not in self.unread:
                tell(f"waiting: {unread.message}")
        self.unread = visit.unread
        if not visit.runs:
            return
        before = {each.name: _state(each) for each in self.latest.diagnoses} if self.latest else {}
        self.latest = visit
        pairs = list(zip(visit.runs, visit.diagnoses, strict=True))
        alerts = [alert for run, diagnosis in pairs for alert in self.alerts.new(run, diagnosis)]
        if self.webhook:
            self.webhook.outbox.extend(alerts)
        alerted = {alert.run for alert in alerts}
        news = [(run, each) for run, each in pairs if each.name in alerted or _state(each) != before.get(each.name)]
        if not news:
            return
        if self.request.as_json:
            told = [{"run": alert.run, "step": alert.step, "finding": alert.finding} for alert in alerts]
            print_json({**visit.document(), "alerts": told}, one_line=True)
        else:
            for run, diagnosis in news:
                _print_news(run, diagnosis, [alert for alert in alerts if alert.run == run.name])
        try:
            write_files(visit, replace(self.request, postmortem=None))
        except InputError as error:
            tell(str(error))


def _state(diagnosis: Diagnosis) -> tuple[str, bool]:
    """Return what is worth a line when it changes."""
    return diagnosis.verdict, diagnosis.status == "finished"


def _print_news(run: Run, diagnosis: Diagnosis, alerts: list[Alert]) -> None:
    clock = Text(time.strftime("%H:%M:%S"), "dim")
    findings = render_findings([alert.finding for alert in alerts], causes=1)
    body = Group(line(summary.advice(diagnosis), "bold"), findings) if alerts else line(diagnosis.summary)
    console().print(Trimmed(Group(Text(" ").join([clock, title(run, diagnosis)]), indented(body), Text())))


def follow(request: DoctorRequest, url: str | None) -> int:
    """Watch until Ctrl-C or SIGTERM, and return the exit status of the last verdict."""
    if request.until is not None:
        raise InputError("--until judges the past, and --watch the present. Use one of them.")
    if any(str(path) == "-" or path.is_fifo() for path in request.paths):
        raise InputError("--watch cannot follow a pipe. Send the output through `tee train.log`, and watch that file.")
    webhook = None if url is None else Webhook(url)
    watch = Watch(request, webhook)
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        tell(f"watching {', '.join(map(str, request.paths))}. Ctrl-C ends it.")
        while True:
            started = time.monotonic()
            watch.poll()
            busy = time.monotonic() - started
            if webhook:
                webhook.deliver()
            time.sleep(max(POLL_SECONDS, REST * busy))
    with contextlib.suppress(KeyboardInterrupt):  # a second Ctrl-C skips the last look
        watch.poll()
        if webhook:
            webhook.deliver()
    return watch.finish()
