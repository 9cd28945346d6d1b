"""This module finds which column of a data set holds what, and builds prompts that span several columns."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from string import ascii_uppercase as LETTERS
from typing import Any

from whyrl.envs.fields import as_text, decode_cell, is_conversation, without_nulls
from whyrl.errors import InputError, did_you_mean
from whyrl.files.tables import Row, find_column
from whyrl.rewards.references import ACCEPTED

# The names are in order of preference. A dot looks inside a column of objects, as verl has them.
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
CLASS_COLUMNS = ("category", "intent", "class")  # Beside a question, these name its topic and not its answer.
COMPLETION_COLUMNS = ("completion", "response", "output", "solution", "extra_info.answer", "answer")
ID_COLUMNS = ("id", "unique_id", "uid", "uuid", "problem_id", "question_id", "task_id")

FIELD = re.compile(r"\{\{|\}\}|\{([^\W\d][\w .-]*)\}")
CHOSEN_LETTERS = re.compile(r"\(?[A-J](?:[ ,]*[A-J])*\)?")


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


def nonempty_columns(rows: list[Row], names: list[str]) -> list[str]:
    """Return the columns in which some row has a value."""
    return [name for name in names if any(cell_of(row, name) not in (None, "") for row in rows)]


def choose_column(source: str, rows: list[Row], names: list[str], named: str, usual: Sequence[str], role: str) -> str:
    """Return the column that the recipe has `named`, or else the first of the `usual` ones that is not empty."""
    if found := find_column(names, [named]) if named else _first(rows, names, usual):
        reject_duplicate_column(source, rows, names, found, is_chosen=bool(named))
        return found
    wanted = named or role
    no_answers = " If there are no answers, set `reward.correctness` to a function of yours, as `file.py:name`."
    raise InputError(
        f"{source}: no `{wanted}` column among {format_columns(names)}.{did_you_mean(wanted, names)} "
        f"Name the right one in `task.{role}_column`, or rename it to `{wanted}`."
        + (no_answers if role == "answer" and not named else "")
    )


def _first(rows: list[Row], names: list[str], usual: Sequence[str]) -> str | None:
    return find_column(nonempty_columns(rows, names), usual) or find_column(names, usual)


def reject_duplicate_column(source: str, rows: list[Row], names: list[str], key: str, is_chosen: bool = False) -> None:
    """Refuse a second column of the same name with other values. Naming one settles `Answer` against `answer`."""
    spellings = [] if is_chosen else [name for name in names if is_one_of(name, [key, f"{key}.1"])]  # pandas' name
    for duplicate in (f"{key} (2)", *spellings):
        for row in rows if duplicate in names and duplicate != key else []:
            if key in row.values and duplicate in row.values and row.values[key] != row.values[duplicate]:
                raise InputError(
                    f"{source}: there are two `{key}` columns, and they differ at {row.place}. Remove or rename one."
                )


def format_columns(names: list[str]) -> str:
    return ", ".join(f"`{name[:40]}`" for name in names[:20]) or "its columns"


@contextmanager
def cell_error_context(place: str, column: str) -> Iterator[None]:
    """Prefix any InputError raised inside with the row and the column that it is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: `{column}` {error}.") from None


def unpadded_cell(row: Row, key: str) -> Any:
    """Return the cell without the null fields that Arrow adds from other rows."""
    return without_nulls(cell_of(row, key)) if row.is_padded else cell_of(row, key)


def prompt_cell(row: Row, key: str, with_body: bool = True) -> Any:
    """Return the prompt's cell. Alpaca's layout splits a prompt in two, and so do SVAMP's and ASDiv's."""
    if not isinstance(cell := unpadded_cell(row, key), str):
        return cell
    if key.lower() == "instruction" and (more := as_text(cell_of(row, "input")).strip()):
        return f"{cell}\n\n{more}"
    body = cell_of(row, "body") if with_body and is_one_of(key, ["question"]) else None
    return f"{body.strip()}\n{cell}" if isinstance(body, str) and body.strip() not in cell else cell


def template_columns(template: str, names: list[str], source: str) -> list[str]:
    """Return the columns that the template names, as the source spells them."""
    columns = []
    for field in filter(None, FIELD.findall(template)):
        if not (column := find_column(names, [field])):
            raise InputError(
                f"{source}: `task.prompt_template` names `{field}`, which is not among {format_columns(names)}."
                f"{did_you_mean(field, names)} For braces that are text, write {{{{{field}}}}}."
            )
        columns.append(column)
    if not columns:
        raise InputError("`task.prompt_template` names no column. Write each in braces, as in {question}.")
    return columns


def fill_template(template: str, row: Row) -> str:
    """Return the template with the row's cells in it. Braces that name no column, as in \\boxed{}, stay."""

    def replacement(field: re.Match[str]) -> str:
        if not field[1]:
            return field[0][0]
        cell = cell_of(row, field[1])
        return as_text(json.dumps(cell, ensure_ascii=False, default=str) if isinstance(cell, list | dict) else cell)

    cells = [cell_of(row, field) for field in FIELD.findall(template) if field]
    if any(map(is_conversation, cells)):
        raise InputError("names a column of messages. It takes only text: use `task.system_prompt` in its place")
    if all(cell in (None, "") for cell in cells):
        raise InputError("names only empty cells. Fill them in, or remove the row")
    return FIELD.sub(replacement, template)


def chosen_letters(rows: list[Row], choice_key: str, answer_key: str) -> list[str] | None:
    """Return each row's answer as a letter if the answers point at choices: as letters, or as positions from 0."""
    answers = [str(cell_of(row, answer_key)).strip() for row in rows]
    if all(map(CHOSEN_LETTERS.fullmatch, answers)):
        return answers
    choices = [_choices(row, choice_key) for row in rows]
    pairs = list(zip(answers, choices, strict=True))
    if not all(isinstance(each, list) and answer in map(str, range(len(each[:26]))) for answer, each in pairs):
        return None
    if all(answer in map(str, each) for answer, each in pairs):
        return None  # The answers are the choices themselves.
    if "0" not in answers:
        raise InputError(
            f"holds positions in `{choice_key}`, but no 0 shows whether they count from 0 or from 1. Write letters"
        )
    return [LETTERS[int(answer)] for answer in answers]


def with_choices(question: str, row: Row, choice_key: str) -> str:
    """Return the question with its choices under it, unless it lists them itself."""
    choices = _choices(row, choice_key)
    if isinstance(choices, dict):
        is_arc = isinstance(choices.get("text"), list) and isinstance(choices.get("label"), list)
        labelled = list(zip(choices["label"], choices["text"], strict=False) if is_arc else choices.items())
    else:
        labelled = list(zip(LETTERS, choices, strict=False)) if isinstance(choices, list) else [("A", choices)]
    texts = {label: as_text(text).strip() for label, text in labelled if text not in (None, "")}
    if all(text in question for text in texts.values()) and re.search(r"\bB[).:]", question):
        return question
    has_labels = not isinstance(choices, list | dict) or all(
        re.match(rf"\(?{re.escape(str(label))} ?[).:]", text, re.IGNORECASE) for label, text in texts.items()
    )
    return "\n".join([question, *(text if has_labels else f"{label}. {text}" for label, text in texts.items())])


def _choices(row: Row, key: str) -> Any:
    return decode_cell(cell_of(row, key))
