"""Which column of a data set holds what."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from whyrl.errors import InputError, did_you_mean
from whyrl.files.tables import Row, find_column
from whyrl.rewards.references import ACCEPTED

# In order of preference. A dot looks inside a column of objects, as verl has them.
CHAT_COLUMNS = ("messages", "conversations", "conversation")
QUESTION_COLUMNS = ("prompt", "question", "problem", "instruction", "query", "input")
TEXT_COLUMNS = ("text", "sentence", "utterance", "content")
CHOICE_COLUMNS = ("choices", "options")
ANSWER_COLUMNS = (
    *("reward_model.ground_truth", "answer", "final_answer", "ground_truth", "expected_answer", "gold_answer"),
    *("correct_answer", "reference_answer", "gold", "target", "label", "reference", "answers", ACCEPTED),
    "extra_info.answer",
)
SOLUTION_COLUMNS = ("solution", "completion", "response", "output")
CLASS_COLUMNS = ("category", "intent", "class")  # beside a question, these name its topic and not its answer
COMPLETION_COLUMNS = ("completion", "response", "output", "solution", "extra_info.answer", "answer")
ID_COLUMNS = ("id", "unique_id", "uid", "uuid", "problem_id", "question_id", "task_id")


def is_one_of(key: str, names: Sequence[str]) -> bool:
    return find_column([key], names) is not None


def column_names(rows: list[Row]) -> list[str]:
    names = dict.fromkeys(name for row in rows for name in row.values)
    for name, cell in rows[0].values.items():
        if isinstance(cell, dict):
            names |= dict.fromkeys(f"{name}.{inner}" for inner in cell)
    return list(names)


def cell_of(row: Row, key: str) -> Any:
    """Return the cell under `key`, which this row may spell in another case or hold inside an object."""
    if name := (key if key in row.values else find_column(row.values, [key])):
        return row.values[name]
    outer, _, inner = key.partition(".")
    holder = row.values.get(outer)
    return holder.get(inner) if isinstance(holder, dict) else None


def filled(rows: list[Row], names: list[str]) -> list[str]:
    """Return the columns in which some row has a value."""
    return [name for name in names if any(cell_of(row, name) not in (None, "") for row in rows)]


def choose(source: str, rows: list[Row], names: list[str], chosen: str, usual: Sequence[str], what: str) -> str:
    """Return the column that the recipe has `chosen`, or else the first of the `usual` ones that is not empty."""
    if found := find_column(names, [chosen]) if chosen else _first(rows, names, usual):
        refuse_twin(source, rows, names, found, is_chosen=bool(chosen))
        return found
    wanted = chosen or what
    no_answers = " If there are no answers, set `reward.correctness` to a function of yours, as `file.py:name`."
    raise InputError(
        f"{source}: no `{wanted}` column among {listed(names)}.{did_you_mean(wanted, names)} "
        f"Name the right one in `task.{what}_column`, or rename it to `{wanted}`."
        + (no_answers if what == "answer" and not chosen else "")
    )


def _first(rows: list[Row], names: list[str], usual: Sequence[str]) -> str | None:
    return find_column(filled(rows, names), usual) or find_column(names, usual)


def refuse_twin(source: str, rows: list[Row], names: list[str], key: str, is_chosen: bool = False) -> None:
    """Refuse a second column of the same name with other values. Naming one settles `Answer` against `answer`."""
    spellings = [] if is_chosen else [name for name in names if is_one_of(name, [key, f"{key}.1"])]  # pandas' name
    for twin in (f"{key} (2)", *spellings):
        for row in rows if twin in names and twin != key else []:
            if key in row.values and twin in row.values and row.values[key] != row.values[twin]:
                raise InputError(
                    f"{source}: there are two `{key}` columns, and they differ at {row.place}. Remove or rename one."
                )


def listed(names: list[str]) -> str:
    return ", ".join(f"`{name[:40]}`" for name in names[:20]) or "its columns"


@contextmanager
def blame(place: str, column: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: `{column}` {error}.") from None
