"""What a run was made of: enough to tell why two runs differ."""

import hashlib
import json
import platform
import uuid
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from whyrl.envs.problems import Problem
from whyrl.models.hardware import pick_device, pick_dtype
from whyrl.runs.folder import FORMAT_VERSION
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
        "hashes": input_hashes(setup) | {"reward": digest(list(map(grader_name, reward_functions(setup))))},
        "versions": {"python": platform.python_version()} | {name: version(name) for name in LIBRARIES},
        "hardware": {
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            "precision": str(pick_dtype(recipe.model.precision, device)).removeprefix("torch."),
            "threads": torch.get_num_threads(),
        },
    }


def input_hashes(setup: Setup) -> dict[str, str]:
    """Of what must not change between a run's start and its resumption."""
    return {
        "tokenizer": digest(sorted(setup.chat.tokenizer.get_vocab().items())),
        "template": template_hash(setup),
        "train": data_hash(setup.problems),
        "sft": digest([[segment.ids for segment in example.segments] for example in setup.examples]),
        **{f"eval/{name}": data_hash(problems) for name, problems in setup.eval_sets.items()},
    }


def template_hash(setup: Setup) -> str:
    return digest(setup.chat.template)


def data_hash(problems: list[Problem]) -> str:
    return digest([(problem.id, problem.prompt, problem.answer) for problem in problems])


def reward_functions(setup: Setup) -> list[str]:
    return [setup.recipe.reward.correctness, *setup.recipe.reward.auxiliary]


def grader_name(function: str) -> str:
    """A user's function goes by its name and its file's content, not by where the file lies."""
    file, _, name = function.rpartition(":")
    return f"{name}@{digest(Path(file).read_bytes().hex())}" if file.endswith(".py") else function


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
