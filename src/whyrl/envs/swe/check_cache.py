"""The result of checking a task is cached on disk, under everything that is known to decide it."""

import hashlib
import json
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

from whyrl.envs.environment import TaskFault
from whyrl.envs.sandbox.bubblewrap import find_python
from whyrl.envs.swe.tasks import SweTask
from whyrl.errors import InputError
from whyrl.files.atomic import write_atomically
from whyrl.files.user_dirs import cache_path
from whyrl.recipe.sections import SweConfig

DECIDING_SETTINGS = {"sandbox", "repos", "test_timeout", "memory_mb", "disk_mb", "processes"}


@dataclass(frozen=True)
class CheckResult:
    image_id: str  # This is empty under bubblewrap.
    fault: TaskFault | None


class CheckCache:
    def __init__(self, settings: SweConfig) -> None:
        self.folder = cache_path("swe")
        python = describe_python(settings.python or sys.executable) if settings.sandbox == "bubblewrap" else []
        self.conditions = json.dumps([settings.model_dump(include=DECIDING_SETTINGS), python, grader_hash()])

    def path(self, task: SweTask) -> Path:
        return self.folder / f"{hashlib.sha256((self.conditions + task.digest).encode()).hexdigest()[:32]}.json"

    def read(self, task: SweTask) -> CheckResult | None:
        """Return None if the task has not been checked, or if its entry is damaged."""
        try:
            entry = json.loads(self.path(task).read_bytes())
            return CheckResult(entry["image_id"], TaskFault(**entry["fault"]) if entry["fault"] else None)
        except (OSError, ValueError, LookupError, TypeError):
            return None

    def write(self, task: SweTask, result: CheckResult) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            write_atomically(self.path(task), json.dumps({"id": task.id, **asdict(result)}))
        except OSError as error:
            raise InputError(
                f"Cannot cache the check of {task.id} in {self.folder}: {error}. Free some space or set XDG_CACHE_HOME."
            ) from None


def describe_python(executable: str) -> list[str]:
    """Return the Python's path and the names of its packages' files, which hold their versions."""
    python = find_python(executable)
    names = sorted(entry.name for folder in python.packages for entry in folder.glob("*"))
    return [str(python.executable), str(python.executable.resolve()), *(n for n in names if n != "__pycache__")]


def grader_hash() -> str:
    """Hash the code that runs the tests, since another release may reach another result."""
    here = Path(__file__).parent
    files = sorted([*here.rglob("*.py"), *here.with_name("sandbox").glob("*.py")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
