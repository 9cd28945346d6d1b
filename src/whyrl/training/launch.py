"""`train`: check, open the folder, run the loop, and end well however it ends."""

import errno
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError

from whyrl.errors import InputError
from whyrl.learner.learner import Learner
from whyrl.models.hardware import keep_freed_memory
from whyrl.recipe.schema import Recipe
from whyrl.rollout.local import LocalSampler
from whyrl.runs.folder import RunFolder
from whyrl.training.interrupts import Interrupted, Interrupts
from whyrl.training.job import Job
from whyrl.training.loop import run
from whyrl.training.outcome import Outcome, best_checkpoint, gains
from whyrl.training.progress import Progress
from whyrl.training.setup import Setup, prepare
from whyrl.training.start import check_folder, check_inputs, open_folder, resume_command
from whyrl.training.trackers import open_trackers, require_trackers


def train(
    recipe: Recipe, out: Path, resume: bool = False, *, quiet: bool = False, fault: Callable[[Job], None] | None = None
) -> Outcome:
    """`fault` may tamper with the job before it runs: that is how the lab and the tests break things."""
    folder, progress = RunFolder(out), Progress(recipe, quiet)
    check_folder(folder, recipe, resume)
    require_trackers(recipe)
    with progress.working("Checking the data and the model"):
        setup = prepare(recipe)
    check_inputs(folder, setup)
    try:
        out.mkdir(parents=True, exist_ok=True)
        with folder.locked():
            check_folder(folder, recipe, resume)  # again, now that nobody else can change it
            job = start(setup, folder, progress)
            if fault:
                fault(job)
            supervise(job)
    except (OSError, SafetensorError) as error:
        if not is_disk_fault(error):
            raise
        saved = folder.steps("checkpoints")
        safe = f"The checkpoint of step {saved[-1]} is intact. " if saved else ""
        raise InputError(f"Cannot write to {out}: {error}. {safe}Once it is fixed, add --resume.") from None
    if job.finished:
        outcome = Outcome(out, job.step, None, gains(folder, recipe), best_checkpoint(folder, recipe))
    else:
        outcome = Outcome(out, job.step if job.step >= 0 else None, job.interrupts.received)
    progress.ended(outcome, resume_command(folder))
    return outcome


def start(setup: Setup, folder: RunFolder, progress: Progress) -> Job:
    with progress.working("Loading the weights"):
        learner = Learner(setup.source, setup.recipe)
        if learner.policy.device.type == "cpu":
            keep_freed_memory()
        sampler = LocalSampler(learner.policy, setup.chat.stop_ids, setup.recipe.rollout.concurrency)
        job = Job(setup, folder, learner, sampler, progress, Interrupts())
        if saved := folder.steps("checkpoints"):
            restore(job, folder.checkpoint(saved[-1]))
    open_folder(folder, setup)
    progress.started(learner, job.step)
    return job


def restore(job: Job, checkpoint: Path) -> None:
    try:
        job.restore(checkpoint)
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(f"{checkpoint} is damaged: {error}\nMove it away to resume from the one before.") from None


def supervise(job: Job) -> None:
    with job.interrupts.caught(), open_trackers(job.setup.recipe, job.folder, job.step + 1) as job.trackers:
        try:
            run(job)
        except Interrupted:
            if job.step >= 0:
                job.save()
        except Exception:
            with suppress(OSError):  # the disk may be what failed
                job.folder.crash.write_text(traceback.format_exc())
            raise


def is_disk_fault(error: Exception) -> bool:
    codes = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.ENOTDIR, errno.EIO)
    return isinstance(error, SafetensorError) or (isinstance(error, OSError) and error.errno in codes)
