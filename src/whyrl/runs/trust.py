"""The code that a run folder names may run only if this user made the run, with that code.

A folder cannot vouch for itself, so `train` leaves a record in the user's state folder. A run's id is only the key of
that record, since anyone who was sent the run knows it.
"""

import json
import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from datetime import datetime
from functools import partial
from importlib.machinery import SourceFileLoader, all_suffixes
from importlib.util import cache_from_source
from pathlib import Path
from typing import Any

from whyrl.errors import InputError
from whyrl.files.user_dirs import read_state, write_state
from whyrl.recipe.markers import PathKind, Trait
from whyrl.recipe.paths import PATH_KEYS, paths_in, strings_in
from whyrl.recipe.schema import keys_marked
from whyrl.recipe.sections import VERIFIERS
from whyrl.runs.folder import RunFolder
from whyrl.runs.origin import file_hash, read_origin

PROGRAM_KEYS = keys_marked(Trait.PROGRAM)
TASKSET_SETTINGS = re.compile(rf"{VERIFIERS}[^:]+:.*=")  # These may name code, as `task.env_config` may.
MAX_ENTRIES = 2000  # modules and folders beside a user's file, past which a copy of them is not recognised
CLOCK_SLACK = 3.0  # seconds between the time that a manifest names and its writing
MIN_RUN_SECONDS = 0.1  # seconds; a copy writes the manifest and the metrics at once


def record_run(run: RunFolder, settings: Mapping[str, Any], secrets: Mapping[str, Any]) -> None:
    """Record that this user trains `run` with `settings`. `secrets` are those that its recipe.toml holds masked."""
    code = _code_settings(settings)
    folders = {file.parent for key, value in code if (file := _file_of(key, value))}
    record = {
        "code": code,
        "manifest": _file_identity(run.manifest),
        "folders": {
            str(folder): {"inode": folder.stat().st_ino, "modules": _hash_modules(folder)} for folder in folders
        },
        "secrets": dict(secrets),
    }
    write_state("runs", str(run.read_manifest()["id"]), record)


def read_trust_record(run: RunFolder) -> dict[str, Any] | None:
    return read_state("runs", str(run.read_manifest().get("id"))) if run.manifest.is_file() else None


def require_trust(run: RunFolder, settings: Mapping[str, Any], given: Collection[str] = ()) -> None:
    """Refuse any code in `settings` that this user has not run for `run`. The user set the keys in `given` just now."""
    code = [(key, value) for key, value in _code_settings(settings) if key not in given]
    record = read_trust_record(run) if code else None
    is_own = partial(_matches_record, run, record) if record else partial(_was_made_here, run)
    listing = "".join(f"\n  {key} = {value}" for key, value in code if not is_own(key, value))
    why = "that is not the code that you trained it with" if record else "whyrl has no record that you made this run"
    if listing:
        raise InputError(
            f"{run.path} names code that would run with your permissions, and {why}:{listing}\n"
            "Read it and what it imports. If you trust it, add --trust-code."
        )


def _code_settings(settings: Mapping[str, Any]) -> list[tuple[str, str]]:
    """List each key and value that runs something which is not a part of whyrl."""
    programs = {key: _program_text(settings.get(key)) for key in PROGRAM_KEYS}
    functions = [
        (key, value)
        for key, value, kind in paths_in(settings)
        if kind is PathKind.FUNCTION or TASKSET_SETTINGS.match(value)
    ]
    if programs["verifier.api_key_env"]:
        programs["verifier.api_key_env"] += f", sent to {settings['verifier.url']}"
    return [(key, value) for key, value in functions if ":" in value] + [item for item in programs.items() if item[1]]


def _program_text(value: Any) -> str:
    """Return a setting as one line, which is empty if it is not set. A table may name code at any depth."""
    if value and isinstance(value, dict | bool):
        return json.dumps(value, sort_keys=True, default=str)
    return " ".join(strings_in(value))


