"""Read trackio's local store, one SQLite database for each project, without writing to it or beside it."""

import json
import sqlite3
from collections import Counter, defaultdict
from contextlib import closing, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from whyrl.doctor.logs.raw_log import check_run_count
from whyrl.doctor.logs.trackers.history import CLOCK, STEP, History, check_row_count, without_media
from whyrl.errors import InputError
from whyrl.files.text import check_size

MAGIC = b"SQLite format 3\0"
JOURNALS = ("-wal", "-journal")  # SQLite keeps the latest changes in a file with one of these after the store's name
SHARED_MEMORY = "-shm"  # readers write to this one too
LOCK_SECONDS = 2.0


def is_sqlite(path: Path) -> bool:
    with suppress(OSError):  # reading the path reports what is wrong
        if path.is_file():  # a pipe would lose what is read here
            with path.open("rb") as file:
                return file.read(len(MAGIC)) == MAGIC
    return False


def journals_of(store: Path) -> list[Path]:
    """Return the journals that exist. Without one, no process is writing, and the store's own file is complete."""
    real = store.resolve()
    return [journal for suffix in JOURNALS if (journal := real.with_name(real.name + suffix)).exists()]


def read_store(path: Path) -> list[History]:
    """Return every run of the project, in the order in which they started."""
    try:
        before = path.stat().st_mtime_ns
        if not journals_of(path):
            # Even a read-only connection creates journals, which a trainer of another user could not write to.
            # An immutable one does not, but it takes no lock, so its result stands only if nothing was written.
            with suppress(sqlite3.DatabaseError):
                histories = _query(path, "immutable=1")
                if path.stat().st_mtime_ns == before:
                    return histories
        return _query(path, "mode=ro")
    except sqlite3.Error as error:
        raise InputError(f"{path}: cannot read this SQLite database: {error}.") from None


def _query(path: Path, mode: str) -> list[History]:
    with closing(sqlite3.connect(f"{path.resolve().as_uri()}?{mode}", uri=True, timeout=LOCK_SECONDS)) as store:
        store.execute("BEGIN")  # every query sees the same state
        columns = _columns(store, "metrics")
        if not {"timestamp", "run_name", "step", "metrics"} <= columns:
            raise InputError(f"{path}: this SQLite database is not a trackio store. Export its metrics as CSV.")
        run_id = "run_id" if "run_id" in columns else "run_name"  # older stores know a run only by its name
        sizes = f"SELECT count(*), count(DISTINCT {run_id}), total(length(metrics)) FROM metrics"
        row_count, run_count, size = store.execute(sizes).fetchone()
        check_row_count(row_count, path)
        check_run_count(run_count, path)
        check_size(size, str(path), "Export the metrics as CSV.")

        names, rows = {}, defaultdict(list)
        logged = f"SELECT {run_id}, run_name, step, timestamp, metrics FROM metrics ORDER BY timestamp, rowid"
        for run, name, step, timestamp, metrics in store.execute(logged):
            names[run] = str(name)
            row = _decode(metrics)
            rows[run].append({} if row is None else without_media(row | {STEP: step, CLOCK: _unix_time(timestamp)}))
        has_configs = {run_id, "config"} <= _columns(store, "configs")
        configs = dict(store.execute(f"SELECT {run_id}, config FROM configs")) if has_configs else {}
    uses = Counter(names.values())
    return [
        History(f"{name} ({str(run)[:8]})" if uses[name] > 1 else name, _settings(configs.get(run)), rows[run])
        for run, name in names.items()
    ]


def _columns(store: sqlite3.Connection, table: str) -> set[str]:
    """Return the columns of a table. A view of that name has none, because its query could run for ever."""
    query = "SELECT c.name FROM sqlite_master t, pragma_table_info(t.name) c WHERE t.type = 'table' AND t.name = ?"
    return {name for (name,) in store.execute(query, [table])}


def _decode(cell: Any) -> dict[str, Any] | None:
    with suppress(ValueError, TypeError, RecursionError):
        if isinstance(decoded := json.loads(cell), dict):
            return decoded
    return None


def _settings(cell: Any) -> dict[str, Any]:
    """Return a run's config without trackio's own entries, such as `_Created`, which differ between any two runs."""
    return {key: value for key, value in (_decode(cell) or {}).items() if not key.startswith("_")}


def _unix_time(timestamp: Any) -> float | None:
    with suppress(ValueError, TypeError, OverflowError):
        return datetime.fromisoformat(timestamp).timestamp()
    return None
