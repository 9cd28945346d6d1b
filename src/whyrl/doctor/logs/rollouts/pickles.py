"""Read the samples that slime saves with `torch.save`, without PyTorch and without running any code that they name."""

import pickle
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sized
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from whyrl.errors import InputError
from whyrl.files.text import check_size

ZIP_MAGIC = b"PK\x03\x04"
SLIME_HEAD = re.compile(rb".{0,30}rollout_id.{0,30}samples", re.DOTALL)
MAX_EXPANSION = 256  # A group shares its prompt, but a pickle can also double in size with every few bytes.
SCALAR_CODES = {"f8": "d", "f4": "f", "f2": "e", "i8": "q", "i4": "i", "b1": "?"}
DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, pickle.UnpicklingError, struct.error, EOFError, RuntimeError, MemoryError),
    *(ValueError, TypeError, LookupError, AttributeError, OverflowError),
)


class Unread(dict[Any, Any]):
    """Stands for a tensor or any other object. It keeps the arguments and the items that it is built from."""

    def __new__(cls, *arguments: Any, **_: Any) -> "Unread":
        self = super().__new__(cls)
        self.arguments = arguments
        return self

    def __init__(self, *_: Any, **__: Any) -> None:
        self.arguments: tuple[Any, ...]

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __call__(self, *arguments: Any) -> "Unread":
        """Stand for a nested class or a method, which a pickle looks up and then calls."""
        return Unread(*arguments)

    def __setstate__(self, _: Any) -> None:
        """Discard the object's attributes."""

    def extend(self, _: Any) -> None:
        """Discard the entries of a list-like object."""


class DataUnpickler(pickle.Unpickler):
    """Builds plain data and NumPy's scalars. It imports nothing, and every other name becomes `Unread`."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):  # Protocol 2 stores bytes as text.
            return lambda text, _: text.encode("latin-1")
        if module.startswith("numpy") and name == "scalar":
            return lambda kind, data: _to_scalar(kind, data)
        return Unread

    def persistent_load(self, _: Any) -> None:
        """Leave a tensor's storage unread."""


def is_slime_file(path: Path) -> bool:
    """Return whether an archive of `torch.save` holds slime's samples. Only its first bytes are unpacked."""
    with _open_pickle(path) as (pickled, _):
        return bool(SLIME_HEAD.match(pickled.read(100)))


def slime_rows(path: Path) -> Iterator[tuple[int, dict[str, Any] | None]]:
    """Yield each sample, with its file's `rollout_id` as `step`. A pickle cannot be streamed, so it is read whole."""
    if not is_slime_file(path):
        raise InputError(
            f"{path}: this archive is not from slime's --save-debug-rollout-data. Give a file of rollouts."
        )
    with _open_pickle(path) as (pickled, size):
        check_size(size, str(path), "Save fewer samples a step.")
        saved = DataUnpickler(pickled).load()
        step, samples = saved["rollout_id"], list(saved["samples"])
    if _expands_past(samples, MAX_EXPANSION * size):
        raise InputError(f"{path}: its samples repeat parts of themselves more than {MAX_EXPANSION} times over.")
    for number, sample in enumerate(samples, 1):
        is_sample = isinstance(sample, dict) and all(isinstance(key, str) for key in sample)
        yield number, sample | {"step": step} if is_sample else None


def _expands_past(value: Any, limit: int) -> bool:
    """Return whether nested data has more than `limit` items and characters, counting shared parts each time."""
    pending = [value]
    while pending and limit >= 0:
        part = pending.pop()
        limit -= len(part)
        if not isinstance(part, str | bytes):
            items = [*part, *part.values()] if isinstance(part, dict) else part
            if not set(map(type, items)) <= {int, float}:  # Lists of tokens are most of a file.
                pending += [item for item in items if isinstance(item, Sized)]
    return limit < 0


@contextmanager
def _open_pickle(path: Path) -> Iterator[tuple[IO[bytes], int]]:
    try:
        with zipfile.ZipFile(path) as archive:
            member = next((each for each in archive.infolist() if each.filename.endswith("/data.pkl")), None)
            if member is None:
                raise InputError(f"{path}: this is a zip archive. Unpack it, or save the table as JSONL or CSV.")
            with archive.open(member) as pickled:
                yield pickled, member.file_size
    except InputError:
        raise
    except DAMAGE:
        raise InputError(f"{path}: the archive is damaged or cut short. Copy the file again.") from None


def _to_scalar(kind: Unread, data: bytes) -> Any:
    name = str(kind.arguments[0])
    if name.startswith("U"):
        return data.decode("utf-32-le", "replace")
    return struct.unpack(f"<{SCALAR_CODES[name]}", data)[0] if name in SCALAR_CODES else None
