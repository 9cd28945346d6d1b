"""Make a recipe's paths absolute, so that the run's copy of it works from anywhere."""

import os
from pathlib import Path
from typing import Any

from whyrl.files.saved_dataset import is_saved_dataset
from whyrl.files.tables import SUFFIXES
from whyrl.recipe.schema import FeatureSection, Recipe

DATA_SUFFIXES = {*SUFFIXES, ".txt", ".gz"}


def resolve_paths(tables: dict[str, Any], base: Path) -> None:
    for dotted, resolve in PATHS.items():
        table, key = dotted.split(".")
        values = tables.get(table)
        if not isinstance(values, dict):
            continue  # the schema reports it
        match values.get(key):
            case str(value) if value:
                values[key] = resolve(value, base)
            case list(items):
                values[key] = [resolve(item, base) if isinstance(item, str) else item for item in items]
            case dict(named):
                values[key] = {k: resolve(item, base) if isinstance(item, str) else item for k, item in named.items()}


def paths_of(table: object) -> tuple[str, ...]:
    return table.paths if isinstance(table, FeatureSection) else ()


def absolute(value: str, base: Path) -> str:
    if not os.path.exists(base / value):  # noqa: PTH110 (never raises)
        value = value.replace("\\", "/")  # as written on Windows
    return os.path.normpath(base / os.path.expanduser(value))  # noqa: PTH111 (Path's raises on an unknown user)


def file_or_name(value: str, base: Path) -> str:
    """A path if it exists or can only be one; otherwise a hub id or a built-in name."""
    is_path = value.startswith((".", "~", "/")) or "\\" in value or Path(value).suffix.lower() in DATA_SUFFIXES
    file = value.partition(":")[0]  # a split or a sheet may follow
    is_here = os.path.exists(base / value) or has_parts(base / file)  # noqa: PTH110 (never raises)
    return absolute(value, base) if is_path or is_here else value


def has_parts(path: Path) -> bool:
    """Return whether the path is a workbook or a saved data set, whose sheet or split a colon can name."""
    return path.suffix.lower() == ".xlsx" or (os.path.isdir(path) and is_saved_dataset(path))  # noqa: PTH112


def template(value: str, base: Path) -> str:
    return "none" if value.lower() == "none" else absolute(value, base)


def function(value: str, base: Path) -> str:
    file, _, name = value.rpartition(":")
    return f"{absolute(file, base)}:{name}" if file.endswith(".py") else value


# The keys that may hold a path, each with the function that makes it absolute.
PATHS = {
    "model.chat_template": template,
    **dict.fromkeys(("task.env", "reward.correctness", "reward.auxiliary", "eval.grader"), function),
    **dict.fromkeys(("model.name", "task.train", "task.eval", "warm_start.data"), file_or_name),
    **{f"{name}.{key}": file_or_name for name, field in Recipe.model_fields.items() for key in paths_of(field.default)},
}
