"""The run's folder, as the other ranks need it: each writes its own shards there, and rank 1 may report a crash."""

import tempfile
from pathlib import Path

from whyrl.errors import InputError
from whyrl.parallel.ranks import Ranks


def share_folder(ranks: Ranks, folder: Path, crash_file: Path) -> None:
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".", suffix=".tmp") as mark:
        seen = ranks.order(look_for, Path(mark.name).absolute(), crash_file.absolute())
    if not all(seen):
        raise InputError(f"Rank {seen.index(False)} cannot see {folder}. Put --out on a disk that all nodes share.")


def look_for(ranks: Ranks, mark: Path, crash_file: Path) -> bool:
    ranks.crash_file = crash_file
    return mark.exists()
