"""Corpora and their indexes are cached here. An entry is always complete, and never changes."""

import hashlib
import json
import mmap
import sys
from array import array
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from whyrl.envs.search.corpus import content_hash, read_corpus
from whyrl.envs.search.passages import Passage
from whyrl.errors import InputError
from whyrl.files.text import printable
from whyrl.files.user_dirs import cache_path, cached

VERSION = 1  # Raise this when the same files and settings would give other passages, or another index.


def build_once(kind: str, settings: list[str], build: Callable[[Path], None], message: str) -> Path:
    """Return the cache folder for these settings, and build it with a message if it is missing."""
    digest = hashlib.sha256(json.dumps([VERSION, settings]).encode()).hexdigest()[:16]
    name = f"search/{kind}-{digest}"

    def announce_and_build(draft: Path) -> None:
        print(printable(f"{message}, once, into {cache_path(name)}"), file=sys.stderr)
        build(draft)

    return cached(name, announce_and_build)


def damaged_cache_error(folder: Path) -> InputError:
    return InputError(f"{folder}: this cache is damaged. Delete the folder, and it will be built again.")


class Store:
    """A store gives a corpus's passages by number. They stay on disk, and processes share the pages that they read."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.folder = build_once("passages", [content_hash(source)], self.write, f"Reading {source}")
        try:
            self.offsets = np.load(self.folder / "offsets.npy", mmap_mode="r")
            with (self.folder / "passages.jsonl").open("rb") as file:
                self.lines = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except (OSError, ValueError, EOFError):
            raise damaged_cache_error(self.folder) from None
        if len(self.lines) != self.offsets[-1]:
            raise damaged_cache_error(self.folder)

    def write(self, folder: Path) -> None:
        offsets = array("q", [0])
        with (folder / "passages.jsonl").open("wb") as file:
            for passage in read_corpus(self.source):
                offsets.append(offsets[-1] + file.write(json.dumps(passage, ensure_ascii=False).encode() + b"\n"))
        np.save(folder / "offsets.npy", offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, number: int) -> Passage:
        return Passage(*json.loads(self.lines[self.offsets[number] : self.offsets[number + 1]]))

    def __iter__(self) -> Iterator[Passage]:
        return map(self.__getitem__, range(len(self)))
