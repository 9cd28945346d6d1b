"""The optimizer's state and the reference on disk: one file from one process, or a folder of shards from several.

Either is read by any number of processes, each of which takes only its own rows.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

FILE, SHARDS = "training.state", "training.shards"


def write_state(state: dict[str, Tensor], folder: Path) -> None:
    save_file({key: value.contiguous() for key, value in state.items()}, folder / FILE)


def write_shards(state: dict[str, Tensor], folder: Path) -> None:
    with distributed_checkpoints() as dcp:
        dcp.save(state, checkpoint_id=folder / SHARDS)


def stored_keys(folder: Path) -> list[str]:
    if (folder / SHARDS).is_dir():
        with distributed_checkpoints() as dcp:
            return list(dcp.FileSystemReader(folder / SHARDS).read_metadata().state_dict_metadata)
    with safe_open(folder / FILE, "pt") as tensors:
        return list(tensors.keys())


def read_state(state: dict[str, Any], folder: Path) -> None:
    """Fills the tensors of `state`, which are whole or are DTensors."""
    if missing := state.keys() - stored_keys(folder):
        raise ValueError(f"its training state lacks {min(missing)}")
    if (folder / SHARDS).is_dir():
        with distributed_checkpoints() as dcp:
            dcp.load(state, checkpoint_id=folder / SHARDS, no_dist=True)
        return
    stored = load_file(folder / FILE)  # mapped, so only what is copied is read
    for key, target in state.items():
        if mesh := getattr(target, "device_mesh", None):
            target.to_local().copy_(own_rows(stored[key], mesh.get_rank(), mesh.size()))
        else:
            target.copy_(stored[key])


def own_rows(whole: Tensor, rank: int, size: int) -> Tensor:
    """As FSDP cuts it. The last ranks may have fewer rows, or none."""
    rows = -(-len(whole) // size)
    return whole[rank * rows : (rank + 1) * rows]


@contextmanager
def distributed_checkpoints() -> Iterator[Any]:
    """`torch.distributed.checkpoint`, with ordinary errors: its own is not even an Exception."""
    import torch.distributed.checkpoint as dcp

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield dcp
    except dcp.CheckpointException as failure:
        error, _ = next(iter(failure.failures.values()))
        raise error if isinstance(error, OSError) else ValueError(f"{SHARDS}: {error!r}") from None
    except (UnpicklingError, EOFError) as error:
        raise ValueError(f"{SHARDS}: {error}") from None
