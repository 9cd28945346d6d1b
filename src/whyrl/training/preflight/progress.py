"""Progress lines for `check`. They are whole lines, so that a log file shows them as well as a terminal does."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Tell = Callable[[str], None]

INTERVAL = 10.0  # seconds


@contextmanager
def repeating(tell: Tell) -> Iterator[Tell]:
    """Yield a `tell` whose latest message is repeated, with its age, whenever `INTERVAL` passes without another."""
    stage, since, done = "", time.monotonic(), threading.Event()

    def begin(message: str) -> None:
        nonlocal stage, since
        stage, since = message, time.monotonic()
        tell(message)

    def repeat() -> None:
        while not done.wait(INTERVAL):
            if (age := time.monotonic() - since) >= INTERVAL / 2:
                tell(f"{stage} ({age:.0f} s so far)")

    thread = threading.Thread(target=repeat, name="whyrl-check-progress", daemon=True)
    thread.start()
    try:
        yield begin
    finally:
        done.set()
        thread.join()
