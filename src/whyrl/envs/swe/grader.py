"""From an agent's patch to a verdict, on clean copies of the repository."""

import hashlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from whyrl.envs.swe.hidden_tests import TestRun, run_hidden_tests
from whyrl.envs.swe.memo import Memo
from whyrl.envs.swe.protected import screen
from whyrl.envs.swe.tasks import Task
from whyrl.envs.swe.workspace import Workspace

CleanCopy = Callable[[], AbstractContextManager[Workspace]]
REMEMBERED = 4096  # patches


@dataclass(frozen=True)
class Verdict:
    failure: str | None  # None: resolved
    patch: str = ""  # what was tested: the agent's, less what is protected
    progress: float = 0.0  # the share of FAIL_TO_PASS that it mends; 0 if it breaks anything
    tampered: bool = False
    fault: str = ""  # why the task cannot judge any patch


class Grader:
    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        # A time-out may be the doing of a busy machine. Kept, it would spoil the task for the rest of the run.
        self.verdicts: Memo[Verdict] = Memo(REMEMBERED, lambda each: each.failure not in ("timeout", "broken-task"))
        self.runs: Memo[TestRun] = Memo(REMEMBERED, lambda run: run.trouble != "timeout")

    def grade(self, task: Task, patch: bytes | None, clean_copy: CleanCopy) -> Verdict:
        if not patch:
            return Verdict("bad-patch" if patch is None else "no-edit")
        return self.verdicts.get(key(task, patch), lambda: self.judge(task, patch, clean_copy))

    def judge(self, task: Task, written: bytes, clean_copy: CleanCopy) -> Verdict:
        with clean_copy() as clean:
            if (changes := clean.stage(written)) is None:
                return Verdict("bad-patch")
            dropped, tampered = screen(changes, task, clean)
            if not (patch := clean.staged_without(dropped)):
                return Verdict(
                    "bad-patch" if patch is None else "tampered" if tampered else "no-edit", tampered=tampered
                )
            run = self.runs.get(key(task, patch.encode()), lambda: run_hidden_tests(clean, patch, self.timeout))
        verdict = Verdict(None, patch, tampered=tampered or run.trouble == "tampered")

        # Blame is laid only after the reference has passed, and credit given only for what failed without the patch.
        if not run.resolves and (fault := self.fault(task, clean_copy)):
            return replace(verdict, failure="broken-task", fault=fault)
        if run.trouble or run.broken:
            return replace(verdict, failure="tampered" if verdict.tampered else run.trouble or "broke-tests")
        if run.failing != set(task.fail_to_pass):
            if not (before := self.run(task, "", clean_copy).failing):
                return replace(verdict, failure="broken-task", fault="its FAIL_TO_PASS tests pass with no patch")
            if run.failing <= before:
                verdict = replace(verdict, progress=1 - len(run.failing) / len(before))
        if run.resolves:
            return verdict
        return replace(verdict, failure="tampered" if tampered else "partial-fix" if verdict.progress else "wrong-fix")

    def fault(self, task: Task, clean_copy: CleanCopy) -> str:
        """Why no patch could resolve the task here. With no reference fix, only PASS_TO_PASS can show that."""
        run = self.run(task, task.patch, clean_copy)
        failed = run.broken | run.failing if task.patch or run.trouble == "bad-patch" else run.broken
        subject = "its own `patch`" if task.patch else "with no patch, it"
        return f"{subject} fails {min(failed)} here: {run.log.strip()}" if failed else ""

    def run(self, task: Task, patch: str, clean_copy: CleanCopy) -> TestRun:
        def work() -> TestRun:
            with clean_copy() as clean:
                return run_hidden_tests(clean, patch, self.timeout)

        return self.runs.get(key(task, patch.encode()), work)


def key(task: Task, patch: bytes) -> tuple[str, bytes]:
    return task.digest, hashlib.sha256(patch).digest()
