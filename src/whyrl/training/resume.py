"""Taking up a run where its last checkpoint left it."""

from whyrl.errors import InputError
from whyrl.files.atomic import remove_folder, write_atomically
from whyrl.recipe.load import dump_recipe
from whyrl.recipe.schema import Recipe
from whyrl.runs.folder import RunFolder, read_lines, write_document, write_lines
from whyrl.training.record.hashes import input_hashes
from whyrl.training.record.manifest import describe
from whyrl.training.setup import Setup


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
