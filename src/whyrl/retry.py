"""Every HTTP client in whyrl retries through this module."""

import math
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

Result = TypeVar("Result")

PAUSES = (0.5, 2.0)  # These are the default seconds before each retry.
MAX_PAUSE = 30.0  # No pause is longer, whatever a server asks for.


class TransientError(Exception):
    """A request failed in a way that is worth retrying. `retry_after` is the server's Retry-After, in seconds."""

    def __init__(self, reason: str, retry_after: float = 0.0) -> None:
        super().__init__(reason)
        self.retry_after = retry_after


def with_retries(attempt: Callable[[], Result], pauses: Sequence[float] = (), deadline: float = math.inf) -> Result:
    """Call `attempt`, and retry a TransientError after each pause that ends before the monotonic `deadline`."""
    for pause in pauses or PAUSES:
        try:
            return attempt()
        except TransientError as error:
            seconds = min(error.retry_after or pause, MAX_PAUSE)
            if time.monotonic() + seconds >= deadline:
                raise
        time.sleep(seconds)
    return attempt()
