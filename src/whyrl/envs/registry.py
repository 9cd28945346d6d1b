"""From `task.env` to its gym."""

import importlib
from collections.abc import Callable
from typing import Any

from whyrl.envs.environment import EnvFactory, Environment
from whyrl.errors import InputError
from whyrl.files.user_code import fingerprint, load_object
from whyrl.recipe.schema import Recipe


def load_env_factory(recipe: Recipe, load_encoder: Callable[[str, str], Any] | None = None) -> EnvFactory:
    """`load_encoder` is for dense retrieval, which needs PyTorch, as nothing else here does."""
    name = recipe.task.env
    if name == "math":
        return EnvFactory(Environment)
    if name == "search":
        return importlib.import_module("whyrl.envs.search").load_env_factory(recipe, load_encoder)
    if ":" not in name:
        return importlib.import_module(f"whyrl.envs.{name}").load_env_factory(recipe)
    _, environment = load_object(name, "task.env")
    if not (isinstance(environment, type) and issubclass(environment, Environment)):
        raise InputError(f"task.env: `{name}` is not a subclass of `whyrl.envs.Environment`. Derive it from that.")
    return EnvFactory(environment, fingerprint(name))
