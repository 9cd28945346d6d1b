"""`RunFolder` defines the layout of a run folder, and the functions here read and write its JSON and JSONL files.

Whenever the trainer is killed, the folder holds whole checkpoints, and logs that reach at least as far. Every later
version must open what this one writes: docs/formats.md says what may change, and how.
"""

import json
import math
import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from whyrl.errors import InputError
from whyrl.files.atomic import remove_folder, write_atomically
from whyrl.files.jsonl import decode_lines
from whyrl.files.masking import masked

FORMAT_VERSION = 1
DAMAGED = "is damaged, or is not a file of a whyrl run. Restore it from a copy."

T = TypeVar("T")


@dataclass(frozen=True)
class ChildPath:
    """An attribute of `RunFolder` that gives the path of a fixed name inside the folder."""

    name: str

    def __get__(self, folder: "RunFolder", owner: type) -> Path:
        return folder.path / self.name


@dataclass(frozen=True)
class RunFolder:
    path: Path

    recipe = ChildPath("recipe.toml")
    manifest = ChildPath("manifest.json")
    metrics = ChildPath("metrics.jsonl")
    warm_start = ChildPath("warm_start.jsonl")
    model = ChildPath("model")
    previous_models = ChildPath("previous_models")
    crash = ChildPath("crash.txt")
    guard = ChildPath("guard.json")
    preflight = ChildPath("preflight.json")
    task_list = ChildPath("task_list.jsonl")
    result = ChildPath("result.json")
    heartbeat = ChildPath("heartbeat.json")

    def abandoned(self, number: int) -> "RunFolder":
        """Return the folder of the steps that the guard's `number`th rollback abandoned, counting from 1."""
        return RunFolder(self.path / "abandoned" / str(number))

    def ablation(self, number: int, step: int, inputs: str) -> Path:
        """Return the folder of the ablation that the guard ran at `step`, for its `number`th intervention."""
        return self.path / "ablations" / f"{number}-{step_name(step)}-{inputs}"

    def rollouts(self, step: int) -> Path:
        return self.path / "rollouts" / f"{step_name(step)}.jsonl"

    def evals(self, when: int | str) -> Path:
        """Return the folder of one evaluation. `when` is a step, "before" or "after"."""
        return self.path / "evals" / (when if isinstance(when, str) else step_name(when))

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / step_name(step)

    def progress(self, step: int) -> dict[str, Any]:
        """Return the `progress.json` of a checkpoint, which says where it stands in the run."""
        return read_document(self.checkpoint(step) / "progress.json")

    def steps(self, subfolder: str) -> list[int]:
        """Return the steps that `checkpoints`, `rollouts` or `evals` holds, in order."""
        names = (entry.name.removesuffix(".jsonl")[5:] for entry in (self.path / subfolder).glob("step-*"))
        return sorted(int(name) for name in names if name.isdecimal())

    def read_manifest(self) -> dict[str, Any]:
        if not self.manifest.is_file():
            raise InputError(f"{self.path} is not a whyrl run folder: it has no manifest.json.")
        return read_document(self.manifest)

    def checkpoints_marked(self, *flags: str) -> list[int]:
        """Return the steps whose `progress.json` sets one of `flags`. A damaged one sets none."""
        marked = []
        for step in self.steps("checkpoints"):
            with suppress(InputError):
                if any(map(self.progress(step).get, flags)):
                    marked.append(step)
        return marked

    def prune_checkpoints(self, keep: Collection[int | None]) -> None:
        for step in self.steps("checkpoints"):
            if step not in keep:
                remove_folder(self.checkpoint(step))

    def rewind(self, step: int | None) -> None:
        """Delete what was logged after `step`, or with None all of the training. It is safe to repeat after a kill."""
        last = -1 if step is None else step
        for temporary in [*self.path.glob(".*.tmp"), *self.path.glob("*/.*.tmp"), *self.path.glob("evals/*/.*.tmp")]:
            shutil.rmtree(temporary) if temporary.is_dir() else temporary.unlink()
        write_lines(self.metrics, (row for row in read_lines(self.metrics) if row["step"] <= last))
        for later in self.steps("rollouts"):
            if later > last:
                self.rollouts(later).unlink()
        for later in self.steps("evals"):
            if later > last:
                remove_folder(self.evals(later))
        if step is None:
            remove_folder(self.evals("before"))
            remove_folder(self.path / "abandoned")
            remove_folder(self.path / "ablations")
            self.guard.unlink(missing_ok=True)
            self.warm_start.unlink(missing_ok=True)
        self.crash.unlink(missing_ok=True)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the folder against a second trainer. The kernel releases the lock however the process ends."""
        import fcntl

        descriptor = os.open(self.path, os.O_RDONLY)
        _locks.add(descriptor)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"Another process is training in {self.path}. Stop it first.") from None
            except OSError:
                pass  # some network file systems have no locks
            yield
        finally:
            _locks.discard(descriptor)
            os.close(descriptor)


def _drop_inherited_locks() -> None:
    """Release the locks in a forked child, such as a reward function's worker, which may outlive the trainer."""
    for descriptor in _locks:
        with Path(os.devnull).open("rb") as nothing:
            os.dup2(nothing.fileno(), descriptor, inheritable=False)
    _locks.clear()


_locks: set[int] = set()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_inherited_locks)


def step_name(step: int) -> str:
    return f"step-{step:06d}"


def write_document(path: Path, content: Mapping[str, Any]) -> None:
    """Write one of the folder's JSON files. Each states its format version, as it may travel without the manifest."""
    hashes = {key: content[key] for key in ("hashes", "sha256", "files") if key in content}  # They look like secrets.
    document = {"format_version": FORMAT_VERSION, **masked(content), **hashes}
    write_atomically(path, json.dumps(document, indent=2, default=os.fspath) + "\n")


def read_document(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        version = int(content["format_version"])
    except (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError):
        raise InputError(f"{path} {DAMAGED}") from None
    if version > FORMAT_VERSION:
        raise InputError(f"{path} has format_version {version}, from a newer whyrl. Upgrade whyrl to open it.")
    return content


def validate(path: Path, content: Any, kind: type[T]) -> T:
    """Build `kind` from the content of the document at `path`, ignoring keys that it does not have."""
    from pydantic import TypeAdapter, ValidationError

    try:
        return TypeAdapter(kind).validate_python(content)
    except ValidationError:
        raise InputError(f"{path} {DAMAGED}") from None


def to_line(row: Mapping[str, Any]) -> str:
    """Return the row as a line of strict JSON. NaN and infinity are written as the strings that float() reads."""

    def strict(value: Any) -> Any:
        if isinstance(value, float) and not math.isfinite(value):
            return str(value)
        if isinstance(value, Mapping):
            return {key: strict(item) for key, item in value.items()}
        return [strict(item) for item in value] if isinstance(value, list) else value

    return json.dumps(strict(row), default=str) + "\n"


def write_lines(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, "".join(map(to_line, rows)))


def append_line(path: Path, row: Mapping[str, Any]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(to_line(row))
        file.flush()
        os.fsync(file.fileno())


def read_lines(path: Path) -> list[dict[str, Any]]:
    """Read one of whyrl's own JSONL files, without the incomplete last line that a kill can leave."""
    *lines, _ = path.read_bytes().split(b"\n") if path.exists() else [b""]
    rows = []
    for number, _, row in decode_lines(lines):
        if row is None:
            raise InputError(f"{path} is damaged: line {number} is not a JSON object. Remove that line.")
        rows.append(row)
    return rows
