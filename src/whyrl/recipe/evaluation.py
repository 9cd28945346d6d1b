"""The recipe by which `whyrl eval` measures a model: a run's own settings where there is a run, else the defaults."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from whyrl.errors import InputError
from whyrl.recipe.load import nest, revise
from whyrl.recipe.paths import file_or_name, resolve_paths
from whyrl.recipe.presets import non_default_values
from whyrl.recipe.schema import DEFAULTS, Recipe

# How a model is prompted, sampled and graded. `eval.limit` is not among them: it belongs to the run's own sets.
METHOD = (
    *("seed", "model.chat_template", "model.chat_template_kwargs", "model.precision"),
    *("rollout.max_tokens", "rollout.concurrency", "rollout.max_turns", "rollout.max_context"),
    *("rollout.tool_timeout", "rollout.max_tool_chars", "rollout.tool_concurrency"),
    *(key for key in DEFAULTS if key.startswith(("search.", "swe."))),
    *("task.env", "task.extract", "task.system_prompt", "task.prompt_column", "task.answer_column"),
    "task.prompt_template",
    *("reward.correctness", "reward.timeout", "reward.function_timeout", "eval.samples", "eval.temperature"),
)
SETTABLE = (*METHOD, "eval.grader", "eval.limit", "model.device", "model.revision")
CACHED_TOKENS = 2**16  # about 10 GB for a model of 4B to 14B


def run_of(model: str) -> Path | None:
    """The run folder that `model` is, or whose export or checkpoint it is."""
    if not Path(path := file_or_name(model, Path.cwd())).is_absolute():
        return None
    folder = Path(path).resolve()
    if folder.parent.name == "checkpoints":
        folder = folder.parent.parent
    elif folder.name == "model" and not (folder / "manifest.json").exists():
        folder = folder.parent
    return folder if (folder / "manifest.json").is_file() and (folder / "recipe.toml").is_file() else None


def eval_recipe(model: str, data: str | None, source: Recipe | None, changes: Mapping[str, Any]) -> Recipe:
    """`changes`, by dotted key, win over `source`. `data` may be the name of one of its sets; None is its target."""
    if unknown := [key for key in changes if ".".join(key.split(".")[:2]) not in SETTABLE]:
        raise InputError(f"`{unknown[0]}` has no effect on an evaluation. These have: {', '.join(SETTABLE)}.")
    sets = source.eval_sets if source else {}
    if data is None and not (source and sets):
        raise InputError("There is no eval set to take from a recipe. Give --data a file or a standard set's name.")
    eval_set = data
    data = sets[source.target_set] if source and data is None else sets.get(data or "", data)
    given = nest({**changes, "model.name": model, "task.train": data, "task.eval": data})
    resolve_paths(given, Path.cwd())

    stored = source.flat() if source else {}
    taken = {key: value for key, value in (non_default_values(source) if source else {}).items() if key in METHOD}
    if source:
        named = eval_set if eval_set in sets else next((n for n in sets if sets[n] == given["task"]["eval"]), None)
        taken = with_grader(taken, source, named or source.target_set, changes)
    if source and source.sampler.engine == "vllm":  # which pages its cache. The local sampler's is allocated whole
        longest = source.rollout.max_context or source.rollout.max_tokens
        taken["rollout.concurrency"] = min(source.rollout.concurrency, max(1, CACHED_TOKENS // longest))
    if given["task"]["eval"] in sets.values():
        taken["eval.limit"] = stored["eval.limit"]
    if source and given["model"]["name"] == source.model.name:
        taken["model.revision"] = source.model.revision
    # Greedy samples are all alike, so each of these settings brings the other.
    if changes.get("eval.temperature") == 0:
        taken["eval.samples"] = 1
    elif changes.get("eval.samples", 1) != 1 and not taken.get("eval.temperature"):
        taken["eval.temperature"] = stored.get("rollout.temperature", 1.0)
    return revise(nest({"model.name": model, "task.train": data} | taken), given, "eval")


def with_grader(taken: dict[str, Any], source: Recipe, eval_set: str, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Score with the grader of `eval_set`, unless `changes` name another. An unused training reward is not loaded."""
    grader = source.grader_of(eval_set)
    if "reward.correctness" in changes or source.is_self_graded(eval_set) or grader == "env":
        return taken
    if grader != "math":
        taken = {key: value for key, value in taken.items() if key not in ("task.extract", "reward.timeout")}
    return (
        taken | {"eval.grader": grader} | ({} if source.reward.correctness == "env" else {"reward.correctness": grader})
    )
