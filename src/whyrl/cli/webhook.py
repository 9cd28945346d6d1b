"""Alerts posted as JSON that Slack and Discord both accept."""

import html
from collections import deque
from typing import Any

import httpx

from whyrl.cli.output import tell
from whyrl.doctor.report import summary
from whyrl.doctor.report.alerts import Alert
from whyrl.errors import InputError
from whyrl.files.masking import remember_values
from whyrl.files.text import printable

TIMEOUT = 5.0  # seconds
ATTEMPTS = 3
MAX_CHARACTERS = 1800  # Discord refuses more than 2,000


class Webhook:
    """Its URL is a secret, so no message here holds it."""

    def __init__(self, url: str) -> None:
        try:
            self.url = httpx.URL(url)
        except httpx.InvalidURL:
            self.url = httpx.URL()
        if self.url.scheme not in ("http", "https") or not self.url.host:
            raise InputError("--webhook needs a whole URL, starting with https:// or http://.")
        remember_values([url])
        self.outbox: deque[Alert] = deque()
        self.failures = 0  # of the first alert in the outbox

    def deliver(self) -> None:
        """Post in order until one fails. That one waits for the next call, unless it has had all its attempts."""
        while self.outbox:
            trouble = self._post(self.outbox[0])
            if trouble:
                self.failures += 1
                again = self.failures < ATTEMPTS
                tell(f"the webhook failed ({trouble}); {'trying again' if again else 'giving up on this alert'}.")
                if again:
                    return
            self.outbox.popleft()
            self.failures = 0

    def _post(self, alert: Alert) -> str:
        """What went wrong; empty if nothing did."""
        try:
            # Streamed and left unread, so that an endless reply cannot hold up the watch.
            with httpx.stream("POST", self.url, json=payload(alert), timeout=TIMEOUT) as reply:
                return "" if reply.is_success else f"HTTP {reply.status_code}"
        except (httpx.HTTPError, OSError, ValueError, ImportError) as error:  # the last three: proxy or TLS set-up
            return type(error).__name__


def payload(alert: Alert) -> dict[str, Any]:
    """Slack reads `text`, and Discord reads `content`."""
    message = _message(alert)
    return {
        "text": html.escape(message, quote=False),  # Slack's mentions and links are written in angle brackets
        "content": message,
        "allowed_mentions": {"parse": []},
        "unfurl_links": False,
    }


def _message(alert: Alert) -> str:
    """Text from the log goes in a code block, where neither service makes links or formatting of it."""
    finding = alert.finding
    lines = [f"{alert.run} is {alert.verdict}. {alert.advice}", finding.evidence]
    if finding.causes:
        lines += [f"Likeliest cause: {finding.causes[0].id}", f"Fix: {finding.causes[0].fix}"]
    quoted = printable("\n".join(lines)).replace("`", "'").replace("@", "@\N{ZERO WIDTH SPACE}")
    onset = f" from {summary.when(finding)}" if finding.onset_step is not None else ""
    return f"whyrl: {finding.severity} {finding.id}{onset}\n```\n{summary.abridge(quoted, MAX_CHARACTERS)}\n```"
