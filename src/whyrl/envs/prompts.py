"""A prompt that is spread over several columns."""

import json
import re
from string import ascii_uppercase as LETTERS
from typing import Any

from whyrl.envs.cells import as_text, is_conversation, without_nulls
from whyrl.envs.columns import cell_of, is_one_of, listed
from whyrl.envs.literals import decoded
from whyrl.errors import InputError, did_you_mean
from whyrl.files.tables import Row, find_column

FIELD = re.compile(r"\{\{|\}\}|\{([^\W\d][\w .-]*)\}")
CHOSEN_LETTERS = re.compile(r"\(?[A-J](?:[ ,]*[A-J])*\)?")


def prompt_cell(row: Row, key: str, with_body: bool = True) -> Any:
    """Return the prompt's cell. Alpaca's layout splits a prompt in two, and so do SVAMP's and ASDiv's."""
    cell = cell_of(row, key)
    if not isinstance(cell, str):
        return without_nulls(cell) if row.is_padded else cell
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
                f"{source}: `task.prompt_template` names `{field}`, which is not among {listed(names)}."
                f"{did_you_mean(field, names)} For braces that are text, write {{{{{field}}}}}."
            )
        columns.append(column)
    if not columns:
        raise InputError("`task.prompt_template` names no column. Write each in braces, as in {question}.")
    return columns


def filled_in(template: str, row: Row) -> str:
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
        return None  # the answers are the choices themselves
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
    return decoded(cell_of(row, key))
