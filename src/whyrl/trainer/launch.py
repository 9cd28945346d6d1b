"""`train` checks a recipe, builds or resumes the trainer, runs the loop, and saves what it can however the run ends."""

import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from whyrl.doctor.diagnose import diagnose_run
from whyrl.doctor.logs import read
from whyrl.doctor.report.files import write_reports
from whyrl.doctor.report.summary import serious
from whyrl.errors import PreflightFailed
from whyrl.files.masking import mask, remember
from whyrl.recipe.schema import Recipe
from whyrl.runs.folder import RunFolder
from whyrl.runs.heartbeat import Heartbeat
from whyrl.runs.records import PreflightFinding, read_preflight, write_preflight
from whyrl.trainer import loop
from whyrl.trainer.ablation.recovery import ablate_in_place
from whyrl.trainer.build import build_trainer
from whyrl.trainer.console import ConsoleLogger
from whyrl.trainer.fork import parent_revisions, start_fork
from whyrl.trainer.fsdp.world import count_ranks
from whyrl.trainer.interrupts import Interrupted
from whyrl.trainer.output_dir import explain_disk_errors, resume_command, validate_output_dir
from whyrl.trainer.parent import Parent, find_parent
from whyrl.trainer.preflight.findings import to_records
from whyrl.trainer.preflight.gates import run_quick_checks
from whyrl.trainer.preflight.inputs import require_effective_claim_penalty
from whyrl.trainer.preflight.word_answers import require_gradable_answers
from whyrl.trainer.result import TrainResult, read_train_result
from whyrl.trainer.resume import (
    check_inputs_unchanged,
    last_intact_checkpoint,
    pinned_revisions,
    refresh_evaluations,
    start_or_resume,
)
from whyrl.trainer.setup import build_setup
from whyrl.trainer.start import before_training
from whyrl.trainer.step_logger import require_trackers
from whyrl.trainer.trainer import Trainer
from whyrl.trainer.versions import check_versions

FaultInjector = Callable[[Trainer], None]


def train(
    recipe: Recipe,
    out: Path,
    resume: bool = False,
    *,
    parent: Parent | None = None,
    quiet: bool = False,
    fault: FaultInjector | None = None,
) -> TrainResult:
    """Train into the run folder `out`. The lab and the tests pass a `fault`, which alters the trainer first."""
    folder, console = RunFolder(out), ConsoleLogger(recipe, quiet)
    remember(recipe.flat())
    require_trackers(recipe)
    check_versions(recipe)  # Loading the weights checks again, for the other commands.
    count_ranks(recipe)  # This raises if the devices are missing, before anything slow.
    if parent := find_parent(folder, parent):
        parent.validate(recipe)
    with console.working("Checking the data and the model"):
        commits = parent_revisions(parent, recipe) if parent else pinned_revisions(folder)
        setup = build_setup(recipe, commits=commits, out=folder, parent=parent, progress=console.say)
    recipe = console.recipe = setup.recipe  # It now has `train.epochs` as steps.
    if parent:
        parent.validate(recipe)
    else:
        check_inputs_unchanged(folder, setup, console)
    if not (parent or folder.steps("checkpoints")):  # A run that is under way may go on as it began.
        require_gradable_answers(setup)
        require_effective_claim_penalty(setup)
    findings = serious(run_quick_checks(setup, out))
    for finding in findings:
        console.finding(finding)

    with explain_disk_errors(folder):
        out.mkdir(parents=True, exist_ok=True)
        with folder.locked(), ExitStack() as resources:
            validate_output_dir(folder, recipe, resume)  # Callers check this early, but only the lock makes it final.
            resources.enter_context(Heartbeat(folder))
            with console.working("Verifying the checkpoint"):
                step, damaged = (None, {}) if parent else last_intact_checkpoint(folder)
            with console.working("Loading the weights"):
                trainer = build_trainer(setup, folder, console, resources)
            trainer.guard.ablate = partial(ablate_in_place, trainer)
            if parent:
                start_fork(trainer, parent)
            else:
                start_or_resume(trainer, step, damaged)
            console.started(trainer.setup, trainer.learner, -1 if parent else trainer.state.step)
            record_findings(trainer, to_records(findings))
            if fault:
                fault(trainer)
            run_with_crash_handling(trainer)
            result = read_train_result(folder, trainer.recipe, trainer.state.step, trainer.state.is_finished)
            if trainer.state.is_finished:
                result = replace(result, verdict=write_report(trainer))
            else:
                result = replace(result, interrupted_by=trainer.interrupts.received)
    console.ended(result, resume_command(folder))
    return result


def run_with_crash_handling(trainer: Trainer) -> None:
    state = trainer.state
    with trainer.interrupts.caught(), trainer.logger.open_trackers(trainer.recipe, first_step=state.step + 1):
        try:
            run_until_interrupted(trainer)
        except Exception as error:
            if isinstance(error, PreflightFailed) and state.step < 0:
                raise
            # Nothing here may hide the error, and the disk may be what failed.
            with suppress(Exception):
                if state.step >= 0 and not state.is_updating:
                    trainer.checkpoints.save(trainer.recipe, state)
            with suppress(Exception):
                trainer.folder.crash.write_text(mask(traceback.format_exc()), encoding="utf-8")
                write_report(trainer)
            raise


def run_until_interrupted(trainer: Trainer) -> None:
    try:
        if trainer.state.step < 0:
            before_training(trainer)
        else:
            refresh_evaluations(trainer)
        loop.run(trainer)
    except Interrupted:
        trainer.learner.barrier()  # SIGTERM is also how torchrun reports a dead rank.
        if trainer.state.step >= 0:
            trainer.checkpoints.save(trainer.recipe, trainer.state)
            trainer.checkpoints.prune(trainer.recipe, keep=trainer.guard.needed_checkpoints)


def record_findings(trainer: Trainer, findings: list[PreflightFinding]) -> None:
    """Store the preflight findings. A resume checks again, but an earlier finding that voided a gain still does."""
    folder, current = trainer.folder, {(each.id, tuple(each.invalid_sets)) for each in findings}
    earlier = read_preflight(folder) if trainer.state.step >= 0 else []
    kept = [each for each in earlier if each.invalid_sets and (each.id, tuple(each.invalid_sets)) not in current]
    write_preflight(folder, [*kept, *findings])


def write_report(trainer: Trainer) -> str:
    """Diagnose the run, write its report and any postmortem, and return the doctor's verdict."""
    with trainer.console.working("Writing the report"):
        (run,) = read(trainer.folder.path)
        diagnosis = diagnose_run(run)
        write_reports(trainer.folder.path, run, diagnosis)
    trainer.console.diagnosed(diagnosis)
    return diagnosis.verdict
