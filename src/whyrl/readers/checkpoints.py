"""The checkpoints that lie beside a trainer's log."""

import re
from contextlib import suppress
from pathlib import Path

CHECKPOINT = re.compile(r"(?:checkpoint|global_step|ckpt|step|iter|_last_good_step)[-_]?(\d{1,12})")
WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".distcp")
NOT_WEIGHTS = ("training_args", "rng_state", "scheduler", "optim", "data.", "extra_state")


def checkpoints_in(folder: Path) -> dict[int, Path]:
    """Return by step the checkpoints in a trainer's output folder that still hold weights."""
    paths = sorted([*folder.glob("*"), *folder.glob("checkpoints/*")], reverse=True)
    return {int(match[1]): path for path in paths if (match := CHECKPOINT.fullmatch(path.name)) and holds_weights(path)}


def holds_weights(checkpoint: Path) -> bool:
    """People delete the weights of a checkpoint to make room, or copy only its log."""
    with suppress(OSError):  # a trainer deletes old checkpoints while we look
        return any(path.suffix in WEIGHTS and not path.name.startswith(NOT_WEIGHTS) for path in checkpoint.rglob("*"))
    return False
