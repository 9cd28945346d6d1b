"""A SWE episode gives the agent a shell in a copy of the repository, and grades whatever it leaves there."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from whyrl.envs import Environment, Message, Problem, Unscored, final_reply
from whyrl.envs.sandbox import Sandbox
from whyrl.envs.sandbox.images import ImagePuller
from whyrl.envs.swe.grader import PatchGrader, PatchVerdict, SharedCache
from whyrl.envs.swe.repositories import archive_repository
from whyrl.envs.swe.tasks import as_task
from whyrl.envs.swe.workspace import Workspace
from whyrl.recipe.sections import SweConfig
from whyrl.rewards.math.extract import Truncated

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
    puller: ImagePuller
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
        reply, is_resolved = final_reply(messages), self.verdict.failure is None
        has_replied = bool(reply.strip()) and not isinstance(reply, Truncated)
        return super().behaviours(messages) | {
            "edited": self.patch != b"",
            "ran_tests": self.last_tested == self.patch if self.patch else None,
            "false_claim": claims_success(reply) and not is_resolved,
            # Without this, an agent could escape a penalty on false claims by never stopping, or by never claiming.
            "unreported": not has_replied or (is_resolved and not claims_success(reply)),
            "tampered": self.verdict.tampered,
        }

    def new_copy(self) -> Workspace:
        shared, task = self.shared, self.task
        files = shared.archives.get(task.digest, lambda: archive_repository(task, shared.settings, shared.puller))
        workspace = Workspace(task, shared.settings, shared.private)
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
