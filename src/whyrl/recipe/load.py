"""From a TOML file or a built-in name, and `--set` overrides, to a checked `Recipe`."""

import logging
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ValidationError

from whyrl.errors import InputError, did_you_mean
from whyrl.files.text import read_text
from whyrl.recipe.messages import explain, explain_syntax, swallowed_backslashes
from whyrl.recipe.paths import resolve_paths
from whyrl.recipe.presets import implied, non_default_values
from whyrl.recipe.schema import DEFAULTS, AlgorithmConfig, Recipe
from whyrl.recipe.spelling import known_key, normalize_keys, toml_value, value_for
from whyrl.recipe.validate import unused_keys, validation_errors

BUILTIN = Path(__file__).parent / "builtin"
MAX_BYTES = 100_000


def builtin_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(BUILTIN.glob("*.toml"))}


def load_recipe(source: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    """Paths in the file are relative to the file; paths in `overrides` to the working directory."""
    path = find_recipe(source)
    tables, changes = normalize_keys(read_toml(path)), nest(dict(map(parse_override, overrides)))
    resolve_paths(tables, path.parent)
    resolve_paths(changes, Path.cwd())
    return revise(tables, changes, str(source))


def revise(tables: dict[str, Any], changes: dict[str, Any], source: str) -> Recipe:
    """The recipe of `tables` with `changes`. What only those leave without effect is set aside, with a warning."""
    recipe, unused = revision(tables, changes, source)
    for why in dict.fromkeys(unused.values()):
        keys = ", ".join(f"`{key}`" for key in unused if unused[key] == why)
        logging.getLogger("whyrl").warning("Warning: going without the recipe's %s: %s.", keys, why)
    return recipe


def revision(tables: dict[str, Any], changes: dict[str, Any], source: str) -> tuple[Recipe, dict[str, str]]:
    """Return what `revise` does, and the keys that were set aside, each with the reason."""
    try:
        before = resolve(tables, source)
    except InputError:  # the changes may complete it
        return build_recipe(merge(tables, changes), source), {}
    if tables.get("algorithm", {}).keys() == AlgorithmConfig.model_fields.keys():
        tables = nest(non_default_values(before))  # a run's: there a new algorithm's name, say, would change nothing
    recipe, changed, set_aside = resolve(merge(tables, changes), source), flatten(changes), dict[str, str]()
    kept = changed.keys() | unused_keys(before).keys()  # if these have no effect, they are refused below
    while unused := {key: why for key, why in unused_keys(recipe).items() if key not in kept}:
        set_aside |= unused
        tables = nest({key: value for key, value in flatten(tables).items() if key not in unused})
        recipe = resolve(merge(tables, changes), source)
    return build_recipe(merge(tables, changes), source), set_aside


def build_recipe(tables: Mapping[str, Any], source: str) -> Recipe:
    """`source` names it in messages."""
    recipe = resolve(tables, source)
    if problems := list(swallowed_backslashes(recipe.flat())) or validation_errors(recipe):
        raise refusal(source, problems)
    return recipe


def resolve(tables: Mapping[str, Any], source: str) -> Recipe:
    """With the values that others imply. Each is checked, but not how they go together."""
    try:
        given = Recipe.model_validate(tables)
    except ValidationError as error:
        raise refusal(source, explain(error, list(DEFAULTS))) from None
    given.task.eval = given.task.eval or {}
    return Recipe.model_validate(nest(implied(given) | flatten(given.model_dump(exclude_unset=True))))


def with_changes(recipe: Recipe, changes: Mapping[str, Any]) -> Recipe:
    """By dotted key. Unlike `revise`, it changes nothing else, and does not ask whether the settings go together."""
    return Recipe.model_validate(merge(recipe.model_dump(), nest(changes)))


def dump_recipe(recipe: Recipe) -> str:
    header = "# Every value is resolved. To try another algorithm, use --set algorithm.name=..., not an edit here.\n"
    return header + tomli_w.dumps(recipe.model_dump())


def refusal(source: str, problems: list[str]) -> InputError:
    separator = " " if len(problems) == 1 else "\n  "
    return InputError(separator.join([f"{source}:", *problems]))


def find_recipe(source: str | Path) -> Path:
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


def read_toml(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path}: a recipe is at most {MAX_BYTES:,} bytes. Is this the data file?")
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except ValueError as error:
        raise InputError(f"{path}: not valid TOML: {explain_syntax(error, text)}") from None
    except RecursionError:
        raise InputError(f"{path}: values are nested too deeply. A recipe has tables of plain values.") from None


def parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not key or not equals:
        raise InputError(f"--set {override}: write KEY=VALUE, as in --set train.lr=1e-6")
    key, value = known_key(key), toml_value(text)
    if isinstance(DEFAULTS.get(key), str) and not isinstance(value, str | dict if key == "eval.grader" else str):
        value = text  # a revision such as 1234 is still text
    return key, value_for(key, value)


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    tables: dict[str, Any] = {}
    for key, value in flat.items():
        for name in reversed(key.split(".", maxsplit=2)):
            value = {name: value}
        tables = merge(tables, value)
    return tables


def flatten(tables: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted key, as in `Recipe.flat`."""
    flat = {name: value for name, value in tables.items() if not isinstance(value, dict)}
    return flat | {f"{name}.{key}": tables[name][key] for name in tables if name not in flat for key in tables[name]}


def merge(tables: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(tables)
    for key, value in changes.items():
        old = merged.get(key)
        if key == "eval" and isinstance(old, str) and isinstance(value, dict) and value:
            old = {"heldout": old}  # a second eval set joins the lone one
        if key == "grader" and isinstance(old, str) and isinstance(value, dict) and old:
            old = {"default": old}  # the other sets keep their grader
        merged[key] = merge(old, value) if isinstance(old, dict) and isinstance(value, dict) and value else value
    return merged
