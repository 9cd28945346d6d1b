"""Tell from a row's keys which trainer wrote it, and read it as that trainer means it."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any

from whyrl.doctor.logs.rollout_records.columns import Record, read_columns

# The first trainer that has all the keys of one of its marks wrote the row.
MARKS = {
    "whyrl": (
        "completion rewards kept",
        "completion messages behaviours",
        "id prompt completion score truncated",
        "completion reward rewards segments",
        "completion messages turns tools",
    ),
    "trl": ("step prompt completion advantage",),
    "verl": ("input output score step",),
}
VERL_UID = re.compile(r"(.+)_\d+_\d+")  # the prompt's, then the numbers of the rollout and of its output


@lru_cache(maxsize=256)
def trainer_of(keys: tuple[str, ...]) -> str:
    present = set(keys)
    return next((name for name, marks in MARKS.items() if any(set(m.split()) <= present for m in marks)), "other")


def to_records(row: Mapping[str, Any], trainer: str | None = None) -> list[Record]:
    """Return the episodes in a row: usually one, and none if it is not a rollout. `step` and `group` may be None."""
    try:
        return list(READERS.get(trainer or trainer_of(tuple(row)), read_columns)(row))
    except RecursionError:
        return []


def _read_whyrl(row: Mapping[str, Any]) -> Iterable[Record]:
    if not row.keys() & {"messages", "completion"}:
        return
    record = {key: value for key, value in row.items() if key != "segments"}
    if isinstance(rewards := row.get("rewards"), dict) and "correct" in rewards:
        record["score"] = rewards["correct"]
    if isinstance(turns := row.get("turns"), list) and turns and all(type(count) is int for count in turns):
        record["length"] = sum(turns)
    yield record


def _read_verl(row: Mapping[str, Any]) -> Iterable[Record]:
    for record in read_columns(row):
        if isinstance(uid := row.get("uid"), str):
            record["group"] = match[1] if (match := VERL_UID.fullmatch(uid)) else uid
        yield record


READERS: dict[str, Callable[[Mapping[str, Any]], Iterable[Record]]] = {"whyrl": _read_whyrl, "verl": _read_verl}
