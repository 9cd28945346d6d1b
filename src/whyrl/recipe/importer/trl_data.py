"""The data and the rewards of a TRL config are translated here. `trl grpo` and open-r1 each have their own settings."""

import json
import re
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from whyrl.recipe.importer.shared import put_training_data
from whyrl.recipe.importer.translation import Translation, as_number
from whyrl.recipe.paths import DATA_SUFFIXES
from whyrl.recipe.sections import REWARD_MODEL

MATH_REWARDS = ("accuracy", "accuracy_reward", "reasoning_accuracy_reward")
TRL_REWARDS = {"think_format_reward": "trl.rewards:think_format_reward"}
IMPORT_PATH = re.compile(r"([A-Za-z_][\w.]*)\.([A-Za-z_]\w*)")
MIXTURE_KEYS = {"path", "id", "name", "config", "split", "data_files"}


def translate_data(t: Translation) -> None:
    name, config = t.text("dataset_name"), t.text("dataset_config")
    if mixture := t.items("datasets"):
        put_training_data(t, [source for entry in mixture for source in _mixed_sources(t, entry)], "datasets")
    elif name:
        source = _source(name, config, t.text("dataset_train_split"))
        parts = ("dataset_config", "dataset_train_split")
        put_training_data(t, [source], "dataset_name", *parts)
        if _is_file(name) and (config or t.text("dataset_train_split") != "train"):
            t.approximate(f"The recipe takes all of {name}, and no part of it.", *parts)
    else:
        t.put("task.train", "DATA")
        t.to_do.append("The file names no data. Set `task.train`.")

    if t.choice("eval_strategy") in ("no", "false"):
        t.leave_out("TRL does not evaluate here. For held-out scores, set `task.eval`", "eval_strategy")
    elif name and not mixture and not _is_file(name):
        t.put("task.eval", _source(name, config, t.text("dataset_test_split")), "dataset_test_split", "eval_strategy")
    else:
        t.to_do.append("TRL evaluates on a split that the file does not locate. Set `task.eval`.")
    t.put("task.prompt_column", t.text("dataset_prompt_column") or None, "dataset_prompt_column")
    system = t.text("system_prompt")
    if (mended := system.replace("\b", r"\b").replace("\f", r"\f")) != system:
        t.assumptions.append(
            r"YAML reads \b or \f in `system_prompt` as a control character. The recipe has the backslash."
        )
    t.put("task.system_prompt", mended or None, "system_prompt")
    if limit := t.integer("max_prompt_length", 0):
        t.put("task.max_prompt_tokens", limit, "max_prompt_length")
        t.differences.append("Older versions of TRL cut a prompt to `max_prompt_length`. whyrl leaves its row out.")


def _is_file(name: str) -> bool:
    return PurePosixPath(name).suffix.lower() in DATA_SUFFIXES


def _source(name: str, config: str, split: str) -> str:
    if _is_file(name):
        return name
    is_plain_split = split.startswith(("train", "test", "val"))  # Any other lone word would be taken for a config.
    return f"{name}:{split}" if is_plain_split and not config else f"{name}:{config}:{split}"


def _mixed_sources(t: Translation, entry: Any) -> list[str]:
    """Return the sources of one entry of a mixture: a data set, or its files."""
    entry = entry if isinstance(entry, dict) else {"path": entry}
    if not (name := entry.get("path") or entry.get("id")):
        raise t.refuse("datasets", "a list of data sets, each with a `path`")
    if others := {key: value for key, value in entry.items() if key not in MIXTURE_KEYS and value is not None}:
        t.differences.append(f"The recipe takes all of {name}, and has no counterpart to {json.dumps(others)}.")
    split, files = str(entry.get("split") or "train"), entry.get("data_files")
    files = files.get(split) if isinstance(files, dict) else files
    if files and name in ("json", "csv", "parquet", "arrow"):
        return list(map(str, files if isinstance(files, list) else [files]))
    if files:
        t.to_do.append(f"Only the files {files} of {name} are meant. Download them, and name them in `task.train`.")
    return [_source(str(name), str(entry.get("name") or entry.get("config") or ""), split)]


