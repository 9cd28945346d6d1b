"""Short fingerprints, for telling whether two things were measured alike."""

import hashlib
import json
from pathlib import Path
from typing import Any

from whyrl.envs.problems import Problem


def data_hash(problems: list[Problem]) -> str:
    return digest([(problem.id, problem.prompt, problem.answer) for problem in problems])


def grader_name(function: str) -> str:
    """A user's function goes by its name and its file's content, not by where the file lies."""
    file, _, name = function.rpartition(":")
    return f"{name}@{digest(Path(file).read_bytes().hex())}" if file.endswith(".py") else function


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
