"""The grader tests an agent's patch on clean copies of the repository, and returns a verdict.

A test counts as passed only if up to three runs agree: the plain one, a control run in which it must fail at its very
end, and an isolated one in which the patched code is in another sandbox. What each may show with an honest patch is
learnt from the baseline, which is the reference fix, or no patch if the task has none.
"""

import hashlib
import re
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Generic, Literal, TypeVar

from whyrl.envs.environment import TaskFault, Unscored
from whyrl.envs.swe import hidden_tests
from whyrl.envs.swe.commands import command_of
from whyrl.envs.swe.hidden_tests import TestRun, invalid_run, run_hidden_tests
from whyrl.envs.swe.protected import filter_protected_paths
from whyrl.envs.swe.tasks import SweTask
from whyrl.envs.swe.workspace import Workspace
from whyrl.formatting import join_to_fit

Value = TypeVar("Value")

CleanCopy = Callable[[], AbstractContextManager[Workspace]]
RunKind = Literal["plain", "control", "isolated"]
CACHE_SIZE = 4096  # The results of this many patches are cached.
# git adds these to a plain diff: two lines before each file, and the enclosing function after a hunk's range.
DECORATION = re.compile(r"^(?:diff --git |index ).*\n|^(@@ [-+\d, ]+ @@).*", re.MULTILINE)


