"""A run is resumed from its last intact checkpoint, once its inputs and graders are shown to be unchanged."""

from dataclasses import replace
from typing import Any

from safetensors import SafetensorError

from whyrl.errors import InputError
from whyrl.files.atomic import remove_folder, unused_path
from whyrl.recipe.load import with_changes
from whyrl.recipe.schema import Recipe
from whyrl.runs.checkpoint import find_damage
from whyrl.runs.folder import RunFolder, read_lines, write_document, write_lines
from whyrl.runs.measurement import Measurement
from whyrl.runs.records import (
    PreflightFinding,
    RunResult,
    changed_settings,
    read_interventions,
    read_preflight,
    read_result,
    write_preflight,
    write_result,
)
from whyrl.runs.stored_recipe import store_recipe
from whyrl.runs.task_list import write_task_list
from whyrl.stats.paired import compare
from whyrl.trainer.console import ConsoleLogger
from whyrl.trainer.evaluate import evaluate, is_eval_step, method_of, regrade
from whyrl.trainer.export import archive_export
from whyrl.trainer.manifest import MODEL_ROLES, build_manifest, input_hashes, reward_hashes, versions
from whyrl.trainer.metrics import eval_metrics, eval_set_of
from whyrl.trainer.result import read_evaluation
from whyrl.trainer.rollback import reapply_interventions
from whyrl.trainer.setup import RunSetup
from whyrl.trainer.trainer import Trainer

RESUMES = 25  # The check of an environment allows for this many, on hardware that samples differently each time.


def start_or_resume(trainer: Trainer, step: int | None, damaged: dict[int, str]) -> None:
    """Bring the trainer and its folder to the checkpoint of `step`, or to the beginning if that is None."""
    folder = trainer.folder
    if step is not None:
        if changed := check_environment(trainer):
            write_preflight(folder, [*read_preflight(folder), *changed])
        try:
            with trainer.console.working("Loading the checkpoint"):
                trainer.restore(step)
        except (OSError, ValueError, SafetensorError) as error:
            raise InputError(explain_unreadable_checkpoint(folder, trainer.recipe, step, error)) from None
    rewind_folder(folder, trainer.setup, step)
    if judge := trainer.setup.loaded_graders.used_judge:
        judge.cache.keep_in(folder.path)
    for later, damage in damaged.items():
        trainer.console.say(f"The checkpoint of step {later} is damaged: {damage}. It has been set aside.", "yellow")
    reapply_interventions(trainer)


def explain_unreadable_checkpoint(folder: RunFolder, recipe: Recipe, step: int, error: Exception) -> str:
    then, now = folder.read_manifest()["versions"], versions(recipe)
    # These two libraries decide the names under which a checkpoint holds its weights.
    other = [f"{name}=={then[name]}" for name in ("transformers", "peft") if then[name] != now[name]]
    advice = f" If it is whole, install what the run began with: {' '.join(other)}" if other else ""
    return f"{folder.checkpoint(step)} is damaged: {error}\nMove it away to resume from the one before.{advice}"


def pinned_revisions(folder: RunFolder) -> dict[str, str]:
    """Return the commits of the hub models that the run began with, by section. Their branches may have moved on."""
    manifest = folder.read_manifest() if folder.steps("checkpoints") else {}
    revisions = {role: manifest.get(role, {}).get("revision") for role in MODEL_ROLES}
    return {role: commit for role, commit in revisions.items() if commit}


