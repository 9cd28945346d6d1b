"""Questions with their accepted answers, from Search-R1's files and the usual QA data sets."""

import re
from dataclasses import replace
from typing import Any

from whyrl.envs.cells import as_text
from whyrl.envs.columns import ANSWER_COLUMNS
from whyrl.envs.literals import decoded
from whyrl.envs.problems import Problem, load_problems
from whyrl.errors import InputError
from whyrl.files.tables import find_column
from whyrl.recipe.schema import Task
from whyrl.rewards.references import ACCEPTED
from whyrl.rewards.text_answers import normalize_text

USUAL_COLUMNS = ("reward_model.ground_truth", ACCEPTED, "possible_answers", *ANSWER_COLUMNS)
INNER_KEYS = ("target", "text", "value", "aliases")  # Search-R1's, SQuAD's, and TriviaQA's two
# Search-R1's prompt spells out its own call format. The model is told the one that it is really to use.
OWN_FORMAT = re.compile(
    r"a search engine by <search> query </search>,? and it will [^.<]*<information> and </information>"
)


def read_questions(task: Task, source: str, split: str) -> list[Problem]:
    chosen = task.answer_column
    problems = load_problems(
        source,
        prompt_column=task.prompt_column,
        answer_column=chosen,
        prompt_template=task.prompt_template,
        need_answer=False,
        single_turn=False,
        split=split,
    )
    return [as_question(problem, (chosen,) if chosen else USUAL_COLUMNS) for problem in problems]


def as_question(problem: Problem, columns: tuple[str, ...]) -> Problem:
    try:
        accepted = next(filter(None, (answers_in(cell_at(problem.columns, name)) for name in columns)), [])
        aliases = answers_in(cell_at(problem.columns, "answer_aliases")) if len(columns) > 1 else []  # MuSiQue's
    except InputError as error:
        raise InputError(f"{problem.place}: the answer {error}.") from None
    if not accepted:
        raise InputError(
            f"{problem.place}: no answer. Give one or a list of them under `answer` or `{ACCEPTED}`, "
            "name their column in `task.answer_column`, or remove the row."
        )
    accepted, prompt = list(dict.fromkeys(accepted + aliases)), problem.prompt
    if isinstance(prompt, str):
        prompt = in_our_format(prompt)
    else:
        prompt = [message | {"content": in_our_format(message["content"])} for message in prompt]
    return replace(problem, prompt=prompt, answer=" | ".join(accepted), columns=problem.columns | {ACCEPTED: accepted})


def in_our_format(prompt: str) -> str:
    return OWN_FORMAT.sub("the search tool", prompt)


def cell_at(cell: Any, path: str) -> Any:
    """A dot looks inside an object, unless the column's own name has it."""
    if not isinstance(cell, dict):
        return None
    if name := find_column(cell, [path]):
        return decoded(cell[name])
    outer, _, inner = path.partition(".")
    return cell_at(cell_at(cell, outer), inner) if inner else None


def answers_in(cell: Any) -> list[str]:
    if isinstance(cell, dict):
        cell = [cell.get(key) for key in INNER_KEYS]
    if isinstance(cell, list):
        return [answer for item in cell for answer in answers_in(item)]
    text = as_text(cell).strip()
    return [text] if normalize_text(text) else []
