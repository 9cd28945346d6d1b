"""A source such as `reasoning-gym:chain_sum:max_terms=3,size=2000` becomes rows here."""

import hashlib
import json
import re
import tomllib
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import count
from typing import Any

from whyrl.envs.reasoning_gym.worker import LibraryFault, Worker, WorkerLost, worker
from whyrl.errors import InputError, did_you_mean
from whyrl.files.tables import Row
from whyrl.recipe.sections import GYM

SOURCE = re.compile(rf"{GYM}:(?P<name>[^:]*)(?::(?P<settings>.*=.*?))?(?::(?P<split>[^:=]*))?", re.DOTALL)
BARE_WORD = re.compile(r"""("(?:[^"\\]|\\.)*"|'[^']*')|(?<![\w.-])(?!(?:true|false)\b)([A-Za-z_][\w.-]*+)(?!\s*=)""")
DEFAULT_SIZE, MAX_SIZE = 500, 100_000
HELD_OUT_PARTS = 4  # One question in this many is held out.
MAX_MISSES = 500  # A task has run out of questions once this many in a row were not new.
MAX_FAULTS = 20  # A task is refused once it has failed to generate this many problems in a row.
# The grader finds a row's problem by these columns.
TASK, INDEX, QUESTION = "reasoning_gym_task", "reasoning_gym_index", "reasoning_gym_question"


@dataclass(frozen=True)
class Task:
    name: str
    settings: str  # They are in JSON, and without `size`.

    def __str__(self) -> str:
        return f"{self.name} {self.settings}"

    @classmethod
    def of_cell(cls, cell: Any) -> "Task":
        name, _, settings = str(cell).partition(" ")
        return cls(name, settings or "{}")


def rows(source: str, split: str) -> list[Row]:
    task, size, split = parse_source(source, split)
    try:
        found = _generate(task, size, split)
    except LibraryFault as error:
        raise InputError(f"{source}: the task `{task.name}` fails with these settings: {error}") from None
    if not found:
        raise InputError(f"{source}: these settings give no question for the {split} split. Widen them.")
    return [Row(f"problem {values[INDEX]}", dict(values)) for values in found]


def parse_source(source: str, split: str) -> tuple[Task, int, str]:
    """Return the task, the number of problems and the split. `split` applies if the source names none."""
    parts, known = SOURCE.fullmatch(source), list_tasks()
    if not parts or (split := parts["split"] or split) not in ("train", "test"):
        raise InputError(f"{source}: write {GYM}:NAME, then optionally :KEY=VALUE,KEY=VALUE and :train or :test.")
    if (name := parts["name"]) not in known:
        hint = did_you_mean(name, known) or f" There are: {', '.join(sorted(known))}."
        raise InputError(f"{source}: {GYM} has no task `{name}`.{hint}")
    quoted = BARE_WORD.sub(lambda word: word[1] or f'"{word[2]}"', parts["settings"] or "")
    try:
        settings = tomllib.loads(f"settings = {{{quoted}}}")["settings"]
    except (ValueError, RecursionError):
        raise InputError(f"{source}: cannot read the settings. Write them as in max_terms=3,size=1000.") from None
    for key in settings:
        if key not in known[name]:
            hint = did_you_mean(key, known[name]) or f" It has: {', '.join(known[name])}."
            raise InputError(f"{source}: the task has no setting `{key}`.{hint}")
    size, seed = settings.pop("size", DEFAULT_SIZE), settings.get("seed", 0)
    if type(size) is not int or not 0 < size <= MAX_SIZE or type(seed) is not int:
        raise InputError(f"{source}: `size` must be a whole number from 1 to {MAX_SIZE:,}, and `seed` a whole number.")
    return Task(name, json.dumps(settings, sort_keys=True, default=str)), size, split


def list_tasks() -> dict[str, list[str]]:
    """Return the names of each task's settings, by the task's name."""
    try:
        return _list_tasks(worker())
    except LibraryFault as error:
        raise InputError(f"The {GYM} library does not load: {error}") from None


@cache
def _list_tasks(library: Worker) -> dict[str, list[str]]:
    return library.call("list_tasks")


def split_of(question: str) -> str:
    """Return a question's split. Only its text decides, so no seed, size or setting can put it in both.

    Two seeds would not do: the library's give shifted copies of one stream, and a small task repeats its questions.
    """
    text = "".join(question.casefold().split()).rstrip("?.!:")
    is_held_out = hashlib.sha256(text.encode(errors="replace")).digest()[0] % HELD_OUT_PARTS == 0
    return "test" if is_held_out else "train"


@lru_cache(maxsize=32)
def _generate(task: Task, size: int, split: str) -> list[dict[str, Any]]:
    """Return the first `size` distinct questions of the split, or all of them if the task has fewer."""
    library, found, misses, faults = worker(), dict[str, dict[str, Any]](), 0, 0
    library.call("configure", task.name, task.settings)
    for index in count():
        if len(found) == size or misses == MAX_MISSES:
            break
        try:
            entry, faults = library.call("generate", task.name, task.settings, index), 0
        except LibraryFault as error:
            # Several generators give up on some seeds. They do so every time, so the rows stay the same.
            if (faults := faults + 1) == MAX_FAULTS or isinstance(error, WorkerLost):
                raise
            continue
        question = entry["question"]
        is_new = question not in found and split_of(question) == split
        misses = 0 if is_new else misses + 1
        if is_new:
            found[question] = {
                "id": f"{task.name}-{index}",
                "question": question,
                "answer": entry["answer"],
                "metadata": entry["metadata"],
                TASK: str(task),
                INDEX: index,
                QUESTION: hashlib.sha256(question.encode(errors="replace")).hexdigest()[:16],
            }
    return list(found.values())
