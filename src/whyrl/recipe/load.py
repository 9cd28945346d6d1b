"""A recipe is loaded in one pass: read the file and the overrides, merge them, and validate the result."""

import logging
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ValidationError

from whyrl.errors import InputError, did_you_mean
from whyrl.files.text import read_text
from whyrl.recipe.foreign import refuse_foreign
from whyrl.recipe.messages import control_character_errors, explain_syntax_error, explain_validation_error
from whyrl.recipe.paths import resolve_paths
from whyrl.recipe.presets import implied_defaults, non_default_values
from whyrl.recipe.schema import DEFAULTS, Recipe
from whyrl.recipe.sections import AlgorithmConfig
from whyrl.recipe.spelling import normalize_key, normalize_keys, normalize_value, parse_toml_value
from whyrl.recipe.validate import unused_keys, validation_errors

BUILTIN = Path(__file__).parent / "builtin"
MAX_BYTES = 100_000
OTHER_TYPES = {"eval.grader": (str, dict), "task.train": (str, list)}  # These keys default to text.

Tables = dict[str, Any]  # a recipe as TOML gives it, with a dict for each section


def load_recipe(source: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    """Read a recipe file or a built-in recipe, merge the `--set` overrides into it, and validate the result."""
    path = find_recipe(source)
    tables, changes = normalize_keys(read_toml(path)), nest(dict(map(parse_override, overrides)))
    resolve_paths(tables, path.parent)
    resolve_paths(changes, Path.cwd())
    merged, dropped = merge_changes(tables, changes, str(source))
    recipe = build_recipe(merged, str(source))
    warn_of_dropped(dropped)
    return recipe


def merge_changes(tables: Tables, changes: Tables, source: str) -> tuple[Tables, dict[str, str]]:
    """Return `tables` with `changes` merged in, and the keys that were dropped, each with the reason.

    A key is dropped if the changes leave it unused. One that was unused already, or that is itself among the changes,
    stays, so that validation refuses it.
    """
    try:
        before = fill_defaults(tables, source)
    except InputError:  # the changes may complete it
        return merge(tables, changes), {}
    if tables.get("algorithm", {}).keys() == AlgorithmConfig.model_fields.keys():
        # A run's stored recipe spells out every value, which would override the preset of a new `algorithm.name`.
        tables = nest(non_default_values(before))
    # Either key sets the run's length, so the one that is given replaces the other.
    for given, other in (("train.steps", "train.epochs"), ("train.epochs", "train.steps")):
        if flatten(changes).get(given) and other in flatten(tables):
            tables = nest({key: value for key, value in flatten(tables).items() if key != other})
    kept, dropped = flatten(changes).keys() | unused_keys(before).keys(), dict[str, str]()
    while True:  # dropping one key can leave others unused
        merged = merge(tables, changes)
        unused = {key: why for key, why in unused_keys(fill_defaults(merged, source)).items() if key not in kept}
        if not unused:
            return merged, dropped
        dropped |= unused
        tables = nest({key: value for key, value in flatten(tables).items() if key not in unused})


def build_recipe(tables: Mapping[str, Any], source: str) -> Recipe:
    """Validate each value of `tables`, then how they go together. `source` names the recipe in errors."""
    recipe = fill_defaults(tables, source)
    if errors := list(control_character_errors(recipe.flat())) or validation_errors(recipe):
        raise _recipe_error(source, errors)
    return recipe


def fill_defaults(tables: Mapping[str, Any], source: str) -> Recipe:
    """Validate each value of `tables` on its own, and fill in the defaults, including the algorithm's preset."""
    try:
        given = Recipe.model_validate(tables)
    except ValidationError as error:
        raise _recipe_error(source, explain_validation_error(error)) from None
    given.task.eval = given.task.eval or {}
    return Recipe.model_validate(nest(implied_defaults(given) | flatten(given.model_dump(exclude_unset=True))))


def revise_recipe(tables: Tables, changes: Tables, source: str) -> tuple[Recipe, dict[str, str]]:
    """Merge and validate tables that are already read. Return the recipe, and the keys that were dropped."""
    merged, dropped = merge_changes(tables, changes, source)
    return build_recipe(merged, source), dropped


def warn_of_dropped(dropped: Mapping[str, str]) -> None:
    for why in dict.fromkeys(dropped.values()):
        keys = ", ".join(f"`{key}`" for key in dropped if dropped[key] == why)
        logging.getLogger("whyrl").warning("Warning: ignoring the recipe's %s: %s.", keys, why)


def with_changes(recipe: Recipe, changes: Mapping[str, Any]) -> Recipe:
    """Return a copy with these dotted keys changed. It changes nothing else, and does not look for conflicts."""
    return Recipe.model_validate(merge(recipe.model_dump(), nest(changes)))


def dump_recipe(recipe: Recipe) -> str:
    header = "# Every value is resolved. To try another algorithm, use --set algorithm.name=..., not an edit here.\n"
    return header + tomli_w.dumps(recipe.model_dump())


def _recipe_error(source: str, errors: list[str]) -> InputError:
    separator = " " if len(errors) == 1 else "\n  "
    return InputError(separator.join([f"{source}:", *errors]))


def builtin_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(BUILTIN.glob("*.toml"))}


