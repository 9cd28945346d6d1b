"""Collect the completions that a log holds, from rows of any shape, and subsample them to a bounded number."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from typing import Any

from whyrl.doctor.logs.keys import component_name, counts_steps_of_samples, reward_rank, step_rank
from whyrl.files.numbers import to_number
from whyrl.files.tables import find_column
from whyrl.runs import Sample

MAX_SAMPLES = 4000
MAX_GROUP_SIZE = 64
MAX_FIELDS = 100  # of a row that holds a list of completions: each of them gets a copy
MAX_CHARACTERS = 20_000
MAX_CALLS, MAX_CALL_CHARACTERS = 50, 400  # for the tool calls of one episode

COMPLETION_KEYS = (
    *("completion", "completions", "response", "responses", "output", "outputs", "generation", "generations"),
    *("generated_text", "completion_text", "response_text", "model_output", "model_response", "sample_completion"),
    *("solution_str", "final_program", "program", "code", "prediction", "text"),
)
PROMPT_KEYS = ("prompt", "prompts", "input", "question", "query", "problem", "instruction", "task", "messages")
ANSWER_KEYS = ("answer", "ground_truth", "gts", "gt", "gold", "gold_answer", "reference", "target", "solution", "label")
STOP_KEYS = ("stop", "finish_reason", "stop_reason", "truncated", "is_truncated", "status")


@dataclass
class SampleBuffer:
    """Keeps up to `MAX_SAMPLES` samples. Past that it drops every other group, so whole groups span the run evenly."""

    seen: int = 0
    step: int | None = None  # for rows that do not give their own
    _groups: list[list[Sample]] = field(default_factory=list)
    _latest: tuple[int | None, str] | None = None
    _in_group: int = 0
    _group_count: int = 0
    _kept: int = 0
    _stride: int = 1

    def kept(self) -> list[Sample]:
        return [sample for group in self._groups for sample in group]

    def add(self, sample: Sample) -> None:
        self.seen += 1
        if (sample.step, sample.prompt) != self._latest or self._in_group == MAX_GROUP_SIZE:
            self._start_group(sample)
        self._in_group += 1
        if (self._group_count - 1) % self._stride == 0:
            self._groups[-1].append(sample)
            self._kept += 1

    def add_record(self, record: Mapping[str, Any], numbers: Mapping[str, float]) -> None:
        """Add a row that holds one completion, or a list of completions beside a list of rewards."""
        key = completion_key(tuple(record))
        if key is None:
            return
        counters = filter(counts_steps_of_samples, numbers)
        counter = min(counters, key=lambda name: step_rank(name) or (), default=None)
        step = int(numbers[counter]) if counter and abs(numbers[counter]) < 2**53 else self.step
        texts = record[key]
        if isinstance(texts, list) and texts and isinstance(texts[0], str):
            fields = dict(islice(record.items(), MAX_FIELDS)) | {key: texts}
            for index in range(len(texts)):
                row = {name: _item_at(value, index, len(texts)) for name, value in fields.items()}
                self.add(_to_sample(row, key, step))
        elif _is_completion(texts, has_prompt=find_column(record, PROMPT_KEYS) is not None):
            self.add(_to_sample(record, key, step))

    def _start_group(self, sample: Sample) -> None:
        if self._kept > MAX_SAMPLES - MAX_GROUP_SIZE:
            self._groups, self._stride = self._groups[::2], self._stride * 2
            self._kept = sum(map(len, self._groups))
        if self._group_count % self._stride == 0:
            self._groups.append([])
        self._latest, self._in_group = (sample.step, sample.prompt), 0
        self._group_count += 1


@lru_cache(maxsize=256)
def completion_key(keys: tuple[str, ...]) -> str | None:
    return find_column(keys, COMPLETION_KEYS)


def _elide_middle(text: str, limit: int = MAX_CHARACTERS) -> str:
    half = limit // 2
    return text if len(text) <= limit else f"{text[:half]} […] {text[-half:]}"


def _is_completion(cell: Any, *, has_prompt: bool) -> bool:
    """Return whether a cell holds a completion. Without a prompt, an empty cell is a gap and a number is a count."""
    if isinstance(cell, str):
        return has_prompt or (bool(cell) and _finite_number(cell) is None)
    return isinstance(cell, list) and bool(cell) and isinstance(cell[0], dict)


def _item_at(value: Any, index: int, count: int) -> Any:
    return value[index] if isinstance(value, list) and len(value) == count else value


def _to_sample(record: Mapping[str, Any], key: str, step: int | None) -> Sample:
    prompt, answer, stop = (find_column(record, names) for names in (PROMPT_KEYS, ANSWER_KEYS, STOP_KEYS))
    texts = (key, prompt, answer, stop)
    parsed = {name: _finite_number(cell) for name, cell in record.items() if name not in texts}
    numbers = {name: number for name, number in parsed.items() if number is not None}
    ranked = {name: rank for name in record if name not in texts and (rank := reward_rank(name))}
    ranked = {name: rank for name, rank in ranked.items() if not isinstance(record[name], dict)}
    total = min(ranked, key=ranked.__getitem__, default="")
    components = {part: value for name, value in numbers.items() if name != total and (part := component_name(name))}
    if isinstance(parts := record.get("rewards"), dict):
        components |= {name: number for name, cell in parts.items() if (number := _finite_number(cell)) is not None}
    reward = numbers.get(total)
    if {"prompt", "completion", "advantage"} <= record.keys() and (not total or component_name(total)):
        # TRL's tables have a column for each reward function and none for their sum.
        components = {name: value for name, value in numbers.items() if name != "advantage" and not step_rank(name)}
        reward = sum(components.values()) if components else None
    return Sample(
        step=step,
        prompt=_to_text(record[prompt]) if prompt else "",
        completion=_to_text(record[key]),
        reward=reward,
        components=components,
        answer=_to_text(record[answer]) if answer and record[answer] not in (None, "") else None,
        truncated=_is_truncated(record[stop]) if stop else None,
        **_tool_call_fields(record),
    )


def _tool_call_fields(record: Mapping[str, Any]) -> dict[str, Any]:
    """Return a sample's tool calls, if the row is an agent's and holds its whole transcript."""
    if not (isinstance(record.get("messages"), list) and "behaviours" in record):
        return {}
    from whyrl.envs import calls

    try:
        made = calls(record["messages"])
        formatted = [f"{call.name}({', '.join(map(str, call.arguments.values()))}) -> {call.result}" for call in made]
    except (AttributeError, KeyError, TypeError):
        return {"calls": []}
    brief = [_elide_middle(" ".join(call.split()), MAX_CALL_CHARACTERS) for call in formatted[-MAX_CALLS:]]
    return {"calls": brief, "invalid_calls": sum(call.error == "invalid" for call in made)}


def _finite_number(cell: Any) -> float | None:
    number = None if isinstance(cell, str) and len(cell) > 40 else to_number(cell)
    return number if number is not None and math.isfinite(number) else None


def _to_text(value: Any) -> str:
    if isinstance(value, list):  # chat messages
        value = "\n".join(str(turn.get("content") or "") if isinstance(turn, dict) else str(turn) for turn in value)
    return _elide_middle("" if value is None else str(value))


def _is_truncated(stop: Any) -> bool | None:
    reason = str(stop).lower()
    if reason in ("length", "context", "max_tokens", "truncated", "true", "1"):
        return True
    return False if reason in ("stop", "turns", "eos", "completed", "false", "0") else None
