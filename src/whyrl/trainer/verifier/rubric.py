"""A rubric is a row's own list of criteria for the verifier, each with a weight."""

import ast
import json
import math
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from whyrl.envs.columns import cell_error_context, format_columns
from whyrl.envs.fields import as_text, decode_cell
from whyrl.envs.problems import Problem
from whyrl.errors import InputError, did_you_mean
from whyrl.files.tables import find_column
from whyrl.recipe.sections import VerifierConfig

MAX_CRITERIA = 64
RUBRIC_COLUMNS = ("rubric", "rubrics", "rubric_items", "criteria", "checklist")
TEXT_KEYS, WEIGHT_KEYS = ("criterion", "description", "text"), ("weight", "points")


class Criterion(NamedTuple):
    text: str
    weight: float = 1.0  # A negative one describes a fault.


def rubric_of(settings: VerifierConfig, problem: Problem) -> list[Criterion]:
    """Return the problem's own criteria, or the recipe's if it has none."""
    column = find_column(problem.columns, [settings.rubric_column]) if settings.rubric_column else None
    with cell_error_context(problem.place, settings.rubric_column):
        own = parse_rubric(problem.columns[column]) if column else []
    return own or list(map(Criterion, settings.criteria))


def parse_rubric(cell: Any) -> list[Criterion]:
    """Read a cell that is a list of criteria, one criterion, or a text with a criterion on each line."""
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return []
    if isinstance(cell, str) and cell.lstrip().startswith("[") and cell.lstrip("[ \r\n\t").startswith("{"):
        cell = _decode_objects(cell)
    items = decode_cell(cell)
    if isinstance(items, str):
        items = [line for line in items.splitlines() if line.strip()]
    criteria = list(map(_criterion, items if isinstance(items, list | tuple) else [items]))
    if len(criteria) > MAX_CRITERIA:
        raise InputError(f"has {len(criteria):,} criteria, and each takes a call of the verifier. Keep {MAX_CRITERIA}")
    if criteria and not any(each.weight > 0 for each in criteria):
        raise InputError("has no criterion with a positive weight, so every completion would score 0. Add one")
    return criteria


def _decode_objects(text: str) -> Any:
    for decode in (json.loads, ast.literal_eval):  # pandas writes a list to CSV as Python prints it.
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return decode(text.strip())
    raise InputError("starts like a list of criteria, but is not valid JSON. Fix it")


def _criterion(item: Any) -> Criterion:
    text, weight = item, 1.0
    if isinstance(item, dict):
        text = next((item[key] for key in TEXT_KEYS if item.get(key)), None)
        weight = next((item[key] for key in WEIGHT_KEYS if item.get(key) is not None), 1.0)
    if not (isinstance(text, str) and text.strip() and type(weight) in (int, float) and abs(weight) < 1e9):
        raise InputError(f'holds {item!r:.60}. Write a criterion as text, or as {{"criterion": "...", "weight": 2}}')
    return Criterion(as_text(text).strip(), weight)


def require_rubric_column(settings: VerifierConfig, columns: Collection[str]) -> None:
    if (wanted := settings.rubric_column) and not find_column(columns, [wanted]):
        raise InputError(
            f"verifier.rubric_column: there is no `{wanted}` among {format_columns(list(columns) or ['prompt'])}."
            + did_you_mean(wanted, columns)
        )


def reject_unread_rubrics(settings: VerifierConfig, columns: Collection[str]) -> None:
    """Refuse to grade by the default criterion when the rows bring criteria of their own."""
    is_default = not settings.rubric_column and settings.criteria == VerifierConfig().criteria
    if is_default and (column := find_column(columns, RUBRIC_COLUMNS)):
        raise InputError(
            f"The data has the column `{column}`, but the verifier would judge every row by its default criterion. "
            f'Set `verifier.rubric_column = "{column}"`, or write your own `verifier.criteria`.'
        )


def require_rubrics(settings: VerifierConfig, problems: Iterable[Problem]) -> None:
    """Read every rubric now, so that a bad one does not wait for the step that draws it."""
    columns: dict[str, Any] = {}
    for problem in problems if settings.rubric_column else ():
        rubric_of(settings, problem)
        columns |= problem.columns
    if columns:
        require_rubric_column(settings, columns)
