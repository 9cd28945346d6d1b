"""Whether a run may start in a folder, or go on in it."""

import shlex
from pathlib import PurePath
from typing import Any

from whyrl.errors import InputError
from whyrl.files.atomic import remove_folder, write_atomically
from whyrl.recipe.load import dump_recipe, read_toml, resolve
from whyrl.recipe.parts.vllm import Vllm
from whyrl.recipe.paths import PATHS
from whyrl.recipe.schema import Recipe
from whyrl.runs.folder import RunFolder, read_lines, write_document, write_lines
from whyrl.training.record.hashes import input_hashes
from whyrl.training.record.manifest import describe
from whyrl.training.setup import Setup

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
    *(f"vllm.{key}" for key in Vllm.model_fields),
    "teacher.url",
    "learner.offload",
    "parallel.devices",
    "parallel.timeout",
    "guard.mode",
    "guard.max_recoveries",
}


def check_folder(folder: RunFolder, recipe: Recipe, resume: bool) -> None:
    """Reads only. `--resume` on a new folder starts the run, so that one command can be retried until it is done."""
    if folder.path.exists() and not folder.path.is_dir():
        raise InputError(f"{folder.path} is a file. Give --out a new folder.")
    if all(entry.match(".*.tmp") or entry.name in ("lost+found", SCRATCH) for entry in folder.path.glob("*")):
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
    moved = {key for key in PATHS if placeless(wanted[key]) == placeless(stored[key])}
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


def placeless(value: Any) -> Any:
    """A setting with each path cut to its last part. Files may move with a run: `check_inputs` looks inside them."""
    if isinstance(value, dict):
        return {key: placeless(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(placeless, value))
    return PurePath(value).name if isinstance(value, str) and PurePath(value).is_absolute() else value


def first_commits(folder: RunFolder) -> dict[str, str]:
    """Of the hub models that a resumed run began with, by their tables. Their branches may have moved on since."""
    manifest = folder.read_manifest() if folder.steps("checkpoints") else {}
    revisions = {role: manifest.get(role, {}).get("revision") for role in ("model", "teacher", "verifier")}
    return {role: commit for role, commit in revisions.items() if commit}


def check_inputs(folder: RunFolder, setup: Setup) -> None:
    """A hash that is newer than the run has nothing to be held against."""
    if not folder.steps("checkpoints"):
        return
    manifest, hashes, model = folder.read_manifest(), input_hashes(setup), setup.recipe.model
    if not model.lora_rank and model.name == manifest["model"]["name"]:
        del hashes["model"]  # the checkpoint replaces every weight, and a built-in model differs by machine
    if changed := [name for name, value in hashes.items() if manifest["hashes"].get(name, value) != value]:
        raise InputError(
            f"{folder.path}: the content of {', '.join(changed)} has changed since the run began. "
            "Put it back, or start a new run with `model.name` set to the last checkpoint."
        )


def open_folder(folder: RunFolder, setup: Setup) -> None:
    """Bring the folder back to its last checkpoint, or to the beginning if it has none."""
    step = max(folder.steps("checkpoints"), default=None)
    if step is None:  # the manifest comes first: it is what marks the folder as ours
        write_document(folder.manifest, describe(setup))
    folder.rewind(step)
    if step != setup.recipe.train.steps:
        unfinish(folder, setup.recipe, step)
    write_atomically(folder.recipe, dump_recipe(setup.recipe))


def unfinish(folder: RunFolder, recipe: Recipe, step: int | None) -> None:
    """A lengthened run's old end is no longer an end: its log becomes that of a run that never stopped there."""
    if step and not recipe.eval.is_due(step):
        rows = read_lines(folder.metrics)
        rows[-1:] = [{key: value for key, value in row.items() if not key.startswith("eval/")} for row in rows[-1:]]
        write_lines(folder.metrics, rows)
        remove_folder(folder.evals(step))  # or it could be chosen as the best
    remove_folder(folder.evals("after"))
    remove_folder(folder.model)  # the checkpoint has the same weights


def resume_command(folder: RunFolder) -> str:
    return shlex.join(["whyrl", "train", str(folder.recipe), "--out", str(folder.path), "--resume"])
