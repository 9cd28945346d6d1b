"""From a TOML file or a built-in name, and `--set` overrides, to a checked `Recipe`."""

import re
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ValidationError

from whyrl.errors import InputError, did_you_mean
from whyrl.files.text import read_text
from whyrl.recipe.messages import explain
from whyrl.recipe.paths import anchor
from whyrl.recipe.presets import apply_preset, preset
from whyrl.recipe.rules import objections
from whyrl.recipe.schema import Model, Recipe, Task

BUILTIN = Path(__file__).parent / "builtin"
MAX_BYTES = 100_000
DEFAULTS = Recipe(model=Model(name="?"), task=Task(train="?")).flat()


def builtin_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(BUILTIN.glob("*.toml"))}


def load_recipe(source: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    """Paths in the file are relative to the file; paths in `overrides` to the working directory."""
    path = find_recipe(source)
    tables = read_toml(path)
    anchor(tables, path.parent)
    changes = nest(dict(map(parse_override, overrides)))
    anchor(changes, Path.cwd())
    if isinstance(changes.get("algorithm"), dict) and "name" in changes["algorithm"]:
        forget_preset(tables)
    return build_recipe(merge(tables, changes), str(source))


def build_recipe(tables: Mapping[str, Any], source: str) -> Recipe:
    try:
        recipe = Recipe.model_validate(tables)
    except ValidationError as error:
        raise refusal(source, explain(error, list(DEFAULTS))) from None
    recipe.algorithm = apply_preset(recipe.algorithm, recipe.rollout)
    if recipe.sampler.max_staleness and "correction" not in tables.get("algorithm", {}):
        recipe.algorithm.correction = "token-truncate"
    if recipe.task.multi_turn and "correctness" not in recipe.reward.model_fields_set:
        recipe.reward = recipe.reward.model_copy(update={"correctness": "env"})
    if recipe.task.eval == "":
        recipe.task.eval = {}
    problems = list(objections(recipe))
    for name in recipe.eval_sets:
        if not re.fullmatch(r"\w[\w.-]{0,63}", name):
            problems.append(f"`task.eval`: {name!r} will name a file. Use letters, digits, `.`, `_` and `-`.")
    if problems:
        raise refusal(source, problems)
    return recipe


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
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: not valid TOML: {error}. `whyrl recipes quickstart` prints an example.") from None
    except RecursionError:
        raise InputError(f"{path}: values are nested too deeply. A recipe has tables of plain values.") from None


def parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not key or not equals:
        raise InputError(f"--set {override}: write KEY=VALUE, as in --set train.lr=1e-6")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        value = {"true": True, "false": False}.get(text.lower(), text)
    default = DEFAULTS.get(key)
    if isinstance(default, str) and not isinstance(value, str):
        return key, text  # a revision such as 1234 is still text
    if isinstance(default, list) and isinstance(value, str):
        return key, [item.strip(" '\"") for item in value.strip("[]").split(",") if item]
    return key, value


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    tables: dict[str, Any] = {}
    for key, value in flat.items():
        for name in reversed(key.split(".", maxsplit=2)):
            value = {name: value}
        tables = merge(tables, value)
    return tables


def merge(tables: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(tables)
    for key, value in changes.items():
        old = merged.get(key)
        if key == "eval" and isinstance(old, str) and isinstance(value, dict) and value:
            old = {"heldout": old}  # a second eval set joins the lone one
        merged[key] = merge(old, value) if isinstance(old, dict) and isinstance(value, dict) and value else value
    return merged


def forget_preset(tables: dict[str, Any]) -> None:
    """Drop what a resolved recipe holds only because of its algorithm's name, or a new name would change nothing."""
    try:
        recipe = Recipe.model_validate(tables)
    except ValidationError:
        return  # reported once the overrides are in
    implied = preset(recipe.algorithm, recipe.rollout).model_dump()
    if tables.get("algorithm", {}).keys() == implied.keys():
        tables["algorithm"] = {key: value for key, value in tables["algorithm"].items() if value != implied[key]}
