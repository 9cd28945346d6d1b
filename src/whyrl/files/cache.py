"""Folders that are built on first use, and kept under `XDG_CACHE_HOME`."""

import os
from collections.abc import Callable
from pathlib import Path

from whyrl.errors import InputError
from whyrl.files.atomic import atomic_folder


def cache_path(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "whyrl" / name


def cached(name: str, build: Callable[[Path], None]) -> Path:
    """`name` must change with whatever it is built from. A second process waits for the first, and finds it there."""
    from filelock import FileLock

    path = cache_path(name)
    try:
        if not path.is_dir():
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{path}.lock"):
                if not path.is_dir():
                    with atomic_folder(path) as draft:
                        build(draft)
    except OSError as error:
        raise InputError(f"Cannot cache {path.name} in {path.parent}: {error}. Set XDG_CACHE_HOME.") from None
    return path
