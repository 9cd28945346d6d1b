"""Loose spellings such as `Group-Size`, `"GRPO"` and `"1e-5"` are normalised. Validation refuses the unclear ones."""

import re
import shlex
import tomllib
from collections.abc import Iterable, Mapping
from typing import Any, Literal, get_args, get_origin

from whyrl.recipe.markers import BuiltinNames
from whyrl.recipe.schema import DEFAULTS, FIELDS, MARKERS, Recipe


def normalize_keys(tables: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return a recipe's tables, or with `prefix` one table, with keys and values in the schema's spelling."""
    normalized: dict[str, Any] = {}
    for typed, value in tables.items():
        name = normalize_key(prefix + typed).removeprefix(prefix)
        if name != typed and (name in tables or name in normalized):
            name = typed  # given twice: the schema refuses this spelling
        is_table = not prefix and isinstance(value, dict)
        normalized[name] = normalize_keys(value, f"{name}.") if is_table else normalize_value(prefix + name, value)
    return normalized


def normalize_key(typed: str) -> str:
    """Return a dotted key in the schema's spelling. A third part is the user's own name, and stays as it is."""
    parts = typed.split(".", maxsplit=2)
    key = ".".join(parts[:2]).lower().replace("-", "_")
    return ".".join([key, *parts[2:]]) if key in DEFAULTS or key in Recipe.model_fields else typed


def normalize_value(key: str, value: Any) -> Any:
    default = DEFAULTS.get(key)
    if isinstance(default, list):
        items = _split_list(key, value) if isinstance(value, str) else value
        return [_match_choice(key, item) for item in items] if isinstance(items, list) else items
    if isinstance(default, int | float) and isinstance(value, str):
        return parse_toml_value(value)
    return _match_choice(key, value)


def parse_toml_value(text: str) -> Any:
    """Parse a TOML value, or return the text itself if it is none: a shell has usually removed the quotes."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        return {"true": True, "false": False}.get(text.lower(), text)


def _split_list(key: str, text: str) -> list[str] | str:
    if key == "verifier.criteria" and not text.startswith("["):
        return [text]  # a sentence, commas and all
    if key == "rollout.stop":  # Brackets may be a list without its quotes, or part of the string. Validation asks.
        return text if text.startswith("[") else [text]
    if key == "vllm.args" and not text.startswith("["):
        try:
            return shlex.split(text)
        except ValueError:
            return text
    return [item.strip(" '\"") for item in text.strip("[]").split(",") if item.strip()]


def _choices(key: str) -> Iterable[str]:
    """Return the names that a key, or each item of its list, can take."""
    if key not in FIELDS:
        return ()
    kind = FIELDS[key].annotation
    kind = get_args(kind)[0] if get_origin(kind) is list else kind
    builtin = (marker.names for marker in MARKERS[key] if isinstance(marker, BuiltinNames))
    return get_args(kind) if get_origin(kind) is Literal else next(builtin, ())


def _match_choice(key: str, value: Any) -> Any:
    """Return the choice that `value` spells, as `Dr. GRPO` spells `dr-grpo`, or else `value` itself."""
    return next((each for each in _choices(key) if isinstance(value, str) and _letters(each) == _letters(value)), value)


def _letters(text: str) -> str:
    return re.sub(r"[\W_]", "", text.lower())
