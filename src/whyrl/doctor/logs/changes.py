"""`fingerprint` tells whether a source of logs has changed, at far less cost than reading it."""

import contextlib
from collections.abc import Hashable, Iterable
from pathlib import Path

from whyrl.doctor.logs.run_folder import is_run_folder
from whyrl.runs import heartbeat

REPORT_SUFFIXES = (".html", ".md", ".tmp")  # our own reports, and their temporary files, may be in a watched folder

Fingerprint = frozenset[Hashable]


def fingerprint(paths: Iterable[Path]) -> Fingerprint:
    """Return a value that differs from an earlier one if `read` may now give something else for any of the paths."""
    files: set[Hashable] = set()
    for given in paths:
        # whyrl's metrics.jsonl stands for its whole run folder.
        path = given.parent if given.name == "metrics.jsonl" and is_run_folder(given.parent) else given
        with contextlib.suppress(OSError):  # a trainer deletes old checkpoints while we look
            for file in path.rglob("*") if path.is_dir() else [path]:
                is_log = file.suffix not in REPORT_SUFFIXES and file.name not in heartbeat.FILES
                if file.is_file() and (file == path or is_log):
                    status = file.stat()
                    files.add((file, status.st_ino, status.st_size, status.st_mtime_ns))
    return frozenset(files)
