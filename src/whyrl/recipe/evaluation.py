"""`whyrl eval` measures a model with its run's own settings if there is a run, and otherwise with the defaults."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from whyrl.errors import InputError
from whyrl.recipe.load import Tables, fill_defaults, nest, revise_recipe, warn_of_dropped
from whyrl.recipe.markers import Trait
from whyrl.recipe.paths import file_or_name, resolve_paths
from whyrl.recipe.presets import non_default_values
from whyrl.recipe.schema import Recipe, keys_marked
from whyrl.recipe.sections import GYM, REWARD_MODEL, VERIFIER, is_gym
from whyrl.recipe.validate import unused_keys

METHOD = keys_marked(Trait.EVAL_METHOD)
SETTABLE_KEYS = (*METHOD, *keys_marked(Trait.EVAL_OPTION))
MODEL_SECTIONS = {VERIFIER: "verifier.", REWARD_MODEL: "reward_model."}  # An evaluation inherits its grader's.
MAX_CACHE_TOKENS = 2**16  # about 10 GB for a model of 4B to 14B


def eval_recipe(model: str, data: str | None, source: Recipe | None, changes: Mapping[str, Any]) -> Recipe:
    """Build the recipe of an evaluation from a run's recipe, `source`, and `changes` to it by dotted key.

    `data` may be the name of one of the run's eval sets. None means its target set.
    """
    if unknown := [key for key in changes if ".".join(key.split(".")[:2]) not in SETTABLE_KEYS]:
        raise InputError(f"`{unknown[0]}` has no effect on an evaluation. These have: {', '.join(SETTABLE_KEYS)}.")
    sets = source.eval_sets if source else {}
    if data is None and not (source and sets):
        raise InputError("There is no eval set to take from a recipe. Give --data a file or a standard set's name.")
    eval_set = data
    data = sets[source.target_set] if source and data is None else sets.get(data or "", data)
    given = nest({**changes, "model.name": model, "task.train": data, "task.eval": data})
    resolve_paths(given, Path.cwd())

    settings = _inherited_settings(source, eval_set, given, changes) if source else {}
    # Greedy samples are all alike, so each of these two settings implies the other.
    if changes.get("eval.temperature") == 0:
        settings["eval.samples"] = 1
    elif changes.get("eval.samples", 1) != 1 and not settings.get("eval.temperature"):
        settings["eval.temperature"] = source.rollout.temperature if source else 1.0
    recipe, dropped = revise_recipe(nest({"model.name": model, "task.train": data} | settings), given, "eval")
    warn_of_dropped(dropped)
    return recipe


def model_keys(grader: str) -> list[str]:
    """Return the keys that set up the grader's model, of which there are none unless it has one."""
    return [key for key in SETTABLE_KEYS if key.startswith(MODEL_SECTIONS.get(grader, ()))]


def run_of(model: str) -> Path | None:
    """Return the run folder that `model` names, or whose export or checkpoint it names."""
    if not Path(path := file_or_name(model, Path.cwd())).is_absolute():
        return None
    folder = Path(path).resolve()
    if folder.parent.name == "checkpoints":
        folder = folder.parent.parent
    elif folder.name == "model" and not (folder / "manifest.json").exists():
        folder = folder.parent
    return folder if (folder / "manifest.json").is_file() and (folder / "recipe.toml").is_file() else None


def _inherited_settings(source: Recipe, data: str | None, given: Tables, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that an evaluation takes over from a run's recipe, by dotted key."""
    sets, path = source.eval_sets, given["task"]["eval"]
    eval_set = data if data and data in sets else next((name for name in sets if sets[name] == path), source.target_set)
    grader, is_self_graded = source.grader_of(eval_set), source.is_self_graded(eval_set)
    source = source.for_source(eval_set).for_data(path)
    own = non_default_values(source)
    settings = {key: value for key, value in own.items() if key in METHOD}
    if is_self_graded or grader == "env":
        settings["reward.correctness"] = grader
    is_for_files = grader == GYM and not is_gym(sets.get(eval_set, source.training_data.get("", f"{GYM}:")))
    if path not in sets.values() and is_gym(path) != (grader == GYM) and not (is_for_files and Path(path).is_file()):
        grader, is_self_graded = GYM if is_gym(path) else "math", False
    if not ("reward.correctness" in changes or is_self_graded or grader == "env"):
        settings["eval.grader"] = grader
        if source.reward.correctness != "env":  # so that the training reward, which is not needed, is not loaded
            settings["reward.correctness"] = grader
        if grader != "math":
            settings = {key: value for key, value in settings.items() if key not in ("task.extract", "reward.timeout")}
    settings |= {key: own[key] for key in model_keys(changes.get("reward.correctness", grader)) if key in own}
    if source.sources:  # Another source may have been the one that read a setting.
        alone = fill_defaults(nest(settings | {"model.name": "?", "task.train": path, "task.eval": path}), "eval")
        settings = {key: value for key, value in settings.items() if key not in unused_keys(alone)}
    if source.sampler.engine == "vllm":  # vLLM pages its KV cache, but the local sampler allocates all of it at once
        longest = source.rollout.max_context or source.rollout.max_tokens
        settings["rollout.concurrency"] = min(source.rollout.concurrency, max(1, MAX_CACHE_TOKENS // longest))
    if path in sets.values():
        settings["eval.limit"] = source.eval.limit
    if given["model"]["name"] == source.model.name:
        settings["model.revision"] = source.model.revision
    return settings
