"""Make a recipe's paths absolute, so that the run's copy of it works from anywhere."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from whyrl.files.arrow import is_saved_dataset
from whyrl.files.tables import SUFFIXES
from whyrl.recipe.markers import PathKind
from whyrl.recipe.schema import VERIFIERS, keys_marked

DATA_SUFFIXES = {*SUFFIXES, ".txt", ".gz"}
PATH_KEYS = {key: kind for kind in PathKind for key in keys_marked(kind)}


def resolve_paths(tables: dict[str, Any], base: Path) -> None:
    """Make the paths in `tables` absolute, in place. A relative path starts from `base`."""
    for dotted, kind in PATH_KEYS.items():
        table, key = dotted.split(".")
        if isinstance(values := tables.get(table), dict) and values.get(key):  # the schema reports other types
            values[key] = map_strings(partial(_resolve_path, kind=kind, base=base), values[key])


def map_strings(function: Callable[[str], str], value: Any) -> Any:
    """Apply `function` to a setting that is a string, or to each string in one that is a list or a table."""
    if isinstance(value, dict):
        return {name: function(item) if isinstance(item, str) else item for name, item in value.items()}
    if isinstance(value, list):
        return [function(item) if isinstance(item, str) else item for item in value]
    return function(value) if isinstance(value, str) else value


def strings_in(value: Any) -> list[str]:
    """Return the strings in a setting, which is one value, a list or a table."""
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, str)]


def _resolve_path(value: str, kind: PathKind, base: Path) -> str:
    if kind is PathKind.TEMPLATE:
        return "none" if value.lower() == "none" else _absolute(value, base)
    if kind is PathKind.FUNCTION and value.startswith(VERIFIERS) and value.endswith(".py"):
        return VERIFIERS + _absolute(value.removeprefix(VERIFIERS), base)
    if kind is PathKind.FUNCTION:
        file, _, name = value.rpartition(":")
        return f"{_absolute(file, base)}:{name}" if file.endswith(".py") else value
    return file_or_name(value, base)


def _absolute(value: str, base: Path) -> str:
    if not os.path.exists(base / value):  # noqa: PTH110 (never raises)
        value = value.replace("\\", "/")  # as written on Windows
    return os.path.normpath(base / os.path.expanduser(value))  # noqa: PTH111 (Path's raises on an unknown user)


def file_or_name(value: str, base: Path) -> str:
    """Return an absolute path if `value` exists or can only be a path. A hub id or built-in name is unchanged."""
    if value.startswith(VERIFIERS):
        return value
    is_path = value.startswith((".", "~", "/")) or "\\" in value or Path(value).suffix.lower() in DATA_SUFFIXES
    file = value.partition(":")[0]  # a split or a sheet may follow
    exists = os.path.exists(base / value) or _has_parts(base / file)  # noqa: PTH110 (never raises)
    return _absolute(value, base) if is_path or exists else value


def _has_parts(path: Path) -> bool:
    """Return whether the path is a workbook or a saved data set, whose sheet or split a colon can name."""
    return path.suffix.lower() == ".xlsx" or (os.path.isdir(path) and is_saved_dataset(path))  # noqa: PTH112
