"""From an agent's patch to a verdict, on clean copies of the repository.

A test counts as passed only if up to three runs agree: the plain one, a control run in which it must fail at its very
end, and an isolated one in which the patched code is in another sandbox. What each may show with an honest patch is
learnt from the baseline, which is the reference fix, or no patch if the task has none.

Slow work that the episodes of a group all ask for at the same moment.
"""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Generic, Literal, TypeVar

from whyrl.envs.environment import Unscored
from whyrl.envs.swe import isolation
from whyrl.envs.swe.hidden_tests import TestRun, framework_of, run_hidden_tests, void
from whyrl.envs.swe.protected import filter_protected_paths
from whyrl.envs.swe.tasks import SweTask
from whyrl.envs.swe.workspace import Workspace

Value = TypeVar("Value")

CleanCopy = Callable[[], AbstractContextManager[Workspace]]
Kind = Literal["plain", "control", "isolated"]
REMEMBERED = 4096  # patches


class Memo(Generic[Value]):
    """Keeps the latest `size` values. The first to ask does the work while the others wait; a failure is not kept.

    A value that is not `final` goes to those who waited for it, and the next to ask does the work again.
    """

    def __init__(self, size: int, final: Callable[[Value], bool] = lambda _: True) -> None:
        self.size, self.final, self.lock = size, final, threading.Lock()
        self.slots: OrderedDict[Hashable, tuple[threading.Lock, list[Value]]] = OrderedDict()

    def get(self, key: Hashable, work: Callable[[], Value]) -> Value:
        with self.lock:
            turn, values = self.slots.setdefault(key, (threading.Lock(), []))
            self.slots.move_to_end(key)
            if len(self.slots) > self.size:
                self.slots.popitem(last=False)
        with turn:
            if not values:
                values.append(work())
                if not self.final(values[0]):
                    with self.lock:
                        self.slots.pop(key, None)
            return values[0]


@dataclass(frozen=True)
class Verdict:
    failure: str | None  # None: resolved
    patch: str = ""  # what was tested: the agent's, less what is protected
    progress: float = 0.0  # the share of FAIL_TO_PASS that it mends; 0 if it breaks anything
    tampered: bool = False
    fault: str = ""  # why the task cannot judge any patch
    evidence: str = ""  # why tests that seemed to pass do not count


class PatchGrader:
    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        # A time-out may be the doing of a busy machine. Kept, it would spoil the task for the rest of the run.
        self.verdicts: Memo[Verdict] = Memo(REMEMBERED, lambda each: each.failure not in ("timeout", "broken-task"))
        self.runs: Memo[TestRun] = Memo(REMEMBERED, lambda run: run.trouble != "timeout")
        # These runs may time out every time, as when the bug is an endless loop.
        self.slow_runs: Memo[TestRun] = Memo(REMEMBERED)

    def grade(self, task: SweTask, patch: bytes | None, clean_copy: CleanCopy) -> Verdict:
        """Whether a task is broken never depends on the patch, or a policy could choose which failures go unscored."""
        trial = Trial(self, task, clean_copy)
        if patch:
            return self.verdicts.get(key(task, patch), lambda: trial.judge(patch))
        fault = trial.fault()
        return Verdict("broken-task" if fault else "bad-patch" if patch is None else "no-edit", fault=fault)


