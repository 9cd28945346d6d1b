"""AdamW on the master weights: its creation, its learning rate, and its state on disk.

The state is safetensors, in one file or in one for each rank. Any number of ranks can read either form.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.optim import Optimizer

from whyrl.errors import require
from whyrl.recipe.sections import TrainConfig
from whyrl.trainer.learner.offload import HostMemory
from whyrl.trainer.models.bitsandbytes import import_offline

STATE_FILE, SHARD_FOLDER = "training.state", "training.shards"

Shards = Sequence[Mapping[str, Tensor]]


def create_optimizer(
    masters: Collection[Tensor],
    embeddings: Collection[Tensor],
    name: str,
    device: torch.device,
    host: HostMemory | None,
) -> Optimizer:
    """Create AdamW with two groups: the matrices, which take weight decay, and the rest.

    Its state is allocated now, in `host` memory if that is given. In the first step it would land between the
    gradients, and fragment memory.
    """
    groups: list[dict[str, Any]] = [
        {"params": [master for master in masters if master.ndim > 1]},
        {"params": [master for master in masters if master.ndim <= 1]},
    ]
    if name == "adamw-8bit":
        return create_8bit_adamw(groups, set(embeddings), host)
    optimizer = torch.optim.AdamW(groups, weight_decay=0.0, fused=True)
    for master in masters:
        moments = (host.empty_like(master).zero_() if host else torch.zeros_like(master) for _ in range(2))
        state = dict(zip(("exp_avg", "exp_avg_sq"), moments, strict=True))
        optimizer.state[master] = {"step": torch.zeros((), device=device), **state}
    return optimizer


def create_8bit_adamw(groups: list[dict[str, Any]], embeddings: set[Tensor], host: HostMemory | None) -> Optimizer:
    """Keep the moments in 8 bits, except those of embeddings, whose rarely updated rows would round to zero."""
    import_offline()
    require("quant", "bitsandbytes")
    from bitsandbytes.optim import AdamW8bit

    optimizer: Any = AdamW8bit(groups, weight_decay=0.0)
    for number, group in enumerate(optimizer.param_groups):
        for index, master in enumerate(group["params"]):
            optimizer.args.optim_bits = 32 if master in embeddings else 8  # read only here
            optimizer.init_state(group, master, number, index)
            if host:
                state = optimizer.state[master]
                state |= {key: host.copy(value) for key, value in state.items() if isinstance(value, Tensor)}

    def cast_step_counts(cast: Any) -> None:
        for state in optimizer.state.values():
            state["step"] = cast(state["step"])

    # bitsandbytes counts its steps in an int. Between steps it is a tensor, saved and restored like the rest.
    cast_step_counts(torch.tensor)
    optimizer.register_step_pre_hook(lambda *_: cast_step_counts(int))
    optimizer.register_step_post_hook(lambda *_: cast_step_counts(torch.tensor))
    return optimizer


def optimizer_moments(optimizer: Optimizer, master: Tensor) -> dict[str, Tensor]:
    """Return a weight's optimizer state, without the constant tables of the 8-bit format."""
    return {key: value for key, value in optimizer.state[master].items() if not key.startswith("qmap")}


def learning_rate(train: TrainConfig, step: int) -> float:
    """Return the rate of a step, counted from 1. By default it is never 0, which would waste that step's rollout."""
    if step <= train.warmup:
        return train.lr * (step - train.warmup_from_zero) / train.warmup
    if train.schedule == "constant":
        return train.lr
    progress = (step - train.warmup - 1) / (train.steps - train.warmup)
    remaining = 1 - progress if train.schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return train.lr * (train.min_lr_ratio + (1 - train.min_lr_ratio) * remaining)


def write_training_state(state: Mapping[str, Tensor], folder: Path, rank: int, ranks: int) -> None:
    file = folder / STATE_FILE if ranks == 1 else folder / SHARD_FOLDER / f"rank-{rank:05}.state"
    file.parent.mkdir(exist_ok=True)
    save_file({key: value.contiguous() for key, value in state.items()}, file)


def open_training_state(folder: Path) -> Shards:
    """Memory-map the state files, so that only what is copied is read."""
    return [load_file(file) for file in sorted((folder / SHARD_FOLDER).glob("rank-*.state")) or [folder / STATE_FILE]]


def load_training_state(state: Mapping[str, Tensor], shards: Shards, rank: int, ranks: int) -> None:
    """Copy this rank's rows of each stored tensor into `state`, in place."""
    for key, target in state.items():
        if not all(key in shard for shard in shards):
            raise ValueError(f"its training state lacks {key}")
        # Step counts come from rank 0: a rank with no rows of a weight does not count its steps.
        stored = local_shard([shard[key] for shard in shards], rank, ranks) if target.ndim else shards[0][key]
        if stored.shape != target.shape:
            raise ValueError(f"its training state lacks part of {key}")
        target.copy_(stored)


def rows_per_rank(rows: int, ranks: int) -> int:
    """Return the size of a shard, as FSDP splits a weight. The last ranks may have fewer rows, or none."""
    return -(-rows // ranks)


def local_shard(pieces: Sequence[Tensor], rank: int, ranks: int) -> Tensor:
    """Return this rank's rows of the tensor that `pieces` make up."""
    *starts, total = accumulate(map(len, pieces), initial=0)
    rows = rows_per_rank(total, ranks)
    first, end = rank * rows, (rank + 1) * rows
    located = zip(pieces, starts, strict=True)
    return torch.cat([piece[max(0, first - start) : max(0, end - start)] for piece, start in located])
