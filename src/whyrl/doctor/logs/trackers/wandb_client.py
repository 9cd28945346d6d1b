"""Fetch a run through W&B's own client, from the server that the client is set up for."""

import os
import re
import textwrap
import threading
import time
from functools import cache
from typing import Any
from urllib.parse import urlsplit

from whyrl.doctor.logs.trackers.history import STEP, History, check_row_count, without_media
from whyrl.doctor.logs.trackers.wandb_address import RunAddress
from whyrl.errors import InputError, require
from whyrl.files.masking import mask
from whyrl.runs.run import Status

POLL_SECONDS = 10.0
UPLOAD_SECONDS = 30.0  # a trainer's client sends its rows in batches
PAGE_ROWS = 1000
PUBLIC_HOSTS = ("wandb.ai", "www.wandb.ai", "app.wandb.ai", "forge.coreweave.com")
STATUSES: dict[str, Status] = {
    "running": "running",
    "preempting": "running",
    "finished": "finished",
    "failed": "crashed",  # it exited with an error
    "crashed": "crashed",  # its heartbeats stopped
    "killed": "interrupted",
    "preempted": "interrupted",
}
NO_LOGIN = re.compile(r"api.key|wandb login|no authentication|not logged in", re.IGNORECASE)
NO_RUN = re.compile(r"could not find run|(project|entity|run) not found", re.IGNORECASE)


def fetch_run(address: RunAddress) -> History:
    """Return the run with its whole history. An answer, or an error, is reused for `POLL_SECONDS`."""
    return _follower(address).latest()


class RunFollower:
    """Keeps the rows of one run that have arrived, so that a poll asks only for the new ones."""

    def __init__(self, address: RunAddress) -> None:
        self.address = address
        self.history = History(address.id)
        self.error = ""
        self.polled: float | None = None
        self.api: Any = None
        self.lock = threading.Lock()

    def latest(self) -> History:
        with self.lock:
            if self.polled is None or time.monotonic() - self.polled >= POLL_SECONDS:
                try:
                    self.history, self.error = self._poll(), ""
                except InputError as error:
                    self.error = str(error)
                except Exception as error:  # the client's own types differ between its versions
                    self.error = f"{self.address}: {_explain(error)}"
                self.polled = time.monotonic()
            if self.error:
                raise InputError(self.error)
            return self.history

    def _poll(self) -> History:
        self.api = self.api or _connect(self.address)
        self.api.flush()  # the client would answer from its cache
        run = self.api.run(f"{self.address.entity}/{self.address.project}/{self.address.id}")
        count, last = run.history_line_count or 0, (run.history_keys or {}).get("lastStep", -1)
        check_row_count(count, self.address)
        rows = self.history.rows
        if rows and last < rows[-1][STEP]:  # the run was rewound
            rows = []
        if (first := int(rows[-1][STEP]) + 1 if rows else 0) <= last:
            # A page is a range of steps, and a trainer that counts tokens leaves most of them out.
            page = min(PAGE_ROWS * max(1, last // max(1, count)), 2**31 - 1)
            rows = [*rows, *(without_media(row) for row in run.scan_history(page_size=page, min_step=first))]
        if not rows:
            raise InputError(f"{self.address}: the run is {run.state}, and has logged no metrics.")
        status = STATUSES.get(run.state, "unknown")
        return History(run.name or self.address.id, run.config, rows, status, UPLOAD_SECONDS + POLL_SECONDS)


@cache
def _follower(address: RunAddress) -> RunFollower:
    return RunFollower(address)


def _connect(address: RunAddress) -> Any:
    """Return a client that reports no errors to W&B, prints nothing, and never prompts for a key."""
    require("wandb", "wandb")
    os.environ.update(WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
    import wandb

    server = urlsplit(wandb.setup().settings.base_url).netloc.lower()
    if address.host not in ("", *PUBLIC_HOSTS, server, server.removeprefix("api.")):
        raise InputError(
            f"{address}: the address names {address.host}, but W&B's client is set up for {server}. "
            "If that is your own W&B server, set WANDB_BASE_URL to it."
        )
    return wandb.Api()


def _explain(error: Exception) -> str:
    detail = textwrap.shorten(mask(str(error)), 200, placeholder=" ...") or type(error).__name__
    status = _http_status(error)
    if status == 401 or NO_LOGIN.search(detail):
        return f"you are not logged in to W&B. Run `wandb login`, or set WANDB_API_KEY. Its client says: {detail}"
    if status in (403, 404) or NO_RUN.search(detail):
        return "W&B has no such run, or your account may not read it. Check the address, and `wandb login`."
    reason = "in time" if "did not respond in time" in detail else f"({detail})"  # the client retries until then
    return f"W&B did not answer {reason}. Check the network, and WANDB_BASE_URL if it is set."


def _http_status(error: BaseException) -> int | None:
    """Return the server's status, which the client wraps in errors of its own."""
    response = getattr(error, "response", None)
    status = getattr(response, "http_status", None) or getattr(response, "status_code", None)
    inner = error.__cause__ or error.__context__
    return status or (_http_status(inner) if inner else None)
