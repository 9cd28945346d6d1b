"""Read one file of rollouts into records, each with its step and its group."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from whyrl.doctor.logs.rollout_records import to_records
from whyrl.doctor.logs.rollouts.rows import stream_rows

MASK = re.compile(r'"mask": \[([01, ]*)\]')


@dataclass(frozen=True)
class RolloutFile:
    """A file of rollouts, and the trainer that wrote it."""

    path: Path
    step: int | None  # from the file's name; None if its rows carry their own, or have none
    trainer: str  # "whyrl", "trl", "verl", "slime", "verifiers", "nemo-gym", "nemo-rl", "art", "skyrl" or "other"


def read_rollouts(file: RolloutFile) -> Iterator[tuple[int, dict[str, Any] | None]]:
    """Yield each episode with the number of its line or row, from 1, or None for a damaged line.

    A record has the keys of whyrl's own line, without `segments`. `step`, `group`, `prompt`, `completion`, `answer`,
    `reward`, `rewards`, `stop` and `error` are None or empty where the log lacks them, and the other keys are absent.
    A row that holds a list of completions gives several records with one number. whyrl's own lines are passed on
    unchecked. A file that is gone, or unreadable as a whole, raises an InputError.
    """
    trainer = "whyrl" if file.trainer == "whyrl" else None
    for number, row in stream_rows(file.path):
        if row is None or not (records := to_records(row, trainer)):
            yield number, None
            continue
        for record in records:
            if file.step is not None:
                record["step"] = file.step
            if not trainer:
                record["group"] = _name_group(record, f"{file.path}:{number}")
            segments = None if "length" in record else row.get("segments")  # Earlier runs of whyrl have only these.
            if isinstance(segments, str) and (masks := MASK.findall(segments)):
                record["length"] = sum(mask.count("1") for mask in masks)
            yield number, record


def _name_group(record: dict[str, Any], place: str) -> int | str:
    """Return a name that is the same in every file of a step. Each source may count its groups and prompts from 0."""
    group, source = record.get("group"), record.get("source")
    if group is not None:
        return group if source is None else f"{source}/{group}"
    prompt = f"{source}/{record['id']}" if "id" in record else str(record.get("prompt") or place)
    return int.from_bytes(hashlib.blake2b(prompt.encode(errors="replace"), digest_size=6).digest())
