"""This runs `whyrl view`: the web server, and the threads that keep its page current."""

import contextlib
import json
import os
import secrets
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from whyrl.cli.doctor_steps import DoctorRequest
from whyrl.cli.follow import POLL_SECONDS, LogFollower, refuse_pipes
from whyrl.cli.output import print_status
from whyrl.doctor.view import server
from whyrl.doctor.view.index import RolloutIndex
from whyrl.doctor.view.live_page import LivePage

FIRST_VERDICT_SECONDS = 5.0


def serve_view(request: DoctorRequest, port: int | None) -> None:
    """Serve the page until Ctrl-C, SIGTERM or a closed terminal."""
    refuse_pipes(request.paths, "whyrl view")
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        if hasattr(signal, name) and (name != "SIGHUP" or signal.getsignal(signal.SIGHUP) != signal.SIG_IGN):  # nohup
            signal.signal(getattr(signal, name), signal.default_int_handler)
    token = secrets.token_hex(16)
    with contextlib.suppress(KeyboardInterrupt), server.listen(port) as listener, following(request) as page:
        url = f"http://{server.HOST}:{listener.getsockname()[1]}/{token}/"
        print(json.dumps({"url": url}) if request.as_json else url, flush=True)
        print_status("serving that address to this machine only. Whoever has it can read the runs. Ctrl-C ends it.")
        server.serve(server.create_app(page, token), listener)
    os._exit(0)  # A thread may be inside DuckDB or Arrow, which abort if the interpreter shuts down around them.


@contextlib.contextmanager
def following(request: DoctorRequest) -> Iterator[LivePage]:
    """Yield a page that follows the logs. Its index is in a private temporary folder, which is deleted afterwards."""
    follower, diagnosed, stopped = LogFollower(request, assumes_live=False), threading.Event(), threading.Event()

    def follow_logs() -> None:
        if result := follower.poll():
            page.problems["logs"] = [error.message for error in result.errors]
            page.set_diagnoses(result.runs, result.diagnoses, result.page_outlooks)
            if not (result.runs or page.snapshot.version):
                print_status(f"waiting: {result.errors[0].message}")
        page.update_snapshot()
        diagnosed.set()

    def index_rollouts() -> bool:
        page.update_rollout_files()
        started = time.monotonic()
        while not stopped.is_set() and page.index.load_next():
            if not diagnosed.wait(FIRST_VERDICT_SECONDS):  # The first verdict goes ahead of the older rollouts.
                diagnosed.set()
            if time.monotonic() - started > 2 * POLL_SECONDS:
                return True
        return False

    with tempfile.TemporaryDirectory(prefix="whyrl-view-", ignore_cleanup_errors=True) as folder:
        page = LivePage(request.paths, RolloutIndex(Path(folder)))
        for job, sleep_factor in ((index_rollouts, 1), (follow_logs, 2), (page.update_audits, 10)):
            threading.Thread(target=_repeat, args=(job, sleep_factor, page, stopped), daemon=True).start()
        try:
            yield page
        finally:
            stopped.set()


def _repeat(job: Callable[[], bool | None], sleep_factor: float, page: LivePage, stopped: threading.Event) -> None:
    """Call a job again and again, at once if it returns True, and otherwise after sleeping in proportion to its cost.

    An error is shown on the page, and does not end the job.
    """
    while not stopped.is_set():
        started, has_more = time.monotonic(), None
        try:
            has_more = job()
            page.problems.pop(job.__name__, None)
        except Exception as error:
            page.problems[job.__name__] = [f"The page may be out of date. {type(error).__name__}: {error}"]
        if not has_more:
            stopped.wait(max(POLL_SECONDS, sleep_factor * (time.monotonic() - started)))
