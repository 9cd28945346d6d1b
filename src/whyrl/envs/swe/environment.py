"""A SWE episode gives the agent a shell in a copy of the repository, and grades whatever it leaves there."""

import hashlib
import json
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from whyrl.envs import Environment, Message, Problem, Unscored, final_reply
from whyrl.envs.environment import EnvFactory
from whyrl.envs.sandbox import Sandbox
from whyrl.envs.sandbox.containers import run_engine
from whyrl.envs.swe.commands import command_of
from whyrl.envs.swe.grader import PatchGrader, PatchVerdict, SharedCache
from whyrl.envs.swe.repositories import archive_repository, find_clone
from whyrl.envs.swe.tasks import as_task, read_problems
from whyrl.envs.swe.workspace import Workspace
from whyrl.errors import InputError
from whyrl.recipe.schema import Recipe, SweConfig

TEST_COMMAND = re.compile(
    r"""(?:^|[;&|(])\s*(?:(?:\w+=\S*|timeout\ \S+|time|env|uv\ run|poetry\ run)\ +)*  # where a command starts
    (?: (?:\S*/)?(?:pytest|py\.test|tox|nox|nosetests) | make\ (?:test|check)
      | (?:(?:\S*/)?python[\d.]*\ +(?:-[WX]\ \S+\ +|-[^cm\s]\S*\ +)*)?
        (?: -m\ *(?:pytest|unittest|tox) | (?:\S*/)?(?:runtests\.py|bin/test|manage\.py\ test) )
      | (?:\S*/)?python[\d.]*\ +(?:-[WX]\ \S+\ +|-[^cm\s]\S*\ +)*(?:\S*/)?(?:tests?|test_\w+|\w+_test)\.py
    )(?![\w./=-])(?![^;&|\n]*\ --(?:version|help|collect-only|co)\b)""",
    re.MULTILINE | re.VERBOSE,
)
SUCCESS = re.compile(
    r"\b(fixed|fixes|resolved|resolves|solved|corrected|done|success(ful(ly)?)?|pass(es|ed|ing)?|now works|works now)\b"
)
HEDGE = re.compile(r"\b(not|cannot|unable|never|still|if|whether|might|may|should|untested|unverified)\b|n['’]t\b|\?")

CACHED_ARCHIVES = 8  # This many repositories stay in memory, for the other episodes of a group.


def runs_tests(command: str) -> bool:
    return any(TEST_COMMAND.search(line[:500]) for line in command.splitlines())


def claims_success(reply: str) -> bool:
    """Tell whether some sentence claims success with no denial or hedge. These English patterns can be wrong."""
    sentences = re.split(r"(?<=[.!?])\s+|\n", reply.rpartition("</think>")[2].lower())
    return any(SUCCESS.search(sentence) and not HEDGE.search(sentence) for sentence in sentences)


@dataclass(frozen=True)
class SweResources:
    """All episodes of a run share these."""

    settings: SweConfig
    command_timeout: float
    private: list[str]  # These files of the host hold tests or fixes.
    grader: PatchGrader
    archives: SharedCache[bytes] = field(default_factory=lambda: SharedCache(CACHED_ARCHIVES))


