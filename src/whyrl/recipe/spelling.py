"""Keys and values as people type them: `Group-Size`, `"GRPO"`, `"1e-5"`. What is unclear is left to be refused."""

import re
import shlex
import tomllib
from collections.abc import Iterable, Mapping
from typing import Any, Literal, get_args, get_origin

from whyrl.recipe.schema import DEFAULTS, ENVIRONMENTS, GRADERS, Recipe

TYPES = {
    f"{name}.{key}": field.annotation
    for name, table in Recipe.model_fields.items()
    for key, field in getattr(table.annotation, "model_fields", {}).items()
}
NAMES = {"task.env": ENVIRONMENTS, "reward.correctness": GRADERS, "eval.grader": GRADERS}  # or `file.py:name`


def normalize_keys(tables: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """A recipe's tables; or with `prefix`, the keys of one."""
    meant: dict[str, Any] = {}
    for typed, value in tables.items():
        name = known_key(prefix + typed).removeprefix(prefix)
        if name != typed and (name in tables or name in meant):
            name = typed  # given twice: the schema refuses this spelling
        is_table = not prefix and isinstance(value, dict)
        meant[name] = normalize_keys(value, f"{name}.") if is_table else value_for(prefix + name, value)
    return meant


def known_key(typed: str) -> str:
    """Past a table and its key come the user's own names, such as an eval set's. Those stay as they are."""
    parts = typed.split(".", maxsplit=2)
    key = ".".join(parts[:2]).lower().replace("-", "_")
    return ".".join([key, *parts[2:]]) if key in DEFAULTS or key in Recipe.model_fields else typed


def value_for(key: str, value: Any) -> Any:
    default = DEFAULTS.get(key)
    if isinstance(default, list):
        items = as_list(key, value) if isinstance(value, str) else value
        return [choice(item, choices_of(key)) for item in items] if isinstance(items, list) else items
    if isinstance(default, int | float) and isinstance(value, str):
        return toml_value(value)
    return choice(value, choices_of(key))


def toml_value(text: str) -> Any:
    """The text itself if it is no TOML value: a shell has usually taken the quotes."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        return {"true": True, "false": False}.get(text.lower(), text)


def as_list(key: str, text: str) -> list[str] | str:
    if key == "verifier.criteria" and not text.startswith("["):
        return [text]  # a sentence, commas and all
    if key == "vllm.args" and not text.startswith("["):
        try:
            return shlex.split(text)
        except ValueError:
            return text
    return [item.strip(" '\"") for item in text.strip("[]").split(",") if item.strip()]


def choices_of(key: str) -> Iterable[str]:
    kind = TYPES.get(key)
    kind = get_args(kind)[0] if get_origin(kind) is list else kind
    return get_args(kind) if get_origin(kind) is Literal else NAMES.get(key, ())


def choice(value: Any, choices: Iterable[str]) -> Any:
    """`Dr. GRPO` is `dr-grpo`."""
    return next((each for each in choices if isinstance(value, str) and letters(each) == letters(value)), value)


def letters(text: str) -> str:
    return re.sub(r"[\W_]", "", text.lower())
