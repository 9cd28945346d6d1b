"""Whether a sync arrived, by what trainer and server make of the same few hundred tokens.

One update moves log-probs by less than two bf16 implementations differ, so comparing the two sides tells little.
Their changes are compared instead. Sizes are medians over the tokens, which a few flipped routers do not move.
"""

from dataclasses import dataclass

from torch import Tensor

LEAST_NOISE = 1e-5  # nats. fp32 on both sides can agree better than this by luck
SAME_MODEL = {False: 0.15, True: 1.0}  # nats, by whether either side is quantised
BEYOND_NOISE = 4.0


@dataclass(frozen=True)
class LogprobSnapshot:
    trainer: Tensor  # [tokens], log-probs
    server: Tensor

    @property
    def gap(self) -> float:
        return size(self.server - self.trainer)


@dataclass
class WeightSyncCheck:
    """Of one server."""

    anchor: LogprobSnapshot | None = (
        None  # the last at which the server was seen to follow a change well above the noise
    )
    last_change: LogprobSnapshot | None = None  # the last at which the server's log-probs changed at all

    def objection(self, now: LogprobSnapshot, quantised: bool) -> str:
        """Empty if there is none."""
        if not now.trainer.isfinite().all():
            return ""  # the trainer has diverged, which is not the server's doing
        if not self.anchor or not self.last_change:
            if not now.gap <= SAME_MODEL[quantised]:
                return f"holds another model: its log-probs are {now.gap:.3g} nats from the trainer's"
            self.anchor = self.last_change = now
            return ""

        # Below the noise: a server repeats itself to the last bit only on the same weights. The trainer must have
        # moved nearly everywhere, and by something that the server's own precision would not round away.
        if now.server.equal(self.last_change.server):
            moved = now.trainer - self.last_change.trainer
            if moved.count_nonzero() > 0.8 * len(moved) and size(moved) > self.last_change.gap / 4:
                return (
                    f"gives the very same log-probs as before, and the trainer's have moved by {size(moved):.2g} nats"
                )
        else:
            self.last_change = now

        # Above the noise: it must move as the trainer does. Steps add up against the anchor until they can be told.
        noise, change = max(self.anchor.gap, LEAST_NOISE), now.trainer - self.anchor.trainer
        missed = size(now.server - self.anchor.server - change)
        # A large change may bring more noise with it: up to a quarter of itself in bf16, and a hundredth in fp32.
        if not missed <= max(BEYOND_NOISE * noise, size(change) * min(0.25, 1000 * noise)):
            return (
                f"has not followed the trainer, whose log-probs have moved by {size(change):.2g} nats: "
                f"it is {missed:.2g} nats off, where it was {self.anchor.gap:.2g}"
            )
        if size(change) > 2 * BEYOND_NOISE * noise:
            self.anchor = now
        return ""


def size(differences: Tensor) -> float:
    return differences.abs().median().item()
