"""The optimizer's state and the reference on disk, as safetensors: one file, or one for each rank with its rows.

Either is read by any number of ranks.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

FILE, SHARDS = "training.state", "training.shards"

Shards = Sequence[Mapping[str, Tensor]]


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
