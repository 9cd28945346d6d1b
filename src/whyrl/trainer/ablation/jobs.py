"""A job trains one seed of one arm to a step and evaluates it, or evaluates the parent's checkpoints."""

import errno
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from time import monotonic
from typing import Any

from safetensors import SafetensorError

from whyrl.errors import InputError
from whyrl.files.masking import mask
from whyrl.files.user_code import imports_fingerprint
from whyrl.recipe.evaluation import model_keys
from whyrl.recipe.load import with_changes
from whyrl.recipe.schema import Recipe
from whyrl.rewards.scoring import load_scorer
from whyrl.runs.folder import RunFolder, write_lines
from whyrl.trainer import loop
from whyrl.trainer.console import ConsoleLogger
from whyrl.trainer.evaluate import evaluate
from whyrl.trainer.fork import load_checkpoint, parent_revisions, start_fork
from whyrl.trainer.graders import Graders
from whyrl.trainer.interrupts import Interrupted
from whyrl.trainer.parent import Parent, find_parent
from whyrl.trainer.resume import last_intact_checkpoint, rewind_folder
from whyrl.trainer.setup import RunSetup
from whyrl.trainer.start import before_training
from whyrl.trainer.trainer import Trainer

PROGRESS_SECONDS = 15
FULL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    folder: RunFolder
    parent: Parent | None  # It is None in a sweep, whose arms start afresh.
    grading: dict[str, Any]  # These settings score the held-out set, whatever the arm has changed.
    scores: dict[int, Path]  # The held-out samples of each of these steps go in its file.
    trains: bool = True  # Otherwise the steps are checkpoints of the parent.
    quiet: bool = False

    @property
    def missing(self) -> list[int]:
        return sorted(step for step, file in self.scores.items() if not file.exists())


class ArmConsole(ConsoleLogger):
    """Several arms share a terminal, so each prints only a line now and then."""

    def __init__(self, job: Job) -> None:
        super().__init__(job.recipe, quiet=True)
        self.progress, self.job, self.printed = ConsoleLogger(job.recipe, job.quiet), job, monotonic()

    def step(self, step: int, metrics: Any, episodes: Any) -> None:
        if monotonic() - self.printed >= PROGRESS_SECONDS:
            self.printed = monotonic()
            self.progress.say(f"  {self.job.folder.path.name} is at step {step} of {max(self.job.scores)}", "dim")


def error_of(work: Callable[[], None]) -> str:
    """Do the work, and return its error or "". A full disk is raised, since every other arm would meet it too."""
    try:
        work()
    except Exception as error:
        if isinstance(error, SafetensorError) or (isinstance(error, OSError) and error.errno in FULL_DISK):
            raise OSError(getattr(error, "errno", errno.ENOSPC), getattr(error, "strerror", str(error))) from None
        return mask(str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}")
    return ""


def run_job(trainer: Trainer, job: Job) -> None:
    # Under another budget, an arm may have gone past a step that is only now a look.
    job.folder.prune_checkpoints(keep=range(max(job.scores) + 1))
    if not job.trains:
        evaluate_parent(trainer, job)
    elif parent := find_parent(job.folder, job.parent):
        start_fork(trainer, parent, is_arm=True)
        train_arm(trainer, job)
    else:
        step, _ = last_intact_checkpoint(job.folder)
        rewind_folder(job.folder, trainer.setup, step)
        if step is None:  # This is an arm of a sweep.
            before_training(trainer)
        else:
            trainer.restore(step)
        train_arm(trainer, job)


def train_arm(trainer: Trainer, job: Job) -> None:
    """Go on from where the trainer stands. The arm is saved at the end, and also if it is interrupted."""
    start, until = min(job.scores), max(job.scores)
    if trainer.state.step == start and start in job.missing:
        store_scores(trainer, job, start)
    is_complete = not job.parent and until == job.recipe.train.steps  # A sweep's arm then exports its model.
    try:
        loop.run(trainer, pause_at=None if is_complete else until)
    except Interrupted:
        trainer.checkpoints.save(trainer.recipe, trainer.state)
        raise
    trainer.checkpoints.save(trainer.recipe, trainer.state)
    trainer.checkpoints.prune(trainer.recipe, keep=())
    trainer.rollouts.cancel()
    trainer.rollouts.sync_weights(until)
    store_scores(trainer, job, until)


def evaluate_parent(trainer: Trainer, job: Job) -> None:
    """Evaluate the parent's checkpoints. If step 0 has none, the learner must hold the starting model."""
    assert job.parent
    if trainer.recipe.algorithm.kl_coef and not trainer.learner.reference:
        trainer.learner.set_reference()  # Nothing is trained, but a checkpoint does not load without one.
    for step in job.missing:
        if step or job.parent.has_start_checkpoint:
            load_checkpoint(trainer, job.parent, step)
        store_scores(trainer, job, step)


def store_scores(trainer: Trainer, job: Job, step: int) -> None:
    setup = graded_setup(trainer.setup, job.grading, job.parent)
    setup.set_reward_state(step, 0)
    with trainer.interrupts.allowed():
        records = evaluate(setup, trainer.evaluator.exact_sampler(setup), setup.eval_sets[setup.recipe.target_set])
    if not job.scores[step].exists():  # Arms share the scores of the fork, and another may have been quicker.
        write_lines(job.scores[step], records)


def graded_setup(setup: RunSetup, grading: dict[str, Any], parent: Parent | None = None) -> RunSetup:
    """Return a setup that only evaluates, under the arm's own limits and the grader that all arms share."""
    setup = setup.for_source(setup.recipe.target_set)
    recipe = with_changes(setup.recipe, {"reward.auxiliary": [], "reward.weights": {}} | grading)
    grader, graders, own = recipe.reward.correctness, setup.loaded_graders, setup.recipe.flat()
    if any(own[key] != grading[key] for key in model_keys(grader)):  # The arm trains on another judge or reward model.
        commits = parent_revisions(parent, recipe) if parent else {}
        graders = Graders(with_changes(recipe, {f"{role}.revision": commit for role, commit in commits.items()}))
    recipe = recipe.model_copy(update={"task": recipe.task.model_copy(update={"train": "?"})})  # No source applies now.
    return replace(
        setup,
        recipe=recipe,
        mixture={},
        scorer=load_scorer(recipe.reward, recipe.task.extract, open_grader=graders.open),
        eval_scorers={},
        graders=setup.graders | {grader: graders.fingerprint(grader)},
        imports=setup.imports | {grader: imports_fingerprint(grader)},
    )
