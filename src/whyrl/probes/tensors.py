"""The tensors of two models side by side, without holding both."""

import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers.utils import cached_file

from whyrl.errors import InputError
from whyrl.models.loading import ModelSource, load_weights

BUFFER = re.compile(r"\.(inv_freq|masked_bias)$|\.attn\.bias$")  # which older checkpoints store among the weights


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
