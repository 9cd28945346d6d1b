"""The end of a run: choose the weights for `model/`, evaluate them, and export them."""

from whyrl.doctor.diagnose import diagnose_run
from whyrl.doctor.diagnosis import Diagnosis
from whyrl.doctor.logs import read
from whyrl.doctor.signals import CLEAR, RunSignals
from whyrl.doctor.stopping import FALLS, last_good_weights
from whyrl.files.atomic import atomic_folder, remove_folder, unused_path
from whyrl.runs import Run
from whyrl.runs.checkpoint import find_damage
from whyrl.runs.folder import RunFolder, read_lines, step_name, write_lines
from whyrl.runs.records import RunResult, read_result, write_result
from whyrl.trainer.evaluate import read_evaluation
from whyrl.trainer.guard import retention
from whyrl.trainer.job import Job
from whyrl.trainer.learner.saving import export, export_start, restore
from whyrl.trainer.result import best_step, gain, measured_alike


def finish(job: Job, halted: bool) -> None:
    """`model/` is written last, so wherever it exists, `result.json` and `evals/after` describe it."""
    folder = job.folder
    exported = read_result(folder) if folder.model.exists() else None
    if not (exported and exported.step == job.step):
        selection = Selection(job, exported.model_step if exported else None)
        result = selection.choose(halted)
        if result.model_step == selection.exported and (
            not result.model_step or selection.is_scored(result.model_step)
        ):
            write_result(folder, result)
        else:
            selection.export(result)
    job.finished = True
    job.prune()


def retire_export(folder: RunFolder) -> None:
    """Move `model/` to `previous_models/`. An exported model is never deleted."""
    if folder.model.exists():
        result = read_result(folder)
        name = step_name(result.model_step) if result else "model"
        folder.previous_models.mkdir(exist_ok=True)
        folder.model.rename(unused_path(folder.previous_models / name))
    remove_folder(folder.evals("after"))
    folder.result.unlink(missing_ok=True)


