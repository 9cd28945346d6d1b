"""Find a run's inputs again after the run has moved together with them."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

from whyrl.recipe.markers import PathKind
from whyrl.recipe.paths import PATH_KEYS
from whyrl.runs.folder import RunFolder, read_document, validate, write_document

FILE = "origin.json"
LEVELS = 4  # of folders above a run, in which its project may begin

Move = tuple[PurePath, Path]  # a folder's old place, and its new one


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
    """Map the old place of each input that has moved with the run to its new one.

    The inputs are taken to have moved as one tree. They stay where the recipe says unless that finds more of them,
    or more with the content that the run recorded.
    """
    origin, here, paths = read_origin(run), run.path.resolve(), _paths(settings)
    if origin.folder == str(here) or (not origin.folder and all(map(os.path.exists, paths))):
        return {}
    hashes: dict[str, str] = {}

    def places(move: Move) -> dict[str, str]:
        old, new = move
        found = {
            path: str(new / PurePath(path).relative_to(old)) for path in paths if PurePath(path).is_relative_to(old)
        }
        return {path: place for path, place in found.items() if place != path and os.path.exists(place)}  # noqa: PTH110

    def merit(moved: dict[str, str]) -> tuple[int, int]:
        """Count the inputs that have their recorded content, and those that exist."""
        now = {path: moved.get(path, path) for path in paths}
        hashes.update(
            {now[path]: file_hash(Path(now[path])) for path in origin.files.keys() & now if now[path] not in hashes}
        )
        same = sum(hashes[now[path]] == digest for path, digest in origin.files.items() if path in now)
        return same, sum(map(os.path.exists, now.values()))

    above = [here, *here.parents][: LEVELS + 1]
    was = [PurePath(origin.folder), *PurePath(origin.folder).parents] if origin.folder else []
    alike = [places(move) for move in zip(was, above, strict=False)]
    # The run may also have moved within its project. A file of the same name elsewhere proves little by itself.
    roots = dict.fromkeys(root for path in paths for root in PurePath(path).parents)
    others = [places((root, folder)) for folder in above for root in sorted(roots, key=lambda root: len(root.parts))]
    least = merit({})[0] + bool(origin.files)
    return max([{}, *alike, *(moved for moved in others if moved and merit(moved)[0] >= least)], key=merit)


def relocated(settings: Mapping[str, Any], moved: Mapping[str, str]) -> dict[str, Any]:
    """Return the settings that `moved` changes, with their new values."""

    def follow(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: follow(key, item) for name, item in value.items()}
        if isinstance(value, list):
            return [follow(key, item) for item in value]
        path = _path_in(key, value)
        return moved[path] + value.removeprefix(path) if path in moved else value

    followed = {key: follow(key, settings[key]) for key in PATH_KEYS if key in settings}
    return {key: value for key, value in followed.items() if value != settings[key]}


def file_hash(path: Path) -> str:
    """Return the SHA-256 of a regular file, and an empty string for anything else."""
    try:
        if not path.is_file():
            return ""
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except (OSError, ValueError):
        return ""


def strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)


def _paths(settings: Mapping[str, Any]) -> list[str]:
    paths = (_path_in(key, value) for key in PATH_KEYS for value in strings_in(settings.get(key)))
    return [path for path in dict.fromkeys(paths) if PurePath(path).is_absolute()]


def _path_in(key: str, value: str) -> str:
    return value.rpartition(":")[0] if PATH_KEYS[key] is PathKind.FUNCTION else value
