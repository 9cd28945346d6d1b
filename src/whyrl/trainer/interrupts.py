"""Ctrl-C and SIGTERM stop a run at the first moment at which its weights belong to a complete step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interrupted(BaseException):
    """This is not an `Exception`, so that no reward function's `except` swallows it."""


class Interrupts:
    def __init__(self) -> None:
        self.received: int | None = None
        self.safe = False

    @contextmanager
    def caught(self) -> Iterator[None]:
        in_main = threading.current_thread() is threading.main_thread()  # Only it can set handlers.
        previous = {number: signal.signal(number, self.handle) for number in SIGNALS if in_main}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    @contextmanager
    def allowed(self) -> Iterator[None]:
        """Let a signal interrupt the block, which must change nothing and be repeatable, as sampling is."""
        try:
            self.safe = True
            self.raise_if_received()
            yield
        finally:
            self.safe = False

    def raise_if_received(self) -> None:
        if self.received:
            raise Interrupted

    def handle(self, number: int, _: FrameType | None) -> None:
        # A repeat does not cut the save short: make, timeout and Slurm all pass one signal on twice.
        self.received = number
        if self.safe:
            self.safe = False
            raise Interrupted
