"""Logged completions, from rows of any shape, thinned to a bounded number."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from typing import Any

from whyrl.doctor.logs.key_heuristics import component_name, counts_steps_of_samples, reward_rank, step_rank
from whyrl.files.numbers import to_number
from whyrl.files.tables import find_column
from whyrl.runs import Sample

MAX_SAMPLES = 4000
MAX_GROUP = 64
MAX_FIELDS = 100  # of a row that holds a list of completions: each of them gets a copy
MAX_CHARACTERS = 20_000
MAX_CALLS, MAX_CALL = 50, 400  # of an episode, and characters of each

COMPLETION_KEYS = (
    *("completion", "completions", "response", "responses", "output", "outputs", "generation", "generations"),
    *("generated_text", "completion_text", "response_text", "model_output", "model_response", "sample_completion"),
    *("solution_str", "final_program", "program", "code", "prediction", "text"),
)
PROMPT_KEYS = ("prompt", "prompts", "input", "question", "query", "problem", "instruction", "task", "messages")
ANSWER_KEYS = ("answer", "ground_truth", "gts", "gt", "gold", "gold_answer", "reference", "target", "solution", "label")
STOP_KEYS = ("stop", "finish_reason", "stop_reason", "truncated", "is_truncated", "status")


@dataclass
class Samples:
    """Past MAX_SAMPLES every other group is dropped, so those kept are whole and span the run evenly."""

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
        if (sample.step, sample.prompt) != self._latest or self._in_group == MAX_GROUP:
            self._start_group(sample)
        self._in_group += 1
        if (self._group_count - 1) % self._stride == 0:
            self._groups[-1].append(sample)
            self._kept += 1

    def add_record(self, record: Mapping[str, Any], numbers: Mapping[str, float]) -> None:
        """A row that holds one completion, or a list of them beside a list of rewards."""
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
                row = {name: _nth(value, index, len(texts)) for name, value in fields.items()}
                self.add(_sample(row, key, step))
        elif _is_completion(texts, has_prompt=find_column(record, PROMPT_KEYS) is not None):
            self.add(_sample(record, key, step))

    def _start_group(self, sample: Sample) -> None:
        if self._kept > MAX_SAMPLES - MAX_GROUP:
            self._groups, self._stride = self._groups[::2], self._stride * 2
            self._kept = sum(map(len, self._groups))
        if self._group_count % self._stride == 0:
            self._groups.append([])
        self._latest, self._in_group = (sample.step, sample.prompt), 0
        self._group_count += 1


@lru_cache(maxsize=256)
def completion_key(keys: tuple[str, ...]) -> str | None:
    return find_column(keys, COMPLETION_KEYS)


def shortened(text: str, limit: int = MAX_CHARACTERS) -> str:
    half = limit // 2
    return text if len(text) <= limit else f"{text[:half]} […] {text[-half:]}"


def _is_completion(cell: Any, *, has_prompt: bool) -> bool:
    """With no prompt beside it, an empty cell is a gap, and a number is a count."""
    if isinstance(cell, str):
        return has_prompt or (bool(cell) and _finite(cell) is None)
    return isinstance(cell, list) and bool(cell) and isinstance(cell[0], dict)


def _nth(value: Any, index: int, count: int) -> Any:
    return value[index] if isinstance(value, list) and len(value) == count else value


def _sample(record: Mapping[str, Any], key: str, step: int | None) -> Sample:
    prompt, answer, stop = (find_column(record, names) for names in (PROMPT_KEYS, ANSWER_KEYS, STOP_KEYS))
    texts = (key, prompt, answer, stop)
    numbers = {
        name: number for name, cell in record.items() if name not in texts and (number := _finite(cell)) is not None
    }
    ranked = {name: rank for name in record if name not in texts and (rank := reward_rank(name))}
    ranked = {name: rank for name, rank in ranked.items() if not isinstance(record[name], dict)}
    total = min(ranked, key=ranked.__getitem__, default="")
    components = {part: value for name, value in numbers.items() if name != total and (part := component_name(name))}
    if isinstance(parts := record.get("rewards"), dict):
        components |= {name: number for name, cell in parts.items() if (number := _finite(cell)) is not None}
    reward = numbers.get(total)
    if {"prompt", "completion", "advantage"} <= record.keys() and (not total or component_name(total)):
        # TRL's tables have a column for each reward function and none for their sum.
        components = {name: value for name, value in numbers.items() if name != "advantage" and not step_rank(name)}
        reward = sum(components.values()) if components else None
    return Sample(
        step=step,
        prompt=_text(record[prompt]) if prompt else "",
        completion=_text(record[key]),
        reward=reward,
        components=components,
        answer=_text(record[answer]) if answer and record[answer] not in (None, "") else None,
        truncated=_truncated(record[stop]) if stop else None,
        **_calls(record),
    )


def _calls(record: Mapping[str, Any]) -> dict[str, Any]:
    """An agent's line has its whole transcript beside its last turn."""
    if not (isinstance(record.get("messages"), list) and "behaviours" in record):
        return {}
    from whyrl.envs import calls

    try:
        made = calls(record["messages"])
        told = [f"{call.name}({', '.join(map(str, call.arguments.values()))}) -> {call.result}" for call in made]
    except (AttributeError, KeyError, TypeError):
        return {"calls": []}
    brief = [shortened(" ".join(call.split()), MAX_CALL) for call in told[-MAX_CALLS:]]
    return {"calls": brief, "invalid_calls": sum(call.error == "invalid" for call in made)}


def _finite(cell: Any) -> float | None:
    number = None if isinstance(cell, str) and len(cell) > 40 else to_number(cell)
    return number if number is not None and math.isfinite(number) else None


def _text(value: Any) -> str:
    if isinstance(value, list):  # chat messages
        value = "\n".join(str(turn.get("content") or "") if isinstance(turn, dict) else str(turn) for turn in value)
    return shortened("" if value is None else str(value))


def _truncated(stop: Any) -> bool | None:
    reason = str(stop).lower()
    if reason in ("length", "context", "max_tokens", "truncated", "true", "1"):
        return True
    return False if reason in ("stop", "turns", "eos", "completed", "false", "0") else None