def check_inputs_unchanged(folder: RunFolder, setup: RunSetup, console: ConsoleLogger) -> None:
    """Refuse changed data or models, and warn of a changed reward. A hash that the manifest lacks is not compared."""
    if not folder.steps("checkpoints"):
        return
    manifest, model = folder.read_manifest(), setup.recipe.model
    # A full checkpoint replaces every weight, and a built-in model differs by machine.
    hashes = input_hashes(setup, without_model=not model.lora_rank and model.name == manifest["model"]["name"])
    differing = (name for name, value in hashes.items() if manifest["hashes"].get(name, value) != value)
    if changed := dict.fromkeys(name.partition(":")[0] for name in differing):
        raise InputError(
            f"{folder.path}: the content of {', '.join(changed)} has changed since the run began. "
            "Put it back, or start a new run from a checkpoint: with --from for new data, "
            "and with `model.name` otherwise."
        )
    if any(manifest["hashes"].get(name, value) != value for name, value in reward_hashes(setup).items()):
        console.say("Warning: a reward or the environment has changed. Before and after may not compare.", "yellow")


def last_intact_checkpoint(folder: RunFolder) -> tuple[int | None, dict[int, str]]:
    """Return the step to resume from, and what is wrong with each later checkpoint."""
    damaged: dict[int, str] = {}
    for step in reversed(folder.steps("checkpoints")):
        if not (damage := find_damage(folder.checkpoint(step))):
            return step, damaged
        damaged[step] = damage
    if damaged:
        problems = " ".join(f"{folder.checkpoint(step)} is damaged: {damage}." for step, damage in damaged.items())
        raise InputError(f"{problems} No intact checkpoint is left to resume from. Restore one from a copy.")
    return None, {}


def rewind_folder(folder: RunFolder, setup: RunSetup, step: int | None) -> None:
    """Bring the folder back to the checkpoint of `step`, or to the beginning if that is None."""
    saved = folder.steps("checkpoints")
    if step is None:  # The manifest comes first, since it marks the folder as whyrl's.
        write_document(folder.manifest, build_manifest(setup))
        write_task_list(folder, setup.task_list)
    elif folder.model.exists() and not read_result(folder):
        last = max((row["step"] for row in read_lines(folder.metrics)), default=step)
        write_result(folder, RunResult(last, last))
    result = read_result(folder)
    if not result or not folder.model.exists() or step is None or step < result.step:
        archive_export(folder)
    for later in saved:
        if step is not None and later > step:
            damaged = folder.checkpoint(later)
            damaged.rename(unused_path(damaged.with_name(f"damaged-{damaged.name}")))
    folder.rewind(step)
    if step != setup.recipe.train.steps:
        forget_final_evaluation(folder, setup.recipe, step)
    store_recipe(folder, setup.recipe)


def forget_final_evaluation(folder: RunFolder, recipe: Recipe, step: int | None) -> None:
    """Make a lengthened run's log that of a run that never stopped. `model/` and `evals/after` stay until it ends."""
    if step and not recipe.eval.is_due(step):
        rows = read_lines(folder.metrics)
        rows[-1:] = [{key: value for key, value in row.items() if not eval_set_of(key)} for row in rows[-1:]]
        write_lines(folder.metrics, rows)
        remove_folder(folder.evals(step))  # Otherwise it could be chosen as the best.


def refresh_evaluations(trainer: Trainer) -> None:
    """Regrade the stored evaluations, and run the last step's if it was interrupted or has only now become due."""
    regrade_evaluations(trainer)
    rows, step = read_lines(trainer.folder.metrics), trainer.state.step
    if rows and is_eval_step(trainer.recipe, step) and not any(key.startswith("eval/") for key in rows[-1]):
        with trainer.interrupts.allowed():
            rows[-1] |= trainer.evaluator.run(trainer.setup, step)
        write_lines(trainer.folder.metrics, rows)


