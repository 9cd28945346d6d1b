"""A run's recipe.toml is written without its secrets, and is opened only as far as it can be trusted."""

import logging
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from whyrl.errors import InputError
from whyrl.files.atomic import write_atomically
from whyrl.files.masking import MASK, masked, remember
from whyrl.recipe.load import dump_recipe, find_recipe, load_recipe, parse_override, with_changes
from whyrl.recipe.markers import Trait
from whyrl.recipe.schema import Recipe, keys_marked
from whyrl.runs.folder import RunFolder
from whyrl.runs.origin import moved_inputs, relocated, write_origin
from whyrl.runs.trust import read_trust_record, record_run, require_trust

SECRET_KEYS = keys_marked(Trait.SECRET)


def store_recipe(run: RunFolder, recipe: Recipe) -> None:
    """Write recipe.toml and origin.json beside the manifest, and record that this user made the run."""
    settings, public = recipe.flat(), without_secrets(recipe)
    secrets = {key: settings[key] for key in SECRET_KEYS if settings[key] != public.flat()[key]}
    record_run(run, settings, secrets)
    write_origin(run, settings)
    write_atomically(run.recipe, dump_recipe(public))


def without_secrets(recipe: Recipe) -> Recipe:
    remember(settings := recipe.flat())
    return with_changes(recipe, {key: masked(settings[key]) for key in SECRET_KEYS})


def open_recipe(source: str | Path, overrides: Sequence[str] = (), *, trust_code: bool = False) -> Recipe:
    """Load a recipe for a command that will run its code. The recipe of somebody else's run needs `trust_code`."""
    recipe = read_recipe(source, overrides)
    require_usable(source, recipe, [key for key, _ in map(parse_override, overrides)], trust_code=trust_code)
    return recipe


def read_recipe(source: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    """Load a recipe. If it is a run's, restore its secrets and follow inputs that have moved.

    Call `require_usable` before any of its code runs.
    """
    recipe = load_recipe(source, overrides)
    if run := _run_of_recipe(source):
        stored, settings = load_recipe(source).flat(), recipe.flat()
        moved = moved_inputs(run, stored)
        for old, new in moved.items():
            logging.getLogger("whyrl").warning("The run has moved, so %s stands for %s.", new, old)
        secrets = (read_trust_record(run) or {}).get("secrets", {})
        remember(secrets)
        # Only where the rest is unchanged: an edited recipe.toml must not send a password to another host.
        restored = {key: value for key, value in secrets.items() if settings[key] == masked(value)}
        recipe = with_changes(recipe, relocated(settings, moved) | restored)
    remember(recipe.flat())
    return recipe


def require_usable(source: str | Path, recipe: Recipe, given: Collection[str], *, trust_code: bool) -> None:
    """Refuse foreign code that `recipe` took from a run's folder at `source`, and a secret that is masked."""
    settings = recipe.flat()
    if (run := _run_of_recipe(source)) and not trust_code:
        require_trust(run, settings, given)
    for key in SECRET_KEYS:
        if key not in given and MASK in str(settings[key]):
            raise InputError(
                f"{find_recipe(source)} holds `{key}` with its secret masked, and whyrl has no note of it here. "
                f"Give the whole value with --set {key}=..."
            )


def _run_of_recipe(source: str | Path) -> RunFolder | None:
    """Return the run whose stored recipe `source` names. A recipe file that the user names is the user's own choice."""
    file = find_recipe(source)
    run = RunFolder(file.parent)
    if file.name != run.recipe.name:
        return None
    with suppress(InputError):
        run.read_manifest()
        return run
    is_run = run.metrics.is_file() or run.steps("checkpoints") or (run.model.is_dir() and run.manifest.exists())
    return run if is_run else None