class Reward(NamedTuple):
    name: str
    spec: str  # what a recipe calls it; empty if the name means something only to the training script
    weight: float


def translate_rewards(t: Translation) -> None:
    """Make the answer's grader the main reward. TRL sums all the rewards, so the others are weighted relative to it."""
    rewards = _rewards(t)
    usable = [each for each in rewards if each.spec and each.weight > 0]
    main = next((each for each in usable if each.spec == "math"), usable[0] if usable else None)
    if main:
        t.put(
            "reward.correctness",
            main.spec,
            "reward_model_name_or_path" if main.spec == REWARD_MODEL else "reward_funcs",
        )
        rewards.remove(main)
    else:
        t.put("reward.correctness", "math")
        t.to_do.append(
            "The file trains on no reward that whyrl can load. Set `reward.correctness`, which now grades maths."
        )
    if main and main.spec == "math":
        t.differences.append(
            f"whyrl's math grader stands in for `{main.name}`. The two may read an answer differently."
        )
    if main and main.weight != 1:
        rewards = [each._replace(weight=each.weight / main.weight) for each in rewards]
        t.assumptions.append(
            f"The main reward has a weight of 1 in whyrl, so each of `reward_weights` is divided by {main.weight:g}. "
            "That changes the advantages only if they are not divided by a standard deviation."
        )

    auxiliary = [each for each in rewards if each.spec not in ("", "math")]
    if auxiliary:
        t.put("reward.auxiliary", [each.spec for each in auxiliary], "reward_funcs")
        weights = {each.spec.rpartition(":")[2].replace("-", "_"): each.weight for each in auxiliary}
        t.put("reward.weights", weights, "reward_weights")
        if len(weights) < len(auxiliary):
            listed = ", ".join(f"`{each.name}` (weight {each.weight:g})" for each in auxiliary)
            t.to_do.append(f"Two of these rewards have one name: {listed}. Rename one, and correct `reward.weights`.")
        t.put("reward.combine", "sum")
    if missing := [f"`{each.name}` (weight {each.weight:g})" for each in rewards if each not in auxiliary]:
        t.to_do.append(
            f"These rewards are not in the recipe, since the file does not locate their code: {', '.join(missing)}. "
            "Add each to `reward.auxiliary` as `file.py:name`, with its weight in `reward.weights`, and set "
            '`reward.combine = "sum"`.'
        )
        t.leave_out("These belong to rewards that are not in the recipe", "reward_weights", "reward_funcs")
    t.leave_out("There is only one reward, which has a weight of 1", "reward_weights")
    is_normalized = t.choice("multi_objective_aggregation") == "normalize_then_sum"
    t.put("reward.normalize", is_normalized, "multi_objective_aggregation")


def _rewards(t: Translation) -> list[Reward]:
    """Return the rewards in the order of their weights, in which a reward model comes first."""
    model = t.text("reward_model_name_or_path")
    t.put("reward_model.name", model or None, "reward_model_name_or_path")
    names = [REWARD_MODEL] * bool(model) + [str(each) for each in t.items("reward_funcs")]
    weights = [as_number(each) for each in t.items("reward_weights")] or [1.0] * len(names)
    if None in weights or (names and len(weights) != len(names)):
        raise t.refuse("reward_weights", f"a number for each of the {len(names)} rewards")
    if not names and weights:
        t.leave_out("These belong to rewards that the file does not name", "reward_weights")
    return [Reward(name, _reward_spec(name), weight or 0.0) for name, weight in zip(names, weights, strict=False)]


def _reward_spec(name: str) -> str:
    if name in MATH_REWARDS:
        return "math"
    if name == REWARD_MODEL:
        return name
    return f"{found[1]}:{found[2]}" if (found := IMPORT_PATH.fullmatch(name)) else TRL_REWARDS.get(name, "")
