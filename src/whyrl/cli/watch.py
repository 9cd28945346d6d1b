"""`whyrl doctor --watch`: visit again whenever a log changes, and alert on what is new and on silence."""

import contextlib
import signal
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from rich.console import Group
from rich.text import Text

from whyrl.cli.output import console, print_json, tell
from whyrl.cli.silence import Silence
from whyrl.cli.visit import (
    EXIT_STATUS,
    Request,
    Unread,
    Visit,
    examine_paths,
    exit_status,
    show_on_terminal,
    write_files,
)
from whyrl.cli.webhook import Webhook
from whyrl.doctor import examine
from whyrl.doctor.diagnosis import Diagnosis
from whyrl.errors import InputError
from whyrl.readers.run_folder import is_run_folder
from whyrl.report import words
from whyrl.report.alerts import Alert, Alerts
from whyrl.report.findings import render_findings
from whyrl.report.terminal import title
from whyrl.report.text import Trimmed, indented, line
from whyrl.runs import Run, heartbeat
from whyrl.runs.activity import Activity
from whyrl.runs.folder import RunFolder
from whyrl.runs.liveness import activity_of

POLL_SECONDS = 1.0
REST = 4  # times as long as the last visit took, so that a huge log takes a fifth of a core from the training

NOT_LOGS = (".html", ".md", ".tmp")  # our own reports, and their drafts, may lie in a watched folder

Fingerprint = set[tuple[Path, int, int, int]]


class Watch:
    def __init__(
        self, request: Request, webhook: Webhook | None = None, clock: Callable[[], float] = time.time
    ) -> None:
        self.clock = clock
        self.silences: dict[str, Silence] = defaultdict(Silence)  # by run
        self.reading: Visit | None = None  # the last, before the passing of time is taken into account
        self.request = request
        self.webhook = webhook
        self.alerts = Alerts()
        self.fingerprint: Fingerprint | None = None
        self.latest: Visit | None = None  # that read any run
        self.unread: list[Unread] = []  # at the last visit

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

    def _as_of_now(self, visit: Visit) -> Visit:
        runs, diagnoses = [], []
        for run, diagnosis in zip(visit.runs, visit.diagnoses, strict=True):
            activity = self._activity(run)
            if run.folder and activity.status == "interrupted" and self._fingerprint() != self.fingerprint:
                activity = replace(activity, status="running")  # it ended during the reading; the next will say how
            runs.append(replace(run, activity=activity))
            is_same = activity.status == run.activity.status and not activity.is_unfinished
            diagnoses.append(diagnosis if is_same else examine(runs[-1]))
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

    def _report(self, visit: Visit) -> None:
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
    body = Group(line(words.advice(diagnosis), "bold"), findings) if alerts else line(diagnosis.summary)
    console().print(Trimmed(Group(Text(" ").join([clock, title(run, diagnosis)]), indented(body), Text())))


def follow(request: Request, url: str | None) -> int:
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