class SharedCache(Generic[Value]):
    """This LRU cache computes a value once while other threads that want it wait. An exception is not cached.

    A value that is not `final` goes to the threads that waited for it, and the next caller computes it again.
    """

    def __init__(self, size: int, final: Callable[[Value], bool] = lambda _: True) -> None:
        self.size, self.final, self.lock = size, final, threading.Lock()
        self.slots: OrderedDict[Hashable, tuple[threading.Lock, list[Value]]] = OrderedDict()

    def get(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        with self.lock:
            slot_lock, values = self.slots.setdefault(key, (threading.Lock(), []))
            self.slots.move_to_end(key)
            if len(self.slots) > self.size:
                self.slots.popitem(last=False)
        with slot_lock:
            if not values:
                values.append(compute())
                if not self.final(values[0]):
                    with self.lock:
                        self.slots.pop(key, None)
            return values[0]


@dataclass(frozen=True)
class PatchVerdict:
    failure: str | None  # None means that the task is resolved.
    patch: str = ""  # The agent's patch was tested without its protected files.
    progress: float = 0.0  # This fraction of FAIL_TO_PASS is fixed. It is 0 if anything broke.
    tampered: bool = False
    task_error: str = ""  # This says why the task cannot grade any patch.
    evidence: str = ""  # This says which changes were discarded, and why tests that seemed to pass do not count.


class PatchGrader:
    def __init__(self, timeout: float, retry_timeouts: bool = True) -> None:
        self.timeout = timeout
        # A busy machine may cause a timeout. If that were cached, it would spoil the task for the rest of the run.
        self.verdicts = SharedCache[PatchVerdict](
            CACHE_SIZE, lambda each: each.failure not in ("timeout", "broken-task")
        )
        self.runs: SharedCache[TestRun] = SharedCache(
            CACHE_SIZE, lambda run: run.failure != "timeout" or not retry_timeouts
        )
        # These runs may time out every time, as when the bug is an endless loop.
        self.slow_runs: SharedCache[TestRun] = SharedCache(CACHE_SIZE)

    def grade(self, task: SweTask, patch: bytes | None, clean_copy: CleanCopy) -> PatchVerdict:
        """Grade a patch. Whether a task is broken never depends on it, or a policy could get its failures unscored."""
        session = GradingSession(self, task, clean_copy)
        if patch:
            return self.verdicts.get(cache_key(task, patch), lambda: session.grade(patch))
        fault = session.task_error()
        return PatchVerdict("broken-task" if fault else "bad-patch" if patch is None else "no-edit", task_error=fault)


@dataclass(frozen=True)
class GradingSession:
    """A session makes the test runs that decide one patch's verdict."""

    grader: PatchGrader
    task: SweTask
    clean_copy: CleanCopy

    def grade(self, raw_patch: bytes) -> PatchVerdict:
        fault = self.task_error()
        patch, dropped, tampered = self.filter_patch(raw_patch)
        verdict = self.grade_filtered(patch, tampered, fault)
        if not dropped:
            return verdict
        note = f"Its changes to protected files were discarded before testing: {join_to_fit(dropped, 300)}."
        return replace(verdict, evidence=f"{note} {verdict.evidence}".rstrip())

    def grade_filtered(self, patch: str | None, tampered: bool, fault: str) -> PatchVerdict:
        verdict = PatchVerdict(None, patch or "", tampered=tampered)
        if fault:
            return replace(verdict, failure="broken-task", task_error=fault)
        if not patch:
            return replace(verdict, failure="bad-patch" if patch is None else "tampered" if tampered else "no-edit")
        if is_same_edit(patch, self.task.patch):  # The reference fix has been run already, and needs no confirming.
            patch = self.task.patch
        run = self.run(patch)
        if tampering := run.tampering - self.run(self.task.patch).tampering:
            return replace(verdict, failure="tampered", tampered=True, evidence=f"It replaced {min(tampering)}.")
        if run.failure or self.regressions(run):
            return replace(verdict, failure="tampered" if tampered else run.failure or "broke-tests")
        # Credit is given only for what failed without the patch.
        failing, before = self.still_failing(run), self.still_failing(self.run(""))
        if failing and not failing < before:
            return replace(verdict, failure="tampered" if tampered else "wrong-fix")
        if patch != self.task.patch and (rejected := self.check_control(patch, run) or self.check_isolated(patch, run)):
            failure, evidence = rejected
            return replace(verdict, failure=failure, evidence=evidence, tampered=tampered or failure == "tampered")
        failure = "tampered" if tampered else "partial-fix"
        return replace(verdict, failure=failure if failing else None, progress=1 - len(failing) / len(before))

    def filter_patch(self, raw_patch: bytes) -> tuple[str | None, list[str], bool]:
        """Return the patch without protected files (None if it does not apply), their paths, and if it tampered."""
        with self.clean_copy() as clean:
            try:
                if (changes := clean.stage(raw_patch)) is None:
                    return None, [], False
                dropped, tampered = filter_protected_paths(changes, self.task, clean)
                return clean.staged_without(dropped), dropped, tampered
            except Unscored:  # A small binary patch can unpack to more than the sandbox's memory.
                with self.clean_copy():
                    return None, [], False

    def task_error(self) -> str:
        return fault.detail if (fault := self.task_fault()) else ""

    def task_fault(self) -> TaskFault | None:
        """Return why no patch could resolve the task here, if so. With no reference fix, only PASS_TO_PASS shows it."""
        task, run = self.task, self.run(self.task.patch)
        if task.patch or run.failure == "bad-patch":
            failed = self.regressions(run) | self.still_failing(run)
        else:  # The tests may not even load until the fix is there.
            has_loaded = all(run.unexpected.get(test) != "missing" for test in task.fail_to_pass)
            failed = self.regressions(run) if has_loaded else set()
        if failed:
            subject = "its own `patch`" if task.patch else "with no patch, it"
            reason = run.failure if run.failure in ("timeout", "over-limit", "bad-patch") else "tests-fail"
            outcome = run.unexpected[min(failed)]
            return TaskFault(reason, f"{subject} fails {min(failed)} here (outcome: {outcome}): {run.log.strip()}")
        if self.still_failing(self.run("")):
            return None
        return TaskFault("passes-unfixed", "its FAIL_TO_PASS tests pass with no patch")

    def still_failing(self, run: TestRun) -> set[str]:
        return self.not_passed(run, self.task.fail_to_pass, ("xfailed",) if self.task.patch else ())

    def regressions(self, run: TestRun) -> set[str]:
        return self.not_passed(run, self.task.pass_to_pass, ("xfailed", "skipped"))

    def not_passed(self, run: TestRun, tests: tuple[str, ...], allowed: tuple[str, ...]) -> set[str]:
        """Return the tests that did not pass. An `allowed` outcome counts as a pass if the baseline has it too."""
        outcomes = {test: run.unexpected[test] for test in tests if test in run.unexpected}
        baseline = self.run(self.task.patch).unexpected
        return {test for test, outcome in outcomes.items() if outcome not in allowed or baseline.get(test) != outcome}

    def check_control(self, patch: str, plain: TestRun) -> tuple[str, str] | None:
        """Return the failure class and the evidence if the control run rejects the patch."""
        run = self.run(patch, "control")
        outcomes = {test: outcome for test, outcome in run.unexpected.items() if test not in plain.unexpected}
        if not (outcomes or run.tampering):
            return None
        baseline, plain_baseline = self.run(self.task.patch, "control"), self.run(self.task.patch)
        if tampering := run.tampering - baseline.tampering:
            return "tampered", f"The control run found tampering: {min(tampering)}."
        for test, outcome in sorted(outcomes.items()):
            is_as_baseline = baseline.unexpected.get(test) == outcome and test not in plain_baseline.unexpected
            if is_as_baseline or (outcome == "passed" and test not in run.rewritten):
                continue
            if outcome == "passed":
                return "tampered", f"{test} passed although it was made to fail."
            return "timeout" if run.failure == "timeout" else "unconfirmed", f"{test} did not pass when run again."
        return None

    def check_isolated(self, patch: str, plain: TestRun) -> tuple[str, str] | None:
        """Return a failure and its evidence if, in isolation, the patch fails a test that the reference passes."""
        if not self.task.patch or command_of(self.task).framework not in hidden_tests.ISOLATED_FRAMEWORKS:
            return None
        tests = set(self.task.tests) - set(self.run(self.task.patch, "isolated").unexpected) - set(plain.unexpected)
        if tests and (failed := tests & set((run := self.run(patch, "isolated")).unexpected)):
            evidence = f"{min(failed)} passes only in the process of the patched code."
            return "timeout" if run.failure == "timeout" else "unconfirmed", evidence
        return None

    def run(self, patch: str, kind: RunKind = "plain") -> TestRun:
        is_baseline = patch in ("", self.task.patch)
        memo = self.grader.slow_runs if not patch or (is_baseline and kind == "isolated") else self.grader.runs

        def work() -> TestRun:
            run = self.attempt(patch, kind) or self.attempt(patch, kind)
            if not run and is_baseline:
                raise Unscored("The sandbox ended twice while it ran the task's own tests.")
            return run or invalid_run(self.task, "crashed")

        return memo.get((kind, *cache_key(self.task, patch.encode())), work)

    def attempt(self, patch: str, kind: RunKind) -> TestRun | None:
        """Return None if a sandbox ended during the tests. One that cannot be set up raises Unscored."""
        is_reference = patch == self.task.patch
        reference = self.run(self.task.patch, kind) if kind == "isolated" and not is_reference else None
        with ExitStack() as stack:
            copies = [stack.enter_context(self.clean_copy()) for _ in range(1 + (kind == "isolated"))]
            with suppress(Unscored):
                if kind == "isolated":
                    return hidden_tests.run_isolated(copies[0], copies[1], patch, self.grader.timeout, reference)
                return run_hidden_tests(copies[0], patch, self.grader.timeout, kind == "control")
        return None


def is_same_edit(patch: str, other: str) -> bool:
    return DECORATION.sub(r"\1", patch) == DECORATION.sub(r"\1", other)


def cache_key(task: SweTask, patch: bytes) -> tuple[str, bytes]:
    return task.digest, hashlib.sha256(patch).digest()
