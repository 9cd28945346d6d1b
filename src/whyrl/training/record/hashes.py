"""Short fingerprints, for telling whether two things are alike.

Stored runs are checked against these, so what goes into one must never change. Add another under a new name instead.
"""

import hashlib
import json
from pathlib import Path
from typing import Any

from whyrl.envs.problems import Problem
from whyrl.models.loading import ModelSource
from whyrl.training.setup import Setup


def input_hashes(setup: Setup) -> dict[str, str]:
    """Of what must not change between a run's start and its resumption. None depends on where a file lies."""
    return {
        **{role: weights_hash(source) for role, source in setup.sources.items()},
        "tokenizer": digest(sorted(setup.chat.tokenizer.get_vocab().items())),
        "template": template_hash(setup),
        "train": data_hash(setup.problems),
        "sft": digest([(example.problem.prompt, example.completion) for example in setup.examples]),
        **{f"eval/{name}": data_hash(problems) for name, problems in setup.eval_sets.items()},
    }


def data_hash(problems: list[Problem]) -> str:
    return digest([(problem.id, problem.prompt, problem.answer) for problem in problems])


def template_hash(setup: Setup) -> str:
    return digest([setup.chat.template, sorted(setup.chat.options.items())])


def reward_hash(setup: Setup) -> str:
    return digest([*setup.graders.values(), setup.gym.identity])


def weights_hash(source: ModelSource) -> str:
    """Of the last megabyte of each local file of weights. A hub model has none, and goes by its commit."""
    ends = []
    for folder in (source.name, *source.adapters):
        for file in sorted(Path(folder).glob("[!.]*.safetensors")):
            with file.open("rb") as weights:
                weights.seek(max(0, file.stat().st_size - 2**20))
                ends.append(hashlib.sha256(weights.read()).hexdigest())
    return digest(ends)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
