"""The `reasoning-gym` grader gives each answer the score of its task's own scorer."""

import json
import re
from collections.abc import Collection, Mapping
from functools import cache
from importlib.metadata import version
from typing import Any

from whyrl.envs.problems import Problem
from whyrl.envs.reasoning_gym.tasks import INDEX, QUESTION, TASK, Task
from whyrl.envs.reasoning_gym.worker import LibraryFault, Worker, WorkerLost, worker
from whyrl.errors import InputError, require
from whyrl.recipe.sections import GYM
from whyrl.rewards.adapters import last_reply
from whyrl.rewards.functions import BatchGrader, RewardResult, Rows

# In this version, these scorers and no others pass an answer to `eval`, directly or through SymPy's `parse_expr`.
AUDITED_VERSION = "0.1.25"
EVALUATING_TASKS = frozenset(
    [
        *("binary_matrix", "n_queens", "spiral_matrix", "string_insertion"),
        *("countdown", "intermediate_integration", "polynomial_multiplication", "puzzle24", "simple_integration"),
    ]
)
TIMEOUT = 30.0  # A scorer has this many seconds for one answer.
MAX_ANSWER_CHARS = 100_000


@cache
def installed_version() -> str:
    return version(GYM)


def extract_answer(reply: str) -> str:
    """Return what the last answer tags hold, as the library does, or else all that follows the reasoning."""
    tagged = re.findall(r"<answer>(.*?)</answer>", reply[: reply.rfind("</answer>") + len("</answer>")], re.DOTALL)
    return (tagged[-1] if tagged else reply.rpartition("</think>")[2]).strip()


def needs_sandbox(task: Task) -> bool:
    """Return whether the task's scorer may run an answer as code. Any may, in a version that has not been audited."""
    parts = json.loads(task.settings).get("datasets", []) if task.name == "composite" else []
    names = {task.name, *(part["name"] for part in parts)}
    is_audited = installed_version() == AUDITED_VERSION and not (
        parts and "composite" in (part["name"] for part in parts)
    )
    return not is_audited or not names.isdisjoint(EVALUATING_TASKS)


def require_sandbox(problems: list[Problem]) -> None:
    """Refuse, before any weights load, problems whose scorer needs a sandbox that does not start here."""
    for cell in dict.fromkeys(problem.columns[TASK] for problem in problems if TASK in problem.columns):
        try:
            if needs_sandbox(task := Task.of_cell(cell)):
                worker(is_sandboxed=True).call("list_tasks")
        except (LibraryFault, ValueError, LookupError, TypeError, AttributeError) as error:
            raise InputError(f"{GYM}:{task.name} may run an answer as code, so it needs the sandbox. {error}") from None


class GymGrader(BatchGrader):
    def __init__(self) -> None:
        require(GYM, "reasoning_gym")
        self.name, self.identity = GYM, f"{GYM}=={installed_version()}"

    def require_columns(self, columns: Collection[str]) -> None:
        if not {TASK, INDEX, QUESTION} <= set(columns):
            raise InputError(f"The `{GYM}` grader scores only data from `{GYM}:NAME`. Choose another grader.")

    def __call__(self, rows: Rows, references: list[str | None], context: Mapping[str, Any]) -> list[RewardResult]:
        self.require_columns(rows)
        answers = [extract_answer(last_reply(each))[:MAX_ANSWER_CHARS] for each in rows["completions"]]
        queries = list(zip(rows[TASK], rows[INDEX], rows[QUESTION], answers, strict=True))
        results = {query: self._score(*query) for query in dict.fromkeys(queries)}
        return [results[query] for query in queries]

    def _score(self, cell: str, index: int, digest: str, answer: str) -> RewardResult:
        task = Task.of_cell(cell)
        library = worker(needs_sandbox(task))
        arguments = ("score", task.name, task.settings, int(index), digest)
        try:
            try:
                score = library.call(*arguments, answer, TIMEOUT)
            except WorkerLost:
                score = self._score_again(library, arguments, answer)
        except LibraryFault as error:
            return RewardResult(None, f"{GYM}:{task.name}: {error}")
        return RewardResult(score, extra={"acc": float(score >= 1)})

    def _score_again(self, library: Worker, arguments: tuple[Any, ...], answer: str) -> float:
        """Score in a new process. An answer is wrong if it ends that one too, after an empty answer did not."""
        library.call(*arguments, "", TIMEOUT)
        try:
            return library.call(*arguments, answer, TIMEOUT)
        except WorkerLost:
            return 0.0
