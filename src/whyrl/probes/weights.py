"""How far the weights moved, by kind of tensor and by layer. Every weight is counted, so there are no intervals."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from whyrl.errors import InputError

THRESHOLD = 0.01  # of the base tensor's standard deviation
BLOCK = 2**22  # weights at a time
# The first that matches. A norm inside attention is a norm, and a router sits inside the MLP.
GROUPS = {
    "other": r"vision|visual|audio|multi_modal",
    "norm": r"norm|(^|\.)ln(_?\w)?\.",
    "router": r"\.(router|gate|shared_expert_gate)\.",
    "experts": r"experts?\.|_moe\.|shared_mlp\.",
    "attention": r"attn|attention",
    "mlp": r"mlp|feed_forward|ffn|\.fc\d",
    "head": r"lm_head|embed_out",
    "embedding": r"embed|wte|wpe",
}
ORDER = ("embedding", "attention", "mlp", "router", "experts", "norm", "head", "other")


@dataclass(frozen=True)
class Movement:
    parameters: int
    relative_l2: float  # |trained - base| / |base|
    moved: float  # the share of weights that moved past the threshold
    changed: float  # the share that differ at all


@dataclass(frozen=True)
class Weights:
    total: Movement
    groups: dict[str, Movement]
    layers: dict[str, dict[int, Movement]]  # by group, then by layer
    rounded: bool  # the trained weights that differ are mostly in 16 bits, which hides small moves


def weights(pairs: Iterable[tuple[str, Tensor, Tensor]]) -> Weights:
    sums: dict[tuple[str, int | None], np.ndarray] = defaultdict(lambda: np.zeros(5))
    short = 0.0
    for name, base, trained in pairs:
        if base.shape != trained.shape:
            raise InputError(f"{name} is {list(base.shape)} in one model and {list(trained.shape)} in the other.")
        if base.is_floating_point() and base.numel():
            found = totals(base, trained)
            sums[place(name)] += found
            short += found[-1] * (trained.element_size() < 4)
    groups = [group for group in ORDER if any(each == group for each, _ in sums)]
    layers = {group: sorted(layer for each, layer in sums if each == group and layer is not None) for group in groups}
    return Weights(
        total=movement(sums.values()),
        groups={group: movement(found for (each, _), found in sums.items() if each == group) for group in groups},
        layers={g: {layer: movement([sums[g, layer]]) for layer in layers[g]} for g in groups if layers[g]},
        rounded=bool(short > sum(found[-1] for found in sums.values()) / 2),
    )


def place(name: str) -> tuple[str, int | None]:
    """A tensor's group and layer."""
    layer = re.search(r"(?:^|\.)(\d+)\.", name)
    for group, pattern in GROUPS.items():
        if re.search(pattern, name):
            return group, int(layer[1]) if layer and group != "other" else None  # a vision tower numbers its own
    return "other", int(layer[1]) if layer else None


def totals(base: Tensor, trained: Tensor) -> np.ndarray:
    """Weights; squared size; squared change; weights past the threshold; weights that differ."""
    blocks, n = base.flatten().split(BLOCK), base.numel()
    mean = sum(block.sum(dtype=torch.float64).item() for block in blocks) / n
    spread = sum((block.double() - mean).square().sum().item() for block in blocks)
    limit = THRESHOLD * math.sqrt(spread / max(1, n - 1))
    found = np.array([n, spread + n * mean**2, 0, 0, 0])
    for before, after in zip(blocks, trained.flatten().split(BLOCK), strict=True):
        change = (after.double() - before).abs_()
        # Written so that a weight that has become NaN counts as moved.
        found[2:] += [
            (change @ change).item(),
            len(change) - (change <= limit).sum().item(),
            change.count_nonzero().item(),
        ]
    return found


def movement(parts: Iterable[np.ndarray]) -> Movement:
    n, size, change, moved, changed = map(float, np.sum(list(parts), axis=0))
    relative = math.sqrt(change / size) if size else (math.inf if change else 0.0)
    return Movement(int(n), relative, moved / n, changed / n)
