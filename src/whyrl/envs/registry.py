"""The registry turns `task.env` into the factory of its environments."""

from collections.abc import Callable
from functools import partial

from whyrl.envs.environment import EnvFactory, Environment
from whyrl.envs.function_agent import FunctionAgent, takes_endpoint
from whyrl.envs.search.environment import search_factory
from whyrl.envs.search.passages import LoadEncoder
from whyrl.envs.swe.factory import swe_factory
from whyrl.envs.trl import DescribeTool, TrlFactory, is_trl_factory, read_rows
from whyrl.errors import InputError, require
from whyrl.files.user_code import fingerprint, load_object
from whyrl.recipe.schema import Recipe
from whyrl.recipe.sections import VERIFIERS

BUILT_IN: dict[str, Callable[[Recipe, LoadEncoder | None], EnvFactory]] = {
    "math": lambda recipe, _: EnvFactory(Environment),
    "search": search_factory,
    "swe": lambda recipe, _: swe_factory(recipe),
}


def load_env_factory(
    recipe: Recipe, load_encoder: LoadEncoder | None = None, describe_tool: DescribeTool | None = None
) -> EnvFactory:
    """Return the factory. The two functions are passed in, as this package may not import PyTorch or transformers."""
    name = recipe.task.env
    if name in BUILT_IN:
        return BUILT_IN[name](recipe, load_encoder)
    if name.startswith(VERIFIERS):
        require("verifiers", "verifiers")
        from whyrl.envs.verifiers.factory import verifiers_factory

        return verifiers_factory(recipe)
    short_name, value = load_object(name, "task.env")
    if isinstance(value, type) and issubclass(value, Environment):
        return EnvFactory(value, fingerprint(name))
    if takes_endpoint(value):
        return EnvFactory(FunctionAgent(short_name, value, recipe.reward.correctness == "env"), fingerprint(name))
    if is_trl_factory(value):
        # Sources with other rewards may share the factory.
        is_read = bool(recipe.sources) or any(":" in spec for spec in recipe.graders)
        factory = TrlFactory(short_name, value, describe_tool, is_read)
        return EnvFactory(factory, fingerprint(name), partial(read_rows, recipe.task))
    raise InputError(
        f"task.env: `{name}` is not a subclass of `whyrl.envs.Environment`, a class with TRL's `reset`, or a function "
        "that takes an `openai` client as `client`, or else `base_url` and `api_key`."
    )
