"""The manifest records what a run was made of, in enough detail to tell why two runs differ.

A resume checks its inputs against the hashes here, so what goes into one must never change. Add a new hash instead.
"""

import hashlib
import json
import platform
import uuid
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from whyrl.envs.problems import Problem
from whyrl.recipe.schema import Recipe
from whyrl.recipe.sections import GYM, is_gym
from whyrl.trainer.eval_items import count_items, count_items_by_source
from whyrl.trainer.models.hardware import pick_device, pick_dtype
from whyrl.trainer.models.loading import ModelSource
from whyrl.trainer.models.weights_hash import weights_hash
from whyrl.trainer.setup import RunSetup

MODEL_ROLES = ("model", "teacher", "verifier", "reward_model")
LIBRARIES = ("whyrl", "torch", "transformers", "tokenizers", "peft", "math-verify")


def build_manifest(setup: RunSetup) -> dict[str, Any]:
    recipe, device = setup.recipe, pick_device(setup.recipe.model.device)
    return {
        "framework": "whyrl",
        "id": uuid.uuid4().hex[:12],
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "seed": recipe.seed,
        **{role: {"name": getattr(recipe, role).name, "revision": each.commit} for role, each in setup.sources.items()},
        "algorithm": recipe.algorithm.model_dump(),
        "stop_ids": sorted(setup.chat.stop_ids),
        "eval_items": count_items(setup),
        **({"source_eval_items": sizes} if (sizes := count_items_by_source(setup)) else {}),
        **({} if setup.task_list is None else {"listed_tasks": len(setup.task_list)}),
        **({"sources": describe_sources(setup)} if setup.mixture else {}),
        "target_set": recipe.target_set,
        "promote": recipe.promote.model_dump(),  # No later edit of the recipe reaches this copy.
        "hashes": input_hashes(setup) | reward_hashes(setup),
        "versions": versions(recipe),
        "hardware": {
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            "precision": str(pick_dtype(recipe.model.precision, device)).removeprefix("torch."),
            "ranks": dist.get_world_size() if dist.is_initialized() else 1,
            "threads": torch.get_num_threads(),
        },
    }


def describe_sources(setup: RunSetup) -> dict[str, dict[str, float]]:
    weights = setup.weights
    total = sum(weights.values())
    return {name: {"rows": source.size, "share": weights[name] / total} for name, source in setup.mixture.items()}


def versions(recipe: Recipe) -> dict[str, str]:
    used = {
        "bitsandbytes": recipe.learner.quantization != "none" or recipe.learner.optimizer != "adamw",
        "torchao": recipe.learner.fp8 or recipe.sampler.quantization != "none",
        GYM: GYM in recipe.graders or any(map(is_gym, recipe.data_paths)),
    }
    libraries = [*LIBRARIES, *(name for name in used if used[name])]
    return {"python": platform.python_version()} | {name: version(name) for name in libraries}


def input_hashes(setup: RunSetup, without_model: bool = False) -> dict[str, str]:
    """Hash what must not change between a run's start and its resumption. No hash depends on where a file lies."""
    sources = {role: source for role, source in setup.sources.items() if not (without_model and role == "model")}
    return {
        **{role: weights_tail_hash(source) for role, source in sources.items()},
        **{f"{role}:weights": weights_hash(source) for role, source in sources.items()},
        "tokenizer": digest(sorted(setup.chat.tokenizer.get_vocab().items())),
        "template": template_hash(setup),
        "train": data_hash(setup.problems),
        "sft": digest([(example.problem.prompt, example.completion) for example in setup.examples]),
        **{f"eval/{name}": data_hash(problems) for name, problems in setup.eval_sets.items()},
        "train:columns": columns_hash(setup.problems),
        **({"train:sources": digest([each.source for each in setup.problems])} if setup.mixture else {}),
        "sft:tokens": digest([[(part.ids, part.mask) for part in example.segments] for example in setup.examples]),
        **{f"eval/{name}:columns": columns_hash(problems) for name, problems in setup.eval_sets.items()},
    }


def data_hash(problems: list[Problem]) -> str:
    return digest([(problem.id, problem.prompt, problem.answer) for problem in problems])


def columns_hash(problems: list[Problem]) -> str:
    """Hash the columns that reward functions and environments receive. `data_hash` covers the prompt's."""
    return digest([json.dumps(problem.other_columns, sort_keys=True, default=plain_value) for problem in problems])


def plain_value(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def template_hash(setup: RunSetup) -> str:
    return digest([setup.chat.template, sorted(setup.chat.options.items())])


def reward_hashes(setup: RunSetup) -> dict[str, str]:
    return {"reward": reward_hash(setup), "reward:imports": digest(list(setup.imports.values()))}


def reward_hash(setup: RunSetup) -> str:
    return digest(
        [*setup.graders.values(), setup.env_factory.identity, *(s.env_factory.identity for s in setup.mixture.values())]
    )


def weights_tail_hash(source: ModelSource) -> str:
    """Hash the last megabyte of each local file of weights, which is all that the oldest manifests hold."""
    ends = []
    for folder in (source.name, *source.adapters):
        for file in sorted(Path(folder).glob("[!.]*.safetensors")):
            with file.open("rb") as weights:
                weights.seek(max(0, file.stat().st_size - 2**20))
                ends.append(hashlib.sha256(weights.read()).hexdigest())
    return digest(ends)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
