"""The rollouts of several runs are copied into one DuckDB table, newest first, and kept in step with their files."""

import glob
import itertools
import json
import os
import tempfile
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import duckdb

from whyrl.doctor.logs.rollouts import RolloutFile, read_rollouts
from whyrl.errors import InputError

# DuckDB loads a large batch of files twice as fast as several small ones. Python converts far more slowly.
BATCH_BYTES, CONVERTED_BATCH_BYTES = 2**30, 2**24
MAX_LINE_BYTES = 2**25
ENCODER = json.JSONEncoder(ensure_ascii=False, default=str)
SETTINGS: dict[str, Any] = {
    "memory_limit": "400MB",
    "threads": min(4, os.cpu_count() or 1),
    "preserve_insertion_order": False,
    # DuckDB would otherwise download an extension that a query seems to need.
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
}

# The keys of a rollout's line that the table holds. DuckDB skips the rest, such as the tokens.
LINE_TYPES = {
    **dict.fromkeys(("step", "length"), "BIGINT"),
    **dict.fromkeys(("reward", "score", "advantage"), "DOUBLE"),
    **dict.fromkeys(("group", "id", "completion", "answer", "stop", "source", "error"), "VARCHAR"),
    **dict.fromkeys(("prompt", "rewards", "messages", "turns", "turn_rewards", "behaviours", "extra"), "JSON"),
    "kept": "BOOLEAN",
}
CREATE = """
CREATE MACRO finite(value) AS if(abs(value) < 1e100, value, NULL);
CREATE MACRO as_text(chat) AS
    if(starts_with(chat, '['), array_to_string(chat ->> '$[*].content', chr(10)), chat ->> '$');
CREATE MACRO turns_text(chat) AS array_to_string(
    (chat ->> '$[*].content')[list_position(chat ->> '$[*].role', 'assistant'):]
    || (chat ->> '$[*].tool_calls[*].function.name')
    || (chat ->> '$[*].tool_calls[*].function.arguments.*'), chr(10));
CREATE TABLE episodes (
    run INTEGER, file INTEGER, step BIGINT, group_key UBIGINT, group_number BIGINT, prompt_key UBIGINT,
    prompt VARCHAR, completion VARCHAR, answer VARCHAR, reward DOUBLE, rewards VARCHAR, score DOUBLE, advantage DOUBLE,
    tokens BIGINT, characters BIGINT, stop VARCHAR, source VARCHAR, error VARCHAR, kept BOOLEAN, transcript VARCHAR
)"""
# For an agent, `completion` holds the text of every turn, for searching, and `transcript` holds what is shown.
INSERT = f"""
INSERT INTO episodes
SELECT $run, file, step, hash(step, if(step IS NULL, file, 0), coalesce("group", id, prompt_text)),
    try_cast("group" AS BIGINT), hash(source, coalesce(id, prompt_text)),
    prompt_text, text, answer, finite(reward), rewards,
    if(error IS NULL, finite(coalesce(score, try_cast(rewards ->> '$.correct' AS DOUBLE))), NULL), finite(advantage),
    coalesce("length", list_sum(try_cast(turns AS INTEGER[]))), length(text), stop, source, error, kept,
    CASE WHEN messages IS NOT NULL THEN json_object(
        'messages', messages, 'turns', turns, 'turn_rewards', turn_rewards, 'behaviours', behaviours, 'extra', extra
    ) END
FROM (
    SELECT * REPLACE (coalesce(step, $steps[file_index::INTEGER + 1]) AS step), $files[file_index::INTEGER + 1] AS file,
        coalesce(as_text(prompt), '') AS prompt_text,
        CASE WHEN messages IS NULL THEN completion ELSE coalesce(turns_text(messages), completion, '') END AS text
    FROM read_json($paths, columns = {LINE_TYPES}, format = 'newline_delimited', hive_partitioning = false,
        maximum_object_size = {MAX_LINE_BYTES}, ignore_errors = $lenient)
)
WHERE text IS NOT NULL"""


@dataclass
class IndexedFile:
    """One version of one file. When the file changes, a new entry replaces this one."""

    number: int
    run: int
    file: RolloutFile
    signature: tuple[int, int, int]  # its inode, size and modification time
    replaces: list[int] = field(default_factory=list)  # the numbers whose rows go once this one's have arrived
    state: Literal["waiting", "loading", "loaded"] = "waiting"
    problem: str = ""


