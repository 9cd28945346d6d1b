"""Drift on neutral text, with intervals over the texts."""

import math
from dataclasses import dataclass

from torch import Tensor

from whyrl.stats.intervals import Estimate, t_quantile
from whyrl.trainer.drift import Shift


@dataclass(frozen=True)
class Layer:
    signed: Estimate
    norm: Estimate
    distance: Estimate


@dataclass(frozen=True)
class Drift:
    tokens: int
    kl: Estimate  # KL(base ‖ trained), in nats a token
    residual: Estimate | None  # `signed`, averaged over layers. None if the two streams cannot be compared
    layers: list[Layer]


def drift(shift: Shift, tokens: int) -> Drift:
    columns = zip(shift.signed.T, shift.norm.T, shift.distance.T, strict=True)
    layers = [Layer(over_texts(signed), over_texts(norm), over_texts(far, least=0)) for signed, norm, far in columns]
    return Drift(tokens, over_texts(shift.kl, least=0), over_texts(shift.signed.mean(1)) if layers else None, layers)


def over_texts(values: Tensor, least: float = -math.inf) -> Estimate:  # [texts]
    """Student's t. `mean_interval` would take small positive values for shares."""
    n, mean = len(values), values.mean().item()
    half_width = t_quantile(n - 1) * values.std().item() / math.sqrt(n) if n > 1 else math.nan
    return Estimate(mean, max(mean - half_width, least), mean + half_width, n)
