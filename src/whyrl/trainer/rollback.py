"""A rollback takes the run back to a good checkpoint, and changes a setting.

It is recorded in `guard.json` before it begins, and marked as done when it ends. If the process is killed in between,
resuming completes it.
"""

import shutil
from dataclasses import replace

from whyrl.files.atomic import atomic_folder, remove_folder
from whyrl.recipe.load import dump_recipe
from whyrl.recipe.schema import Recipe
from whyrl.runs.folder import RunFolder, write_lines
from whyrl.runs.records import Intervention, changed_settings, read_interventions, read_result, write_interventions
from whyrl.runs.stored_recipe import without_secrets
from whyrl.trainer.export import archive_export
from whyrl.trainer.trainer import Trainer


def roll_back(trainer: Trainer, rollback: Intervention) -> None:
    archive = trainer.folder.abandoned(len(read_interventions(trainer.folder)) + 1)
    archive_abandoned_steps(trainer.folder, trainer.recipe, archive, after=rollback.back_to or 0)
    trainer.guard.record(rollback)
    complete_rollback(trainer)
    trainer.guard.update_needed_checkpoints(trainer.setup)


def complete_rollback(trainer: Trainer) -> None:
    """Carry out the last rollback in `guard.json`. It is safe to do this again after a kill at any point."""
    folder = trainer.folder
    *history, rollback = read_interventions(folder)
    assert rollback.back_to is not None
    if (result := read_result(folder)) and result.step > rollback.back_to:
        archive_export(folder)
    for step in folder.steps("checkpoints"):
        if step > rollback.back_to:
            remove_folder(folder.checkpoint(step))
    folder.rewind(rollback.back_to)

    trainer.change_settings(rollback.after)
    if rollback.after.keys() & {"rollout.max_tokens", "rollout.max_turns"}:
        # The baseline is evaluated again, or the longer cap would pass for a gain from training.
        trainer.restore(0)
        scores = trainer.evaluator.run(trainer.setup, 0)
        if rollback.back_to == 0:
            write_lines(folder.metrics, [{"step": 0} | scores])
    trainer.restore(rollback.back_to)
    write_interventions(folder, [*history, replace(rollback, done=True)])


def archive_abandoned_steps(folder: RunFolder, recipe: Recipe, archive: RunFolder, after: int) -> None:
    """Copy the whole log, and the samples of the steps after `after`, to a run folder that the doctor can read."""
    remove_folder(archive.path)  # It may be left from an attempt that was killed before `guard.json` recorded it.
    with atomic_folder(archive.path) as draft:
        copy = RunFolder(draft)
        copy.recipe.write_text(dump_recipe(without_secrets(recipe)), encoding="utf-8")
        shutil.copy(folder.manifest, copy.manifest)
        shutil.copy(folder.metrics, copy.metrics)
        copy.rollouts(0).parent.mkdir()
        for step in (step for step in folder.steps("rollouts") if step > after):
            shutil.copy(folder.rollouts(step), copy.rollouts(step))
        stages: list[int | str] = ["before", *(step for step in folder.steps("evals") if step > after)]
        for stage in stages:
            if folder.evals(stage).exists():
                shutil.copytree(folder.evals(stage), copy.evals(stage))


def reapply_interventions(trainer: Trainer) -> None:
    """Put the guard's changes back in force on a resume. A stop is withdrawn, and the guard will decide again."""
    recorded = read_interventions(trainer.folder)
    rollbacks = [intervention for intervention in recorded if intervention.action == "rollback"]
    if rollbacks != recorded:
        write_interventions(trainer.folder, rollbacks)
    trainer.change_settings(changed_settings([each for each in rollbacks if each.done]))
    if rollbacks and not rollbacks[-1].done:
        complete_rollback(trainer)
    elif rollbacks:
        trainer.restore(trainer.state.step)  # A KL term that the guard added needs its reference model.
