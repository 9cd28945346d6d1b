"""A fork takes over its parent's weights, optimizer state, position in the data and log. It only reads the parent."""

import shutil
from dataclasses import asdict
from typing import Any

from safetensors import SafetensorError

from whyrl.errors import InputError
from whyrl.recipe.markers import Trait
from whyrl.recipe.schema import Recipe, keys_marked
from whyrl.runs.checkpoint import find_damage
from whyrl.runs.folder import read_lines, write_document, write_lines
from whyrl.runs.lineage import Fork, read_lineage
from whyrl.runs.records import read_preflight, write_preflight
from whyrl.runs.stored_recipe import store_recipe
from whyrl.runs.task_list import write_task_list
from whyrl.trainer.checkpoint import TrainState, is_scheduled_checkpoint
from whyrl.trainer.evaluate import method_of
from whyrl.trainer.manifest import MODEL_ROLES, build_manifest
from whyrl.trainer.metrics import eval_set_of
from whyrl.trainer.parent import Parent
from whyrl.trainer.preflight.gates import require_logprob_parity, require_verifier_agreement
from whyrl.trainer.prompt_stream import PromptStream
from whyrl.trainer.trainer import Trainer

UNRECORDED_KEYS = {*keys_marked(Trait.RESUMABLE), "eval.every"}  # They say how a run is watched and stored.
WEIGHT_HASHES = ("model", "model:weights", "tokenizer")
# After a change to one of these, the parent's rewards are on another scale, and a drop at the fork is no collapse.
REWARD_SETTINGS = ("task.train", "task.env", "task.extract", "reward.", "verifier.", "reward_model.", "search.", "swe.")
REWARD_INPUTS = ("train", "template", "reward")


def parent_revisions(parent: Parent, recipe: Recipe) -> dict[str, str]:
    """Return the commits of the hub models that the fork shares with its parent, by section."""
    manifest, old, new = parent.folder.read_manifest(), parent.recipe.flat(), recipe.flat()
    return {
        role: commit
        for role in MODEL_ROLES
        if (commit := manifest.get(role, {}).get("revision"))
        and all(old[key] == new[key] for key in (f"{role}.name", f"{role}.revision"))
    }


def start_fork(trainer: Trainer, parent: Parent, *, is_arm: bool = False) -> None:
    """Bring a new trainer and its folder to the parent's checkpoint. After a kill it is safe to do this again.

    An arm of an ablation saves no copy of that checkpoint, and reuses the parent's baseline evaluation if it can.
    """
    folder, recipe = trainer.folder, trainer.recipe
    for step in parent.needed_checkpoints:
        if damage := find_damage(parent.folder.checkpoint(step)):
            raise InputError(f"{parent.folder.checkpoint(step)} is damaged: {damage}. Fork another step.")
    manifest = build_manifest(trainer.setup)
    fork = describe_fork(parent, recipe, manifest["hashes"])
    write_document(folder.manifest, manifest | {"lineage": [*map(asdict, read_lineage(parent.folder)), asdict(fork)]})
    write_task_list(folder, trainer.setup.task_list)
    folder.prune_checkpoints(keep=())
    folder.rewind(None)
    store_recipe(folder, recipe)
    # What the parent trained on stays in the weights, but a finding about a reward that is gone no longer holds.
    findings = read_preflight(parent.folder) if parent.step else []
    write_preflight(folder, [each for each in findings if each.id == "eval-overlap" or keeps_rewards(fork)])
    trainer.console.say(fork.describe())
    if judge := trainer.setup.loaded_graders.used_judge:
        judge.cache.read_from(parent.folder.path)
        if not is_arm:  # An arm may share its verifier with a run that goes on after the arm is deleted.
            judge.cache.keep_in(folder.path)

    # The baseline, the KL reference and the drift are all relative to the start of RL, not to the fork.
    if parent.has_start_checkpoint:
        load_checkpoint(trainer, parent, 0)
    if recipe.algorithm.kl_coef and not trainer.learner.reference:
        trainer.learner.set_reference()
    trainer.evaluator.measure_drift(trainer.setup, 0)
    inherit_log(trainer, parent, fork, reuse_baseline=is_arm)
    if parent.step and is_scheduled_checkpoint(recipe, 0):
        trainer.checkpoints.save(recipe, TrainState(step=0))

    if parent.step:
        load_checkpoint(trainer, parent, parent.step)
    else:
        trainer.state.advance(0, PromptStream())
    if {"train", "reward"} & set(fork.edited):  # The parent measured its pass rates on something else.
        trainer.state.stream = PromptStream(trainer.state.stream.consumed, trainer.state.stream.cursors)
    require_logprob_parity(trainer)
    require_verifier_agreement(trainer)
    if not is_arm or (not parent.step and is_scheduled_checkpoint(recipe, 0)):
        trainer.checkpoints.save(recipe, trainer.state, is_fork=True)


