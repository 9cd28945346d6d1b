"""At the end of a run, one step's weights are chosen, evaluated, and exported to `model/`."""

from whyrl.files.atomic import atomic_folder, remove_folder, unused_path
from whyrl.runs.folder import RunFolder, read_lines, step_name, write_lines
from whyrl.runs.records import RunResult, read_result, write_result
from whyrl.trainer.checkpoint import is_guarded
from whyrl.trainer.evaluate import is_eval_step
from whyrl.trainer.guard.retention import is_exportable, propose_export
from whyrl.trainer.learner.saving import export, export_start, restore
from whyrl.trainer.result import compute_gain, has_same_method, read_evaluation
from whyrl.trainer.trainer import Trainer


def export_model(trainer: Trainer, stopped: bool) -> None:
    """Write `model/`. It is written last, so wherever it exists, `result.json` and `evals/after` describe it."""
    folder = trainer.folder
    earlier = read_result(folder) if folder.model.exists() else None
    if earlier and earlier.step == trainer.state.step:
        return
    selector = ModelSelector(trainer, earlier.model_step if earlier else None)
    result = selector.choose(stopped)
    if result.model_step == selector.exported and (
        not result.model_step or selector.stage(result.model_step) == "after"
    ):
        write_result(folder, result)
    else:
        selector.export(result)


def archive_export(folder: RunFolder) -> None:
    """Move `model/` to `previous_models/`. An exported model is never deleted."""
    if folder.model.exists():
        result = read_result(folder)
        name = step_name(result.model_step) if result else "model"
        folder.previous_models.mkdir(exist_ok=True)
        folder.model.rename(unused_path(folder.previous_models / name))
    remove_folder(folder.evals("after"))
    folder.result.unlink(missing_ok=True)


class ModelSelector:
    """The training log proposes one step. Another replaces it only by scoring better on the target set beyond noise."""

    def __init__(self, trainer: Trainer, exported: int | None) -> None:
        self.trainer, self.folder, self.recipe = trainer, trainer.folder, trainer.recipe
        self.exported = exported  # This is the step that `model/` holds from an earlier end of this run.
        self.last = self.loaded = trainer.state.step

    def choose(self, stopped: bool) -> RunResult:
        last, target = self.last, self.recipe.target_set
        guarded = is_guarded(self.recipe)
        proposed, reason, rivals = (
            propose_export(self.folder, self.recipe, last, stopped) if guarded else (last, "", set())
        )
        others = sorted(step for step in {*rivals, self.exported} if step is not None and step != proposed)
        others = [step for step in others if self.recipe.eval_sets and self.ensure_scores(step)]
        if others and self.ensure_scores(proposed):
            scores = {step: read_evaluation(self.folder, self.stage(step), target) for step in (proposed, *others)}
            gains = {step: compute_gain(scores[proposed], scores[step]) for step in others}
            if better := {step: each.delta for step, each in gains.items() if each and each.verdict == "better"}:
                chosen = max(better, key=lambda step: (better[step], step))
                reason = f"{reason} Step {chosen} scores better on {target} than step {proposed}.".strip()
                return RunResult(last, chosen, reason if chosen != last else "", len(scores))
            # A finished model does not give way to an earlier step that is no better beyond noise.
            kept = self.exported
            if kept and kept > proposed and (change := gains.get(kept)) and change.verdict != "worse":
                return RunResult(last, kept, f"{reason} The model of step {kept} is kept.".strip(), len(scores))
        return RunResult(last, proposed, reason if proposed != last else "")

    def export(self, result: RunResult) -> None:
        folder, step = self.folder, result.model_step
        learner, stop_ids = self.trainer.learner, self.trainer.setup.chat.stop_ids
        self.ensure_scores(step)
        archive_export(folder)
        for name in self.recipe.eval_sets:
            records = read_lines(folder.evals(step or "before") / f"{name}.jsonl")
            write_lines(folder.evals("after") / f"{name}.jsonl", records)
        write_result(folder, result)
        with self.trainer.console.working("Exporting"), atomic_folder(folder.model) as draft:
            if folder.checkpoint(step).exists():
                self.load(step)
                export(learner, folder.checkpoint(step), draft, stop_ids)
            else:
                export_start(learner, draft, stop_ids)

    def ensure_scores(self, step: int) -> bool:
        """Evaluate `step` if it has no scores, and return whether it can be compared with others and exported."""
        if self.stage(step) == "after":
            return True
        if not is_exportable(self.folder, self.recipe, step, self.last):
            return False
        evaluated = step == 0 or (step == self.last and is_eval_step(self.recipe, step))
        if not evaluated and not self.has_scores(step):
            self.load(step)
            with self.trainer.interrupts.allowed():
                self.trainer.evaluator.run(self.trainer.setup, step)
        return self.has_scores(self.stage(step))

    def stage(self, step: int) -> int | str:
        """Return the name of the folder in `evals/` that holds the scores of `step`."""
        return "before" if step == 0 else "after" if step == self.exported and self.has_scores("after") else step

    def has_scores(self, stage: int | str) -> bool:
        return all(
            (self.folder.evals(stage) / f"{name}.jsonl").exists() and has_same_method(self.folder, name, stage)
            for name in self.recipe.eval_sets
        )

    def load(self, step: int) -> None:
        """Load the weights of `step`, and leave the run's own step as it is."""
        if step != self.loaded:
            self.trainer.rollouts.cancel()
            restore(self.trainer.learner, self.folder.checkpoint(step))
            self.trainer.rollouts.sync_weights(step)
            self.loaded = step
