"""Equal prompts with different answers: label noise, or a part of the question that the model is not shown."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from whyrl.errors import InputError

if TYPE_CHECKING:
    from whyrl.envs.problems import Problem

PART_OF_QUESTION = re.compile(
    r"(context|passage|paragraph|body|story|article|document|premise|hypothesis|table|choice|option|input"
    r"|question|instruction|text|sentence|system(_?prompt)?)s?[\W_]*\w?",
    re.IGNORECASE,
)
# Columns with these words differ between any two rows, or follow from the answer.
BOOKKEEPING = re.compile(
    r"(?:\b|_)(?:\w?u?id|idx|index|number|row|column|unnamed|source|split|url|date|time|timestamp|created|annotator"
    r"|worker|rater|author|note|comment|label|answer|solution|explanation|rationale|reasoning|response|completion"
    r"|output|equation|formula|info|meta|metadata|reward|confidence|score)s?(?:\b|_)",
    re.IGNORECASE,
)
PROSE_SHARE, ANY_SHARE = 0.05, 0.5  # of all rows in conflict, from which a column of another name is held to explain


def refuse_unused_column(problems: Sequence["Problem"], unused: list[str], prompt_key: str) -> None:
    """Stop if one of the `unused` columns tells equal prompts apart and reads like a part of the question."""
    by_prompt = defaultdict(list)
    for problem in problems:
        if problem.answer is not None:
            by_prompt[json.dumps(problem.prompt)].append(problem)
    conflicts = [group for group in by_prompt.values() if len({problem.answer for problem in group}) > 1]
    for column in sorted(unused, key=lambda name: not PART_OF_QUESTION.fullmatch(name)):
        explained = [group for group in conflicts if _tells_apart(group, column)]
        if explained and _belongs_in_prompt(column, explained, len(problems)):
            first = explained[0][0]
            other = next(problem for problem in explained[0] if problem.answer != first.answer)
            fix = f'Set `task.prompt_template = "{{{column}}}\\n\\n{{{prompt_key}}}"`.'
            raise InputError(
                f"{first.place} and {other.place.rpartition(', ')[2]}: two equal prompts have different answers, and "
                f"`{column}`, which tells them apart, is unused: the model never sees it. "
                + (fix if isinstance(first.prompt, str) else "Write it into the messages, or remove the column.")
            )


def _tells_apart(group: list["Problem"], column: str) -> bool:
    if all(isinstance(each.prompt, str) and each.prompt in str(each.columns.get(column)) for each in group):
        return False  # it is the prompt with its answer, as in a `text` column for SFT
    answers = {(repr(problem.columns.get(column)), problem.answer) for problem in group}
    cells = {cell for cell, _ in answers}
    return len(cells) > 1 and len(cells) > len(answers) / 2  # the column's own repeats may hold label noise


def _belongs_in_prompt(column: str, groups: list[list["Problem"]], rows: int) -> bool:
    if PART_OF_QUESTION.fullmatch(column):
        return True
    cells = [str(problem.columns.get(column)) for group in groups for problem in group]
    is_prose = sum(len(cell.split()) > 2 for cell in cells) > len(cells) / 2
    return not BOOKKEEPING.search(column) and len(cells) > (PROSE_SHARE if is_prose else ANY_SHARE) * rows
