"""Checks that a weight sync arrived, from the trainer's and the server's log-probs of the same few hundred tokens.

One update moves log-probs by less than two bf16 implementations differ, so comparing the two sides tells little. Their
changes are compared instead, by medians over the tokens, which a few flipped routers do not move.
"""

from dataclasses import dataclass

from torch import Tensor

from whyrl.trainer.objectives.mismatch import MAX_MEDIAN_GAP, LogprobGap

MIN_NOISE = 1e-5  # nats. fp32 on both sides can agree better than this by luck
NOISE_MARGIN = 4.0  # a difference of this many times the noise is real


@dataclass(frozen=True)
class LogprobSnapshot:
    trainer: Tensor  # [tokens], log-probs
    server: Tensor

    @property
    def gap(self) -> float:
        return LogprobGap(self.trainer, self.server).median


@dataclass
class WeightSyncCheck:
    """Tracks whether one server follows the trainer from sync to sync."""

    anchor: LogprobSnapshot | None = None  # the last at which the server followed a change well above the noise
    last_change: LogprobSnapshot | None = None  # the last at which the server's log-probs changed at all

    def find_error(self, now: LogprobSnapshot, quantised: bool) -> str:
        """Return what is wrong with the server's weights, or "" if nothing is."""
        if not now.trainer.isfinite().all():
            return ""  # the trainer has diverged, which is not the server's doing
        if not self.anchor or not self.last_change:
            if not now.gap <= MAX_MEDIAN_GAP[quantised]:
                return f"holds another model: its log-probs are {now.gap:.3g} nats from the trainer's"
            self.anchor = self.last_change = now
            return ""

        # Below the noise: a server repeats itself to the last bit only on the same weights. The trainer must have
        # moved nearly everywhere, and by something that the server's own precision would not round away.
        if now.server.equal(self.last_change.server):
            moved = LogprobGap(now.trainer, self.last_change.trainer)
            if moved.log_ratio.count_nonzero() > 0.8 * len(now.trainer) and moved.median > self.last_change.gap / 4:
                return f"gives the same log-probs as before, though the trainer's have moved by {moved.median:.2g} nats"
        else:
            self.last_change = now

        # Above the noise: it must move as the trainer does. Steps add up against the anchor until they are detectable.
        noise, change = max(self.anchor.gap, MIN_NOISE), LogprobGap(now.trainer, self.anchor.trainer)
        missed = LogprobGap(change.log_ratio, now.server - self.anchor.server).median
        # A large change may bring more noise with it: up to a quarter of itself in bf16, and a hundredth in fp32.
        if not missed <= max(NOISE_MARGIN * noise, change.median * min(0.25, 1000 * noise)):
            return (
                f"has not followed the trainer, whose log-probs have moved by {change.median:.2g} nats: "
                f"it is {missed:.2g} nats off, where it was {self.anchor.gap:.2g}"
            )
        if change.median > 2 * NOISE_MARGIN * noise:
            self.anchor = now
        return ""
