"""The ranks of a job, and the start and end of each piece of work that they do together.

Rank 0 also runs the environments, the graders and the guard, so it decides what comes next and broadcasts that.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from whyrl.errors import RankLostError
from whyrl.trainer.fsdp.failures import Failures, is_communication_error
from whyrl.trainer.interrupts import SIGNALS


@dataclass
class Ranks:
    rank: int
    size: int
    device: torch.device
    store: Any
    control: Any  # This gloo group has no time limit, so a slow grader times nobody out.
    failures: Failures
    timeout: float
    is_together: bool = False  # Every rank is in the same `together` block.
    is_broken: bool = False  # A block was left half done, so the ranks are out of step for good.
    blocks: int = 0
    crash_file: Path | None = None

    def broadcast(self, value: Any = None) -> Any:
        """Return rank 0's `value`."""
        dist.broadcast_object_list(box := [value], 0, self.control)
        return box[0]

    def gather(self, value: Any) -> list[Any]:
        """Return each rank's `value` on rank 0, and an empty list on the others."""
        values = [None] * self.size if self.rank == 0 else None
        dist.gather_object(value, values)
        return values or []

    @contextmanager
    def together(self, *command: Any) -> Iterator[None]:
        """Run the block on every rank. Rank 0 broadcasts the `command` that leads the others to the same block."""
        if self.is_broken and not self.is_together:
            raise RankLostError("The ranks are out of step after an earlier error.")
        if self.is_together:
            yield
            return
        self.blocks += 1
        with self.signals_deferred():
            self.is_together = self.is_broken = True
            try:
                if self.rank == 0:
                    self.broadcast(command)
                yield
                dist.monitored_barrier(self.control, timedelta(seconds=self.timeout))
            except RuntimeError as error:
                if self.rank == 0 and is_communication_error(error):
                    raise self.failures.root_cause(self.timeout) from error
                raise
            finally:
                self.is_together = False
            self.is_broken = False

    @property
    def is_cancelled(self) -> bool:
        """Return whether rank 0 got a signal during this block, so that work which can be repeated should stop."""
        return bool(self.store.check([f"cancelled/{self.blocks}"]))

    @contextmanager
    def signals_deferred(self) -> Iterator[None]:
        """Hold rank 0's signals back: an exception in mid-block would leave the ranks unable to save."""
        received: list[int] = []

        def note(number: int, _: object) -> None:
            received.append(number)
            self.store.set(f"cancelled/{self.blocks}", "")

        can_handle = self.rank == 0 and threading.current_thread() is threading.main_thread()
        previous = {number: signal.signal(number, note) for number in SIGNALS if can_handle}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])
