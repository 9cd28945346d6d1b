"""Before training, each task's image is pulled, and its tests are run with the reference fix and without it.

A fault of the task drops it. A fault of the registry, the network or the disk stops the preparation, because it would
otherwise decide which tasks the run uses.
"""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import replace

from whyrl.envs.environment import TaskFault, TaskSet, Unscored
from whyrl.envs.problems import Problem
from whyrl.envs.sandbox.images import ImagePuller, MissingImage, PullFailed
from whyrl.envs.swe.check_cache import CheckCache, CheckResult
from whyrl.envs.swe.environment import SweEnvironment, SweResources
from whyrl.envs.swe.grader import GradingSession, PatchGrader, SharedCache
from whyrl.envs.swe.repositories import image_of
from whyrl.envs.swe.tasks import as_task
from whyrl.errors import InputError
from whyrl.files.masking import mask
from whyrl.formatting import counted, duration

REPORT_EVERY = 15.0  # A line of progress is printed after this many seconds.
# A busy machine, a restart of the engine or an expired token can cause these, so they count only if they repeat.
RETRIED = ("timeout", "no-sandbox", "no-image")
ADVICE = {
    "timeout": "Raise `swe.test_timeout`.",
    "over-limit": "Raise `swe.memory_mb`, `swe.processes` or `swe.disk_mb`.",
}


def prepare_tasks(
    shared: SweResources, concurrency: int, tasks: TaskSet, progress: Callable[[str], None]
) -> dict[str, TaskFault]:
    """Return the fault of each task that must be dropped, by its id."""
    settings, total = shared.settings, len(tasks.problems)
    faults = inherited = {id: fault for id, fault in tasks.known.items() if fault}
    has_images = settings.sandbox != "bubblewrap"
    pending = [each for each in tasks.problems if each.id not in tasks.known or (has_images and each.id not in faults)]
    # The built-in tasks are generated so that their fixes pass and their bugs fail.
    if settings.prepare and pending and not tasks.source.startswith("builtin:"):
        progress(f"Preparing {counted(len(pending), 'task')} of {tasks.source}")
        started = reported = time.monotonic()
        workers = min(concurrency, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 4)
        with closing(Preparation(shared, tasks, workers)) as preparation:
            for done, found in preparation.run(pending):
                faults = inherited | found
                if found and total - len(faults) < settings.min_usable * total:
                    raise InputError(explain_refusal(tasks, faults, settings.min_usable))
                if (now := time.monotonic()) - reported >= REPORT_EVERY:
                    reported, elapsed = now, duration(now - started)
                    progress(f"  {done:,} of {len(pending):,} prepared in {elapsed}, {len(faults):,} dropped")
        if missing := preparation.missing_images:
            progress(f"Warning: {counted(len(missing), 'task')} will be unscored. {min(missing)}")
    if len(faults) == total:
        raise InputError(explain_refusal(tasks, faults, settings.min_usable))
    if faults:
        kinds = ", ".join(f"{count:,} {reason}" for reason, count in count_reasons(faults))
        progress(f"Using {total - len(faults):,} of the {total:,} tasks of {tasks.source}. Dropped: {kinds}.")
    return faults


class Preparation:
    """This prepares tasks on several threads. Closing it ends their pulls and their sandboxes."""

    def __init__(self, shared: SweResources, tasks: TaskSet, workers: int) -> None:
        self.shared, self.tasks, self.pool = shared, tasks, ThreadPoolExecutor(workers)
        self.puller = ImagePuller(shared.settings.sandbox, shared.settings.pull_timeout)
        self.cache = CheckCache(shared.settings)
        self.running: dict[str, SweEnvironment] = {}
        self.missing_images: list[str] = []  # These errors are for tasks that must be kept all the same.

    def run(self, problems: list[Problem]) -> Iterator[tuple[int, dict[str, TaskFault]]]:
        """Yield how many tasks are done and the faults so far, when a task ends and also while none does.

        A task that is retried goes to the end of the queue, and keeps its first fault until then.
        """
        waiting = {self.pool.submit(self.prepare, problem, is_retry=False): problem for problem in problems}
        faults: dict[str, TaskFault] = {}
        while waiting:
            for future in wait(waiting, REPORT_EVERY, FIRST_COMPLETED).done:
                problem = waiting.pop(future)
                try:
                    fault = future.result()
                except PullFailed as error:
                    raise InputError(f"{error} Then run the same command again: finished work is kept.") from None
                if fault and fault.reason in RETRIED and problem.id not in faults:
                    waiting[self.pool.submit(self.prepare, problem, is_retry=True)] = problem
                if fault:
                    faults[problem.id] = fault
                else:
                    faults.pop(problem.id, None)
            yield len(problems) - len(waiting), faults

    def prepare(self, problem: Problem, is_retry: bool) -> TaskFault | None:
        task = as_task(problem.columns)
        image = image_of(task, self.shared.settings)
        if problem.id in self.tasks.known:
            try:
                self.puller.require(image)
            except MissingImage as error:
                self.missing_images.append(str(error))
            return None
        cached = self.cache.read(task)
        if cached and cached.fault and image and self.puller.local_id(image) is None:
            return cached.fault  # The image of a dropped task may be removed, and is not pulled again.
        try:
            image_id = self.puller.require(image) if image else ""
            if cached and cached.image_id == image_id:
                return cached.fault
            fault = self.check(problem)
        except PullFailed:
            raise
        except Unscored as error:  # The user can mend these without changing the task, so they are not cached.
            return TaskFault("no-image" if isinstance(error, MissingImage) else "no-sandbox", str(error))
        is_final = is_retry or not fault or fault.reason not in RETRIED
        if is_final and not self.puller.cancelled.is_set():  # Otherwise the tests may have been cut short.
            self.cache.write(task, CheckResult(image_id, fault))
        return fault

    def check(self, problem: Problem) -> TaskFault | None:
        grader = PatchGrader(self.shared.settings.test_timeout, retry_timeouts=False)
        own = replace(self.shared, grader=grader, puller=self.puller, archives=SharedCache(1))
        environment = self.running[problem.id] = SweEnvironment(own, problem)
        try:
            if self.puller.cancelled.is_set():
                raise Unscored("The preparation was cancelled.")
            return GradingSession(grader, environment.task, environment.clean_copy).task_fault()
        finally:
            self.running.pop(problem.id).close()

    def close(self) -> None:
        self.puller.cancelled.set()
        self.pool.shutdown(wait=False, cancel_futures=True)
        for environment in list(self.running.values()):
            environment.close()
        self.pool.shutdown()


def count_reasons(faults: dict[str, TaskFault]) -> list[tuple[str, int]]:
    return Counter(sorted(fault.reason for fault in faults.values())).most_common()


def explain_refusal(tasks: TaskSet, faults: dict[str, TaskFault], min_usable: float) -> str:
    total = len(tasks.problems)
    lines = [f"Too few tasks of {tasks.source} are usable: at least {len(faults):,} of {total:,} are not."]
    for reason, count in count_reasons(faults):
        example = min(id for id, fault in faults.items() if fault.reason == reason)
        detail = " ".join(mask(faults[example].detail).split())
        lines.append(f"  {count:,} {reason}, such as {example}: {detail} {ADVICE.get(reason, '')}".rstrip())
    lower = f", or lower `swe.min_usable` from {min_usable:g}" if len(faults) < total else ""
    return "\n".join([*lines, f"Mend or remove those tasks{lower}."])
