"""The registry turns `task.env` into the factory of its environments."""

from collections.abc import Callable

from whyrl.envs.environment import EnvFactory, Environment
from whyrl.envs.search.environment import search_factory
from whyrl.envs.search.passages import LoadEncoder
from whyrl.envs.swe.factory import swe_factory
from whyrl.errors import InputError
from whyrl.files.user_code import fingerprint, load_object
from whyrl.recipe.schema import Recipe

BUILT_IN: dict[str, Callable[[Recipe, LoadEncoder | None], EnvFactory]] = {
    "math": lambda recipe, _: EnvFactory(Environment),
    "search": search_factory,
    "swe": lambda recipe, _: swe_factory(recipe),
}


def load_env_factory(recipe: Recipe, load_encoder: LoadEncoder | None = None) -> EnvFactory:
    """Return the factory. `load_encoder` is passed in because it needs PyTorch, which this package may not import."""
    name = recipe.task.env
    if name in BUILT_IN:
        return BUILT_IN[name](recipe, load_encoder)
    _, environment = load_object(name, "task.env")
    if not (isinstance(environment, type) and issubclass(environment, Environment)):
        raise InputError(f"task.env: `{name}` is not a subclass of `whyrl.envs.Environment`. Derive it from that.")
    return EnvFactory(environment, fingerprint(name))
