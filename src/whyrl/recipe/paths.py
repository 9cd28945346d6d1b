"""Make a recipe's paths absolute, so that the run's copy of it works from anywhere."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from whyrl.files.arrow import is_saved_dataset
from whyrl.files.tables import SUFFIXES
from whyrl.recipe.markers import PathKind
from whyrl.recipe.schema import keys_marked
from whyrl.recipe.sections import GYM, VERIFIERS, SourceConfig

DATA_SUFFIXES = {*SUFFIXES, ".txt", ".gz"}
PATH_KEYS = {key: kind for kind in PathKind for key in keys_marked(kind)}
SOURCE_PATHS = {key: kind for kind in PathKind for key, at in SourceConfig.model_fields.items() if kind in at.metadata}


def resolve_paths(tables: dict[str, Any], base: Path) -> None:
    """Make the paths in `tables` absolute, in place. A relative path starts from `base`."""
    for dotted in PATH_KEYS:
        table, key = dotted.split(".")
        if isinstance(values := tables.get(table), dict) and values.get(key):  # the schema reports other types
            values[key] = map_paths(partial(_resolve_path, base=base), dotted, values[key])


def map_paths(function: Callable[[str, PathKind], str], key: str, value: Any) -> Any:
    """Apply `function` to each path in the setting `key`, with its kind. A source has paths of several kinds."""

    def apply(kind: PathKind | None, item: Any) -> Any:
        return function(item, kind) if kind and item and isinstance(item, str) else item

    if isinstance(value, dict):
        return {name: apply(PATH_KEYS[key], item) for name, item in value.items()}
    if not isinstance(value, list):
        return apply(PATH_KEYS[key], value)
    return [
        {name: apply(SOURCE_PATHS.get(name), each) for name, each in item.items()}
        if isinstance(item, dict)
        else apply(PATH_KEYS[key], item)
        for item in value
    ]


def paths_in(settings: Mapping[str, Any]) -> list[tuple[str, str, PathKind]]:
    """Return each value in `settings` that may be a path, between its dotted key and its kind."""
    found: list[tuple[str, str, PathKind]] = []

    def collect(key: str, value: str, kind: PathKind) -> str:
        found.append((key, value, kind))
        return value

    for key in PATH_KEYS:
        map_paths(partial(collect, key), key, settings.get(key))
    return found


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
    if value.startswith((VERIFIERS, f"{GYM}:")):  # A setting may end like a file's name.
        return value
    is_path = value.startswith((".", "~", "/")) or "\\" in value or Path(value).suffix.lower() in DATA_SUFFIXES
    file = value.partition(":")[0]  # a split or a sheet may follow
    exists = os.path.exists(base / value) or _has_parts(base / file)  # noqa: PTH110 (never raises)
    return _absolute(value, base) if is_path or exists else value


def _has_parts(path: Path) -> bool:
    """Return whether the path is a workbook or a saved data set, whose sheet or split a colon can name."""
    return path.suffix.lower() == ".xlsx" or (os.path.isdir(path) and is_saved_dataset(path))  # noqa: PTH112
