"""The task list records which tasks a run uses and why it dropped the others. It never changes once training starts."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass

from whyrl.errors import InputError
from whyrl.files.masking import mask
from whyrl.runs.folder import DAMAGED, RunFolder, read_lines, validate, write_lines


@dataclass(frozen=True)
class ListedTask:
    set: str  # This is `train` or `eval/<name>`.
    id: str
    row: str  # This is a hash of the task's row.
    dropped: str | None = None  # This names the kind of fault, and is None for a usable task.
    detail: str = ""


def write_task_list(folder: RunFolder, tasks: Iterable[ListedTask] | None) -> None:
    if tasks is None:
        folder.task_list.unlink(missing_ok=True)
    else:
        write_lines(folder.task_list, (asdict(task) | {"detail": mask(task.detail)} for task in tasks))


def read_task_list(folder: RunFolder) -> list[ListedTask] | None:
    """Return None if the run began without a list, and so uses every task."""
    if (count := folder.read_manifest().get("listed_tasks")) is None:
        return None
    if not folder.task_list.is_file():
        raise InputError(f"{folder.task_list} is missing, and says which tasks the run uses. Restore it from a copy.")
    tasks = validate(folder.task_list, read_lines(folder.task_list), list[ListedTask])
    if len(tasks) != count:
        raise InputError(f"{folder.task_list} {DAMAGED}")
    return tasks