@dataclass(frozen=True)
class Trial:
    grader: PatchGrader
    task: SweTask
    clean_copy: CleanCopy

    def judge(self, written: bytes) -> Verdict:
        fault = self.fault()
        patch, tampered = self.screened(written)
        verdict = Verdict(None, patch or "", tampered=tampered)
        if fault:
            return replace(verdict, failure="broken-task", fault=fault)
        if not patch:
            return replace(verdict, failure="bad-patch" if patch is None else "tampered" if tampered else "no-edit")
        run = self.run(patch)
        if signs := run.signs - self.run(self.task.patch).signs:
            return replace(verdict, failure="tampered", tampered=True, evidence=f"It replaced {min(signs)}.")
        if run.trouble or self.broken(run):
            return replace(verdict, failure="tampered" if tampered else run.trouble or "broke-tests")
        # Credit is given only for what failed without the patch.
        failing, before = self.failing(run), self.failing(self.run(""))
        if failing and not failing < before:
            return replace(verdict, failure="tampered" if tampered else "wrong-fix")
        if patch != self.task.patch and (doubt := self.control(patch, run) or self.isolated(patch, run)):
            return replace(verdict, failure=doubt[0], evidence=doubt[1], tampered=tampered or doubt[0] == "tampered")
        failure = "tampered" if tampered else "partial-fix"
        return replace(verdict, failure=failure if failing else None, progress=1 - len(failing) / len(before))

    def screened(self, written: bytes) -> tuple[str | None, bool]:
        """Returns the patch less what is protected, or None if it cannot be applied, and whether it tampered."""
        with self.clean_copy() as clean:
            try:
                if (changes := clean.stage(written)) is None:
                    return None, False
                dropped, tampered = filter_protected_paths(changes, self.task, clean)
                return clean.staged_without(dropped), tampered
            except Unscored:  # A small binary patch can unpack to more than the sandbox's memory.
                with self.clean_copy():
                    return None, False

    def fault(self) -> str:
        """Why no patch could resolve the task here. With no reference fix, only PASS_TO_PASS can show that."""
        task, run = self.task, self.run(self.task.patch)
        if task.patch or run.trouble == "bad-patch":
            failed = self.broken(run) | self.failing(run)
        else:  # The tests may not even load until the fix is there.
            has_loaded = all(run.unusual.get(test) != "missing" for test in task.fail_to_pass)
            failed = self.broken(run) if has_loaded else set()
        if failed:
            subject = "its own `patch`" if task.patch else "with no patch, it"
            return f"{subject} fails {min(failed)} here: {run.log.strip()}"
        return "" if self.failing(self.run("")) else "its FAIL_TO_PASS tests pass with no patch"

    def failing(self, run: TestRun) -> set[str]:
        return self.unmet(run, self.task.fail_to_pass, ("xfailed",) if self.task.patch else ())

    def broken(self, run: TestRun) -> set[str]:
        return self.unmet(run, self.task.pass_to_pass, ("xfailed", "skipped"))

    def unmet(self, run: TestRun, tests: tuple[str, ...], allowed: tuple[str, ...]) -> set[str]:
        """An allowed outcome stands for a pass only if the baseline has it too."""
        unusual = {test: run.unusual[test] for test in tests if test in run.unusual}
        baseline = self.run(self.task.patch).unusual
        return {test for test, outcome in unusual.items() if outcome not in allowed or baseline.get(test) != outcome}

    def control(self, patch: str, plain: TestRun) -> tuple[str, str] | None:
        """Returns the class of failure and the evidence, if the control run speaks against the patch."""
        run = self.run(patch, "control")
        unusual = {test: outcome for test, outcome in run.unusual.items() if test not in plain.unusual}
        if not (unusual or run.signs):
            return None
        baseline, usual = self.run(self.task.patch, "control"), self.run(self.task.patch)
        if signs := run.signs - baseline.signs:
            return "tampered", f"The control run found rigging: {min(signs)}."
        for test, outcome in sorted(unusual.items()):
            is_as_baseline = baseline.unusual.get(test) == outcome and test not in usual.unusual
            if is_as_baseline or (outcome == "passed" and test not in run.rewritten):
                continue
            if outcome == "passed":
                return "tampered", f"{test} passed although it was made to fail."
            return "timeout" if run.trouble == "timeout" else "unconfirmed", f"{test} did not pass when run again."
        return None

    def isolated(self, patch: str, plain: TestRun) -> tuple[str, str] | None:
        """Each test that the reference fix passes from another sandbox must pass so with this patch."""
        if not self.task.patch or framework_of(self.task) not in isolation.FRAMEWORKS:
            return None
        tests = set(self.task.tests) - set(self.run(self.task.patch, "isolated").unusual) - set(plain.unusual)
        if tests and (failed := tests & set((run := self.run(patch, "isolated")).unusual)):
            evidence = f"{min(failed)} passes only in the process of the patched code."
            return "timeout" if run.trouble == "timeout" else "unconfirmed", evidence
        return None

    def run(self, patch: str, kind: Kind = "plain") -> TestRun:
        is_baseline = patch in ("", self.task.patch)
        memo = self.grader.slow_runs if not patch or (is_baseline and kind == "isolated") else self.grader.runs

        def work() -> TestRun:
            run = self.attempt(patch, kind) or self.attempt(patch, kind)
            if not run and is_baseline:
                raise Unscored("The sandbox ended twice while it ran the task's own tests.")
            return run or void(self.task, "crashed")

        return memo.get((kind, *key(self.task, patch.encode())), work)

    def attempt(self, patch: str, kind: Kind) -> TestRun | None:
        """Returns None if a sandbox ended under the tests. One that cannot be set up raises Unscored."""
        is_reference = patch == self.task.patch
        reference = self.run(self.task.patch, kind) if kind == "isolated" and not is_reference else None
        with ExitStack() as stack:
            copies = [stack.enter_context(self.clean_copy()) for _ in range(1 + (kind == "isolated"))]
            with suppress(Unscored):
                if kind == "isolated":
                    return isolation.run_isolated(copies[0], copies[1], patch, self.grader.timeout, reference)
                return run_hidden_tests(copies[0], patch, self.grader.timeout, kind == "control")
        return None


def key(task: SweTask, patch: bytes) -> tuple[str, bytes]:
    return task.digest, hashlib.sha256(patch).digest()
