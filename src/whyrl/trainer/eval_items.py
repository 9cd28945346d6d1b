"""These functions find the rows of an eval set that are not independent evidence: repeats, and those trained on."""

from collections import Counter

from whyrl.envs.problems import ID_COLUMNS, Problem
from whyrl.files.tables import find_column
from whyrl.trainer.metrics import MAX_SOURCES, data_source_of
from whyrl.trainer.setup import RunSetup

ROW_NUMBERS = (*ID_COLUMNS, "idx", "index")


def repeats(setup: RunSetup, problems: list[Problem]) -> dict[str, str]:
    """Map the id of each row that repeats an earlier problem to the id of that one."""
    first: dict[str, str] = {}
    ids = {each.id: first.setdefault(str((each.prompt, hidden_part(setup, each))), each.id) for each in problems}
    return {id: original for id, original in ids.items() if id != original}


def count_items(setup: RunSetup) -> dict[str, int]:
    return {name: len(rows) - len(repeats(setup, rows)) for name, rows in setup.eval_sets.items()}


def count_items_by_source(setup: RunSetup) -> dict[str, int]:
    """Count the rows of each `data_source` in the eval sets, by the name of its metric."""
    labelled = ((data_source_of(row), name) for name, rows in setup.eval_sets.items() for row in rows)
    sizes = Counter(f"source/{label}/eval/{name}" for label, name in labelled if label)
    return dict(sizes) if len(sizes) <= MAX_SOURCES * len(setup.eval_sets) else {}


def trained_on(setup: RunSetup, problems: list[Problem]) -> list[Problem]:
    """Return those of `problems` that are trained on, up to case, spacing, final punctuation and the system prompt."""

    def question(problem: Problem) -> str:
        prompt = problem.prompt
        text = prompt if isinstance(prompt, str) else "".join(m["content"] for m in prompt if m["role"] == "user")
        return "".join(text.casefold().split()).rstrip("?.!:")

    trained: dict[str, set[str]] = {}
    for problem in (*setup.problems, *(example.problem for example in setup.examples)):
        trained.setdefault(question(problem), set()).add(hidden_part(setup, problem))
    # An environment may open different problems with one prompt. Only then does the rest of the row tell them apart.
    is_shared = len(set(map(question, problems))) < len(problems) - len(repeats(setup, problems))
    return [
        each
        for each in problems
        if (parts := trained.get(question(each))) and (not is_shared or hidden_part(setup, each) in parts)
    ]


def hidden_part(setup: RunSetup, problem: Problem) -> str:
    """Return what an environment may know of a problem beyond its prompt. A single turn has nothing more."""
    if not setup.recipe.for_source(problem.source).task.multi_turn:
        return ""
    columns = {name: cell for name, cell in problem.columns.items() if not find_column([name], ROW_NUMBERS)}
    return str((problem.answer, columns))
