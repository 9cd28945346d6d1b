"""Decide which column of a table of completions is what, once for each set of keys, and read rows by that layout."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any

from whyrl.doctor.logs.keys import component_name, counts_steps_of_samples, reward_rank, split_words, step_rank
from whyrl.doctor.logs.rollout_records.messages import conversation_fields, is_chat, to_messages, to_text
from whyrl.doctor.signals import is_correctness
from whyrl.envs.fields import decode_cell, is_conversation
from whyrl.files.numbers import to_number
from whyrl.files.tables import find_column

Record = dict[str, Any]

MAX_FIELDS = 100  # of a row that holds a list of completions: each of them gets a copy

COMPLETION_KEYS = (
    *("completion", "completions", "response", "responses", "output", "outputs", "generation", "generations"),
    *(
        "generated_text",
        "completion_text",
        "response_text",
        "model_output",
        "model_response",
        "output_response",
        "sample_completion",
    ),
    *("solution_str", "final_program", "program", "code", "prediction", "text"),
)
PROMPT_KEYS = (
    "prompt",
    "prompts",
    "input",
    "question",
    "query",
    "problem",
    "instruction",
    "task",
    "messages",
    "input_prompt",
)
# The other columns that a record takes over, under its own key.
COLUMNS = {
    "answer": "answer ground_truth gts gt gold gold_answer golden_answer reference target solution label",
    "stop": "stop finish_reason stop_reason truncated is_truncated status",
    "group": "group group_id group_index group_idx",
    "id": "prompt_id problem_id question_id example_id task_id instance_id",
    "source": "data_source source dataset env_name",
    "advantage": "advantage advantages adv",
    "length": "completion_tokens completion_length response_length response_tokens output_tokens num_tokens",
    "error": "error",
}
STOPS = {
    **dict.fromkeys(("length", "max_tokens", "truncated", "true", "1"), "length"),
    **dict.fromkeys(("stop", "eos", "completed", "false", "0"), "stop"),
    **{word: word for word in ("context", "turns", "fault")},
}


@dataclass(frozen=True)
class Layout:
    """The columns behind the keys of a record."""

    completion: str
    prompt: str | None
    steps: tuple[str, ...]  # best first
    named: dict[str, str]  # by the keys of `COLUMNS`
    totals: tuple[str, ...]  # best first; there is none in TRL's tables
    components: dict[str, str]  # the name of the component in each column
    sums_components: bool


@lru_cache(maxsize=256)
def completion_key(keys: tuple[str, ...]) -> str | None:
    return find_column(keys, COMPLETION_KEYS)


@lru_cache(maxsize=256)
def layout_of(keys: tuple[str, ...]) -> Layout | None:
    """Return the layout of rows with these keys, or None if no column holds a completion."""
    if (completion := completion_key(keys)) is None:
        return None
    prompt = find_column(keys, PROMPT_KEYS)
    named = {field: column for field, names in COLUMNS.items() if (column := find_column(keys, names.split()))}
    others = [key for key in keys if key not in (completion, prompt, *named.values())]
    steps = sorted(filter(counts_steps_of_samples, others), key=lambda key: step_rank(key) or ())
    totals = sorted(filter(reward_rank, others), key=lambda key: reward_rank(key) or ())
    components = {key: name for key in others if (name := component_name(key))}
    # TRL's tables have a column for each reward function and none for their sum.
    is_trl = {"prompt", "completion", "advantage"} <= set(keys) and (not totals or totals[0] in components)
    if is_trl:
        totals, components = [], {key: key for key in others if not step_rank(key)}
    elif "score" in keys and ({"input", "output"} <= set(keys) or "group_index" in keys):
        # In verl and slime, `score` is the reward, and the rest are the reward function's other values.
        totals = ["score"]
        components = {key: components.get(key, key) for key in others if key in components or _is_score(key)}
    return Layout(completion, prompt, tuple(steps), named, tuple(totals), components, is_trl)


def read_columns(row: Mapping[str, Any]) -> Iterator[Record]:
    """Yield the record of a row that holds one completion, or those of a list of them beside a list of rewards."""
    if (layout := layout_of(tuple(row))) is None:
        return
    texts = row[layout.completion]
    if isinstance(texts, list) and texts and isinstance(texts[0], str):
        fields = dict(islice(row.items(), MAX_FIELDS)) | {layout.completion: texts}
        for index in range(len(texts)):
            yield _to_record({name: _item_at(cell, index, len(texts)) for name, cell in fields.items()}, layout)
    elif _is_completion(texts, has_prompt=layout.prompt is not None):
        yield _to_record(row, layout)


def new_record(prompt: Any, completion: Any, reward: Any, rewards: dict[str, float]) -> Record:
    """Return a record with the keys that every one has. The prompt and the completion are each text or messages."""
    prompt, completion = _decode_chat(prompt), _decode_chat(completion)
    prompt = to_messages(prompt, "user") if is_chat(prompt) else to_text(prompt)
    record: Record = {"step": None, "group": None, "prompt": prompt, "completion": completion, "answer": None}
    record |= {"reward": finite_number(reward), "rewards": rewards, "stop": None, "error": None}
    if is_chat(completion):
        opening = [{"role": "user", "content": prompt}] if prompt and isinstance(prompt, str) else list(prompt)
        record |= conversation_fields(opening, to_messages(completion, "assistant"))
    elif not isinstance(completion, str):
        record["completion"] = to_text(completion)
    if rewards and (name := _correctness_component(tuple(rewards))):
        record["score"] = rewards[name]
    return record


def add_known(record: Record, **fields: Any) -> Record:
    """Return the record with those of the fields that are not None."""
    return record | {key: value for key, value in fields.items() if value is not None}


def finite_number(cell: Any) -> float | None:
    if type(cell) is not float:
        cell = None if cell is None or (isinstance(cell, str) and len(cell) > 40) else to_number(cell)
    return cell if cell is not None and math.isfinite(cell) else None


def whole_number(cell: Any) -> int | None:
    number = finite_number(cell)
    return int(number) if number is not None and abs(number) < 2**53 else None


def numbers_in(cell: Any) -> dict[str, float]:
    """Return the finite numbers of an object by name."""
    items = cell.items() if isinstance(cell, dict) else ()
    return {str(name): number for name, value in items if (number := finite_number(value)) is not None}


def to_label(cell: Any) -> int | str | None:
    """Return a cell that names a prompt or a group as a whole number or as text."""
    return None if cell is None or cell == "" else cell if type(cell) is int else str(cell)


def _to_record(row: Mapping[str, Any], layout: Layout) -> Record:
    total = next((key for key in layout.totals if not isinstance(row.get(key), dict)), "")
    rewards = {
        name: number
        for key, name in layout.components.items()
        if key != total and (number := finite_number(row.get(key))) is not None
    }
    if layout.sums_components:
        # TRL's rewards are floats, like its advantage. What a reward function adds with `log_extra` is seldom one.
        rewards = {
            key: number for key, number in rewards.items() if type(row[key]) in (float, type(row.get("advantage")))
        }
    if "rewards" in row:
        rewards |= numbers_in(row["rewards"])
    reward = sum(rewards.values()) if layout.sums_components and rewards else row.get(total)
    if isinstance(reward, list):  # SkyRL has one for each token.
        reward = sum(filter(None, map(finite_number, reward)))
    record = new_record(row.get(layout.prompt or ""), row[layout.completion], reward, rewards)
    for key in layout.steps:
        if (step := whole_number(row.get(key))) is not None:
            record["step"] = step
            break
    for field, key in layout.named.items():
        if (cell := row.get(key)) is not None and cell != "" and (value := _READERS[field](cell)) is not None:
            record[field] = value
    return record


@lru_cache(maxsize=256)
def _correctness_component(names: tuple[str, ...]) -> str | None:
    return next((name for name in ("correct", "acc") if name in names), None) or next(
        filter(is_correctness, names), None
    )


def _decode_chat(cell: Any) -> Any:
    """Return the messages that a table stores as text. Any other cell stays as it is."""
    if type(cell) is str and cell[:2] == "[{" and is_conversation(cell) and is_conversation(turns := decode_cell(cell)):
        return turns
    return cell


def _is_score(key: str) -> bool:
    return "score" in split_words(key) or is_correctness(key)


def _is_completion(cell: Any, *, has_prompt: bool) -> bool:
    """Return whether a cell holds a completion. Without a prompt, an empty cell is a gap and a number is a count."""
    if isinstance(cell, str):
        return has_prompt or (bool(cell) and finite_number(cell) is None)
    return is_chat(cell)


def _item_at(value: Any, index: int, count: int) -> Any:
    return value[index] if isinstance(value, list) and len(value) == count else value


_READERS: dict[str, Any] = {
    "answer": lambda cell: cell,
    "stop": lambda cell: STOPS.get(str(cell).strip().lower()),
    "group": to_label,
    "id": to_label,
    "source": str,
    "advantage": finite_number,
    "length": whole_number,
    "error": lambda cell: str(cell) if cell and str(cell).lower() not in ("false", "0", "none", "nan") else None,
}
