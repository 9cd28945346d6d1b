"""When the log cannot tell why a run broke, the guard runs a short ablation on the trainer that is already loaded."""

from dataclasses import asdict, replace
from functools import partial

from whyrl.doctor.diagnosis import Diagnosis
from whyrl.doctor.experiment.arms import Arms
from whyrl.doctor.experiment.candidates import Candidate, find_candidates
from whyrl.doctor.experiment.plan import MIN_STEPS, find_failure, make_plan
from whyrl.doctor.experiment.result import summarize
from whyrl.doctor.experiment.search import Search
from whyrl.doctor.report.ablation import describe_look, describe_plan
from whyrl.errors import InputError
from whyrl.files.atomic import remove_folder
from whyrl.runs import Run
from whyrl.runs.folder import write_document
from whyrl.runs.records import read_interventions
from whyrl.trainer.ablation.jobs import ArmConsole, Job, evaluate_parent, train_arm
from whyrl.trainer.ablation.runner import RecipeRunner, grading_of
from whyrl.trainer.checkpoint import TrainState
from whyrl.trainer.eval_items import count_items
from whyrl.trainer.fork import start_fork
from whyrl.trainer.guard.remedies import Remedy
from whyrl.trainer.parent import find_parent
from whyrl.trainer.step_logger import StepLogger
from whyrl.trainer.trainer import Trainer

LIVE_SECTIONS = ("algorithm.", "rollout.", "train.")  # These can change without loading the model again.
ARM_LENGTHS = 5  # The budget is this many times the steps from the last good checkpoint to the failure.


def ablate_in_place(trainer: Trainer, run: Run, diagnosis: Diagnosis, good: int) -> Remedy:
    """Return the change that an ablation from the checkpoint `good` proves, and leave the trainer as it was."""
    recipe, folder, step = trainer.recipe, trainer.folder, trainer.state.step
    if not recipe.eval_sets:
        return Remedy(None, {}, "An ablation could tell, but needs a held-out set in `task.eval`.")
    out = folder.ablation(len(read_interventions(folder)) + 1, step)
    grading = grading_of(recipe, count_items(trainer.setup)[recipe.target_set])
    runner = RecipeRunner(recipe, out, folder, grading, partial(run_jobs, trainer), quiet=trainer.console.console.quiet)
    weights = sum(weight.numel() for weight in trainer.learner.weights.values())
    candidates = [each for each in find_candidates(run, diagnosis, weights) if can_apply(trainer, runner, each)]

    trainer.console.say("Guard: the log cannot tell the cause, so a short ablation follows.", "bold yellow")
    trainer.checkpoints.save(recipe, trainer.state)
    failure = find_failure(run, diagnosis, runner.held_out_curve(sorted({0, good, step})), {0, good}, is_suspect=False)
    budget = min(ARM_LENGTHS * max(step - failure.fork_step, MIN_STEPS), 2 * recipe.train.steps)
    plan = make_plan(failure, candidates, step, recipe.train.steps, budget)
    for line in describe_plan(plan):
        trainer.console.say(line)
    arms: Arms = Arms(runner, budget, 1, lambda arm: trainer.console.say(describe_look(arm, arms)))
    try:
        result = summarize(plan, arms, Search(plan, arms).run(), runner.folder)
    except InputError as error:
        remedy = Remedy(None, {}, f"An ablation could not be completed. {error}")
    else:
        stored = replace(result, arms=[replace(arm, folder=arm.folder.relative_to(out)) for arm in result.arms])
        write_document(out / "result.json", asdict(stored))
        where = out.relative_to(folder.path)
        told = f"An ablation of {result.steps_spent} steps ({where}) ended {result.verdict}. {result.summary}"
        remedy = Remedy(result.cause, result.changes, "" if result.changes else told, failure.fork_step, told)
    for checkpoints in out.glob("arms/*/checkpoints"):
        remove_folder(checkpoints)
    trainer.restore(step)
    return remedy


def can_apply(trainer: Trainer, runner: RecipeRunner, candidate: Candidate) -> bool:
    changes, limit = candidate.changes, trainer.guard.max_completion_tokens
    fits = limit is None or changes.get("rollout.max_tokens", 0) <= limit
    return fits and all(key.startswith(LIVE_SECTIONS) for key in changes) and runner.accepts(changes)


def run_jobs(trainer: Trainer, jobs: list[Job]) -> list[str]:
    for job in jobs:
        arm = borrow(trainer, job)
        if not job.trains:
            evaluate_parent(arm, job)
            continue
        job.folder.path.mkdir(parents=True, exist_ok=True)
        if parent := find_parent(job.folder, job.parent):
            start_fork(arm, parent, is_arm=True)
        else:
            arm.restore(job.folder.steps("checkpoints")[-1])
            job.folder.rewind(arm.state.step)
        train_arm(arm, job)
    return [""] * len(jobs)


def borrow(trainer: Trainer, job: Job) -> Trainer:
    """Return a trainer with the same learner and sampler, and with the job's recipe, folder and state."""
    folder, console = job.folder, ArmConsole(job)
    return replace(
        trainer,
        setup=replace(trainer.setup, recipe=job.recipe),
        folder=folder,
        evaluator=replace(trainer.evaluator, folder=folder, console=console),
        checkpoints=replace(trainer.checkpoints, folder=folder, console=console),
        guard=replace(trainer.guard, folder=folder, console=console),
        logger=StepLogger(folder, console),
        console=console,
        state=TrainState(),
    )
