"""AdamW on the master weights, with its moments in fp32 or in 8 bits.

The learning rate at each step.

The optimizer's state and the reference on disk, as safetensors: one file, or one for each rank with its rows.

Either is read by any number of ranks.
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
from whyrl.recipe.schema import Recipe, TrainConfig
from whyrl.trainer.models.bitsandbytes import import_offline

FILE, SHARDS = "training.state", "training.shards"

Shards = Sequence[Mapping[str, Tensor]]


def new_optimizer(masters: Collection[Tensor], embeddings: Collection[Tensor], recipe: Recipe) -> Optimizer:
    """Its state is made now, not in the first step: there it would land between the gradients, and leave holes."""
    groups: list[dict[str, Any]] = [
        {"params": [master for master in masters if master.ndim > 1], "weight_decay": recipe.train.weight_decay},
        {"params": [master for master in masters if master.ndim <= 1]},
    ]
    if recipe.learner.optimizer == "adamw-8bit":
        return eight_bit_adamw(groups, set(embeddings))
    optimizer = torch.optim.AdamW(groups, weight_decay=0.0, fused=True)
    for master in masters:
        zeros = {"exp_avg": torch.zeros_like(master), "exp_avg_sq": torch.zeros_like(master)}
        optimizer.state[master] = {"step": master.new_zeros(()), **zeros}
    return optimizer


def eight_bit_adamw(groups: list[dict[str, Any]], embeddings: set[Tensor]) -> Optimizer:
    """Embeddings keep fp32 moments: most of their rows see no gradient for long, and would round to nothing."""
    import_offline()
    require("quant", "bitsandbytes")
    from bitsandbytes.optim import AdamW8bit

    optimizer: Any = AdamW8bit(groups, weight_decay=0.0)
    for number, group in enumerate(optimizer.param_groups):
        for place, master in enumerate(group["params"]):
            optimizer.args.optim_bits = 32 if master in embeddings else 8  # read only here
            optimizer.init_state(group, master, number, place)

    def count_in(kind: Any) -> None:
        for state in optimizer.state.values():
            state["step"] = kind(state["step"])

    # bitsandbytes counts its steps in an int. Between steps it is a tensor, saved and restored like the rest.
    count_in(torch.tensor)
    optimizer.register_step_pre_hook(lambda *_: count_in(int))
    optimizer.register_step_post_hook(lambda *_: count_in(torch.tensor))
    return optimizer


def moments(optimizer: Optimizer, master: Tensor) -> dict[str, Tensor]:
    """What the optimizer has learnt about a weight: its state, less the constant tables of the 8-bit format."""
    return {key: value for key, value in optimizer.state[master].items() if not key.startswith("qmap")}


def learning_rate(train: TrainConfig, step: int) -> float:
    """Steps count from 1. Neither the first nor the last has a rate of 0, which would waste its rollout."""
    if step <= train.warmup_steps:
        return train.lr * step / train.warmup_steps
    if train.schedule == "constant":
        return train.lr
    progress = (step - train.warmup_steps - 1) / (train.steps - train.warmup_steps)
    return train.lr * (1 + math.cos(math.pi * progress)) / 2


def write_state(state: Mapping[str, Tensor], folder: Path, rank: int, ranks: int) -> None:
    file = folder / FILE if ranks == 1 else folder / SHARDS / f"rank-{rank:05}.state"
    file.parent.mkdir(exist_ok=True)
    save_file({key: value.contiguous() for key, value in state.items()}, file)


def open_state(folder: Path) -> Shards:
    """Mapped, so only what is copied is read."""
    return [load_file(file) for file in sorted((folder / SHARDS).glob("rank-*.state")) or [folder / FILE]]


def fill_state(state: Mapping[str, Tensor], shards: Shards, rank: int, ranks: int) -> None:
    for key, target in state.items():
        if not all(key in shard for shard in shards):
            raise ValueError(f"its training state lacks {key}")
        # The count of steps is rank 0's: a rank with no rows of a weight never counts.
        stored = own_rows([shard[key] for shard in shards], rank, ranks) if target.ndim else shards[0][key]
        if stored.shape != target.shape:
            raise ValueError(f"its training state lacks part of {key}")
        target.copy_(stored)


def rows_per_rank(rows: int, ranks: int) -> int:
    """As FSDP cuts a weight. The last ranks may have fewer, or none."""
    return -(-rows // ranks)


def own_rows(pieces: Sequence[Tensor], rank: int, ranks: int) -> Tensor:
    """Of the tensor that `pieces` make up."""
    *starts, total = accumulate(map(len, pieces), initial=0)
    rows = rows_per_rank(total, ranks)
    first, end = rank * rows, (rank + 1) * rows
    return torch.cat([piece[max(0, first - at) : max(0, end - at)] for piece, at in zip(pieces, starts, strict=True)])
