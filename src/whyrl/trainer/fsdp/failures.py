"""When one rank fails, the collectives of all the others do. This module finds the rank that was the cause."""

import re
import time
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from whyrl.errors import RankLostError

GRACE_SECONDS = 2.0  # The report of a rank's failure may take this long to catch up with its effects.
COMMUNICATION_ERROR = re.compile(r"gloo|NCCL|monitoredBarrier|Connection (closed|reset)|Timed out waiting")


def is_communication_error(error: BaseException) -> bool:
    return isinstance(error, dist.DistError) or (
        type(error) is RuntimeError and bool(COMMUNICATION_ERROR.search(str(error)))
    )


@dataclass
class Failures:
    size: int
    store: Any
    group: Any  # Nothing is sent on this gloo group, so a connection closes only when its process ends.
    receives: list[Any] = field(default_factory=list)

    def report(self, rank: int, traceback: str = "") -> None:
        """Record why a rank is about to exit. With no `traceback`, it only lost contact with another."""
        self.store.set(f"exited/{rank}", traceback)

    def has_ended(self, rank: int) -> bool:
        try:
            self.receives.append(dist.irecv(torch.zeros(1), rank, self.group))
        except RuntimeError:
            return True
        return False

    def root_cause(self, timeout: float) -> RankLostError:
        deadline = time.monotonic() + GRACE_SECONDS
        while True:
            ended = [rank for rank in range(1, self.size) if self.has_ended(rank)]
            silent = [rank for rank in range(1, self.size) if not self.store.check([f"exited/{rank}"])]
            for rank in ended:
                if rank in silent:
                    return RankLostError(describe_death(rank, self.size))
                if traceback := self.store.get(f"exited/{rank}").decode():
                    return RankLostError(describe_failure(rank, self.size, traceback))
            if time.monotonic() > deadline:
                break
            time.sleep(0.05)
        if not silent:
            return RankLostError(f"Rank 0 of {self.size} did not answer in time, or the network between ranks failed.")
        others = f" Neither did {', '.join(map(str, silent[1:]))}, and any of them may be the cause." * (
            len(silent) > 1
        )
        return RankLostError(
            f"Rank {silent[0]} of {self.size} did not answer within {timeout:g} s (`parallel.timeout`).{others}"
        )


def describe_death(rank: int, size: int) -> str:
    return f"Rank {rank} of {size} died with no message: it was killed, it crashed, or its node was lost."


def describe_failure(rank: int, size: int, traceback: str) -> str:
    return f"Rank {rank} of {size} failed.\n{traceback}"
