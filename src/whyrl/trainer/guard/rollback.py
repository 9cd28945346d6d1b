"""Carry out the rollback that `guard.json` ends with. After a kill at any point, doing it again completes it."""

import shutil
from dataclasses import replace

from whyrl.files.atomic import atomic_folder, remove_folder
from whyrl.recipe.load import dump_recipe, with_changes
from whyrl.runs.folder import RunFolder, write_lines
from whyrl.runs.records import changed_settings, read_interventions, read_result, write_interventions
from whyrl.runs.stored_recipe import without_secrets
from whyrl.trainer.export import retire_export
from whyrl.trainer.job import Job


def roll_back(job: Job) -> None:
    folder = job.folder
    *history, rollback = read_interventions(folder)
    assert rollback.back_to is not None
    if (result := read_result(folder)) and result.step > rollback.back_to:
        retire_export(folder)
    for step in folder.steps("checkpoints"):
        if step > rollback.back_to:
            remove_folder(folder.checkpoint(step))
    folder.rewind(rollback.back_to)

    job.setup.recipe = with_changes(job.setup.recipe, rollback.after)
    if rollback.after.keys() & {"rollout.max_tokens", "rollout.max_turns"}:
        # Otherwise the longer cap would pass for a gain from training.
        job.restore(0)
        scores = job.evaluate(0)
        if rollback.back_to == 0:
            write_lines(folder.metrics, [{"step": 0} | scores])
    job.restore(rollback.back_to)
    write_interventions(folder, [*history, replace(rollback, done=True)])


def archive_abandoned_steps(job: Job, target: RunFolder, step: int) -> None:
    """The abandoned stretch, as a run folder that the doctor reads: all of the log, and the samples after `step`."""
    folder = job.folder
    remove_folder(target.path)  # from an attempt that was killed before guard.json recorded it
    with atomic_folder(target.path) as draft:
        copy = RunFolder(draft)
        copy.recipe.write_text(dump_recipe(without_secrets(job.setup.recipe)), encoding="utf-8")
        shutil.copy(folder.manifest, copy.manifest)
        shutil.copy(folder.metrics, copy.metrics)
        copy.rollouts(0).parent.mkdir()
        for later in (later for later in folder.steps("rollouts") if later > step):
            shutil.copy(folder.rollouts(later), copy.rollouts(later))
        evaluated: list[int | str] = ["before", *(later for later in folder.steps("evals") if later > step)]
        for when in evaluated:
            if folder.evals(when).exists():
                shutil.copytree(folder.evals(when), copy.evals(when))


def reapply_interventions(job: Job) -> None:
    """On resuming, put the guard's changes back in force. A stop is withdrawn, and the guard will judge afresh."""
    recorded = read_interventions(job.folder)
    rollbacks = [intervention for intervention in recorded if intervention.action == "rollback"]
    if rollbacks != recorded:
        write_interventions(job.folder, rollbacks)
    job.setup.recipe = with_changes(job.setup.recipe, changed_settings([each for each in rollbacks if each.done]))
    if rollbacks and not rollbacks[-1].done:
        roll_back(job)
    elif rollbacks:
        job.restore(job.step)  # again, since a KL term that the guard added needs its reference
