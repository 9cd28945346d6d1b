import functools
import json

import pytest

from whyrl.recipe.load import load_recipe

# Layers, width, the MLP's width, heads and key heads, as the launch scripts of THUDM/slime give them.
QWEN3 = {
    "4B": (36, 2560, 9728, 32, 8),
    "14B": (40, 5120, 17408, 40, 8),
    "32B": (64, 5120, 25600, 64, 8),
    "30B-A3B": (48, 2048, 6144, 32, 4),
}
SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
EXPERTS = {"model_type": "qwen3_moe", "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    """`qwen("14B")` is a folder that holds that model's config.json, and nothing else."""

    @functools.cache
    def folder(size):
        config = {"model_type": "qwen3", "head_dim": 128, "vocab_size": 151936, "max_position_embeddings": 40960}
        config |= dict(zip(SIZES, QWEN3[size], strict=True)) | {"tie_word_embeddings": size == "4B"}
        path = tmp_path_factory.mktemp(size)
        (path / "config.json").write_text(json.dumps(config | (EXPERTS if "A" in size else {})))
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
