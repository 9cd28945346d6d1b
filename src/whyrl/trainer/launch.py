"""`train`: check, open the folder, run the loop, and end well however it ends."""

import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError

from whyrl.doctor.diagnose import diagnose_run
from whyrl.doctor.logs import read
from whyrl.doctor.report.files import write_reports
from whyrl.doctor.report.summary import serious
from whyrl.errors import InputError, PreflightFailed
from whyrl.files.masking import mask, remember
from whyrl.recipe.schema import Recipe
from whyrl.runs.folder import RunFolder
from whyrl.runs.heartbeat import Heartbeat
from whyrl.runs.records import PreflightFinding, read_interventions, read_preflight, read_result, write_preflight
from whyrl.trainer.build import open_sampler
from whyrl.trainer.console import ConsoleLogger
from whyrl.trainer.fsdp.world import count_ranks, share_folder, start_driver
from whyrl.trainer.guard.rollback import reapply_interventions
from whyrl.trainer.hashes import reward_hashes
from whyrl.trainer.interrupts import Interrupted, Interrupts
from whyrl.trainer.job import Job
from whyrl.trainer.learner.learner import Learner
from whyrl.trainer.loop import run
from whyrl.trainer.manifest import versions
from whyrl.trainer.models.hardware import keep_freed_memory
from whyrl.trainer.output_dir import SCRATCH, explain_disk_errors, resume_command, validate_output_dir
from whyrl.trainer.preflight import quick_check
from whyrl.trainer.result import TrainResult, best_checkpoint, gains
from whyrl.trainer.resume import (
    check_environment,
    check_inputs_unchanged,
    last_intact_checkpoint,
    open_folder,
    pinned_revisions,
    regrade_evaluations,
)
from whyrl.trainer.setup import RunSetup, build_setup
from whyrl.trainer.step_zero import begin
from whyrl.trainer.tracking import open_trackers, require_trackers


def train(
    recipe: Recipe, out: Path, resume: bool = False, *, quiet: bool = False, fault: Callable[[Job], None] | None = None
) -> TrainResult:
    """`fault` may tamper with the job before it runs: that is how the lab and the tests break things."""
    folder, progress = RunFolder(out), ConsoleLogger(recipe, quiet)
    remember(recipe.flat())
    require_trackers(recipe)
    count_ranks(recipe)
    with progress.working("Checking the data and the model"):
        setup = build_setup(recipe, commits=pinned_revisions(folder))
    check_inputs_unchanged(folder, setup)
    stored = folder.read_manifest()["hashes"] if folder.steps("checkpoints") else {}
    if any(stored.get(name, value) != value for name, value in reward_hashes(setup).items()):
        progress.say("Warning: a reward or the environment has changed. Before and after may not compare.", "yellow")
    findings = serious(quick_check.quick(setup, out))
    for finding in findings:
        progress.finding(finding)
    with explain_disk_errors(folder):
        out.mkdir(parents=True, exist_ok=True)
        with folder.locked(), ExitStack() as resources:
            validate_output_dir(folder, recipe, resume)  # callers look first, but only now can nobody change it
            resources.enter_context(Heartbeat(folder))
            job = start(setup, folder, progress, resources)
            record_findings(job, quick_check.to_records(findings))
            if fault:
                fault(job)
            supervise(job)
            outcome = conclude(job)
    progress.ended(outcome, resume_command(folder))
    return outcome


def start(setup: RunSetup, folder: RunFolder, progress: ConsoleLogger, resources: ExitStack) -> Job:
    with progress.working("Verifying the checkpoint"):
        step, damaged = last_intact_checkpoint(folder)
    with progress.working("Loading the weights"):
        learner = open_learner(setup, folder, resources)
        if setup.verifier:
            setup.verifier.scorer.load()
        if learner.policy.device.type == "cpu":
            keep_freed_memory()
        sampler = resources.enter_context(open_sampler(setup, learner, folder.path / SCRATCH))
        job = Job(setup, folder, learner, sampler, progress, Interrupts())
        resources.callback(job.pipeline.abandon)
        if step is not None:
            if changed := check_environment(job):
                write_preflight(folder, [*read_preflight(folder), *changed])
            restore(job, step)
            job.protected = set(folder.steps("checkpoints"))  # until the guard has looked
    open_folder(folder, setup, step)
    for later, damage in damaged.items():
        progress.say(f"The checkpoint of step {later} is damaged: {damage}. It has been set aside.", "yellow")
    reapply_interventions(job)
    progress.started(setup, learner, job.step)
    return job


