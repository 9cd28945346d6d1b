"""The drift probe summarizes how far the model moved on neutral text, with intervals over the texts."""

import math
from dataclasses import dataclass

from torch import Tensor

from whyrl.stats.intervals import Estimate, t_quantile
from whyrl.trainer.drift import DriftPerText


@dataclass(frozen=True)
class LayerDrift:
    signed: Estimate
    norm: Estimate
    distance: Estimate


@dataclass(frozen=True)
class DriftResult:
    tokens: int
    kl: Estimate  # KL(base ‖ trained), in nats per token
    residual: Estimate | None  # `signed`, averaged over layers. None if the two streams cannot be compared
    layers: list[LayerDrift]


def summarize_drift(shift: DriftPerText, tokens: int) -> DriftResult:
    columns = zip(shift.signed.T, shift.norm.T, shift.distance.T, strict=True)
    layers = [LayerDrift(_mean(signed), _mean(norm), _mean(distance, floor=0)) for signed, norm, distance in columns]
    return DriftResult(tokens, _mean(shift.kl, floor=0), _mean(shift.signed.mean(1)) if layers else None, layers)


def _mean(values: Tensor, floor: float = -math.inf) -> Estimate:  # [texts]
    """Return the mean with a Student's t interval. `mean_interval` would take small positive values for fractions."""
    n, mean = len(values), values.mean().item()
    half_width = t_quantile(n - 1) * values.std().item() / math.sqrt(n) if n > 1 else math.nan
    return Estimate(mean, max(mean - half_width, floor), mean + half_width, n)
