"""How far the sampler's log-probs are from the trainer's: the one measurement, and the tolerances on it.

- `preflight.consistency` holds the mean gap to `MAX_MEAN_GAP`, for a sampler with the trainer's own arithmetic.
- `vllm.sync_check` holds the median gap to `MAX_MEDIAN_GAP`, to tell whether a server has the same model.
- `preflight.logprob_parity` holds the KL in each direction to the recipe's `sampler.max_kl`, for a lossy sampler.
"""

from torch import Tensor

from whyrl.trainer.objectives.losses import safe_exp

MAX_MEAN_GAP = 0.1  # nats per token; bf16 rounding alone gives about 0.01
MAX_MEDIAN_GAP = {False: 0.15, True: 1.0}  # nats, by whether either side is quantized


class LogprobGap:
    """The difference between two sets of log-probs for the same tokens. Its statistics are of absolute values."""

    def __init__(self, trainer: Tensor, sampler: Tensor) -> None:
        self.log_ratio = trainer - sampler  # [tokens]

    @property
    def mean(self) -> float:
        return self.log_ratio.abs().mean().item()

    @property
    def median(self) -> float:
        return self.log_ratio.abs().median().item()

    @property
    def max(self) -> float:
        return self.log_ratio.abs().max().item()

    def metrics(self) -> dict[str, float]:
        return {"mismatch": self.mean, "mismatch_max": self.max} if len(self.log_ratio) else {}

    def kl_per_token(self) -> tuple[Tensor, Tensor]:
        """Return non-negative, unbiased estimates of KL(trainer ‖ sampler) and its reverse, on sampled tokens."""
        ratio = safe_exp(self.log_ratio)
        return ratio * self.log_ratio - ratio + 1, ratio - 1 - self.log_ratio

    def fraction_outside(self, clip: float) -> float:
        """Return the fraction of tokens whose importance ratio is more than `clip` away from 1."""
        return ((safe_exp(self.log_ratio) - 1).abs() > clip).double().mean().item()
