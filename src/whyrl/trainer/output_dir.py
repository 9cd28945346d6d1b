"""These checks decide whether a run may start or resume in a folder. They need no PyTorch, so errors come at once."""

import errno
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePath

from safetensors import SafetensorError

from whyrl.errors import InputError
from whyrl.recipe.load import fill_defaults, read_toml
from whyrl.recipe.markers import Trait
from whyrl.recipe.paths import PATH_KEYS, map_paths
from whyrl.recipe.schema import Recipe, keys_marked
from whyrl.runs import heartbeat
from whyrl.runs.folder import RunFolder, read_lines
from whyrl.runs.lineage import read_lineage

SCRATCH = "servers"  # the folder for a sampler's logs, and for weights on their way to it
MAY_CHANGE = set(keys_marked(Trait.RESUMABLE))  # any other change would make it another run
DISK_ERRORS = (
    *(errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EROFS),
    *(errno.EACCES, errno.ENOTDIR, errno.EEXIST, errno.ENAMETOOLONG),
)


def validate_output_dir(folder: RunFolder, recipe: Recipe, resume: bool) -> None:
    """Raise InputError unless the run may start or resume in `folder`. Nothing is written.

    `--resume` on a new folder starts the run, so that one command can be retried until it is done.
    """
    if folder.path.exists() and not folder.path.is_dir():
        raise InputError(f"{folder.path} is a file. Give --out a new folder.")
    leftovers = ("lost+found", SCRATCH, *heartbeat.FILES)
    if all(entry.match(".*.tmp") or entry.name in leftovers for entry in folder.path.glob("*")):
        return
    if not folder.manifest.exists():
        raise InputError(f"{folder.path} is not empty, and is not a whyrl run. Give --out a new folder.")
    if not resume:
        raise InputError(f"{folder.path} already holds a run. Add --resume to continue it, or give another --out.")
    folder.read_manifest()  # this refuses a newer format
    saved, logged = folder.steps("checkpoints"), max((row["step"] for row in read_lines(folder.metrics)), default=0)
    logged -= min(logged, next((fork.step for fork in reversed(read_lineage(folder))), 0))  # A fork inherits those.
    if not saved and not logged and not folder.model.exists():
        return
    earlier = fill_defaults(read_toml(folder.recipe), str(folder.recipe))  # keys added since then take their defaults
    if not saved and (folder.model.exists() or logged > earlier.train.checkpoint_every):
        raise InputError(
            f"{folder.path} has lost its checkpoints, so it cannot be resumed. "
            f"To train its export further, start a new run with --set model.name={folder.model}"
        )
    stored, wanted = earlier.flat(), recipe.flat()
    # Files may move with a run. Their content is checked later.
    moved = {
        key for key in PATH_KEYS if map_paths(_file_name, key, wanted[key]) == map_paths(_file_name, key, stored[key])
    }
    if changed := [key for key in wanted if key not in MAY_CHANGE | moved and wanted[key] != stored[key]]:
        changes = ", ".join(f"`{key}` from {stored[key]!r} to {wanted[key]!r}" for key in changed)
        fork = f" with --from {shlex.quote(f'{folder.path}@{saved[-1]}')}" if saved else ""
        raise InputError(
            f"{folder.path}: resuming cannot change {changes}.\n"
            f"To continue as it was: {resume_command(folder)}\n"
            f"To continue differently, start a new run{fork}"
        )
    if saved and not recipe.train.epochs and recipe.train.steps < saved[-1]:
        raise InputError(f"{folder.path} has reached step {saved[-1]}. Set `train.steps` to at least that.")


def _file_name(value: str, kind: object) -> str:
    return PurePath(value).name if PurePath(value).is_absolute() else value


def resume_command(folder: RunFolder) -> str:
    return shlex.join(["whyrl", "train", str(folder.recipe), "--out", str(folder.path), "--resume"])


@contextmanager
def explain_disk_errors(folder: RunFolder) -> Iterator[None]:
    """Turn a failure to write into an InputError that says which checkpoint is intact."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        if isinstance(error, OSError) and error.errno not in DISK_ERRORS:
            raise
        saved = folder.steps("checkpoints") if os.path.isdir(folder.path) else []  # noqa: PTH112 (never raises)
        advice = f" The checkpoint of step {saved[-1]} is intact: once this is fixed, add --resume." if saved else ""
        advice = advice or " Fix that, or give another --out."
        raise InputError(f"Cannot write to {folder.path}: {error}.{advice}") from None
