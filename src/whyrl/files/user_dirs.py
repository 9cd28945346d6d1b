"""Keep the user's cache under `XDG_CACHE_HOME`, and their private state under `XDG_STATE_HOME`.

State lives outside run folders so that a folder which is passed around cannot forge it.
"""

import hashlib
import json
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from whyrl.errors import InputError
from whyrl.files.atomic import atomic_folder, write_atomically


def cache_path(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "whyrl" / name


def cached(name: str, build: Callable[[Path], None]) -> Path:
    """Return the cache folder `name`, calling `build` to fill it on first use. A second process waits for the first.

    `name` must change whenever the inputs of `build` do.
    """
    from filelock import FileLock

    path = cache_path(name)
    try:
        if not path.is_dir():
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{path}.lock"):
                if not path.is_dir():
                    with atomic_folder(path) as temporary:
                        build(temporary)
    except OSError as error:
        raise InputError(f"Cannot cache {path.name} in {path.parent}: {error}. Set XDG_CACHE_HOME.") from None
    return path


def state_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path("~/.local/state").expanduser()).absolute() / "whyrl"


def read_state(kind: str, key: str) -> dict[str, Any] | None:
    """Return the record that `write_state` stored, or None if there is none that can be read."""
    try:
        return dict(json.loads(_state_file(kind, key).read_bytes()))
    except (OSError, RuntimeError, ValueError, TypeError):
        return None


def write_state(kind: str, key: str, record: dict[str, Any]) -> None:
    """Store a record where only this user can read it. A read-only home folder gets a warning, and stops no work."""
    try:
        file = _state_file(kind, key)
        state_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        file.parent.mkdir(mode=0o700, exist_ok=True)
        write_atomically(file, json.dumps(record))
    except (OSError, RuntimeError) as error:
        message = "Warning: whyrl cannot note which %s are yours (%s). Set XDG_STATE_HOME to a folder of your own."
        logging.getLogger("whyrl").warning(message, kind, error)


def _state_file(kind: str, key: str) -> Path:
    return state_folder() / kind / f"{hashlib.sha256(key.encode(errors='replace')).hexdigest()[:32]}.json"