def find_recipe(source: str | Path) -> Path:
    """Return the file that `source` names: itself, a built-in recipe, or a run folder's recipe.toml."""
    path, builtin = Path(source).expanduser(), builtin_recipes()
    if path.is_file():
        return path.absolute()
    if str(source) in builtin:
        return builtin[str(source)]
    if (path / "recipe.toml").is_file():
        return (path / "recipe.toml").absolute()
    raise InputError(
        f"{source}: no such recipe file, and no such built-in recipe ({', '.join(builtin)})."
        + did_you_mean(str(source), builtin)
    )


def read_toml(path: Path) -> Tables:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path}: a recipe is at most {MAX_BYTES:,} bytes. Is this the data file?")
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except ValueError as error:
        refuse_foreign(path, text)
        raise InputError(f"{path}: not valid TOML: {explain_syntax_error(error, text)}") from None
    except RecursionError:
        raise InputError(f"{path}: values are nested too deeply. A recipe has tables of plain values.") from None


def parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not key or not equals:
        raise InputError(f"--set {override}: write KEY=VALUE, as in --set train.lr=1e-6")
    key, value = normalize_key(key), parse_toml_value(text)
    if isinstance(DEFAULTS.get(key), str) and not isinstance(value, OTHER_TYPES.get(key, str)):
        value = text  # a revision such as 1234 is still text
    return key, normalize_value(key, value)


def nest(flat: Mapping[str, Any]) -> Tables:
    """Turn dotted keys into nested tables."""
    tables: Tables = {}
    for key, value in flat.items():
        for name in reversed(key.split(".", maxsplit=2)):
            value = {name: value}
        tables = merge(tables, value)
    return tables


def flatten(tables: Mapping[str, Any]) -> dict[str, Any]:
    """Turn nested tables into dotted keys, as `Recipe.flat` does."""
    flat = {name: value for name, value in tables.items() if not isinstance(value, dict)}
    return flat | {f"{name}.{key}": tables[name][key] for name in tables if name not in flat for key in tables[name]}


def merge(tables: Tables, changes: Tables) -> Tables:
    """Return `tables` with `changes` laid over them, table by table. An empty table replaces the old one."""
    merged = dict(tables)
    for key, value in changes.items():
        old = merged.get(key)
        if key == "eval" and isinstance(old, str) and isinstance(value, dict) and value:
            old = {"heldout": old}  # a second eval set joins the single one
        if key == "grader" and isinstance(old, str) and isinstance(value, dict) and old:
            old = {"default": old}  # the other sets keep their grader
        merged[key] = merge(old, value) if isinstance(old, dict) and isinstance(value, dict) and value else value
    return merged
