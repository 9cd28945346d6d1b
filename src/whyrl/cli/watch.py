"""`whyrl doctor --watch` diagnoses a log again whenever it changes, and alerts on new findings and on silence."""

import contextlib
import signal
import time
from collections.abc import Callable
from pathlib import Path

from rich.console import Group
from rich.text import Text

from whyrl.cli import doctor_steps
from whyrl.cli.doctor_steps import DoctorRequest, DoctorResult, ReadError
from whyrl.cli.follow import POLL_SECONDS, LogFollower, refuse_pipes
from whyrl.cli.output import console, print_json, print_status
from whyrl.cli.webhook import Webhook
from whyrl.doctor.diagnosis import Diagnosis
from whyrl.doctor.forecast import Outlook
from whyrl.doctor.logs.trackers.wandb_address import is_address, parse_address
from whyrl.doctor.report import summary
from whyrl.doctor.report.alerts import Alert, Alerts
from whyrl.doctor.report.findings import render_findings
from whyrl.doctor.report.rich_text import Trimmed, indented, line
from whyrl.doctor.report.terminal import render_outlook, render_title
from whyrl.errors import InputError
from whyrl.files.targets import write_output
from whyrl.runs import Run

SLEEP_FACTOR = 4  # sleep this many times as long as a poll took, so that a huge log takes only a fifth of a core


def watch_logs(request: DoctorRequest, url: str | None) -> int:
    """Watch until Ctrl-C or SIGTERM, and return the exit status of the last verdict."""
    if request.until is not None:
        raise InputError("--until diagnoses a past step, and --watch follows a live log. Use one of them.")
    refuse_pipes(request.paths, "--watch")
    webhook = None if url is None else Webhook(url)
    watcher = LogWatcher(request, webhook)
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        names = (str(parse_address(path) if is_address(path) else path) for path in request.paths)
        print_status(f"watching {', '.join(names)}. Ctrl-C ends it.")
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


class LogWatcher:
    """Polls the logs, and reports what is new."""

    def __init__(
        self, request: DoctorRequest, webhook: Webhook | None = None, clock: Callable[[], float] = time.time
    ) -> None:
        self.follower = LogFollower(request, clock, assumes_live=True)
        self.request = request
        self.webhook = webhook
        self.alerts = Alerts()
        self.latest: DoctorResult | None = None  # the last reported result that had any run
        self.errors: list[ReadError] = []  # from the last read
        self.rewrite_at = 0.0  # when the page is written again, to show that the watch is alive
        self.write_error = ""  # from the last attempt to write the page

    def poll(self) -> None:
        if result := self.follower.poll():
            self._report(result)
        elif self.request.html and self.latest and self.follower.clock() > self.rewrite_at:
            self._rewrite_page(self.latest, self.request.html)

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
        self.alerts.follow_renames(result.runs)
        pairs = list(zip(result.runs, result.diagnoses, strict=True))
        alerts = [alert for run, diagnosis in pairs for alert in self.alerts.new(run, diagnosis)]
        if self.webhook:
            self.webhook.outbox.extend(alerts)
        alerted = {alert.run for alert in alerts}
        changed = [
            (run, each) for run, each in pairs if each.name in alerted or _reported_state(each) != before.get(each.name)
        ]
        if self.request.html:
            self._rewrite_page(result, self.request.html)
        if not changed:
            return
        if self.request.as_json:
            new_alerts = [{"run": alert.run, "step": alert.step, "finding": alert.finding} for alert in alerts]
            print_json({**result.to_json(), "alerts": new_alerts}, one_line=True)
        else:
            outlooks = {run.name: each for run, each in zip(result.runs, result.asked_outlooks, strict=False)}
            for run, diagnosis in changed:
                _print_update(run, diagnosis, [each for each in alerts if each.run == run.name], outlooks.get(run.name))

    def _rewrite_page(self, result: DoctorResult, path: Path) -> None:
        from whyrl.doctor.report.page import REWRITE_SECONDS, render_page

        self.rewrite_at = self.follower.clock() + REWRITE_SECONDS
        try:
            write_output(path, render_page(result.runs, result.diagnoses, result.page_outlooks, is_watched=True))
            self.write_error = ""
        except InputError as error:
            if str(error) != self.write_error:
                print_status(str(error))
            self.write_error = str(error)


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
