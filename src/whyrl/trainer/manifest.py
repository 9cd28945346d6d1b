"""The manifest records what a run was made of, in enough detail to tell why two runs differ."""

import platform
import uuid
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

import torch
import torch.distributed as dist

from whyrl.recipe.schema import Recipe
from whyrl.trainer.eval_items import count_items
from whyrl.trainer.hashes import input_hashes, reward_hashes
from whyrl.trainer.models.hardware import pick_device, pick_dtype
from whyrl.trainer.setup import RunSetup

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


def versions(recipe: Recipe) -> dict[str, str]:
    used = {
        "bitsandbytes": recipe.learner.quantization != "none" or recipe.learner.optimizer != "adamw",
        "torchao": recipe.learner.fp8 or recipe.sampler.quantization != "none",
    }
    libraries = [*LIBRARIES, *(name for name in used if used[name])]
    return {"python": platform.python_version()} | {name: version(name) for name in libraries}
