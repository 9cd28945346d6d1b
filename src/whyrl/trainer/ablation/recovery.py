"""When the log cannot tell why a run broke, the guard runs a short ablation on the trainer that is already loaded."""

from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from whyrl.doctor.diagnosis import Diagnosis
from whyrl.doctor.experiment.arms import Arms
from whyrl.doctor.experiment.candidates import Candidate, find_candidates
from whyrl.doctor.experiment.plan import MIN_STEPS, find_failure, make_plan
from whyrl.doctor.experiment.result import AblationResult, summarize
from whyrl.doctor.experiment.search import Search
from whyrl.doctor.report.ablation import describe_look, describe_plan
from whyrl.errors import InputError
from whyrl.files.atomic import remove_folder
from whyrl.runs import Run
from whyrl.runs.folder import write_document
from whyrl.runs.records import read_interventions
from whyrl.trainer.ablation.jobs import ArmConsole, Job, error_of, run_job
from whyrl.trainer.ablation.runner import RecipeRunner, grading_of
from whyrl.trainer.checkpoint import TrainState
from whyrl.trainer.eval_items import count_items
from whyrl.trainer.guard.remedies import Remedy
from whyrl.trainer.manifest import digest, reward_hashes
from whyrl.trainer.parent import LIVE_KEYS
from whyrl.trainer.step_logger import StepLogger
from whyrl.trainer.trainer import Trainer

ARM_LENGTHS = 5  # The budget is this many times the steps from the last good checkpoint to the failure.


def ablate_in_place(trainer: Trainer, run: Run, diagnosis: Diagnosis, good: int) -> Remedy:
    """Return the change that an ablation from the checkpoint `good` proves, and leave the trainer as it was."""
    recipe, folder, step = trainer.recipe, trainer.folder, trainer.state.step
    if not recipe.eval_sets:
        return Remedy(None, {}, "An ablation could tell, but needs a held-out set in `task.eval`.")
    trainer.console.say("Guard: the log cannot tell the cause, so a short ablation follows.", "bold yellow")
    trainer.checkpoints.save(recipe, trainer.state)
    # A resumed run finds the scores that were stored here, unless its length or its reward has changed since.
    inputs = digest([recipe.train.steps, reward_hashes(trainer.setup)])[:6]
    out = folder.ablation(len(read_interventions(folder)) + 1, step, inputs)
    try:
        result = run_ablation(trainer, run, diagnosis, good, out)
    except InputError as error:
        remedy = Remedy(None, {}, f"An ablation could not be completed. {error}")
    else:
        where = out.relative_to(folder.path)
        told = f"An ablation of {result.steps_spent} steps ({where}) ended {result.verdict}. {result.summary}"
        remedy = Remedy(result.cause, result.changes, "" if result.changes else told, result.fork_step, told)
    for checkpoints in out.glob("arms/*/checkpoints"):
        remove_folder(checkpoints)
    trainer.restore(step)
    return remedy


def run_ablation(trainer: Trainer, run: Run, diagnosis: Diagnosis, good: int, out: Path) -> AblationResult:
    recipe, step, say = trainer.recipe, trainer.state.step, trainer.console.say
    grading, is_quiet = grading_of(recipe, count_items(trainer.setup)[recipe.target_set]), trainer.console.console.quiet
    runner = RecipeRunner(recipe, out, trainer.folder, grading, partial(run_jobs, trainer), quiet=is_quiet)
    weights = sum(weight.numel() for weight in trainer.learner.weights.values())
    candidates = [each for each in find_candidates(run, diagnosis, weights) if can_apply(trainer, runner, each)]
    failure = find_failure(run, diagnosis, runner.held_out_curve(sorted({0, good, step})), {0, good}, is_suspect=False)
    budget = min(ARM_LENGTHS * max(step - failure.fork_step, MIN_STEPS), 2 * recipe.train.steps)
    plan = make_plan(failure, candidates, step, recipe.train.steps, budget)
    for line in describe_plan(plan):
        say(line)
    arms: Arms = Arms(runner, budget, 1, lambda arm: say(describe_look(arm, arms)), out / "arms.json")
    result = summarize(plan, arms, Search(plan, arms).run(), lambda arm: runner.folder(arm).relative_to(out))
    write_document(out / "result.json", asdict(result))
    return result


def can_apply(trainer: Trainer, runner: RecipeRunner, candidate: Candidate) -> bool:
    changes, limit = candidate.changes, trainer.guard.max_completion_tokens
    fits = limit is None or changes.get("rollout.max_tokens", 0) <= limit
    return fits and changes.keys() <= LIVE_KEYS and runner.accepts(changes)


def run_jobs(trainer: Trainer, jobs: list[Job]) -> list[str]:
    """Run each job, and return its error. An arm that runs out of memory must not end the run that it is to rescue."""
    errors = []
    for job in jobs:
        job.folder.path.mkdir(parents=True, exist_ok=True)
        errors.append(error_of(partial(run_job, borrow(trainer, job), job)))
        trainer.learner.zero_grad()
    return errors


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
