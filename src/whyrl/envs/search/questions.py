"""This module loads questions from Search-R1's files and the usual QA data sets, and scores short answers."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from whyrl.envs.columns import ANSWER_COLUMNS
from whyrl.envs.fields import as_text, decode_cell
from whyrl.envs.problems import Problem, load_problems
from whyrl.errors import InputError
from whyrl.files.tables import find_column
from whyrl.recipe.sections import TaskConfig
from whyrl.rewards.references import ACCEPTED
from whyrl.rewards.text_answers import normalize_text

USUAL_COLUMNS = ("reward_model.ground_truth", ACCEPTED, "possible_answers", *ANSWER_COLUMNS)
INNER_KEYS = ("target", "text", "value", "aliases")  # These are Search-R1's, SQuAD's and TriviaQA's two.
# Search-R1's prompt spells out its own call format. It is removed, since the model is given whyrl's.
SEARCH_R1_FORMAT = re.compile(
    r"a search engine by <search> query </search>,? and it will [^.<]*<information> and </information>"
)

ARTICLES = ("a", "an", "the")
LETTER = r"[^\W\u3040-\u9fff]"  # This matches a letter of a script that puts spaces between its words.


def read_questions(task: TaskConfig, source: str, split: str) -> list[Problem]:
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
        prompt = without_call_format(prompt)
    else:
        prompt = [message | {"content": without_call_format(message["content"])} for message in prompt]
    return replace(problem, prompt=prompt, answer=" | ".join(accepted), columns=problem.columns | {ACCEPTED: accepted})


def without_call_format(prompt: str) -> str:
    return SEARCH_R1_FORMAT.sub("the search tool", prompt)


def cell_at(cell: Any, path: str) -> Any:
    """Return the cell at `path`, in which a dot looks inside an object unless the column's own name has it."""
    if not isinstance(cell, dict):
        return None
    if name := find_column(cell, [path]):
        return decode_cell(cell[name])
    outer, _, inner = path.partition(".")
    return cell_at(cell_at(cell, outer), inner) if inner else None


def answers_in(cell: Any) -> list[str]:
    if isinstance(cell, dict):
        cell = [cell.get(key) for key in INNER_KEYS]
    if isinstance(cell, list):
        return [answer for item in cell for answer in answers_in(item)]
    text = as_text(cell).strip()
    return [text] if normalize_text(text) else []


def token_f1(answer: str, accepted: Sequence[str], committed: bool = False) -> float:
    """Return SQuAD's word-level F1 against the closest reference.

    Plain F1 gives 2/3 for naming two candidates, where a guess between them gets 1/2. So a `committed` answer must have
    more than half of its words in the reference, which it cannot have for two references that share none.
    """
    predicted, best = bag_of_words(answer), 0.0
    for reference in map(bag_of_words, accepted):
        shared = (predicted & reference).total()
        if shared and (not committed or 2 * shared > predicted.total()):
            best = max(best, 2 * shared / (predicted.total() + reference.total()))
    return best


def bag_of_words(text: str) -> Counter[str]:
    words = re.findall(r"[\u3040-\u9fff]|[^\s\u3040-\u9fff]+", normalize_text(text))
    return Counter([word for word in words if word not in ARTICLES] or words)


def mentions(text: str, answers: Sequence[str]) -> bool:
    """Tell whether the text has an answer as whole words: "Paris's" mentions "Paris", but "Parisian" does not."""
    texts = {normalize_text(each) for each in (text, re.sub(r"['’]s\b", "", text))}
    wanted = "|".join(re.escape(answer) for answer in map(normalize_text, answers) if answer)
    return bool(wanted) and any(re.search(rf"(?<!{LETTER})(?:{wanted})(?!{LETTER})", each) for each in texts)
