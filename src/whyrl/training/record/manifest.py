"""What a run was made of: enough to tell why two runs differ."""

import platform
import uuid
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from whyrl.models.hardware import pick_device, pick_dtype
from whyrl.recipe.schema import Recipe
from whyrl.runs.folder import FORMAT_VERSION
from whyrl.training.record.hashes import data_hash, digest
from whyrl.training.setup import Setup

LIBRARIES = ("whyrl", "torch", "transformers", "tokenizers", "peft", "math-verify")


def describe(setup: Setup) -> dict[str, Any]:
    recipe, device = setup.recipe, pick_device(setup.recipe.model.device)
    return {
        "format_version": FORMAT_VERSION,
        "framework": "whyrl",
        "id": uuid.uuid4().hex[:12],
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "seed": recipe.seed,
        "model": {"name": recipe.model.name, "revision": getattr(setup.source.config, "_commit_hash", None)},
        "algorithm": recipe.algorithm.model_dump(),
        "stop_ids": sorted(setup.chat.stop_ids),
        "eval_items": {name: len(problems) for name, problems in setup.eval_sets.items()},
        "target_set": recipe.target_set,
        "promote": recipe.promote.model_dump(),  # here, where no later edit of the recipe reaches
        "hashes": input_hashes(setup) | {"reward": reward_hash(setup)},
        "versions": {"python": platform.python_version()} | {name: version(name) for name in libraries(recipe)},
        "hardware": {
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            "precision": str(pick_dtype(recipe.model.precision, device)).removeprefix("torch."),
            "ranks": dist.get_world_size() if dist.is_initialized() else 1,
            "threads": torch.get_num_threads(),
        },
    }


def libraries(recipe: Recipe) -> list[str]:
    used = {
        "bitsandbytes": recipe.learner.quantization != "none" or recipe.learner.optimizer != "adamw",
        "torchao": recipe.learner.fp8 or recipe.sampler.quantization != "none",
    }
    return [*LIBRARIES, *(name for name in used if used[name])]


def input_hashes(setup: Setup) -> dict[str, str]:
    """Of what must not change between a run's start and its resumption."""
    return {
        "tokenizer": digest(sorted(setup.chat.tokenizer.get_vocab().items())),
        "template": template_hash(setup),
        **({"model": base_hash(setup)} if setup.recipe.model.lora_rank else {}),
        "train": data_hash(setup.problems),
        "sft": digest([[segment.ids for segment in example.segments] for example in setup.examples]),
        **{f"eval/{name}": data_hash(problems) for name, problems in setup.eval_sets.items()},
    }


def template_hash(setup: Setup) -> str:
    return digest([setup.chat.template, sorted(setup.chat.options.items())])


def reward_hash(setup: Setup) -> str:
    return digest([*setup.graders.values(), setup.gym.identity])


def base_hash(setup: Setup) -> str:
    """Of the frozen weights under an adapter: a hub model's commit, or the last bytes of a folder's files."""
    ends = []
    for file in sorted(Path(setup.source.name).glob("*.safetensors")):
        with file.open("rb") as weights:
            weights.seek(max(0, file.stat().st_size - 2**20))
            ends.append(weights.read().hex())
    return digest(ends or getattr(setup.source.config, "_commit_hash", None))
