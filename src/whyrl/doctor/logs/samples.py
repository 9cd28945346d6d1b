"""Collect the completions that a log holds, from rows of any shape, and subsample them to a bounded number."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from whyrl.doctor.logs.keys import counts_steps_of_samples, step_rank
from whyrl.doctor.logs.rollout_records import Record, read_columns
from whyrl.doctor.logs.rollout_records.columns import finite_number, numbers_in
from whyrl.doctor.logs.rollout_records.messages import lookup, to_text
from whyrl.envs import calls
from whyrl.runs import Sample

MAX_SAMPLES = 4000
MAX_GROUP_SIZE, MAX_OPEN_GROUPS = 64, 2**16
MAX_CHARACTERS = 20_000
MAX_CALLS, MAX_CALL_CHARACTERS = 50, 400  # for the tool calls of one episode
IS_TRUNCATED = {"length": True, "context": True, "stop": False, "turns": False}


@dataclass
class SampleBuffer:
    """Keeps up to `limit` samples. Past that it drops every other group, so whole groups span the run evenly."""

    limit: int = MAX_SAMPLES
    seen: int = 0
    step: int | None = None  # for rows that do not give their own
    _groups: list[list[Sample]] = field(default_factory=list)  # the groups whose number is a multiple of the stride
    _open: dict[int, tuple[int, int]] = field(default_factory=dict)  # the latest step's groups: their number and size
    _latest_step: int | None = None
    _group_count: int = 0
    _kept: int = 0
    _stride: int = 1

    def kept(self) -> list[Sample]:
        return [sample for group in self._groups for sample in group]

    def add(self, sample: Sample) -> None:
        self.seen += 1
        number = self._group_of(sample)
        if number % self._stride == 0:
            self._groups[number // self._stride].append(sample)
            self._kept += 1
        if self._kept > self.limit and len(self._groups) > 1:
            self._groups, self._stride = self._groups[::2], self._stride * 2
            self._kept = sum(map(len, self._groups))

    def add_record(self, record: Mapping[str, Any], numbers: Mapping[str, float]) -> None:
        """Add a row that holds one completion, or a list of completions beside a list of rewards."""
        counters = filter(counts_steps_of_samples, numbers)
        counter = min(counters, key=lambda name: step_rank(name) or (), default=None)
        step = int(numbers[counter]) if counter and abs(numbers[counter]) < 2**53 else self.step
        transcript = {"messages": record["messages"]} if "behaviours" in record and "messages" in record else {}
        for episode in read_columns(record):
            self.add(to_sample(episode | transcript | {"step": step}))

    def _group_of(self, sample: Sample) -> int:
        """Return the number of the sample's group. Within a step its rows may lie apart, as verl leaves them."""
        key = hash(sample.prompt)
        is_new = key not in self._open and (sample.step is None or len(self._open) == MAX_OPEN_GROUPS)
        if is_new or sample.step != self._latest_step:
            self._open, self._latest_step = {}, sample.step
        number, size = self._open.get(key, (0, MAX_GROUP_SIZE))
        if size == MAX_GROUP_SIZE:
            number, size, self._group_count = self._group_count, 0, self._group_count + 1
            self._groups += [[]] if number % self._stride == 0 else []
        self._open[key] = number, size + 1
        return number


def to_sample(record: Record) -> Sample:
    """Return the sample of a record of `read_rollouts`, with its texts shortened."""
    answer = record.get("answer")
    return Sample(
        step=record.get("step"),
        prompt=_to_text(record.get("prompt")),
        completion=_to_text(record.get("completion")),
        reward=finite_number(record.get("reward")),
        components=numbers_in(record.get("rewards")),
        answer=None if answer in (None, "") else _to_text(answer),
        truncated=IS_TRUNCATED.get(str(record.get("stop"))),
        advantage=finite_number(record.get("advantage")),
        checksum=_checksum(record),
        **_tool_call_fields(record),
    )


def _checksum(record: Record) -> int:
    """Sum up the contents of the turns. A tool call's id is left out, as it differs between equal episodes."""
    turns = record["messages"] if isinstance(record.get("messages"), list) else record.get("completion")
    return zlib.crc32(_whole_text(turns).encode(errors="replace"))


def _elide_middle(text: str, limit: int = MAX_CHARACTERS) -> str:
    half = limit // 2
    return text if len(text) <= limit else f"{text[:half]} […] {text[-half:]}"


def _tool_call_fields(record: Mapping[str, Any]) -> dict[str, Any]:
    """Return a sample's tool calls, if the row is an agent's and holds its whole transcript."""
    if not isinstance(record.get("messages"), list):
        return {}
    try:
        made = calls(record["messages"])
        formatted = [f"{call.name}({', '.join(map(str, call.arguments.values()))}) -> {call.result}" for call in made]
    except (AttributeError, KeyError, TypeError):
        return {"calls": []}
    brief = [_elide_middle(" ".join(call.split()), MAX_CALL_CHARACTERS) for call in formatted[-MAX_CALLS:]]
    return {"calls": brief, "invalid_calls": sum(call.error == "invalid" for call in made)}


def _to_text(value: Any) -> str:
    return _elide_middle(_whole_text(value))


def _whole_text(value: Any) -> str:
    if isinstance(value, list):  # chat messages
        value = "\n".join(to_text(lookup(turn, "content")) if isinstance(turn, dict) else str(turn) for turn in value)
    return "" if value is None else str(value)
