"""`Activity` says whether a run is still training, and how it ended if it is not."""

from dataclasses import dataclass, field
from typing import Literal

# `stopped` means that the guard stopped it. `quiet` is for another trainer's log, where a hang looks like a kill.
Status = Literal["running", "finished", "stopped", "crashed", "interrupted", "killed", "hung", "quiet", "unknown"]
UNFINISHED: tuple[Status, ...] = ("crashed", "interrupted", "killed", "hung", "quiet")

PAUSE_FACTOR = 4  # a run may be silent for this many times its longest ordinary pause
MIN_SILENCE = 30.0  # seconds
UNTIMED_EVALUATION = 600.0  # seconds, where the silence may be an evaluation whose time the log does not show
DEFAULT_SILENCE = 3600.0  # seconds, while nothing shows how long the run's steps take


@dataclass(frozen=True)
class Activity:
    status: Status = "unknown"
    planned_steps: int | None = None
    silence: float = 0.0  # seconds since the last logged step
    longest_pause: float | None = None  # seconds between two logged steps, with evaluation and saving
    stack: list[str] = field(default_factory=list)  # where a hung run is stuck, innermost call last
    modified: float | None = None  # the newest modification time among the files of another trainer's log

    @property
    def is_unfinished(self) -> bool:
        return self.status in UNFINISHED


def silence_limit(longest_pause: float | None) -> float:
    """Return the seconds of silence after which a run is taken to have stopped."""
    return DEFAULT_SILENCE if longest_pause is None else max(MIN_SILENCE, PAUSE_FACTOR * longest_pause)
