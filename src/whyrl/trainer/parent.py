"""A fork starts from a checkpoint of its parent. These checks of that parent need no PyTorch, and write nothing."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any, Self

from whyrl.errors import InputError
from whyrl.recipe.load import fill_defaults, read_toml, with_changes
from whyrl.recipe.markers import Trait
from whyrl.recipe.paths import PATH_KEYS
from whyrl.recipe.schema import DEFAULTS, Recipe, keys_marked
from whyrl.runs.folder import RunFolder
from whyrl.runs.lineage import read_lineage
from whyrl.runs.records import changed_settings, read_interventions

FIXED_KEYS = keys_marked(Trait.FIXED)
# The guard changes only these, which need no new model. guard.json may be somebody else's, so no other is inherited.
LIVE_KEYS = {key for key in DEFAULTS if key.startswith(("algorithm.", "rollout.", "train.")) and key != "train.log_to"}


@dataclass(frozen=True)
class Parent:
    folder: RunFolder
    step: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read `RUN@STEP`, or the path of a checkpoint."""
        run, _, step = text.rpartition("@")
        if (path := Path(text).expanduser()).parent.name == "checkpoints" and path.name.startswith("step-"):
            run, step = str(path.parent.parent), path.name.removeprefix("step-")
        if not (run and step.isascii() and step.isdecimal() and len(step) < 16):
            saved = RunFolder(path).steps("checkpoints")
            hint = f" It has checkpoints of steps {', '.join(map(str, saved))}." if saved else ""
            raise InputError(f"--from {text}: write RUN@STEP, as in --from runs/first@20.{hint}")
        parent = cls(RunFolder(Path(run).expanduser().resolve()), int(step))
        parent.folder.read_manifest()
        return parent

    @property
    def id(self) -> str:
        return str(self.folder.read_manifest().get("id"))

    @cached_property
    def guard_changes(self) -> dict[str, Any]:
        """Return the guard's changes that were in force for the step after this one."""
        rollbacks = [each for each in read_interventions(self.folder) if each.action == "rollback" and each.done]
        while rollbacks and (rollbacks[-1].back_to or 0) > self.step:
            rollbacks.pop()
        return {key: value for key, value in changed_settings(rollbacks).items() if key in LIVE_KEYS}

    @cached_property
    def stored_recipe(self) -> Recipe:
        if not self.folder.recipe.is_file():
            raise InputError(f"{self.folder.recipe} is missing, so the run cannot be forked. Restore it from a copy.")
        return fill_defaults(read_toml(self.folder.recipe), str(self.folder.recipe))

    @cached_property
    def recipe(self) -> Recipe:
        """Return the recipe under which the parent went on from this step."""
        return with_changes(self.stored_recipe, self.guard_changes)

    @property
    def has_start_checkpoint(self) -> bool:
        """Return whether step 0 is read from a checkpoint. Otherwise it is the starting model itself."""
        return bool(self.recipe.warm_start.data) or self.folder.checkpoint(0).is_dir()

    @property
    def needed_checkpoints(self) -> list[int]:
        return sorted(step for step in {0, self.step} if step or self.has_start_checkpoint)

    def inherit_guard_changes(self, recipe: Recipe, given: Collection[str]) -> Recipe:
        """Apply the guard's changes, except to the keys in `given` and to those in which `recipe` already differs."""
        stored, settings = self.stored_recipe.flat(), recipe.flat()
        unchanged = {key for key in settings if key not in given and settings[key] == stored[key]}
        return with_changes(recipe, {key: value for key, value in self.guard_changes.items() if key in unchanged})

    def validate(self, recipe: Recipe) -> None:
        """Raise InputError unless `recipe` can go on from this checkpoint."""
        for step in self.needed_checkpoints:
            if not self.folder.checkpoint(step).is_dir():
                saved = {*self.folder.steps("checkpoints"), *([] if self.recipe.warm_start.data else [0])}
                choice = f"Choose from steps {', '.join(map(str, sorted(saved)))}." if step else ""
                why = choice or "It holds the warm start, which every fork of this run needs."
                raise InputError(f"{self.folder.path} has no checkpoint of step {step}. {why}")
        require_forkable(self.recipe, recipe)
        if not recipe.train.epochs and recipe.train.steps <= self.step:
            raise InputError(f"The fork starts at step {self.step}. Set `train.steps` to more than that.")


def require_forkable(parent: Recipe, recipe: Recipe) -> None:
    """Refuse a change to any setting that the weights or the optimizer's state depend on."""
    old, new = parent.flat(), recipe.flat()
    # Files may have moved. Their content is checked when they are loaded.
    moved = {key for key in FIXED_KEYS if key in PATH_KEYS and all(PurePath(x[key]).is_absolute() for x in (old, new))}
    if changed := [key for key in FIXED_KEYS if old[key] != new[key] and key not in moved]:
        changes = ", ".join(f"`{key}` from {old[key]!r} to {new[key]!r}" for key in changed)
        raise InputError(
            f"A fork cannot change {changes}, since it takes over the weights and the optimizer's state. "
            "To take over the weights alone, start a new run with `model.name` set to the checkpoint's folder."
        )


def find_parent(folder: RunFolder, given: Parent | None) -> Parent | None:
    """Return the checkpoint that `folder` must start from, or None if it is no fork or has a checkpoint of its own."""
    if not folder.manifest.is_file():
        return given
    fork = next(reversed(read_lineage(folder)), None)
    if given and (fork is None or (fork.id, fork.step) != (given.id, given.step)):
        raise InputError(f"{folder.path} holds a run that is no fork of that checkpoint. Give another --out.")
    if fork is None or folder.guard.exists() or any(step >= fork.step for step in folder.steps("checkpoints")):
        return None
    parent = given or Parent(RunFolder(Path(fork.parent)), fork.step)
    if not parent.folder.manifest.is_file() or parent.id != fork.id:
        raise InputError(
            f"{folder.path} has no checkpoint of its own yet, and its parent is no longer at {fork.parent}. "
            f"Say where it is with --from RUN@{fork.step}."
        )
    return parent
