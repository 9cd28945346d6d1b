"""Checkpoints are saved, loaded and pruned here, together with the counters that a resume needs."""

import shutil
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from whyrl.files.atomic import atomic_folder
from whyrl.recipe.schema import Recipe
from whyrl.runs.checkpoint import checksums
from whyrl.runs.folder import RunFolder, read_document, validate, write_document
from whyrl.runs.records import read_result
from whyrl.trainer.console import ConsoleLogger
from whyrl.trainer.learner.learner import Learner
from whyrl.trainer.learner.saving import restore, save_learner
from whyrl.trainer.prompt_stream import PromptStream
from whyrl.trainer.result import best_step

CURRICULUM = "curriculum.json"  # This also holds the place in each of several sources.


@dataclass
class TrainState:
    step: int = -1  # This is the last complete step. Step 0 is the start of RL, after any warm start.
    stream: PromptStream = field(default_factory=PromptStream)
    is_updating: bool = False  # The weights are ahead of `step`, so they must not be saved as its checkpoint.
    is_finished: bool = False

    def advance(self, step: int, stream: PromptStream) -> None:
        self.step, self.stream, self.is_updating = step, stream, False


@dataclass
class CheckpointManager:
    folder: RunFolder
    learner: Learner
    stop_ids: frozenset[int]
    console: ConsoleLogger

    def maybe_save(self, recipe: Recipe, state: TrainState) -> None:
        """Save if the step is scheduled, is the best or the last, or is one that the guard may need to go back to."""
        step = state.step
        is_best = recipe.eval.is_due(step) and step == best_step(self.folder, recipe)
        for_guard = is_guard_checkpoint(recipe, step) and self.has_room_for_guard_checkpoint(recipe, step)
        if is_scheduled_checkpoint(recipe, step) or is_best or for_guard or step == recipe.train.steps:
            self.save(recipe, state)

    def save(self, recipe: Recipe, state: TrainState, *, is_fork: bool = False) -> None:
        """Save the step. A fork's first checkpoint counts as scheduled, so that the guard can go back to it."""
        if (path := self.folder.checkpoint(state.step)).exists():
            return
        scheduled = is_fork or is_scheduled_checkpoint(recipe, state.step)
        progress: dict[str, object] = {
            "step": state.step,
            "drawn": state.stream.consumed,
            "scheduled": scheduled,
            "guard": is_guard_checkpoint(recipe, state.step) and not scheduled,
        }
        if recipe.model.lora_rank:
            is_quantized = recipe.learner.quantization == "nf4"
            progress["nf4_from"] = str(self.learner.dtype).removeprefix("torch.") if is_quantized else None
        with self.console.working("Saving"), atomic_folder(path) as draft:
            save_learner(self.learner, draft, self.stop_ids)
            self.learner.save_state(draft)
            if state.stream.cursors:
                kept = {name: getattr(state.stream, name) for name in ("cursors", "pass_rates", "midpoints")}
                write_document(draft / CURRICULUM, kept)
            write_document(draft / "progress.json", progress | {"sha256": checksums(draft)})

    def load(self, recipe: Recipe, step: int, state: TrainState, source: RunFolder) -> None:
        """Load the checkpoint of `step` in the run folder `source` into the learner and into `state`."""
        restore(self.learner, source.checkpoint(step))
        if recipe.algorithm.kl_coef and not self.learner.reference:  # The guard has added a KL term since.
            restore(self.learner, source.checkpoint(0))
            self.learner.set_reference()
            restore(self.learner, source.checkpoint(step))
        progress = source.progress(step)
        file = source.checkpoint(step) / CURRICULUM
        stream = validate(file, read_document(file), PromptStream) if file.exists() else PromptStream()
        state.advance(progress["step"], replace(stream, consumed=progress["drawn"]))

    def prune(self, recipe: Recipe, keep: Collection[int | None], finished: bool = False) -> None:
        """Delete every checkpoint but the recent ones, those in `keep`, the best, and those that were exported."""
        folder, limit = self.folder, recipe.train.keep_checkpoints
        saved = folder.steps("checkpoints")
        regular = sorted(set(saved) - set(folder.checkpoints_marked("guard")))
        kept = {*regular[-limit:], *saved[-min(2, limit) :], *keep}
        if is_guarded(recipe) and not finished:
            # The newest may hold a collapse that no rollout has shown yet, so the one before it stays too.
            # Checkpoints that an interruption left must not displace those two.
            kept.update(saved[-2:], folder.checkpoints_marked("scheduled", "guard")[-2:])
        if kept.issuperset(saved):
            return
        kept.add(best_step(folder, recipe))
        if result := read_result(folder):
            kept |= {result.step, result.model_step}
        if recipe.warm_start.data:  # Nothing else holds the policy as RL started, which `whyrl probe` needs.
            kept.add(0)
        folder.prune_checkpoints(kept)

    def has_room_for_guard_checkpoint(self, recipe: Recipe, step: int) -> bool:
        """Return whether one more checkpoint leaves enough disk for the scheduled checkpoints and the export."""
        train, learner = recipe.train, self.learner
        size = sum(weight.numel() for weight in learner.weights.values()) * (16 if learner.reference else 12)
        remaining = train.steps // train.checkpoint_every - step // train.checkpoint_every
        unused = max(0, train.keep_checkpoints - len(self.folder.checkpoints_marked("scheduled")))
        export = 4 * sum(weight.numel() for weight in learner.policy.model.parameters())
        if shutil.disk_usage(self.folder.path).free >= (min(remaining, unused) + 2) * size + export:
            return True
        self.console.warn_once("disk", "the disk is too full for the guard's checkpoints, so they are skipped.")
        return False


def is_guarded(recipe: Recipe) -> bool:
    return recipe.guard.mode != "off" and not recipe.algorithm.is_supervised


def is_scheduled_checkpoint(recipe: Recipe, step: int) -> bool:
    """Return whether the recipe asks for a checkpoint of `step`. Step 0 needs one after a warm start, or to recover."""
    if step == 0:
        return bool(recipe.warm_start.data) or recipe.guard.mode == "recover"
    return step % recipe.train.checkpoint_every == 0


def is_guard_checkpoint(recipe: Recipe, step: int) -> bool:
    """Return whether the guard saves `step`.

    Its interval doubles whenever the run is ten intervals long, until the scheduled checkpoints are frequent enough.
    """
    interval = recipe.guard.checkpoint_every
    if not (is_guarded(recipe) and interval and step):
        return False
    while step > 10 * interval:
        interval *= 2
    return step % interval == 0 and recipe.train.checkpoint_every > 2 * interval
