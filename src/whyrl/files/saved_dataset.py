"""Find the Arrow files in a folder that `datasets.save_to_disk` wrote."""

import json
from pathlib import Path
from typing import Any

from whyrl.errors import InputError
from whyrl.files.text import read_text

STATE, SPLITS = "state.json", "dataset_dict.json"


def is_saved_dataset(folder: Path) -> bool:
    return (folder / SPLITS).is_file() or ((folder / STATE).is_file() and any(folder.glob("*.arrow")))


def shards(folder: Path, split: str) -> list[Path]:
    """Return the files in order. `split` applies if the folder has splits."""
    if (folder / SPLITS).is_file():
        if split not in (splits := _read_names(folder / SPLITS, "splits")):
            raise InputError(
                f"{folder}: could not load the `{split}` split, since it has only {', '.join(splits)}. "
                f"Name one, as in {folder}:{next(iter(splits), 'train')}."
            )
        folder /= split
    return [folder / name for name in _read_names(folder / STATE, "_data_files")]


def _read_names(path: Path, key: str) -> list[str]:
    text = read_text(path)
    try:
        entries: list[Any] = json.loads(text)[key]
        return [Path(entry["filename"] if isinstance(entry, dict) else entry).name for entry in entries]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise InputError(f"{path}: it does not list `{key}`. Save the data set again.") from None
