"""Errors in console output, and whether training went on after them."""

import re
from collections import deque
from dataclasses import dataclass, field

from whyrl.runs import Crash

TRACEBACK = "Traceback (most recent call last)"
EXCEPTION = re.compile(r"((?:\w{1,40}\.){0,8}(?:[A-Z]\w{0,60})?(?:Error|Exception|Interrupt|Timeout|Exit))(?:[:(]|$)")
# Deaths that leave no Python traceback.
FATAL = re.compile(
    r"Watchdog caught collective operation timeout|NCCL (?:error|watchdog thread terminated)|CUDA error: |"
    r"CUDA out of memory|oom[-_ ]kill|Out of memory: Kill|killed due to the node running low on memory|"
    r"^Killed$|: line \d+: +\d+ (?:Killed|Aborted|Bus error)|Segmentation fault|Fatal Python error|\(core dumped\)|"
    r"DUE TO (?:TIME LIMIT|NODE FAILURE|PREEMPTION)|exitcode ?: -\d|No space left on device"
)
HINTS = (
    "rror",
    "xception",
    "raceback",
    "nterrupt",
    "ill",
    "emory",
    "imeout",
    "fault",
    "dumped",
    "DUE TO",
    "exitcode",
    "space left",
)
HINT = re.compile("|".join(HINTS))
RECOVERED = re.compile(r"warn|retry|skipp|caught (?!collective)|falling back", re.IGNORECASE)
# Launchers and RPC layers report that something else failed.
MESSENGER = re.compile(
    r"ChildFailedError|CalledProcessError|JobException|RayTaskError|ActorDiedError|ProcessRaised|exitcode"
)
OUT_OF_MEMORY = re.compile(r"out ?of ?memory|oom[-_ ]kill|low on memory", re.IGNORECASE)
STOPPED_BY_HAND = re.compile(r"KeyboardInterrupt|SystemExit|got signal: 2\b")
MAX_ERRORS = 200
MAX_TRACEBACK_LINES = 40
MAX_LINE = 600


@dataclass
class Errors:
    """Fed a log's lines in order, and told when training moves."""

    is_finished: bool = False
    _pending: list[tuple[str, str]] = field(default_factory=list)  # each error since training last moved
    _survived: set[str] = field(default_factory=set)
    _traceback: deque[str] | None = None
    _is_ignored: bool = False

    def see(self, line: str) -> None:
        if self._traceback is not None:
            self._traceback.append(line[:MAX_LINE])
        if not HINT.search(line):
            return
        text = line.strip()[:MAX_LINE]
        if text.startswith("Exception ignored"):
            self._is_ignored = True
        elif TRACEBACK in line:
            self._traceback = deque([f"{TRACEBACK}:"], maxlen=MAX_TRACEBACK_LINES)
        elif self._traceback is not None and EXCEPTION.match(
            text.partition("] ")[2] if "ERROR " in text[:40] else text
        ):
            self._note(text, "\n".join(self._traceback))
            # Ray prints the worker's own traceback under its message, without a heading.
            self._traceback = self._traceback if MESSENGER.search(text) else None
        elif FATAL.search(text) and not RECOVERED.search(text):
            self._note(text, "")

    def moved(self, *, restarted: bool) -> None:
        if not restarted:
            self._survived.update(_kind(error) for error, _ in self._pending)
        self._pending.clear()
        self._traceback, self.is_finished = None, False

    def outcome(self) -> tuple[Crash | None, list[str]]:
        """The crash, if the log ends in one, or notes on errors that were none."""
        # An error that the run has already shrugged off is likely to be shrugged off again.
        errors = [entry for entry in self._pending if _kind(entry[0]) not in self._survived]
        if not errors:
            return None, [f"Training went on after these errors: {', '.join(sorted(self._survived)[:5])}."] * bool(
                self._survived
            )
        if STOPPED_BY_HAND.search(errors[0][0]) or any(error.startswith("KeyboardInterrupt") for error, _ in errors):
            return None, ["The run was interrupted by hand."]
        error, traceback = min(
            errors, key=lambda entry: (bool(MESSENGER.search(entry[0])), not OUT_OF_MEMORY.search(entry[0]))
        )
        if self.is_finished:
            return None, [f"The run reached its last step, though it printed: {error}"]
        return Crash(None, error, traceback), []

    def _note(self, error: str, traceback: str) -> None:
        if not self._is_ignored and len(self._pending) < MAX_ERRORS:
            self._pending.append((error, traceback))
        self._is_ignored = False


def _kind(error: str) -> str:
    match = EXCEPTION.search(error) or FATAL.search(error)
    return match[0].rstrip(":(") if match else error
