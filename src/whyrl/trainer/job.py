"""A run in progress, and how it is recorded."""

import shutil
import time
from dataclasses import dataclass, field

from whyrl.files.atomic import atomic_folder
from whyrl.files.masking import masked
from whyrl.runs.checkpoint import checksums
from whyrl.runs.folder import RunFolder, append_line, read_lines, write_document, write_lines
from whyrl.runs.measurement import Measurement
from whyrl.runs.records import read_result
from whyrl.trainer.console import ConsoleLogger
from whyrl.trainer.drift import watch_drift
from whyrl.trainer.evaluate import evaluate
from whyrl.trainer.guard.retention import is_guard_checkpoint, is_guarded
from whyrl.trainer.inference.sampler import Sampler
from whyrl.trainer.interrupts import Interrupts
from whyrl.trainer.learner.learner import Learner
from whyrl.trainer.learner.saving import restore, save_learner
from whyrl.trainer.metrics import eval_metric, rollout_record
from whyrl.trainer.result import best_step
from whyrl.trainer.rollout.episode import Episode
from whyrl.trainer.rollout_queue import RolloutQueue
from whyrl.trainer.setup import RunSetup
from whyrl.trainer.tracking import Tracker


@dataclass
class Job:
    setup: RunSetup
    folder: RunFolder
    learner: Learner
    sampler: Sampler
    progress: ConsoleLogger
    interrupts: Interrupts
    trackers: list[Tracker] = field(default_factory=list)
    step: int = -1  # the last step that is complete; 0 is the start of RL
    drawn: int = 0  # prompts so far
    protected: set[int | None] = field(default_factory=set)  # checkpoints that the guard may need
    updating: bool = False  # the weights are past `step`, and must not be saved as its checkpoint
    finished: bool = False
    pipeline: RolloutQueue = field(init=False)

    def __post_init__(self) -> None:
        self.pipeline = RolloutQueue(self.setup, lambda step: self.is_evaluated(step) or self.is_scheduled(step))

    def observe(self, step: int, episodes: list[Episode], metrics: dict[str, float]) -> None:
        """Evaluate, log and save, in that order: a checkpoint is never ahead of the logs."""
        recipe = self.setup.recipe
        metrics = metrics | watch_drift(self.setup, self.folder, self.learner.policy, step, self.progress)
        try:
            if self.is_evaluated(step):
                with self.interrupts.allowed():
                    metrics = metrics | self.evaluate(step)
        finally:  # the step is whole even if its evaluation is not; `catch_up` completes that on resuming
            self.log(step, episodes, metrics)
        is_best = recipe.eval.is_due(step) and step == best_step(self.folder, recipe)
        for_guard = is_guard_checkpoint(recipe, step) and self.has_room_for_guard_checkpoint()
        if self.is_scheduled(step) or is_best or for_guard or step == recipe.train.steps:
            self.save()

    def log(self, step: int, episodes: list[Episode], metrics: dict[str, float]) -> None:
        if episodes and not self.setup.recipe.algorithm.is_supervised:
            write_lines(self.folder.rollouts(step), (masked(rollout_record(each, step)) for each in episodes))
        append_line(self.folder.metrics, {"step": step} | metrics | {"time/clock": round(time.time(), 3)})
        self.step, self.drawn = step, self.drawn + len({episode.group for episode in episodes})
        self.updating = False
        for track in self.trackers:
            track(step, metrics)
        self.progress.step(step, metrics, episodes)

    def catch_up(self) -> None:
        """Do the evaluation that the checkpoint's step is owed, if it was cut short or has only now become the last."""
        rows = read_lines(self.folder.metrics)
        if rows and self.is_evaluated(self.step) and not any(key.startswith("eval/") for key in rows[-1]):
            with self.interrupts.allowed():
                rows[-1] |= self.evaluate(self.step)
            write_lines(self.folder.metrics, rows)

    def is_evaluated(self, step: int) -> bool:
        recipe = self.setup.recipe
        return step in (0, recipe.train.steps) or recipe.eval.is_due(step)

    def is_scheduled(self, step: int) -> bool:
        """Whether the recipe asks for a checkpoint of it. The start needs one only if it cannot be redone."""
        recipe = self.setup.recipe
        if step == 0:
            return bool(recipe.warm_start.data) or recipe.guard.mode == "recover"
        return step % recipe.train.checkpoint_every == 0

    def evaluate(self, step: int) -> dict[str, float]:
        metrics: dict[str, float] = {}
        self.setup.tell_rewards(step, 0)
        sampler = self.evaluation_sampler()
        for name, problems in self.setup.eval_sets.items():
            with self.progress.working(f"Evaluating {name}"):
                records = evaluate(self.setup, sampler, problems, name)
            write_lines(self.folder.evals(step or "before") / f"{name}.jsonl", records)
            measurement = Measurement.of_records(records)
            metrics |= eval_metric(name, measurement)
            self.progress.evaluated(step, name, measurement)
        return metrics

    def evaluation_sampler(self) -> Sampler:
        """It is the trained model that is to be measured, and not a quantized copy."""
        if self.setup.recipe.sampler.quantization == "none":
            return self.sampler
        return self.learner.sampler(self.setup.chat.stop_ids, self.setup.recipe.rollout.concurrency)

    def save(self) -> None:
        step, path = self.step, self.folder.checkpoint(self.step)
        if not path.exists():
            with self.progress.working("Saving"), atomic_folder(path) as draft:
                save_learner(self.learner, draft, self.setup.chat.stop_ids)
                self.learner.save_state(draft)
                scheduled = self.is_scheduled(step)
                guard = is_guard_checkpoint(self.setup.recipe, step) and not scheduled
                progress: dict[str, object] = {
                    "step": step,
                    "drawn": self.drawn,
                    "scheduled": scheduled,
                    "guard": guard,
                }
                if self.setup.recipe.model.lora_rank:
                    is_rounded = self.setup.recipe.learner.quantization == "nf4"
                    progress |= {"nf4_from": str(self.learner.dtype).removeprefix("torch.") if is_rounded else None}
                write_document(draft / "progress.json", progress | {"sha256": checksums(draft)})

    def has_room_for_guard_checkpoint(self) -> bool:
        """The guard's checkpoints never take the space that the recipe's own checkpoints and the export will need."""
        recipe, folder = self.setup.recipe, self.folder
        size = sum(weight.numel() for weight in self.learner.weights.values()) * (16 if self.learner.reference else 12)
        remaining = recipe.train.steps // recipe.train.checkpoint_every - self.step // recipe.train.checkpoint_every
        unused = max(0, recipe.train.keep_checkpoints - len(folder.checkpoints_marked("scheduled")))
        export = 4 * sum(weight.numel() for weight in self.learner.policy.model.parameters())
        if shutil.disk_usage(folder.path).free >= (min(remaining, unused) + 2) * size + export:
            return True
        self.progress.warn_once("disk", "the disk is too full for the guard's checkpoints, so they are skipped.")
        return False

    def prune(self) -> None:
        recipe, folder = self.setup.recipe, self.folder
        saved, limit = folder.steps("checkpoints"), recipe.train.keep_checkpoints
        regular = sorted(set(saved) - set(folder.checkpoints_marked("guard")))
        # The newest checkpoint may hold a collapse that no rollout has shown yet, so the guard keeps the one before.
        recent = 2 if is_guarded(recipe) and not self.finished else min(2, limit)
        keep = {*regular[-limit:], *saved[-recent:], *self.protected}
        if is_guarded(recipe) and not self.finished:  # Those that an interruption left take neither place.
            keep.update(folder.checkpoints_marked("scheduled", "guard")[-2:])
        if keep.issuperset(saved):
            return
        keep.add(best_step(folder, recipe))
        if result := read_result(folder):
            keep |= {result.step, result.model_step}
        if recipe.warm_start.data:  # nothing else holds the policy as RL started, which `whyrl probe` needs
            keep.add(0)
        folder.prune_checkpoints(keep)

    def restore(self, step: int) -> None:
        self.pipeline.abandon()
        checkpoint = self.folder.checkpoint(step)
        restore(self.learner, checkpoint)
        if self.setup.recipe.algorithm.kl_coef and not self.learner.reference:  # the guard has added a KL term
            restore(self.learner, self.folder.checkpoint(0))
            self.learner.set_reference()
            restore(self.learner, checkpoint)
        progress = self.folder.progress(step)
        self.step, self.drawn = progress["step"], progress["drawn"]
        self.sampler.sync(self.step)
