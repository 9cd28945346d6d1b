"""Problems for RL and demonstrations for SFT, from data sets in their usual layouts."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from whyrl.envs.cells import Message, as_answer, as_messages, as_prompt, as_schemas, as_text
from whyrl.envs.literals import decoded
from whyrl.envs.sources import read_source
from whyrl.errors import InputError, did_you_mean
from whyrl.files.tables import Row, find_column
from whyrl.rewards.references import ACCEPTED

__all__ = ["Demonstration", "Message", "Problem", "load_demonstrations", "load_problems"]

# In order of preference. A dot looks inside a column of objects, as verl has them.
CHAT_COLUMNS = ("messages", "conversations", "conversation")
QUESTION_COLUMNS = ("prompt", "question", "problem", "instruction", "query", "input")
ANSWER_COLUMNS = (
    *("reward_model.ground_truth", "answer", "final_answer", "ground_truth", "expected_answer", "gold_answer"),
    *("correct_answer", "reference_answer", "gold", "target", "label", "reference", "answers", ACCEPTED),
    "extra_info.answer",
)
SOLUTION_COLUMNS = ("solution", "completion", "response", "output")
COMPLETION_COLUMNS = ("completion", "response", "output", "solution", "extra_info.answer", "answer")
ID_COLUMNS = ("id", "unique_id", "uid", "uuid", "problem_id", "question_id", "task_id")
PROSE = re.compile(r"(?:\b[^\W\d]{2,}[,.]?\s+){3}")


@dataclass(frozen=True)
class Problem:
    id: str
    prompt: str | list[Message]
    answer: str | None
    columns: dict[str, Any] = field(default_factory=dict)  # all but the prompt, untouched, for reward functions
    place: str = ""  # such as "train.jsonl, line 7"


@dataclass(frozen=True)
class Demonstration:
    messages: list[Message]  # ends with an assistant message
    place: str = ""
    tools: list[dict[str, Any]] = field(default_factory=list)  # their schemas, if the row has them


def load_problems(
    source: str,
    *,
    prompt_column: str = "",
    answer_column: str = "",
    need_answer: bool = True,
    any_of: bool = False,
    split: str = "train",
) -> list[Problem]:
    """`need_answer=False` is for reward functions that read the columns themselves: an answer may then be None.

    With `any_of`, a list is a choice of answers, and not one answer in several parts.
    """
    rows = read_source(source, split)
    names = _column_names(rows)
    prompt_key = _choose(source, names, prompt_column, (*QUESTION_COLUMNS, *CHAT_COLUMNS, "text"), "prompt")
    usual_answers = (*ANSWER_COLUMNS, *SOLUTION_COLUMNS)
    others = [name for name in names if name != prompt_key]
    answer_key = None
    if answer_column or find_column(others, usual_answers) or (need_answer and not _is_chat(prompt_key)):
        answer_key = _choose(source, others, answer_column, usual_answers, "answer")
    is_solution = not answer_column and (answer_key is None or bool(find_column([answer_key], SOLUTION_COLUMNS)))
    id_key = find_column(names, ID_COLUMNS)
    other_keys = [name for name in dict.fromkeys(key for row in rows for key in row.values) if name != prompt_key]

    problems = []
    taken: Counter[str] = Counter()
    for row in rows:
        place = f"{source}, {row.place}"
        with _blame(place, prompt_key):
            prompt, reply = _prompt_and_reply(row, prompt_key)
        columns = {key: row.values.get(key) for key in other_keys}
        with _blame(place, answer_key or prompt_key):
            cell = _cell(row, answer_key) if answer_key else reply
            choices = listed if any_of and isinstance(listed := decoded(cell), list) else [cell]
            answer, *others_accepted = (_answer(each, is_solution, need_answer) for each in choices or [None])
        if any_of:
            columns[ACCEPTED] = [answer, *others_accepted]
        with _blame(place, id_key or "id"):
            name = (id_key and as_text(_cell(row, id_key)).strip()) or _digest(prompt)
        problems.append(Problem(_unused(name, taken), prompt, answer, columns, place))
    return problems


def load_demonstrations(source: str, *, split: str = "train") -> list[Demonstration]:
    rows = read_source(source, split)
    names = _column_names(rows)
    chat_key = find_column(names, CHAT_COLUMNS)
    prompt_key = chat_key or find_column(names, QUESTION_COLUMNS)
    completion_key = find_column(names, COMPLETION_COLUMNS)
    if not prompt_key or not (chat_key or completion_key):
        raise InputError(
            f"{source}: no demonstrations among the columns {_listed(names)}. "
            "Give `messages`, or `prompt` and `completion`."
        )
    return [_demonstration(row, f"{source}, {row.place}", prompt_key, completion_key) for row in rows]


def _demonstration(row: Row, place: str, prompt_key: str, completion_key: str | None) -> Demonstration:
    with _blame(place, prompt_key):
        messages = as_messages(_prompt_cell(row, prompt_key), "user")
    if _is_chat(prompt_key) and any(message["role"] == "assistant" for message in messages):
        while messages[-1]["role"] != "assistant":  # an episode may end on the environment's answer
            messages.pop()
    if messages[-1]["role"] != "assistant" and completion_key:
        with _blame(place, completion_key):
            messages += as_messages(_cell(row, completion_key), "assistant")
    last = messages[-1]
    if last["role"] != "assistant" or not (last["content"].strip() or "tool_calls" in last) or len(messages) < 2:
        raise InputError(f"{place}: nothing to learn from. Give a prompt, and end with the assistant's reply.")
    with _blame(place, "tools"):
        return Demonstration(messages, place, as_schemas(_cell(row, "tools")))


def _prompt_and_reply(row: Row, key: str) -> tuple[str | list[Message], str]:
    """A whole conversation ends with the reply, which the model must not be shown."""
    prompt, reply = as_prompt(_prompt_cell(row, key)), ""
    if isinstance(prompt, list):
        if _is_chat(key) and prompt[-1]["role"] == "assistant":
            reply = prompt.pop()["content"]
        if not prompt or prompt[-1]["role"] == "assistant":
            raise InputError("leaves the model nothing to answer. End the prompt with a user message")
    return prompt, reply


def _prompt_cell(row: Row, key: str) -> Any:
    cell = _cell(row, key)
    # Alpaca's layout splits a prompt in two.
    if key.lower() == "instruction" and isinstance(cell, str) and (more := as_text(_cell(row, "input")).strip()):
        return f"{cell}\n\n{more}"
    return cell


def _answer(cell: Any, is_solution: bool, needed: bool) -> str | None:
    try:
        answer = as_answer(cell)
        if not answer:
            raise InputError("holds no answer. Fill it in, or remove the row")
        if is_solution and isinstance(cell, str) and answer == cell.strip() and PROSE.search(answer):
            raise InputError("marks no final answer. Put it in \\boxed{}, or add an `answer` column")
    except InputError:
        if needed:
            raise
        return None
    return answer


def _is_chat(key: str) -> bool:
    return find_column([key], CHAT_COLUMNS) is not None


def _column_names(rows: list[Row]) -> list[str]:
    names = dict.fromkeys(name for row in rows for name in row.values)
    for name, cell in rows[0].values.items():
        if isinstance(cell, dict):
            names |= dict.fromkeys(f"{name}.{inner}" for inner in cell)
    return list(names)


def _cell(row: Row, key: str) -> Any:
    """The cell under `key`, which this row may spell in another case or hold inside an object."""
    if name := (key if key in row.values else find_column(row.values, [key])):
        return row.values[name]
    outer, _, inner = key.partition(".")
    holder = row.values.get(outer)
    return holder.get(inner) if isinstance(holder, dict) else None


def _choose(source: str, names: list[str], chosen: str, usual: Sequence[str], what: str) -> str:
    if found := find_column(names, [chosen] if chosen else usual):
        return found
    wanted = chosen or what
    no_answers = " If there are no answers, set `reward.correctness` to a function of yours, as `file.py:name`."
    raise InputError(
        f"{source}: no `{wanted}` column among {_listed(names)}.{did_you_mean(wanted, names)} "
        f"Name the right one in `task.{what}_column`, or rename it to `{wanted}`."
        + (no_answers if what == "answer" and not chosen else "")
    )


def _listed(names: list[str]) -> str:
    return ", ".join(f"`{name[:40]}`" for name in names[:20]) or "its columns"


@contextmanager
def _blame(place: str, column: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: `{column}` {error}.") from None


def _digest(prompt: str | list[Message]) -> str:
    return hashlib.sha256(json.dumps(prompt).encode()).hexdigest()[:12]


def _unused(name: str, taken: Counter[str]) -> str:
    taken[name] += 1
    return name if taken[name] == 1 else _unused(f"{name}#{taken[name]}", taken)
