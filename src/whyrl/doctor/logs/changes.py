"""`fingerprint` tells whether a source of logs has changed, at far less cost than reading it."""

import contextlib
from collections.abc import Hashable, Iterable, Iterator
from pathlib import Path

from whyrl.doctor.logs.rotation import find_candidates
from whyrl.doctor.logs.run_folder import is_run_folder
from whyrl.doctor.logs.trackers.trackio_store import SHARED_MEMORY, journals_of
from whyrl.doctor.logs.trackers.wandb_address import is_address, parse_address
from whyrl.doctor.logs.trackers.wandb_client import fetch_run
from whyrl.errors import InputError
from whyrl.runs import heartbeat

REPORT_SUFFIXES = (".html", ".md", ".tmp")  # our own reports, and their temporary files, may be in a watched folder
IGNORED_ENDINGS = (*REPORT_SUFFIXES, SHARED_MEMORY)

Fingerprint = frozenset[Hashable]


def fingerprint(paths: Iterable[Path]) -> Fingerprint:
    """Return a value that differs from an earlier one if `read` may now give something else for any of the paths.

    It may be called every second: W&B is asked far less often than that.
    """
    return frozenset((path, _state_of_run(path) if is_address(path) else _state_of_files(path)) for path in paths)


def _state_of_run(address: Path) -> Hashable:
    try:
        history = fetch_run(parse_address(address))
    except InputError as error:
        return str(error)
    return history.name, history.status, len(history.rows), repr(history.rows[-1:]), repr(history.config)


def _state_of_files(given: Path) -> Hashable:
    """Return the inode, size and modification time of every log file."""
    files = set()
    with contextlib.suppress(OSError):
        for file in _find_files(given):
            with contextlib.suppress(OSError):  # a trainer deletes old checkpoints, and SQLite its journal, as we look
                status = file.stat()
                files.add((file, status.st_ino, status.st_size, status.st_mtime_ns))
    return frozenset(files)


def _find_files(given: Path) -> Iterator[Path]:
    # whyrl's metrics.jsonl stands for its whole run folder.
    path = given.parent if given.name == "metrics.jsonl" and is_run_folder(given.parent) else given
    if path.is_file():
        yield from (path, *journals_of(path))
    yield from find_candidates(path)
    for file in path.rglob("*") if path.is_dir() else ():
        if file.is_file() and not file.name.endswith(IGNORED_ENDINGS) and file.name not in heartbeat.FILES:
            yield file
