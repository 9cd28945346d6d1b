"""Tell from a row's keys which trainer wrote it, and read it as that trainer means it."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any

from whyrl.doctor.logs.rollout_records import nemo, verifiers
from whyrl.doctor.logs.rollout_records.columns import (
    Record,
    add_known,
    finite_number,
    numbers_in,
    read_columns,
    to_label,
    whole_number,
)
from whyrl.doctor.logs.rollout_records.messages import from_json, lookup, objects_in, split_opening, to_text, to_tools
from whyrl.doctor.signals import is_correctness

# The first trainer that has all the keys of one of its marks wrote the row.
MARKS = {
    "whyrl": (
        "completion rewards kept",
        "completion messages behaviours",
        "id prompt completion score truncated",
        "completion reward rewards segments",
        "completion messages turns tools",
    ),
    "nemo-gym": ("responses_create_params response",),
    "verifiers": (
        "traces task",
        "traces ok",
        "nodes rewards",
        "example_id prompt completion reward",
        "id task prompt completion reward",
    ),
    "slime": ("prompt response response_length status reward",),
    "nemo-rl": ("content rewards idx",),
    "art": ("group_index reward messages",),
    "skyrl": ("input_prompt output_response",),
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
        return list(READERS.get(trainer or trainer_of(tuple(row)), _read_other)(row))
    except RecursionError:
        return []


def _read_whyrl(row: Mapping[str, Any]) -> Iterable[Record]:
    if not row.keys() & {"messages", "completion"}:
        return
    record = {key: value for key, value in row.items() if key != "segments"}
    if isinstance(rewards := row.get("rewards"), dict) and "correct" in rewards:
        record["score"] = rewards["correct"]
    if isinstance(turns := row.get("turns"), list) and turns and all(type(count) is int for count in turns):
        record.setdefault("length", sum(turns))
    elif type(row.get("tokens")) is int:  # in an evaluation
        record["length"] = row["tokens"]
    yield record


def _read_verl(row: Mapping[str, Any]) -> Iterable[Record]:
    for record in read_columns(row):
        if isinstance(uid := row.get("uid"), str):
            record["group"] = match[1] if (match := VERL_UID.fullmatch(uid)) else uid
        yield record


def _read_slime(row: Mapping[str, Any]) -> Iterable[Record]:
    """Yield a sample's record. Its reward is a number, or an object of them from which `--reward-key` chooses."""
    fields = {key: row.get(key) for key in ("step", "prompt", "response", "response_length", "group_index", "status")}
    scores = numbers_in(row["reward"]) if isinstance(row["reward"], dict) else {"reward": row["reward"]}
    metadata, status = row.get("metadata"), row["status"]
    is_failed = status in ("aborted", "failed")
    for record in read_columns(fields | scores | fields):
        yield add_known(
            record,
            answer=None if row.get("label") is None else to_text(row["label"]),
            source=to_label(lookup(metadata, "source_name") or lookup(metadata, "data_source")),
            stop="fault" if is_failed else None,
            error=f"The generation's status is {status}." if is_failed else None,
        )


def _read_verifiers(row: Mapping[str, Any]) -> Iterable[Record]:
    is_result = row.keys() >= {"prompt", "completion", "reward"}
    return verifiers.read_result(row) if is_result else verifiers.read_episode(row)


def _read_transcript(row: Mapping[str, Any]) -> Iterable[Record]:
    """Yield the record of a row with a whole conversation and its reward, as ART and many custom loops write."""
    messages = objects_in(from_json(row["messages"])) or _last_exchange(row)
    # ART marks the turns that it sampled, which tells them from few-shot examples.
    first = next((index for index, message in enumerate(messages) if message.get("trainable")), None)
    opening, replies = split_opening(messages) if first is None else (messages[:first], messages[first:])
    if not replies:
        return
    metrics = numbers_in(from_json(row.get("metrics")))
    scores = {name: value for name, value in metrics.items() if is_correctness(name)}
    for record in read_columns({**row, "prompt": opening, "completion": replies}):
        yield add_known(
            record | {"reward": finite_number(row["reward"])},
            score=next(iter(scores.values()), None),
            length=whole_number(metrics.get("completion_tokens")),
            tools=to_tools(row.get("tools")) if "messages" in record else None,
        )


def _last_exchange(row: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the conversation of a trajectory that ART recorded as requests and responses."""
    exchanges = objects_in(lookup(from_json(row.get("trajectory_json")), "exchanges", "chat_completions"))
    last = exchanges[-1] if exchanges else {}
    replies = [choice.get("message") for choice in objects_in(lookup(last, "response", "choices"))[:1]]
    return objects_in(lookup(last, "request", "messages")) + objects_in(replies)


def _read_other(row: Mapping[str, Any]) -> Iterable[Record]:
    records = list(read_columns(row))
    return records or (_read_transcript(row) if "messages" in row and "reward" in row else ())


READERS: dict[str, Callable[[Mapping[str, Any]], Iterable[Record]]] = {
    "whyrl": _read_whyrl,
    "verl": _read_verl,
    "slime": _read_slime,
    "verifiers": _read_verifiers,
    "nemo-gym": nemo.read_gym_rollout,
    "nemo-rl": nemo.read_training_sample,
    "art": _read_transcript,
}