class RolloutIndex:
    """Holds the table in `folder`, which must be private and temporary. Any thread may load files or query them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.database = duckdb.connect(folder / "rollouts.duckdb", config=SETTINGS)
        self.database.execute(CREATE)
        self.runs: dict[str, int] = {}  # the value of the `run` column, by name
        self.version = 0  # It grows whenever rows arrive or go.
        self._entries: dict[tuple[int, Path], IndexedFile] = {}
        self._numbers = itertools.count()
        self._lock = threading.Condition()

    def track(self, files: Mapping[str, list[RolloutFile]]) -> None:
        """Take the files that each run has now. Queue those that are new or have changed, and drop those that went."""
        found = {}
        for name, listed in files.items():
            run = self.runs.setdefault(name, len(self.runs))
            for file in listed:
                with suppress(OSError):  # A rollback deletes files while we look.
                    status = file.path.stat()
                    found[run, file.path] = file, (status.st_ino, status.st_size, status.st_mtime_ns)
        with self._lock:
            gone = [key for key, entry in self._entries.items() if key not in found and entry.state != "loading"]
            stale = [
                number for key in gone for old in [self._entries.pop(key)] for number in (old.number, *old.replaces)
            ]
            for key, (file, signature) in found.items():
                old = self._entries.get(key)
                if old is None or (old.signature != signature and old.state != "loading"):
                    replaces = [] if old is None else old.replaces + [old.number] * (old.state == "loaded")
                    self._entries[key] = IndexedFile(next(self._numbers), key[0], file, signature, replaces)
        if stale:
            self.database.cursor().execute("DELETE FROM episodes WHERE file IN ?", [stale])
            self.version += 1

    def entries(self, run: int) -> list[IndexedFile]:
        with self._lock:
            return [entry for entry in self._entries.values() if entry.run == run]

    def load_next(self, wanted: Callable[[IndexedFile], bool] = lambda entry: True) -> bool:
        """Load one batch of the `wanted` files that are waiting, latest step first. Return whether there was any."""
        with self._lock:
            waiting = [entry for entry in self._entries.values() if entry.state == "waiting" and wanted(entry)]
            started = {entry.run for entry in self._entries.values() if entry.state == "loaded"}
            batch = _next_batch(waiting, started)
            for entry in batch:
                entry.state = "loading"
        if not batch:
            return False
        try:
            if not (batch[0].file.trainer == "whyrl" and self._load_directly(batch)):
                self._load_converted(batch)
        finally:
            with self._lock:
                for entry in batch:
                    entry.state = "loaded"
                self.version += 1
                self._lock.notify_all()
        return True

    def load_step(self, run: int, step: int, timeout: float) -> None:
        """Load the files of one step ahead of the others, or wait for the thread that is loading them."""
        self.load_next(lambda entry: (entry.run, entry.file.step) == (run, step))
        own = [entry for entry in self.entries(run) if entry.file.step == step]
        with self._lock:
            self._lock.wait_for(lambda: all(entry.state != "loading" for entry in own), timeout)

    def close(self) -> None:
        self.database.close()

    def _load_directly(self, batch: list[IndexedFile]) -> bool:
        """Let DuckDB read whyrl's own files, which is several times faster. Return False if any line is damaged."""
        try:
            self._insert(batch, [entry.file.path for entry in batch], lenient=False)
        except (duckdb.Error, RuntimeError, UnicodeError):
            return False
        return True

    def _load_converted(self, batch: list[IndexedFile]) -> None:
        """Rewrite the files as whyrl's own lines, and load those."""
        with tempfile.TemporaryDirectory(dir=self.folder) as folder:
            paths = [Path(folder, f"{entry.number}.jsonl") for entry in batch]
            for entry, path in zip(batch, paths, strict=True):
                entry.problem = _convert(entry.file, path)
            try:
                self._insert(batch, paths, lenient=True)
            except duckdb.Error as error:  # The disk may be full.
                for entry in batch:
                    entry.problem = f"{entry.file.path.name} could not be indexed: {str(error).splitlines()[0]}"

    def _insert(self, batch: list[IndexedFile], paths: list[Path], *, lenient: bool) -> None:
        """Replace the rows of the batch's files in one transaction, so that a query sees each file once."""
        parameters = {
            "run": batch[0].run,
            "files": [entry.number for entry in batch],
            "steps": [entry.file.step for entry in batch],
            "paths": [glob.escape(str(path.absolute())) for path in paths],
            "lenient": lenient,
        }
        with self.database.cursor() as cursor:
            cursor.begin()
            if replaced := [number for entry in batch for number in entry.replaces]:
                cursor.execute("DELETE FROM episodes WHERE file IN ?", [replaced])
            cursor.execute(INSERT, parameters)
            cursor.commit()
        for entry in batch:
            entry.replaces = []


def _next_batch(waiting: list[IndexedFile], started: set[int]) -> list[IndexedFile]:
    """Return the latest files of one run and one trainer. A run's first batch is one file, which shows at once."""
    waiting = sorted(
        waiting, key=lambda entry: (entry.run not in started, entry.file.step or 0, entry.number), reverse=True
    )
    alike = [each for each in waiting if (each.run, each.file.trainer) == (waiting[0].run, waiting[0].file.trainer)]
    if not (alike and alike[0].run in started):
        return alike[:1]
    limit = BATCH_BYTES if alike[0].file.trainer == "whyrl" else CONVERTED_BATCH_BYTES
    sizes = itertools.accumulate(entry.signature[1] for entry in alike)
    return [entry for entry, size in zip(alike, sizes, strict=True) if size <= limit or entry is alike[0]]


def _convert(file: RolloutFile, target: Path) -> str:
    """Write a file's episodes to `target` as JSON lines. Return a sentence on what was left out, if anything was."""
    damaged = []
    with target.open("wb") as lines:
        try:
            for number, record in read_rollouts(file):
                kept = {key: record[key] for key in LINE_TYPES.keys() & record} if record else None
                line = ENCODER.encode(kept).encode(errors="replace")
                if kept and len(line) < MAX_LINE_BYTES:
                    lines.write(line + b"\n")
                else:
                    damaged.append(number)
        except (InputError, OSError) as error:
            return str(error)
    more = f" and {len(damaged) - 1:,} more" if len(damaged) > 1 else ""
    return f"Skipped what is not a whole episode: {file.path.name}, line {damaged[0]}{more}." if damaged else ""
