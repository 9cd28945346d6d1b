"""How far the weights moved, by kind of tensor and by layer. Every weight is counted, so there are no intervals.

The tensors of two models side by side, without holding both.
"""

import json
import math
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers.utils import cached_file

from whyrl.errors import InputError
from whyrl.trainer.models.loading import ModelSource, load_weights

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

BUFFER = re.compile(r"\.(inv_freq|masked_bias)$|\.attn\.bias$")  # which older checkpoints store among the weights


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


def paired_tensors(base: ModelSource, trained: ModelSource) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Straight from the files where both name their tensors alike: then no model is loaded at all."""
    ours, theirs = stored(base), stored(trained)
    if ours and ours.keys() == theirs.keys():
        yield from ((name, fetch(ours[name], name), fetch(theirs[name], name)) for name in ours)
        return
    # An adapter, a pickle or another layout: transformers loads each in turn, and the base waits on disk.
    with tempfile.TemporaryDirectory(prefix="whyrl-probe-") as scratch:
        file = Path(scratch) / "base.safetensors"
        try:
            save_file(dict(loaded(base)), file)
        except (OSError, SafetensorError) as error:
            raise InputError(f"Cannot write {file}: {error}. Set TMPDIR to a folder with room for the base.") from None
        yield from ((name, fetch(file, name), weight) for name, weight in loaded(trained))


def stored(source: ModelSource) -> dict[str, Path]:
    """Each weight's file. Empty if the model is not simply its safetensors files."""
    if source.adapters:
        return {}
    try:
        try:
            files = [cached_file(source.name, "model.safetensors", revision=source.revision)]
        except OSError:
            index = Path(cached_file(source.name, "model.safetensors.index.json", revision=source.revision))
            shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            files = [cached_file(source.name, shard, revision=source.revision) for shard in shards]
        places: dict[str, Path] = {}
        for file in files:
            with safe_open(file, "pt") as tensors:
                places |= dict.fromkeys(tensors.keys(), Path(file))
    except (OSError, ValueError, KeyError, SafetensorError):
        return {}  # if something is wrong with it, loading it will say what
    if getattr(source.config, "tie_word_embeddings", False):
        places.pop("lm_head.weight", None)  # some releases store the shared matrix twice
    return {name: file for name, file in places.items() if not BUFFER.search(name)}


def fetch(file: Path, name: str) -> Tensor:
    with safe_open(file, "pt") as tensors:
        return tensors.get_tensor(name)


def loaded(source: ModelSource) -> Iterator[tuple[str, Tensor]]:
    """In 16 bits wherever that loses nothing."""
    for name, weight in load_weights(source, torch.float32).named_parameters():
        shorter = (weight.data.to(dtype) for dtype in (torch.bfloat16, torch.float16))
        weight.data = next((each for each in shorter if each.float().equal(weight.data)), weight.data).contiguous()
        yield name, weight.data