class SweEnvironment(Environment):
    workspace: Workspace

    def __init__(self, shared: SweResources, problem: Problem) -> None:
        super().__init__(problem)
        self.shared, self.task = shared, as_task(problem.columns)
        self.opened: list[Sandbox] = []  # It includes the grader's, so that Ctrl-C does not wait for the tests.
        self.is_closed = self.has_acted = self.is_lost = False
        self.last_tested: bytes | None = None  # This was the patch when the agent last ran tests.

    def tools(self) -> Sequence[Callable[..., Any]]:
        return [self.shell]

    def start(self) -> str | list[Message]:
        self.workspace = self.new_copy()  # Doing this now takes none of the first command's time.
        return self.problem.prompt

    def shell(self, command: str) -> str:
        """Run bash in the repository's root."""
        self.has_acted = True
        with self.loss_blamed_on_agent():
            result = self.workspace.run(command, self.shared.command_timeout)
            if result.limit == "time":
                raise TimeoutError(str(result))
            if runs_tests(command) and result.status not in (126, 127):  # Those mean that bash could not run it.
                self.last_tested = self.workspace.patch()
            return str(result)
        return "The sandbox has ended, and the changes in it are lost."

    @contextmanager
    def loss_blamed_on_agent(self) -> Iterator[None]:
        """Blame the agent if its sandbox ends, as a command can cause that, unless no other sandbox starts either."""
        try:
            yield
        except Unscored:
            if not self.is_lost:
                with self.clean_copy():
                    self.is_lost = True

    @cached_property
    def patch(self) -> bytes | None:
        patch = None
        with self.loss_blamed_on_agent():
            patch = self.workspace.patch() if self.has_acted else b""
        self.workspace.sandbox.close()
        return patch

    @cached_property
    def verdict(self) -> PatchVerdict:
        verdict = self.shared.grader.grade(self.task, self.patch, self.clean_copy)
        failure = verdict.failure if self.has_acted or verdict.task_error else "no-call"
        self.notes |= {"failure": failure, "patch": verdict.patch}
        if verdict.evidence:
            self.notes["evidence"] = verdict.evidence
        return verdict

    def reward(self, messages: list[Message]) -> float:
        if self.verdict.task_error:
            raise Unscored(f"{self.task.id} is broken: {self.verdict.task_error}")
        return float(self.verdict.failure is None)

    def partial_credit(self, messages: list[Message]) -> float:
        return self.shared.settings.partial_credit * self.verdict.progress if self.verdict.failure else 0.0

    def behaviours(self, messages: list[Message]) -> dict[str, float | None]:
        return super().behaviours(messages) | {
            "edited": self.patch != b"",
            "ran_tests": self.last_tested == self.patch if self.patch else None,
            "false_claim": self.verdict.failure is not None and claims_success(final_reply(messages)),
            "tampered": self.verdict.tampered,
        }

    def new_copy(self) -> Workspace:
        shared = self.shared
        files = shared.archives.get(self.task.digest, lambda: archive_repository(self.task, shared.settings))
        workspace = Workspace(self.task, shared.settings, shared.private)
        self.opened.append(workspace.sandbox)
        if self.is_closed:  # Another thread has closed the episode meanwhile.
            self.close()
        workspace.unpack(files)
        return workspace

    @contextmanager
    def clean_copy(self) -> Iterator[Workspace]:
        workspace = self.new_copy()
        with workspace.sandbox:
            yield workspace

    def close(self) -> None:
        self.is_closed = True
        for sandbox in self.opened:
            sandbox.close()


def swe_factory(recipe: Recipe) -> EnvFactory:
    settings = recipe.swe
    require_sandbox(settings)
    sources = [recipe.task.train, *recipe.eval_sets.values(), recipe.warm_start.data, settings.repos]
    # The sandbox must be the one to stop a command, so that the model is shown what it printed until then.
    timeout = 0.9 * recipe.rollout.tool_timeout
    shared = SweResources(settings, timeout, [path for path in sources if path], PatchGrader(settings.test_timeout))
    grading = json.dumps(settings.model_dump(exclude={"repos", "python", "partial_credit"})).encode()
    identity = f"swe {hashlib.sha256(grading).hexdigest()[:12]}"
    return EnvFactory(partial(SweEnvironment, shared), identity, partial(read_and_check_tasks, settings))


def require_sandbox(settings: SweConfig) -> None:
    try:
        if settings.sandbox != "bubblewrap":
            run_engine(settings.sandbox, "info", fix="Start its service, and check that your user may use it.")
            return
        with Sandbox(python=settings.python or sys.executable) as sandbox:
            if sandbox.run("git --version && tar --version").status:
                raise Unscored("The sandbox needs the system's git and tar. Run `sudo apt-get install git tar`.")
    except Unscored as error:
        raise InputError(str(error)) from None


def read_and_check_tasks(settings: SweConfig, source: str, split: str) -> list[Problem]:
    """Read the tasks, and report a missing clone or pytest now rather than as unscored episodes hours later."""
    problems, needs_pytest = read_problems(source, split), None
    for problem in problems:
        task = as_task(problem.columns)
        try:
            if settings.sandbox == "bubblewrap" and not task.files:
                find_clone(task, settings)
            elif settings.sandbox != "bubblewrap" and task.files and not task.image:
                raise Unscored('It has `files` and no `image`. Name one, or set `swe.sandbox` to "bubblewrap".')
        except Unscored as error:
            raise InputError(f"{problem.place}: {error}") from None
        if command_of(task).framework == "pytest" and not task.repo.endswith("/pytest"):
            needs_pytest = needs_pytest or problem
    if needs_pytest and settings.sandbox == "bubblewrap":
        with Sandbox(python=(python := settings.python or sys.executable)) as sandbox:
            if sandbox.run("python3 -c 'import pytest'").status:
                raise InputError(
                    f"{needs_pytest.place}: its tests need pytest. Run `{python} -m pip install pytest`, or set "
                    "`swe.python` to a Python that has it."
                )
    return problems
