"""These parts of a translation are the same for TRL and for verl."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

from whyrl.recipe.importer.translation import NO_CLIPPING, Translation

TRACKERS = ("tensorboard", "wandb")
SPLIT_NAMES = ("train", "test", "val", "valid", "validation", "dev", "eval")


def put_truncation(t: Translation, section: str, top_p: str, top_k: str) -> None:
    t.put(f"{section}.top_p", t.number(top_p), top_p)
    t.put(f"{section}.top_k", max(0, t.integer(top_k) or 0), top_k)  # vLLM also takes -1 for no limit.
    if section == "rollout" and (t.values["rollout.top_p"] < 1 or t.values["rollout.top_k"]):
        t.differences.append(
            f"Under top-p or top-k, whyrl trains the truncated distribution that it samples. {t.trainer.name}'s loss "
            "takes its log-probs from the whole vocabulary."
        )


def put_clip_norm(t: Translation, name: str) -> None:
    norm = t.number(name)
    t.put("train.max_grad_norm", norm if norm > 0 else NO_CLIPPING, name)


def put_updates(t: Translation, updates: float, *names: str) -> None:
    """Set the number of minibatches, which in whyrl is whole and at most the number of groups."""
    whole = min(max(1, round(updates)), t.values["rollout.prompts"])
    t.put("algorithm.updates", whole, *names)
    if whole != updates:
        t.differences.append(f"A rollout would make {updates:.3g} minibatches. whyrl divides its groups into {whole}.")


def put_warmup_start(t: Translation) -> None:
    if t.values.get("train.warmup_steps") or t.values.get("train.warmup_ratio"):
        t.put("train.warmup_from_zero", True)
    if t.values.get("train.warmup_steps", 0) > (steps := t.values.get("train.steps", float("inf"))):
        warmup, t.values["train.warmup_steps"] = t.values["train.warmup_steps"], steps
        t.values["train.lr"] *= steps / warmup
        t.assumptions.append(f"The run ends within its warm-up of {warmup} steps. `train.lr` is the rate reached then.")


def put_trackers(t: Translation, name: str) -> None:
    """Log to the trackers that the file names. A default never turns one on."""
    if t.find(name):
        wanted = [str(each).lower() for each in t.items(name)]
        t.put("train.log_to", [each for each in TRACKERS if each in wanted], name)
        if others := [each for each in wanted if each not in (*TRACKERS, "console", "file", "none")]:
            t.assumptions.append(f"`{t.find(name)}` has {', '.join(others)}. whyrl logs only to TensorBoard and W&B.")


def put_template_options(t: Translation, name: str) -> None:
    options, names = t.table(name)
    plain = {key: value for key, value in options.items() if isinstance(value, bool | int | str) and "." not in key}
    if plain:
        t.put("model.chat_template_kwargs", plain, *(each for each in names if each.removeprefix(f"{name}.") in plain))


def put_lora_targets(t: Translation, name: str) -> None:
    targets = [part for each in t.items(name) for part in re.split(r"[\s,]+", str(each)) if part]
    t.put("model.lora_targets", [] if targets == ["all-linear"] else targets, name)


def put_training_data(t: Translation, sources: Sequence[str], *names: str) -> None:
    """Set the data. Sources without weights are drawn by their size, as if they were one data set."""
    listed: Any = [{"data": data, "name": name} for name, data in name_sets(sources).items()]
    t.put("task.train", sources[0] if len(sources) == 1 else listed, *names)


def name_sets(sources: Sequence[str]) -> dict[str, str]:
    """Give each source a name of its own: that of its file or, if that only names a split, of its folder."""
    named: dict[str, str] = {}
    for source in sources:
        path = PurePosixPath(source.partition(":")[0])
        stem = path.stem if path.suffix[1:].isalpha() else path.name
        name = re.sub(r"[^\w.-]+", "_", path.parent.name if stem in SPLIT_NAMES else stem, flags=re.ASCII)
        name = name.strip("_.-")[:50] or "data"
        named[f"{name}-{len(named) + 1}" if name in named else name] = source
    return named
