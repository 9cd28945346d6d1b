"""Jobs run side by side, each in a process with its own GPUs or cores, or one by one in this process."""

import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing.queues import SimpleQueue
from pathlib import Path

import torch

from whyrl.errors import InputError
from whyrl.files.masking import remember
from whyrl.recipe.schema import Recipe
from whyrl.trainer import launch
from whyrl.trainer.ablation.jobs import ArmConsole, Job, error_of, run_job
from whyrl.trainer.fork import parent_revisions
from whyrl.trainer.interrupts import Interrupted
from whyrl.trainer.models.hardware import pick_device
from whyrl.trainer.resume import pinned_revisions
from whyrl.trainer.setup import build_setup

MAX_CPU_WORKERS = 4  # More arms than this seldom run at once.
BYTES_PER_WEIGHT, BYTES_PER_PROCESS = 32, 2 * 2**30  # These are generous, as a worker that is killed wastes its steps.
CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


def assign_gpus(recipe: Recipe, weights: int, workers: int | None) -> list[str | None]:
    """Return each worker's CUDA_VISIBLE_DEVICES, or None where it is left as it is."""
    device = pick_device(recipe.model.device).type
    if recipe.sampler.engine == "vllm" or recipe.sampler.device or device == "mps":
        if (workers or 1) > 1:
            raise InputError(
                "--workers: this recipe's arms would share its servers or devices, so they run one by one."
            )
        return [None]
    if device == "cpu":
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if CGROUP_LIMIT.exists() and (limit := CGROUP_LIMIT.read_text().strip()).isdecimal():
            memory = min(memory, int(limit))
        fitting = min(torch.get_num_threads(), memory // (BYTES_PER_WEIGHT * weights + BYTES_PER_PROCESS))
        return [None] * (workers or max(1, min(MAX_CPU_WORKERS, fitting // recipe.parallel.devices)))
    count, size = torch.cuda.device_count(), recipe.parallel.devices
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")[:count]
    if (workers or 1) * size > count:
        raise InputError(f"{workers or 1} arms of {size} GPUs each do not fit the {count} that PyTorch finds.")
    return [",".join(visible[worker * size : (worker + 1) * size]) for worker in range(workers or count // size)]


@contextmanager
def open_workers(gpus: list[str | None]) -> Iterator[Callable[[list[Job]], list[str]]]:
    """Yield a function that runs jobs and returns their errors. The processes last, as PyTorch is slow to import."""
    if len(gpus) == 1:
        yield lambda jobs: [run_alone(job, torch.get_num_threads()) for job in jobs]
        return
    context, earlier = multiprocessing.get_context("spawn"), set(multiprocessing.active_children())
    slots = context.SimpleQueue()
    for slot in gpus:
        slots.put(slot)

    def execute(jobs: list[Job]) -> list[str]:
        threads = max(1, torch.get_num_threads() // min(len(jobs), len(gpus)))
        return list(pool.map(run_alone, jobs, [threads] * len(jobs)))

    with ProcessPoolExecutor(len(gpus), context, start_worker, (slots,)) as pool:
        try:
            yield execute
        except BrokenProcessPool:
            raise InputError(
                "A worker was killed, perhaps for lack of memory. No finished arm is lost: "
                "run the same command again with --workers 1."
            ) from None
        except BaseException:
            for worker in set(multiprocessing.active_children()) - earlier:
                worker.terminate()  # One that is training saves its arm first.
            pool.shutdown(cancel_futures=True)
            raise


def start_worker(slots: "SimpleQueue[str | None]") -> None:
    if (gpus := slots.get()) is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.dup2(2, 1)  # A reward function may print, and the command's standard output may be JSON.
    threading.Thread(target=exit_with_parent, daemon=True).start()


def exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def run_alone(job: Job, threads: int) -> str:
    """Run a job on a trainer of its own, and return its error, if any. A full disk or a signal ends the ablation."""
    gc.collect()  # The last job's model may still hold the GPU.
    torch.cuda.empty_cache()
    torch.set_num_threads(threads)
    try:
        return error_of(partial(load_and_run, job))
    except Interrupted:
        raise KeyboardInterrupt from None


def load_and_run(job: Job) -> None:
    remember(job.recipe.flat())
    commits = parent_revisions(job.parent, job.recipe) if job.parent else pinned_revisions(job.folder)
    setup = build_setup(job.recipe, commits=commits, out=job.folder, parent=job.parent, progress=lambda _: None)
    job.folder.path.mkdir(parents=True, exist_ok=True)
    with job.folder.locked(), ExitStack() as resources:
        trainer = launch.build_trainer(setup, job.folder, ArmConsole(job), resources)
        with trainer.interrupts.caught():
            run_job(trainer, job)
            trainer.interrupts.raise_if_received()
