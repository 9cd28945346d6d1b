"""These functions find the rows of an eval set that are not independent evidence: repeats, and those trained on."""

import re
from collections import Counter
from typing import Any

from whyrl.envs.columns import FIELD, QUESTION_COLUMNS, TEXT_COLUMNS
from whyrl.envs.problems import ID_COLUMNS, Problem
from whyrl.files.tables import find_column
from whyrl.trainer.metrics import MAX_SOURCES, data_source_of
from whyrl.trainer.setup import RunSetup

ROW_NUMBERS = (*ID_COLUMNS, "idx", "index")
QUESTION = "whyrl:question"


def repeats(setup: RunSetup, problems: list[Problem]) -> dict[str, str]:
    """Map the id of each row that repeats an earlier problem to the id of that one."""
    first: dict[str, str] = {}
    parts = zip(problems, hidden_parts(setup, problems), strict=True)
    ids = {each.id: first.setdefault(str((each.prompt, hidden)), each.id) for each, hidden in parts}
    return {id: original for id, original in ids.items() if id != original}


def count_items(setup: RunSetup) -> dict[str, int]:
    return {name: len(rows) - len(repeats(setup, rows)) for name, rows in setup.eval_sets.items()}


def count_items_by_source(setup: RunSetup) -> dict[str, int]:
    """Count the rows of each `data_source` in the eval sets, by the name of its metric."""
    labelled = ((data_source_of(row), name) for name, rows in setup.eval_sets.items() for row in rows)
    sizes = Counter(f"source/{label}/eval/{name}" for label, name in labelled if label)
    return dict(sizes) if len(sizes) <= MAX_SOURCES * len(setup.eval_sets) else {}


def trained_on(setup: RunSetup, problems: list[Problem]) -> list[Problem]:
    """Return those of `problems` that are trained on, up to case, spacing, final punctuation and the system prompt.

    A row also counts if it is trained on under another prompt template, or under none.
    """
    training = [*setup.problems, *(example.problem for example in setup.examples)]
    trained: dict[str, set[str]] = {}
    for problem, hidden in zip(training, hidden_parts(setup, training), strict=True):
        trained.setdefault(normalized(user_text(problem)), set()).add(hidden)
    # An environment may open different problems with one prompt. Only then does the rest of the row tell them apart.
    questions = [normalized(user_text(each)) for each in problems]
    is_shared = len(set(questions)) < len(problems) - len(repeats(setup, problems))
    reworded = trained_under_other_templates(setup, problems, training, is_shared) if problems else set()
    return [
        each
        for each, question, hidden in zip(problems, questions, hidden_parts(setup, problems), strict=True)
        if each.id in reworded or ((parts := trained.get(question)) and (not is_shared or hidden in parts))
    ]


def trained_under_other_templates(
    setup: RunSetup, problems: list[Problem], training: list[Problem], is_shared: bool
) -> set[str]:
    """Return the ids of the `problems` whose question, answer and shown cells are those of a training row."""
    name = next((name for name, items in setup.eval_sets.items() if items[0] is problems[0]), problems[0].source)
    template = setup.recipe.for_eval_set(name).task.prompt_template
    groups: dict[tuple[str, tuple[str, ...]], list[Problem]] = {}
    for problem in training:
        if (own := setup.templates[problem.source]) != template and problem.prompt:
            groups.setdefault((own, tuple(problem.other_columns)), []).append(problem)
    held_out, found = [cells_of(each, template) for each in problems] if groups else [], set[str]()
    for (own, _), group in groups.items():
        rows = [cells_of(each, own) for each in group]
        common = sorted(rows[0].keys() & held_out[0].keys())
        shown = [QUESTION, *filter(None, FIELD.findall(template + own))]
        names = [
            name
            for name in common
            if find_column([name], shown) or (is_shared and not find_column([name], ROW_NUMBERS))
        ]
        answers: dict[tuple[str, ...], set[str | None]] = {}
        for problem, row in zip(group, rows, strict=True):
            answers.setdefault(key_of(row, names), set()).add(problem.answer)
        # Two templates may ask different things of one text. Only different answers can show that.
        for problem, row in zip(problems, held_out, strict=True):
            if (known := answers.get(key_of(row, names))) and (
                problem.answer is None or known & {problem.answer, None}
            ):
                found.add(problem.id)
    return found


def cells_of(problem: Problem, template: str) -> dict[str, Any]:
    """Return a problem's row, with the cell that would be its prompt without a template under `QUESTION`."""
    text = user_text(problem)
    shown = unfilled(template, text, problem.other_columns)
    main = find_column(shown, [*QUESTION_COLUMNS, *TEXT_COLUMNS]) or next(reversed(shown), QUESTION)
    return shown | problem.other_columns | {QUESTION: shown.get(main, text)}


def unfilled(template: str, text: str, columns: dict[str, Any]) -> dict[str, str]:
    """Return the cells with which `template` gives `text`, if it does. Not all of them need be among `columns`."""
    first, *literals = FIELD.sub(lambda field: "\0" if field[1] else field[0][0], template).split("\0")
    if not literals or not text.startswith(first) or not text.endswith(literals[-1]):
        return {}
    cells, rest = {}, text[len(first) :].removesuffix(literals[-1])
    *names, last = filter(None, FIELD.findall(template))
    for name, literal in zip(names, literals, strict=False):
        known = columns.get(find_column(columns, [name]) or name)
        # The cell may itself contain the text that follows it.
        end = rest.find(literal, len(known) if isinstance(known, str) and rest.startswith(known) else 0)
        if end < 0:
            return {}
        cells[name], rest = rest[:end], rest[end + len(literal) :]
    return cells | {last: rest}


def key_of(row: dict[str, Any], names: list[str]) -> tuple[str, ...]:
    return tuple(normalized(str(row.get(name))) for name in names)


def user_text(problem: Problem) -> str:
    prompt = problem.prompt
    return prompt if isinstance(prompt, str) else "".join(m["content"] for m in prompt if m["role"] == "user")


def normalized(text: str) -> str:
    """Drop case, final punctuation and spacing, except between digits, where `1 12` is not `11 2`."""
    return re.sub(r"(?<!\d) | (?!\d)", "", " ".join(text.casefold().split())).rstrip("?.!:")


def hidden_parts(setup: RunSetup, problems: list[Problem]) -> list[str]:
    """Return what an environment may know of each problem beyond its prompt. A single turn has nothing more."""
    sources = {name: setup.recipe.for_source(name).task for name in {each.source for each in problems}}
    return [
        str(
            (
                each.answer,
                {name: cell for name, cell in each.other_columns.items() if not find_column([name], ROW_NUMBERS)},
            )
        )
        if sources[each.source].multi_turn
        else ""
        for each in problems
    ]
