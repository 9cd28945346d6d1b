"""A resumed Hugging Face trainer restores its old learning rate and intervals, so an arm gets an edited copy."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

from safetensors import SafetensorError, safe_open

from whyrl.doctor.logs.discovery import STATE_FILE
from whyrl.errors import InputError, require
from whyrl.files.atomic import remove_folder

OPTIMIZER, SCHEDULER = "optimizer.pt", "scheduler.pt"


def edited_checkpoint(source: Path, copy: Path, changes: Mapping[str, Any], every: int) -> Path:
    """Fill `copy` with links to the checkpoint's files, except for the few that must differ."""
    remove_folder(copy)
    copy.mkdir(parents=True)
    try:
        if (source / STATE_FILE).is_file():
            edit_state(source, copy, every)
        if changes.keys() & {"train.lr", "train.weight_decay"} and (source / SCHEDULER).is_file():
            edit_optimizer(source, copy, changes)
    except InputError:
        raise
    except (ValueError, TypeError, LookupError, EOFError, RuntimeError, UnpicklingError) as error:
        raise InputError(f"{source} could not be prepared for the arm, and may be damaged: {error}") from None
    for file in source.iterdir():
        if not (copy / file.name).exists():
            (copy / file.name).symlink_to(file.resolve())
    return copy


def edit_state(source: Path, copy: Path, every: int) -> None:
    state = json.loads((source / STATE_FILE).read_bytes())
    state |= {"log_history": [], "eval_steps": every, "save_steps": every, "logging_steps": 1}
    state |= dict.fromkeys(("best_metric", "best_model_checkpoint", "best_global_step"))  # These name the run's.
    (copy / STATE_FILE).write_text(json.dumps(state), encoding="utf-8")


def edit_optimizer(source: Path, copy: Path, changes: Mapping[str, Any]) -> None:
    require("train", "torch")
    import torch

    scheduler = torch.load(source / SCHEDULER, weights_only=True)
    if not scheduler.get("base_lrs"):
        raise InputError(f"{source / SCHEDULER} holds no learning rate that can be changed.")
    factor = changes["train.lr"] / scheduler["base_lrs"][0] if "train.lr" in changes else 1.0
    torch.save(
        scheduler | {key: [factor * lr for lr in scheduler[key]] for key in ("base_lrs", "_last_lr")}, copy / SCHEDULER
    )
    if not (source / OPTIMIZER).is_file():  # FSDP and DeepSpeed keep it in formats of their own.
        if "train.weight_decay" in changes:
            raise InputError("This checkpoint would restore its old weight decay. Leave {checkpoint} out of --command.")
        return
    optimizer = torch.load(source / OPTIMIZER, map_location="cpu", weights_only=True, mmap=True)
    for group in optimizer["param_groups"]:
        group |= {key: factor * group[key] for key in ("lr", "initial_lr") if key in group}
    if "train.weight_decay" in changes:
        optimizer["param_groups"][0]["weight_decay"] = changes["train.weight_decay"]  # The second group has none.
    torch.save(optimizer, copy / OPTIMIZER)


def count_weights(folder: Path) -> int | None:
    """Return the size of the model or adapter that is saved in a folder, from its files' headers."""
    count = 0
    try:
        for file in folder.glob("*model*.safetensors"):
            with safe_open(file, "numpy") as tensors:
                count += sum(math.prod(tensors.get_slice(name).get_shape()) for name in tensors.keys())  # noqa: SIM118
    except (OSError, SafetensorError):
        return None
    return count or None
