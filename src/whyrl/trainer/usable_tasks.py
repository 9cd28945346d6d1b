"""A run uses the tasks that its environment finds usable before step 0. A resume or a fork takes over that list."""

import hashlib
import json
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from whyrl.envs.environment import TaskFault, TaskSet
from whyrl.envs.problems import Problem
from whyrl.errors import InputError
from whyrl.recipe.schema import Recipe
from whyrl.runs.folder import RunFolder
from whyrl.runs.task_list import ListedTask, read_task_list
from whyrl.trainer.datasets import Datasets
from whyrl.trainer.parent import Parent


class UsableTasks(NamedTuple):
    data: Datasets
    listed: list[ListedTask] | None  # None means that the run keeps no list.


def print_progress(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def select_usable_tasks(
    recipe: Recipe,
    data: Datasets,
    training: bool,
    out: RunFolder | None,
    parent: Parent | None,
    progress: Callable[[str], None],
) -> UsableTasks:
    """Prepare the tasks for a run in `out`, which may be a fork of `parent`, and leave out those that cannot be used.

    An evaluation on its own drops nothing, so that its score is over the whole set on any machine.
    """
    earlier = parent.folder if parent else out if out and out.steps("checkpoints") else None
    frozen = read_task_list(earlier) if earlier else []
    if frozen is None:
        return UsableTasks(data, None)
    train, held_out = (
        {name: f"train/{name}".rstrip("/") for name in data.train},
        {n: f"eval/{n}" for n in data.eval_sets},
    )
    sets = {train[name]: data.train[name] for name in train} | {held_out[n]: data.eval_sets[n] for n in held_out}
    prepares = {name: prepare for name in sets if (prepare := data.factories[sets[name][0].source].prepare)}
    sources = {train[n]: recipe.training_data[n] for n in train} | {held_out[n]: recipe.eval_sets[n] for n in held_out}
    rows = {
        name: {problem.id: row_hash(problem) for problem in items} for name, items in sets.items() if name in prepares
    }
    if earlier and not parent:
        require_same_rows(earlier, frozen, rows)
    decided = {task.row: TaskFault(task.dropped, task.detail) if task.dropped else None for task in frozen}
    faults: dict[str, dict[str, TaskFault]] = {name: {} for name in sets}
    for name in sorted(prepares, key=lambda name: len(sets[name])):  # A small set is refused soonest.
        known = {id: decided.get(row) for id, row in rows[name].items() if row in decided or not training}
        faults[name] = prepares[name](TaskSet(sources[name], sets[name], known), progress)
    listed = [
        ListedTask(name, id, row, *((fault.reason, fault.detail) if (fault := faults[name].get(id)) else ()))
        for name in rows
        for id, row in rows[name].items()
    ]
    usable = {name: [each for each in items if each.id not in faults[name]] for name, items in sets.items()}
    return UsableTasks(
        replace(data, train={n: usable[train[n]] for n in train}, eval_sets={n: usable[held_out[n]] for n in held_out}),
        listed,
    )


def require_same_rows(folder: RunFolder, frozen: list[ListedTask], rows: dict[str, dict[str, str]]) -> None:
    """Refuse changed data now, and not after its images have been pulled and its tests have run."""
    for name, hashes in rows.items():
        if list(hashes.values()) != [task.row for task in frozen if task.set == name]:
            raise InputError(
                f"{folder.path}: the content of {name} has changed since the run began. "
                "Put it back, or start a new run from a checkpoint with --from."
            )


def row_hash(problem: Problem) -> str:
    """Hash a row. Stored lists hold these hashes, so what goes into one must never change."""
    text = json.dumps(
        problem.other_columns, sort_keys=True, default=lambda cell: getattr(cell, "tolist", cell.__str__)()
    )
    return hashlib.sha256(text.encode()).hexdigest()[:16]
