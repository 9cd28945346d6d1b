"""Read rows from Parquet and Arrow files, and find the Arrow files in a folder that `datasets.save_to_disk` wrote."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from whyrl.errors import InputError
from whyrl.files.header import MAX_CELLS, unique_names
from whyrl.files.text import MAX_BYTES, read_text

PARQUET_MAGIC = b"PAR1"
FILE_MAGIC = b"ARROW1"
STREAM_MAGIC = b"\xff\xff\xff\xff"
MAGICS = (PARQUET_MAGIC, FILE_MAGIC, STREAM_MAGIC)
BATCH_ROWS = 256
STATE, SPLITS = "state.json", "dataset_dict.json"


def parse_arrow(data: bytes, source: str) -> list[dict[str, Any]]:
    import pyarrow

    records: list[dict[str, Any]] = []
    size = 0
    try:
        for batch in _read_batches(data, source):
            batch.validate(full=True)  # damaged offsets would crash the process
            _check_limits(size, (len(records) + batch.num_rows) * max(batch.num_columns, 1), source)
            batch = batch.rename_columns(unique_names(batch.schema.names))
            for start in range(0, batch.num_rows, BATCH_ROWS):
                part = batch.slice(start, BATCH_ROWS)
                for column in part.columns:  # a dictionary stores a repeated text only once
                    size += (column.dictionary_decode() if pyarrow.types.is_dictionary(column.type) else column).nbytes
                _check_limits(size, 0, source)
                records += part.to_pylist(maps_as_pydicts="strict")
    except InputError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, KeyError, OverflowError):
        kind = "Parquet" if data.startswith(PARQUET_MAGIC) else "Arrow"
        raise InputError(f"{source}: the {kind} data is damaged or cut short. Copy the file again.") from None
    return records


def _read_batches(data: bytes, source: str) -> Iterator[Any]:
    import pyarrow.ipc
    import pyarrow.parquet

    if data.startswith(STREAM_MAGIC):
        return iter(pyarrow.ipc.open_stream(data))
    if data.startswith(FILE_MAGIC):
        file = pyarrow.ipc.open_file(data)
        return map(file.get_batch, range(file.num_record_batches))
    file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data))
    layout = file.metadata
    stated = sum(layout.row_group(group).total_byte_size for group in range(layout.num_row_groups))
    _check_limits(stated, layout.num_rows * layout.num_columns, source)
    return file.iter_batches(batch_size=BATCH_ROWS)


def _check_limits(size: int, cells: int, source: str) -> None:
    if size > MAX_BYTES or cells > MAX_CELLS:
        raise InputError(
            f"{source}: unpacks to more than the limit of {MAX_BYTES / 2**30:g} GiB or {MAX_CELLS:,} cells. "
            "Split it, or use a part."
        )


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
