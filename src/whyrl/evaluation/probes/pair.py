"""Which two models are probed, and by which recipe. No PyTorch, so that a slip is answered at once."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from whyrl.errors import InputError, did_you_mean
from whyrl.recipe.evaluation import eval_recipe, run_of
from whyrl.recipe.load import load_recipe
from whyrl.recipe.schema import Recipe
from whyrl.runs.folder import RunFolder

PARTS = ("pass-at-k", "forks", "weights", "drift")
NEED_DATA = ("pass-at-k", "forks")
SAMPLES, PROBLEMS = 16, 64


@dataclass(frozen=True)
class Pair:
    """Two recipes that differ only in their model."""

    base: Recipe
    trained: Recipe


def choose_parts(asked: str | None, has_data: bool) -> list[str]:
    if asked is None:
        return [part for part in PARTS if has_data or part not in NEED_DATA]
    parts = [part.strip().lower() for part in asked.split(",")]
    for part in parts:
        if part not in PARTS:
            raise InputError(f"--parts: `{part}` is not one of {', '.join(PARTS)}.{did_you_mean(part, PARTS)}")
        if part in NEED_DATA and not has_data:
            raise InputError(
                f"`{part}` needs problems. Give --data a file or a standard set's name, or --recipe a run."
            )
    return [part for part in PARTS if part in parts]


def start_of(run: Path, recipe: Recipe) -> str:
    """The policy as RL started."""
    if not recipe.warm_start.data:
        return recipe.model.name
    if not (checkpoint := RunFolder(run).checkpoint(0)).is_dir():
        raise InputError(
            f"{run} began RL after a warm start, and {checkpoint}, which held that model, is gone. To probe the warm "
            f"start and RL together: whyrl probe {recipe.model.name} {run}"
        )
    return str(checkpoint)


def end_of(model: str) -> str:
    """A run folder stands for its export, or for its last checkpoint if it has not finished."""
    run = run_of(model)
    if run is None or Path(model).expanduser().resolve() != run:
        return model
    folder = RunFolder(run)
    if folder.model.is_dir():
        return str(folder.model)
    if not (saved := folder.steps("checkpoints")):
        raise InputError(f"{run} has no model/ and no checkpoint yet. Probe it once it has saved one.")
    return str(folder.checkpoint(saved[-1]))


def pair_of(base: str, trained: str, data: str | None, source: Recipe | None, changes: Mapping[str, Any]) -> Pair:
    """`changes` win over `source`. `model.revision` among them is the base's: hub repositories share no commits."""
    sampling = {
        "eval.samples": SAMPLES,
        "eval.limit": min(source.eval.limit or PROBLEMS, PROBLEMS) if source else PROBLEMS,
    }
    if data is None and not (source and source.eval_sets):
        data = "none"  # never read: the parts that need data have been ruled out
    recipes: list[Recipe] = []
    for model in (base, trained):
        own = {key: value for key, value in changes.items() if key != "model.revision" or not recipes}
        recipe = eval_recipe(
            end_of(model), data, source, sampling | pinned(model, run_of(model) or run_of(trained)) | own
        )
        if recipe.eval.samples < 2:
            raise InputError("pass@k needs several samples of each problem. Give --samples 2 or more.")
        recipes.append(recipe)
    return Pair(*recipes)


def pinned(model: str, run: Path | None) -> dict[str, str]:
    """The hub commit that a run began from, if `model` is its base or one of its adapters. `main` may have moved."""
    if run is None:
        return {}
    began = RunFolder(run).read_manifest().get("model", {})
    if not (run_of(model) or began.get("name") == model):
        return {}
    return {"model.revision": began.get("revision") or load_recipe(run).model.revision}
