"""The two models to probe, and their recipes, are chosen here without PyTorch, so that mistakes show at once."""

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
DEFAULT_SAMPLES, DEFAULT_PROBLEMS = 16, 64


@dataclass(frozen=True)
class ModelPair:
    """Two recipes that differ only in their model."""

    base: Recipe
    trained: Recipe


def choose_parts(requested: str | None, has_data: bool) -> list[str]:
    if requested is None:
        return [part for part in PARTS if has_data or part not in NEED_DATA]
    parts = [part.strip().lower() for part in requested.split(",")]
    for part in parts:
        if part not in PARTS:
            raise InputError(f"--parts: `{part}` is not one of {', '.join(PARTS)}.{did_you_mean(part, PARTS)}")
        if part in NEED_DATA and not has_data:
            raise InputError(f"`{part}` needs problems. Give --data a file or a standard set, or --recipe a run.")
    return [part for part in PARTS if part in parts]


def find_starting_model(run: Path, recipe: Recipe) -> str:
    """Return the model that RL started from: the recipe's own, or the checkpoint after the warm start."""
    if not recipe.warm_start.data:
        return recipe.model.name
    if not (checkpoint := RunFolder(run).checkpoint(0)).is_dir():
        raise InputError(
            f"{run} began RL after a warm start, and {checkpoint}, which held that model, is gone. To probe the warm "
            f"start and RL together: whyrl probe {recipe.model.name} {run}"
        )
    return str(checkpoint)


def _resolve_model(model: str) -> str:
    """Resolve a run folder to its exported model, or to its last checkpoint if it has not finished."""
    run = run_of(model)
    if run is None or Path(model).expanduser().resolve() != run:
        return model
    folder = RunFolder(run)
    if folder.model.is_dir():
        return str(folder.model)
    if not (saved := folder.steps("checkpoints")):
        raise InputError(f"{run} has no model/ and no checkpoint yet. Probe it once it has saved one.")
    return str(folder.checkpoint(saved[-1]))


def build_model_pair(
    base: str, trained: str, data: str | None, source: Recipe | None, changes: Mapping[str, Any]
) -> ModelPair:
    """Build both recipes. A `model.revision` in `changes` is the base's only, since hub repos share no commits."""
    limit = min(source.eval.limit or DEFAULT_PROBLEMS, DEFAULT_PROBLEMS) if source else DEFAULT_PROBLEMS
    sampling = {"eval.samples": DEFAULT_SAMPLES, "eval.limit": limit}
    if data is None and not (source and source.eval_sets):
        data = "none"  # never read: the parts that need data have been ruled out
    recipes: list[Recipe] = []
    for model in (base, trained):
        own = {key: value for key, value in changes.items() if key != "model.revision" or not recipes}
        path, revision = _resolve_model(model), _pin_revision(model, run_of(model) or run_of(trained))
        recipe = eval_recipe(path, data, source, sampling | revision | own)
        if recipe.eval.samples < 2:
            raise InputError("pass@k needs several samples of each problem. Give --samples 2 or more.")
        recipes.append(recipe)
    return ModelPair(*recipes)


def _pin_revision(model: str, run: Path | None) -> dict[str, str]:
    """Pin the hub commit that a run began from, if `model` is its base or its adapter, since `main` may have moved."""
    if run is None:
        return {}
    began = RunFolder(run).read_manifest().get("model", {})
    if not (run_of(model) or began.get("name") == model):
        return {}
    return {"model.revision": began.get("revision") or load_recipe(run).model.revision}
