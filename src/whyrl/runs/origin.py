"""Find a run's inputs again after the run has moved together with them."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path, PurePath
from typing import Any

from whyrl.recipe.markers import PathKind
from whyrl.recipe.paths import PATH_KEYS, map_paths, paths_in
from whyrl.recipe.sections import VERIFIERS
from whyrl.runs.checkpoint import sha256
from whyrl.runs.folder import RunFolder, read_document, validate, write_document

FILE = "origin.json"
MAX_PROJECT_DEPTH = 4  # a run's project may begin this many folders above it


@dataclass(frozen=True)
class Origin:
    folder: str = ""  # where the run was when its recipe.toml was written. Empty: that was not recorded
    files: dict[str, str] = field(default_factory=dict)  # the SHA-256 of each file that recipe.toml names


def write_origin(run: RunFolder, settings: Mapping[str, Any]) -> None:
    files = {path: digest for path in _paths(settings) if (digest := file_hash(Path(path)))}
    write_document(run.path / FILE, {"folder": str(run.path.resolve()), "files": files})


def read_origin(run: RunFolder) -> Origin:
    file = run.path / FILE
    return validate(file, read_document(file), Origin) if file.exists() else Origin()


def moved_inputs(run: RunFolder, settings: Mapping[str, Any]) -> dict[str, str]:
    """Map the old path of each input that has moved with the run to its new path.

    The inputs are taken to have moved as one tree. They stay where the recipe says unless that finds more of them,
    or more with the content that the run recorded.
    """
    origin, here, paths = read_origin(run), run.path.resolve(), _paths(settings)
    if origin.folder == str(here) or (not origin.folder and all(map(os.path.exists, paths))):
        return {}
    hash_of = cache(file_hash)

    def find_moved(old: PurePath, new: Path) -> dict[str, str]:
        inside = [path for path in paths if PurePath(path).is_relative_to(old)]
        found = {path: str(new / PurePath(path).relative_to(old)) for path in inside}
        return {path: place for path, place in found.items() if place != path and os.path.exists(place)}  # noqa: PTH110

    def rank(moved: dict[str, str]) -> tuple[int, int]:
        """Count the inputs that have their recorded content, and those that exist."""
        now = {path: moved.get(path, path) for path in paths}
        same = sum(hash_of(Path(now[path])) == digest for path, digest in origin.files.items() if path in now)
        return same, sum(map(os.path.exists, now.values()))

    new_roots = [here, *here.parents][: MAX_PROJECT_DEPTH + 1]
    old_roots = [PurePath(origin.folder), *PurePath(origin.folder).parents] if origin.folder else []
    same_depth = list(map(find_moved, old_roots, new_roots))
    # The run may also have moved within its project. A file of the same name elsewhere proves little by itself.
    roots = dict.fromkeys(root for path in paths for root in PurePath(path).parents)
    by_depth = sorted(roots, key=lambda root: len(root.parts))
    others = [find_moved(root, folder) for folder in new_roots for root in by_depth]
    min_matches = rank({})[0] + bool(origin.files)
    return max([{}, *same_depth, *(moved for moved in others if moved and rank(moved)[0] >= min_matches)], key=rank)


def relocated(settings: Mapping[str, Any], moved: Mapping[str, str]) -> dict[str, Any]:
    """Return the settings that `moved` changes, with their new values."""

    def relocate(value: str, kind: PathKind) -> str:
        path = _path_in(value, kind)
        return value.replace(path, moved[path], 1) if path in moved else value

    settings_now = {key: map_paths(relocate, key, settings[key]) for key in PATH_KEYS if key in settings}
    return {key: value for key, value in settings_now.items() if value != settings[key]}


def file_hash(path: Path) -> str:
    """Return the SHA-256 of a regular file, and an empty string for anything else."""
    try:
        return sha256(path) if path.is_file() else ""
    except (OSError, ValueError):
        return ""


def _paths(settings: Mapping[str, Any]) -> list[str]:
    paths = (_path_in(value, kind) for _, value, kind in paths_in(settings))
    return [path for path in dict.fromkeys(paths) if PurePath(path).is_absolute()]


def _path_in(value: str, kind: PathKind) -> str:
    if value.startswith(VERIFIERS):
        return value.removeprefix(VERIFIERS)
    return value.rpartition(":")[0] if kind is PathKind.FUNCTION else value
