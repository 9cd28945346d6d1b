import time

import pytest

from whyrl.retry import TransientError, with_retries


@pytest.mark.parametrize(
    ("error", "seconds_left", "pauses"),
    [(TransientError("busy"), 1000, [1, 25]), (TransientError("busy"), 20, [1]), (OSError("gone"), 1000, [])],
)
def test_only_a_transient_error_is_retried_and_only_before_the_deadline(monkeypatch, error, seconds_left, pauses):
    slept, attempts = [], []

    def attempt():
        attempts.append(error)
        raise error

    monkeypatch.setattr(time, "sleep", slept.append)
    with pytest.raises(type(error)):
        with_retries(attempt, [1, 25], time.monotonic() + seconds_left)
    assert slept == pauses and len(attempts) == len(pauses) + 1
