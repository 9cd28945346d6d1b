"""Whether a run may start in a folder, or go on in it. This needs no PyTorch, so that a refusal comes at once."""

import errno
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any

from safetensors import SafetensorError

from whyrl.errors import InputError
from whyrl.recipe.load import read_toml, resolve
from whyrl.recipe.paths import PATHS
from whyrl.recipe.schema import Recipe, VllmConfig
from whyrl.runs import heartbeat
from whyrl.runs.folder import RunFolder, read_lines

SCRATCH = "servers"  # a sampler's logs, and its weights in transit
# How long, how it is recorded, and how it fits the machine. Any other change makes it another run.
MAY_CHANGE = {
    "train.steps",
    "train.checkpoint_every",
    "train.keep_checkpoints",
    "train.log_to",
    "train.micro_batch_tokens",
    "rollout.concurrency",
    "rollout.tool_concurrency",
    "reward.function_timeout",
    "search.url",
    "swe.python",
    "swe.repos",
    "model.device",
    "model.gradient_checkpointing",
    "verifier.url",
    "verifier.api_key_env",
    "verifier.concurrency",
    "verifier.timeout",
    "sampler.device",
    *(f"vllm.{key}" for key in VllmConfig.model_fields),
    "teacher.url",
    "learner.offload",
    "parallel.devices",
    "parallel.timeout",
    "guard.mode",
    "guard.max_recoveries",
    "guard.checkpoint_every",
}
DISK_FAULTS = (
    *(errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EROFS),
    *(errno.EACCES, errno.ENOTDIR, errno.EEXIST, errno.ENAMETOOLONG),
)


def validate_output_dir(folder: RunFolder, recipe: Recipe, resume: bool) -> None:
    """Reads only. `--resume` on a new folder starts the run, so that one command can be retried until it is done."""
    if folder.path.exists() and not folder.path.is_dir():
        raise InputError(f"{folder.path} is a file. Give --out a new folder.")
    leftovers = ("lost+found", SCRATCH, *heartbeat.FILES)
    if all(entry.match(".*.tmp") or entry.name in leftovers for entry in folder.path.glob("*")):
        return
    if not folder.manifest.exists():
        raise InputError(f"{folder.path} is not empty, and is not a whyrl run. Give --out a new folder.")
    if not resume:
        raise InputError(f"{folder.path} already holds a run. Add --resume to go on with it, or give another --out.")
    folder.read_manifest()
    saved, logged = folder.steps("checkpoints"), max((row["step"] for row in read_lines(folder.metrics)), default=0)
    if not saved and not logged and not folder.model.exists():
        return
    earlier = resolve(read_toml(folder.recipe), str(folder.recipe))  # a key that is newer than it takes its default
    if not saved and (folder.model.exists() or logged > earlier.train.checkpoint_every):
        raise InputError(
            f"{folder.path} has lost its checkpoints, so it cannot be resumed. "
            f"To train its export further, start a new run with --set model.name={folder.model}"
        )
    stored, wanted = earlier.flat(), recipe.flat()
    moved = {key for key in PATHS if strip_directories(wanted[key]) == strip_directories(stored[key])}
    if changed := [key for key in wanted if key not in MAY_CHANGE | moved and wanted[key] != stored[key]]:
        changes = ", ".join(f"`{key}` from {stored[key]!r} to {wanted[key]!r}" for key in changed)
        weights = f" with --set model.name={folder.checkpoint(saved[-1])}" if saved else ""
        raise InputError(
            f"{folder.path}: resuming cannot change {changes}.\n"
            f"To go on as it was: {resume_command(folder)}\n"
            f"To go on differently, start a new run{weights}"
        )
    if saved and recipe.train.steps < saved[-1]:
        raise InputError(f"{folder.path} has reached step {saved[-1]}. Set `train.steps` to at least that.")


def strip_directories(value: Any) -> Any:
    """A setting with each path cut to its last part. Files may move with a run: `check_inputs` looks inside them."""
    if isinstance(value, dict):
        return {key: strip_directories(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(strip_directories, value))
    return PurePath(value).name if isinstance(value, str) and PurePath(value).is_absolute() else value


def resume_command(folder: RunFolder) -> str:
    return shlex.join(["whyrl", "train", str(folder.recipe), "--out", str(folder.path), "--resume"])


@contextmanager
def explain_disk_errors(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        if isinstance(error, OSError) and error.errno not in DISK_FAULTS:
            raise
        saved = folder.steps("checkpoints") if os.path.isdir(folder.path) else []  # noqa: PTH112 (never raises)
        safe = f" The checkpoint of step {saved[-1]} is intact: once this is fixed, add --resume." if saved else ""
        raise InputError(
            f"Cannot write to {folder.path}: {error}.{safe or ' Fix that, or give another --out.'}"
        ) from None
