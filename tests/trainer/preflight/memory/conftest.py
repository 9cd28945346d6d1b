import functools
import json

import pytest
from qwen3_configs import qwen3_config

from whyrl.recipe.load import load_recipe


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    """`qwen("14B")` is a folder that holds that model's config.json, and nothing else."""

    @functools.cache
    def folder(size):
        path = tmp_path_factory.mktemp(size)
        (path / "config.json").write_text(json.dumps(qwen3_config(size)))
        return path

    return folder


@pytest.fixture(scope="session")
def offline(qwen):
    """Return a loader of built-in recipes that uses those folders for the hub's models, and also gives their dims."""
    from whyrl.trainer.preflight.memory.model_dims import read_recipe_dims

    cache = {}

    def load(name, *overrides):
        named = load_recipe(name, overrides)
        tables = {"model": named.model.name, "teacher": named.teacher.name, "verifier": named.verifier.name}
        local = [f"{table}.name={qwen(id.removeprefix('Qwen/Qwen3-'))}" for table, id in tables.items() if id]
        recipe = load_recipe(name, [*overrides, *local])
        key = (*local, recipe.teacher.url, recipe.verifier.url)
        cache[key] = cache.get(key) or read_recipe_dims(recipe)
        return recipe, cache[key]

    return load