def describe_fork(parent: Parent, recipe: Recipe, hashes: dict[str, str]) -> Fork:
    """Return what differs from the parent. `hashes` are those of the fork's own inputs."""
    stored = parent.folder.read_manifest()["hashes"]
    differing = [name for name, value in hashes.items() if stored.get(name, value) != value]
    is_built_here = recipe.model.name.startswith("builtin:")  # Its weights differ by machine.
    if set(differing) & {*WEIGHT_HASHES, *(["sft"] if recipe.warm_start.data else [])} and not is_built_here:
        raise InputError(
            f"{parent.folder.path} began with another model, tokenizer or warm start than the recipe now gives. "
            "Put it back, or start a new run with `model.name` set to the checkpoint's folder."
        )
    old, new = parent.recipe.flat(), recipe.flat()
    changed = [key for key in new if old[key] != new[key] and key not in UNRECORDED_KEYS]
    edited = dict.fromkeys(name.partition(":")[0] for name in differing if name not in WEIGHT_HASHES)
    before, after = ({key: settings[key] for key in changed} for settings in (old, new))
    return Fork(str(parent.folder.path), parent.id, parent.step, before, after, list(edited), parent.guard_changes)


def keeps_rewards(fork: Fork) -> bool:
    return set(REWARD_INPUTS).isdisjoint(fork.edited) and not any(
        key.startswith(REWARD_SETTINGS) for key in fork.after.keys() - {"reward.normalize"}
    )


def load_checkpoint(trainer: Trainer, parent: Parent, step: int) -> None:
    try:
        with trainer.console.working("Loading the parent's checkpoint"):
            trainer.restore(step, parent.folder)
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(f"Cannot load {parent.folder.checkpoint(step)}: {error}. Fork another step.") from None


def inherit_log(trainer: Trainer, parent: Parent, fork: Fork, reuse_baseline: bool) -> None:
    """Copy the parent's metrics and scores up to the fork, as far as they still mean the same.

    The learner must hold the weights of step 0, which are evaluated again.
    """
    folder, setup = trainer.folder, trainer.setup
    same_rewards = keeps_rewards(fork)
    same_evals = all(
        (stored := read_lines(parent.folder.evals("before") / f"{name}.jsonl"))
        and stored[0]["method"].items() <= method_of(setup, problems, name).items()
        for name, problems in setup.eval_sets.items()
    )

    def is_kept(key: str) -> bool:
        return same_evals and name in setup.eval_sets if (name := eval_set_of(key)) else same_rewards

    rows: dict[int, dict[str, Any]] = {
        row["step"]: {key: value for key, value in row.items() if key == "step" or is_kept(key)}
        for row in read_lines(parent.folder.metrics)
        if row["step"] <= parent.step
    }
    stages: list[int | str] = ["before", *(step for step in parent.folder.steps("evals") if step <= parent.step)]
    for stage in stages if same_evals else ():
        for file in (parent.folder.evals(stage) / f"{name}.jsonl" for name in setup.eval_sets):
            if file.is_file():
                folder.evals(stage).mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, folder.evals(stage) / file.name)
    if not (same_evals and reuse_baseline):
        rows[0] = rows.get(0, {"step": 0}) | trainer.evaluator.run(setup, 0)
    write_lines(folder.metrics, (rows[step] for step in sorted(rows) if len(rows[step]) > 1 or step == parent.step))