def regrade_evaluations(trainer: Trainer) -> None:
    """Score the stored completions again, so that the grader that will score the last step has scored the first.

    No fingerprint shows a change in a file, a service or a library that a grader relies on. The later evaluations are
    regraded only if the first has changed, and first, so that a kill in between leaves the change to be found again.
    """
    setup, folder = trainer.setup, trainer.folder
    result = read_result(folder)
    if result and result.step == setup.recipe.train.steps:
        return
    setup.set_reward_state(0, 0)
    changed = {}
    for name, problems in setup.eval_sets.items():
        stored = read_lines(folder.evals("before") / f"{name}.jsonl")
        is_single_turn = not setup.recipe.for_source(name).task.multi_turn
        if is_single_turn and stored and stored[0]["method"].items() <= method_of(setup, problems, name).items():
            with trainer.console.working(f"Checking the grader of {name}"), trainer.interrupts.allowed():
                if (records := regrade(setup, name, stored)) != stored:
                    changed[name] = stored, records
    for name, (stored, records) in changed.items():
        if count := sum(old["score"] != new["score"] for old, new in zip(stored, records, strict=True)):
            trainer.console.say(f"The grader now scores {count:,} stored samples of {name} differently.", "yellow")
            trainer.console.say("  Every stored evaluation of that set is scored again.", "yellow")
            regrade_later_evaluations(trainer, name)
        store_regraded(folder, "before", 0, name, records)


def check_environment(trainer: Trainer) -> list[PreflightFinding]:
    """Evaluate the starting weights again, to see whether the user's environment still scores them as it did.

    An agent's episodes cannot be regraded. The learner must still hold the weights that it was loaded with.
    """
    setup, folder, recipe = trainer.setup, trainer.folder, trainer.recipe
    result = read_result(folder)
    runs_own_code = any(":" in spec for spec in (*recipe.environments, *map(recipe.grader_of, recipe.eval_sets)))
    if not (recipe.has_environment and runs_own_code) or (result and result.step == recipe.train.steps):
        return []
    if recipe.warm_start.data:
        if not folder.checkpoint(0).exists() or find_damage(folder.checkpoint(0)):
            return []
        trainer.restore(0)
    changes = changed_settings([each for each in read_interventions(folder) if each.done])
    changed, findings = replace(setup, recipe=with_changes(recipe, changes)), []
    changed.set_reward_state(0, 0)
    for name, problems in setup.eval_sets.items():
        if not recipe.for_source(name).task.multi_turn:
            continue
        before = read_evaluation(folder, "before", name)
        if not before.is_scored or not before.method.items() <= method_of(changed, problems, name).items():
            continue
        with trainer.console.working(f"Checking the environment on {name}"):
            again = Measurement.of_records(evaluate(changed, trainer.evaluator.exact_sampler(setup), problems, name))
        if (
            again.is_scored
            and (change := compare([before.scores], [again.scores], comparisons=RESUMES)).verdict != "unresolved"
        ):
            evidence = (
                f"The starting model scored {change.means[0]:.3g} on `{name}` when the run began, and scores "
                f"{change.means[1]:.3g} now, so something that the environment relies on has changed."
            )
            fix = "Start a new run, or evaluate the starting model and the trained one again with `whyrl eval`."
            trainer.console.say(f"Warning: {evidence}", "yellow")
            findings.append(PreflightFinding("eval-method", "critical", evidence, fix, [], [name]))
    return findings


def regrade_later_evaluations(trainer: Trainer, name: str) -> None:
    result = read_result(trainer.folder)
    stages: dict[int | str, int] = {step: step for step in trainer.folder.steps("evals")}
    for stage, step in (stages | ({"after": result.model_step} if result else {})).items():
        if stored := read_lines(trainer.folder.evals(stage) / f"{name}.jsonl"):
            trainer.setup.set_reward_state(step, 0)
            store_regraded(trainer.folder, stage, step, name, regrade(trainer.setup, name, stored))


def store_regraded(folder: RunFolder, stage: int | str, step: int, name: str, records: list[dict[str, Any]]) -> None:
    metric, rows = eval_metrics(name, records), read_lines(folder.metrics)
    write_lines(
        folder.metrics, (row | metric if row["step"] == step and f"eval/{name}" in row else row for row in rows)
    )
    write_lines(folder.evals(stage) / f"{name}.jsonl", records)