class Selection:
    """The training log proposes one step. Another replaces it only by scoring better on the target set beyond noise."""

    def __init__(self, job: Job, exported: int | None) -> None:
        self.job, self.folder, self.recipe = job, job.folder, job.setup.recipe
        self.exported = exported  # the step that `model/` holds from an earlier end of this run
        self.loaded = job.step

    def choose(self, halted: bool) -> RunResult:
        last = self.job.step
        proposed, reason, rivals = self.propose(halted) if retention.is_guarded(self.recipe) else (last, "", set())
        others = sorted(step for step in {*rivals, self.exported} if step is not None and step != proposed)
        others = [step for step in others if self.recipe.eval_sets and self.evaluate(step)]
        if others and self.evaluate(proposed):
            target = self.recipe.target_set
            scores = {step: read_evaluation(self.folder, self.stage(step), target) for step in (proposed, *others)}
            gains = {step: gain(scores[proposed], scores[step]) for step in others}
            if better := {step: each.delta for step, each in gains.items() if each and each.verdict == "better"}:
                chosen = max(better, key=lambda step: (better[step], step))
                reason = f"{reason} Step {chosen} scores better on {target} than step {proposed}.".strip()
                return RunResult(last, chosen, reason if chosen != last else "", len(scores))
            # A finished model does not give way to an earlier step that is no better beyond noise.
            kept = self.exported
            if kept and kept > proposed and (change := gains.get(kept)) and change.verdict != "worse":
                return RunResult(last, kept, f"{reason} The model of step {kept} is kept.".strip(), len(scores))
        return RunResult(last, proposed, reason if proposed != last else "")

    def propose(self, halted: bool) -> tuple[int, str, set[int | None]]:
        """Return the step that the log favours, the reason if it is not the last, and the steps to hold it against."""
        last = self.job.step
        (run,) = read(self.folder.path)
        run.signals.pop("time/step", None)  # the choice must not depend on timings
        diagnosis = diagnose_run(run)
        saved = self.folder.steps("checkpoints")
        dip = retention.before_deepest_dip(run, saved)
        if not (halted or diagnosis.verdict == "broken"):
            return last, "", {self.before_late_drop(run, diagnosis, saved), dip}
        rivals = {0, last, dip, retention.before_drop(run, saved), best_step(self.folder, self.recipe)}
        good = last_good_weights(diagnosis)
        if good is None and not any(finding.id in FALLS for finding in diagnosis.findings):
            return last, "", rivals  # it was set up wrongly, but training did no harm that going back would undo
        reason = f"The run broke after step {good}." if good else "The run broke from the start."
        intact = (step for step in reversed(saved) if 0 < step <= (good or 0) and self.is_available(step))
        return next(intact, None) or self.start_or_peak(run, saved), reason, rivals

    def before_late_drop(self, run: Run, diagnosis: Diagnosis, saved: list[int]) -> int | None:
        """Return an earlier checkpoint if there are signs of a collapse too late or too mild to be called one."""
        drop = retention.suspected_drop(run)
        fell = any(finding.id in FALLS and finding.severity != "info" for finding in diagnosis.findings)
        if drop and (fell or drop.z >= CLEAR):
            return retention.before_drop(run, saved)
        # No rollout is sampled after the last update, so only the evaluation can show that it did harm.
        chart = RunSignals(run)
        trained, held_out = retention.training_score(run).gain, chart[f"eval/{self.recipe.target_set}"].gain
        unconfirmed = chart.learned and held_out.after - held_out.before < trained.size / 2
        return retention.latest(saved, self.job.step - 1) if fell or unconfirmed else None

    def start_or_peak(self, run: Run, saved: list[int]) -> int:
        """After a slow decline, the oldest checkpoint may be past the onset and still far better than the start."""
        score, peak = retention.training_score(run), retention.before_drop(run, saved)
        if not peak or not self.is_available(peak) or not (following := score.between(peak + 1, peak + 5)):
            return 0
        return peak if following.values.mean() > score.start + score.noise else 0

    def is_available(self, step: int) -> bool:
        """The starting model needs no checkpoint, unless a warm start changed it."""
        checkpoint = self.folder.checkpoint(step)
        if checkpoint.exists():
            return step == self.job.step or not find_damage(checkpoint)
        return step == 0 and not self.recipe.warm_start.data

    def stage(self, step: int) -> int | str:
        """Return the name of the folder in `evals/` that holds the scores of `step`."""
        return "before" if step == 0 else "after" if step == self.exported and self.has_scores("after") else step

    def has_scores(self, stage: int | str) -> bool:
        return all(
            (self.folder.evals(stage) / f"{name}.jsonl").exists() and measured_alike(self.folder, name, stage)
            for name in self.recipe.eval_sets
        )

    def is_scored(self, step: int) -> bool:
        return self.stage(step) == "after"

    def evaluate(self, step: int) -> bool:
        """Make sure that `step` has scores, and return whether it can be compared with other steps and exported."""
        if self.is_scored(step):
            return True
        if not self.is_available(step):
            return False
        evaluated = step == 0 or (step == self.job.step and self.job.is_evaluated(step))
        if not evaluated and not self.has_scores(step):
            self.load(step)
            with self.job.interrupts.allowed():
                self.job.evaluate(step)
        return self.has_scores(self.stage(step))

    def load(self, step: int) -> None:
        if step != self.loaded:
            self.job.pipeline.abandon()
            restore(self.job.learner, self.folder.checkpoint(step))
            self.job.sampler.sync(step)
            self.loaded = step

    def export(self, result: RunResult) -> None:
        job, folder, step = self.job, self.folder, result.model_step
        self.evaluate(step)
        retire_export(folder)
        for name in self.recipe.eval_sets:
            records = read_lines(folder.evals(step or "before") / f"{name}.jsonl")
            write_lines(folder.evals("after") / f"{name}.jsonl", records)
        write_result(folder, result)
        with job.progress.working("Exporting"), atomic_folder(folder.model) as draft:
            if folder.checkpoint(step).exists():
                self.load(step)
                export(job.learner, folder.checkpoint(step), draft, job.setup.chat.stop_ids)
            else:
                export_start(job.learner, draft, job.setup.chat.stop_ids)