def _matches_record(run: RunFolder, record: dict[str, Any], key: str, value: str) -> bool:
    """Return whether the code is where it was, has only had its folder renamed, or is an exact copy."""
    trained_with = [old for _, old in record["code"]]
    if value in trained_with:
        return True
    is_same_run, file = record["manifest"] == _file_identity(run.manifest), _file_of(key, value)
    earlier = [old for old in trained_with if Path(old).name == Path(value).name]
    if not file:
        return bool(earlier) and is_same_run and key in PATH_KEYS and _predates(Path(value), run)
    for old in earlier:
        if (recorded := record["folders"].get(str(Path(old.removeprefix(VERIFIERS)).parent))) and file.is_file():
            if is_same_run and recorded["inode"] == file.parent.stat().st_ino:
                return True
            now = _hash_modules(file.parent)
            if now and file.name in now and now.items() <= (recorded["modules"] or {}).items():
                return all(_bytecode_matches(file.parent / name) for name in now)
    return False


def _was_made_here(run: RunFolder, key: str, value: str) -> bool:
    """Recognise a run older than trust records by its files' change times, which no archive or download can set.

    The manifest must have come into being on this file system, as this user's, at the very time that it names.
    """
    with suppress(OSError, InputError, KeyError, TypeError, ValueError):
        manifest, recipe = run.manifest.lstat(), run.recipe.lstat()
        created = datetime.fromisoformat(run.read_manifest()["created"]).timestamp()
        file = _file_of(key, value)
        return (
            not read_origin(run).folder
            and manifest.st_uid == recipe.st_uid == os.getuid()
            and abs(manifest.st_ctime - created) < CLOCK_SLACK
            and run.metrics.lstat().st_ctime - manifest.st_ctime > MIN_RUN_SECONDS
            and all(abs(stat.st_ctime - stat.st_mtime) < 0.01 for stat in (manifest, recipe))
            and not (file and file.resolve().is_relative_to(run.path.resolve()))
            and (not file or str(file) in run.recipe.read_text(encoding="utf-8") or _predates(file, run))
        )
    return False


def _predates(path: Path, run: RunFolder) -> bool:
    """Return whether `path` has been on this file system, unchanged, since before the run began."""
    return path.exists() and path.lstat().st_ctime_ns <= run.manifest.lstat().st_ctime_ns


def _file_identity(file: Path) -> list[int]:
    """Return the inode and change time, which survive the renaming of a parent folder, and which no copy has."""
    stat = file.lstat()
    return [stat.st_ino, stat.st_ctime_ns]


def _file_of(key: str, value: str) -> Path | None:
    """Return the file of `file.py:name`, and None for a module, a program or a flag."""
    if TASKSET_SETTINGS.match(value):
        return None
    is_taskset = key in ("task.env", "task.train") and value.startswith(VERIFIERS)
    source = value.removeprefix(VERIFIERS) if is_taskset else value.rpartition(":")[0]
    if is_taskset and not source.endswith(".py"):
        return None
    is_module = not source.endswith(".py") and all(part.isidentifier() for part in source.split("."))
    return None if key in PROGRAM_KEYS or is_module else Path(source)


def _hash_modules(folder: Path) -> dict[str, str] | None:
    """Hash all that Python can import from `folder`, which goes on its path. Return None if that is too much."""
    files: list[Path] = []
    for count, (parent, folders, names) in enumerate(os.walk(folder, followlinks=True)):
        folders[:] = [name for name in folders if name.isidentifier() and name != "__pycache__"]
        files += [Path(parent, name) for name in names if name.endswith(tuple(all_suffixes()))]
        if count + len(files) > MAX_ENTRIES:
            return None
    return {file.relative_to(folder).as_posix(): file_hash(file) for file in files}


def _bytecode_matches(file: Path) -> bool:
    """Return whether any cached bytecode matches the source. It came with the copy, and Python would prefer it."""
    if file.suffix != ".py" or not Path(cache_from_source(str(file))).exists():
        return True
    loader = SourceFileLoader(file.stem, str(file))
    try:
        return loader.get_code(file.stem) == loader.source_to_code(file.read_bytes(), str(file))
    except (ImportError, SyntaxError, ValueError, EOFError, OSError):
        return False
