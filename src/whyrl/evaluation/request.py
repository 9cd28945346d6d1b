"""`whyrl eval` and `whyrl probe` choose their settings and check their outputs here, before PyTorch is imported."""

from pathlib import Path
from typing import Any

from whyrl.errors import InputError
from whyrl.files.targets import require_writable
from whyrl.recipe.evaluation import METHOD
from whyrl.recipe.schema import Recipe
from whyrl.runs.folder import RunFolder
from whyrl.runs.records import changed_settings, read_interventions, read_preflight
from whyrl.runs.stored_recipe import read_recipe


def choose_recipe(flag: str | None, run: Path | None) -> tuple[str | None, Recipe | None]:
    """Return where the settings come from, and that recipe: `--recipe`, else the model's run, else None for both."""
    origin = None if flag == "none" else flag or (str(run) if run else None)
    return origin, read_effective_recipe(origin) if origin else None


def read_effective_recipe(origin: str) -> Recipe:
    """Read a recipe with the guard's changes applied, such as a raised length cap. recipe.toml does not hold them."""
    if (folder := RunFolder(Path(origin))).manifest.is_file():
        folder.read_manifest()  # which refuses a newer format
    changed = changed_settings(read_interventions(folder))
    return read_recipe(origin, [f"{key}={value}" for key, value in changed.items() if key in METHOD])


def find_confounds(run: Path, trained: Recipe, settings: Recipe) -> list[str]:
    """Return the start-up findings that voided the run's gain and still apply, through the same data or grader."""
    findings, target = read_preflight(RunFolder(run)), settings.target_set
    same_data = {name for name, data in trained.eval_sets.items() if data == settings.eval_sets[target]}
    same_grader = {name for name in trained.eval_sets if trained.grader_of(name) == settings.grader_of(target)}
    return [
        f"{each.id}: {each.evidence}"
        for each in findings
        if (same_data if each.id == "eval-overlap" else same_grader).intersection(each.invalid_sets)
    ]


def check_output(run: Path | None, model: Path, out: Path) -> None:
    """Refuse a run that has no exported model, and an output file that is part of a run's record."""
    if run and model.resolve() == run and not (run / "model").is_dir():
        raise InputError(f"{run} has not finished, so it has no model/. Name a folder in {run / 'checkpoints'}.")
    for folder in out.resolve().parents:
        is_record = out.resolve().relative_to(folder).parts[0] in ("evals", "rollouts", "metrics.jsonl")
        if is_record and (folder / "manifest.json").is_file() and out.exists():
            raise InputError(f"{out} is part of a run's record, and would be overwritten. Name another file.")


def check_predictions(recipe: Recipe, predictions: Path, out: Path) -> None:
    if recipe.task.env != "swe":
        raise InputError("--write-predictions is for SWE tasks. Give --recipe an SWE recipe, or --set task.env=swe.")
    if predictions.resolve() == out.resolve():
        raise InputError(f"--write-predictions and --out both name {out}. Give each a file of its own.")
    require_writable(predictions, recipe.eval_sets.values(), "predictions")


def describe_settings(recipe: Recipe, origin: str | None, changes: dict[str, Any]) -> str:
    decoding = (
        f"{recipe.eval.samples} at temperature {recipe.eval.temperature:g}" if recipe.eval.temperature else "greedy"
    )
    system = "a system prompt" if recipe.task.system_prompt else "no system prompt"
    source = (f"Settings from {origin}" if origin else "Default settings") + (", and your flags" if changes else "")
    return (
        f"{source}: {decoding}, up to {recipe.rollout.max_tokens} tokens, {system}, "
        f"grader {recipe.grader_of(recipe.target_set)}, extract {recipe.task.extract}, seed {recipe.seed}."
    )