def record_findings(job: Job, findings: list[PreflightFinding]) -> None:
    """A resume checks again, since the reward may have been edited. What voided a gain before still does."""
    earlier = [each for each in read_preflight(job.folder) if each.invalid_sets] if job.step >= 0 else []
    current = {(each.id, tuple(each.invalid_sets)) for each in findings}
    earlier = [each for each in earlier if (each.id, tuple(each.invalid_sets)) not in current]
    write_preflight(job.folder, [*earlier, *findings])


def open_learner(setup: RunSetup, folder: RunFolder, resources: ExitStack) -> Learner:
    if (size := count_ranks(setup.recipe)) == 1:
        return Learner(setup.source, setup.recipe, setup.teacher)
    from whyrl.trainer.fsdp.learner import ShardedLearner

    ranks = resources.enter_context(start_driver(setup.recipe, size))
    learner = ShardedLearner.of(ranks, setup.source, setup.recipe, setup.teacher)
    share_folder(ranks, folder.path, folder.crash)
    learner.policy.notes.append(f"Sharded over {size} ranks.")
    return learner


def restore(job: Job, step: int) -> None:
    try:
        job.restore(step)
    except (OSError, ValueError, SafetensorError) as error:
        then, now = job.folder.read_manifest()["versions"], versions(job.setup.recipe)
        # A checkpoint names each weight as these two did.
        other = [f"{name}=={then[name]}" for name in ("transformers", "peft") if then[name] != now[name]]
        raise InputError(
            f"{job.folder.checkpoint(step)} is damaged: {error}\nMove it away to resume from the one before."
            + (f" If it is whole, install what the run began with: {' '.join(other)}" if other else "")
        ) from None


def supervise(job: Job) -> None:
    with job.interrupts.caught(), open_trackers(job.setup.recipe, job.folder, job.step + 1) as job.trackers:
        try:
            run_until_interrupted(job)
        except Exception as error:
            if isinstance(error, PreflightFailed) and job.step < 0:
                raise
            # Save what can be saved, but let nothing here hide the error. The disk may be what failed.
            with suppress(Exception):
                if job.step >= 0 and not job.updating:
                    job.save()
            with suppress(Exception):
                job.folder.crash.write_text(mask(traceback.format_exc()), encoding="utf-8")
                report(job)
            raise


def run_until_interrupted(job: Job) -> None:
    try:
        if job.step < 0:
            begin(job)
        else:
            regrade_evaluations(job)
            job.catch_up()
        run(job)
    except Interrupted:
        job.learner.check_ranks_alive()  # SIGTERM is also how torchrun tells of a dead rank
        if job.step >= 0:
            job.save()
            job.prune()


def conclude(job: Job) -> TrainResult:
    folder, recipe = job.folder, job.setup.recipe
    actions = [intervention.action for intervention in read_interventions(folder)]
    outcome = TrainResult(folder.path, job.step if job.step >= 0 else None, rollbacks=actions.count("rollback"))
    outcome = replace(outcome, preflight=read_preflight(folder))
    if not job.finished:
        return replace(outcome, interrupted_by=job.interrupts.received)
    outcome = replace(outcome, halted="stop" in actions, best=best_checkpoint(folder, recipe))
    if result := read_result(folder):
        outcome = replace(outcome, model_step=result.model_step)
    return replace(outcome, evals=gains(folder, recipe), verdict=report(job))


def report(job: Job) -> str:
    """Write the report, and the postmortem if one is due. Returns the doctor's verdict."""
    with job.progress.working("Writing the report"):
        (logged,) = read(job.folder.path)
        diagnosis = diagnose_run(logged)
        write_reports(job.folder.path, logged, diagnosis)
    job.progress.diagnosed(diagnosis)
    return diagnosis.verdict
