"""Short fingerprints, for telling whether two things were measured alike."""

import hashlib
import json
from typing import Any

from whyrl.envs.problems import Problem


def data_hash(problems: list[Problem]) -> str:
    return digest([(problem.id, problem.prompt, problem.answer) for problem in problems])


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
