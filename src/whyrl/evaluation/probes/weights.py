"""The weight probe measures how far the weights moved, by kind of tensor and by layer, without holding both models.

Every weight is counted, so there are no intervals.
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
# A tensor joins the first group that matches. A norm inside attention is a norm, and a router sits inside the MLP.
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
    moved: float  # the fraction of weights that moved past the threshold
    changed: float  # the fraction that differ at all


@dataclass(frozen=True)
class WeightsResult:
    total: Movement
    groups: dict[str, Movement]
    layers: dict[str, dict[int, Movement]]  # by group, then by layer
    rounded: bool  # the trained weights that differ are mostly in 16 bits, which hides small moves


def compare_weights(pairs: Iterable[tuple[str, Tensor, Tensor]]) -> WeightsResult:
    sums: dict[tuple[str, int | None], np.ndarray] = defaultdict(lambda: np.zeros(5))
    changed_in_16_bits = 0.0
    for name, base, trained in pairs:
        if base.shape != trained.shape:
            raise InputError(f"{name} is {list(base.shape)} in one model and {list(trained.shape)} in the other.")
        if base.is_floating_point() and base.numel():
            totals = _sum_changes(base, trained)
            sums[_classify_tensor(name)] += totals
            changed_in_16_bits += totals[-1] * (trained.element_size() < 4)
    groups = [group for group in ORDER if any(each == group for each, _ in sums)]
    layers = {group: sorted(layer for each, layer in sums if each == group and layer is not None) for group in groups}
    return WeightsResult(
        total=_to_movement(sums.values()),
        groups={group: _to_movement(totals for (each, _), totals in sums.items() if each == group) for group in groups},
        layers={g: {layer: _to_movement([sums[g, layer]]) for layer in layers[g]} for g in groups if layers[g]},
        rounded=bool(changed_in_16_bits > sum(totals[-1] for totals in sums.values()) / 2),
    )


def _classify_tensor(name: str) -> tuple[str, int | None]:
    """Return a tensor's group and its layer, if it has one."""
    layer = re.search(r"(?:^|\.)(\d+)\.", name)
    for group, pattern in GROUPS.items():
        if re.search(pattern, name):
            return group, int(layer[1]) if layer and group != "other" else None  # a vision tower numbers its own
    return "other", int(layer[1]) if layer else None


def _sum_changes(base: Tensor, trained: Tensor) -> np.ndarray:
    """Return five sums: weights, squared norm, squared change, weights past the threshold, and weights that differ."""
    blocks, n = base.flatten().split(BLOCK), base.numel()
    mean = sum(block.sum(dtype=torch.float64).item() for block in blocks) / n
    spread = sum((block.double() - mean).square().sum().item() for block in blocks)
    limit = THRESHOLD * math.sqrt(spread / max(1, n - 1))
    totals = np.array([n, spread + n * mean**2, 0, 0, 0])
    for before, after in zip(blocks, trained.flatten().split(BLOCK), strict=True):
        change = (after.double() - before).abs_()
        # Written so that a weight that has become NaN counts as moved.
        moved = len(change) - (change <= limit).sum().item()
        totals[2:] += [(change @ change).item(), moved, change.count_nonzero().item()]
    return totals


def _to_movement(parts: Iterable[np.ndarray]) -> Movement:
    n, size, change, moved, changed = map(float, np.sum(list(parts), axis=0))
    relative = math.sqrt(change / size) if size else (math.inf if change else 0.0)
    return Movement(int(n), relative, moved / n, changed / n)


def paired_tensors(base: ModelSource, trained: ModelSource) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yield each tensor of both models. If their files name the tensors alike, no model is loaded at all."""
    base_files, trained_files = _find_weight_files(base), _find_weight_files(trained)
    if base_files and base_files.keys() == trained_files.keys():
        for name, file in base_files.items():
            yield name, _read_tensor(file, name), _read_tensor(trained_files[name], name)
        return
    # An adapter, a pickle or another layout: transformers loads each in turn, and the base waits on disk.
    with tempfile.TemporaryDirectory(prefix="whyrl-probe-") as scratch:
        file = Path(scratch) / "base.safetensors"
        try:
            save_file(dict(_load_tensors(base)), file)
        except (OSError, SafetensorError) as error:
            raise InputError(f"Cannot write {file}: {error}. Set TMPDIR to a folder with room for the base.") from None
        yield from ((name, _read_tensor(file, name), weight) for name, weight in _load_tensors(trained))


def _find_weight_files(source: ModelSource) -> dict[str, Path]:
    """Return each weight's file, or nothing if the model is more than its safetensors files."""
    if source.adapters:
        return {}
    try:
        try:
            files = [cached_file(source.name, "model.safetensors", revision=source.revision)]
        except OSError:
            index = Path(cached_file(source.name, "model.safetensors.index.json", revision=source.revision))
            shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            files = [cached_file(source.name, shard, revision=source.revision) for shard in shards]
        files_by_name: dict[str, Path] = {}
        for file in files:
            with safe_open(file, "pt") as tensors:
                files_by_name |= dict.fromkeys(tensors.keys(), Path(file))
    except (OSError, ValueError, KeyError, SafetensorError):
        return {}  # if something is wrong with it, loading it will say what
    if getattr(source.config, "tie_word_embeddings", False):
        files_by_name.pop("lm_head.weight", None)  # some releases store the shared matrix twice
    return {name: file for name, file in files_by_name.items() if not BUFFER.search(name)}


def _read_tensor(file: Path, name: str) -> Tensor:
    with safe_open(file, "pt") as tensors:
        return tensors.get_tensor(name)


def _load_tensors(source: ModelSource) -> Iterator[tuple[str, Tensor]]:
    """Load the model and yield its weights, in 16 bits wherever that loses nothing."""
    for name, weight in load_weights(source, torch.float32).named_parameters():
        shorter = (weight.data.to(dtype) for dtype in (torch.bfloat16, torch.float16))
        weight.data = next((each for each in shorter if each.float().equal(weight.data)), weight.data).contiguous()
        yield name, weight.data
