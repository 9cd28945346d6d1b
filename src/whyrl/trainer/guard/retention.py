"""These functions find the checkpoints from before any trouble, to keep during a run and to export at its end."""

from collections.abc import Iterable, Sequence

from whyrl.doctor.diagnose import diagnose_run
from whyrl.doctor.diagnosis import Diagnosis
from whyrl.doctor.logs import read
from whyrl.doctor.signals import CLEAR, FEWEST_POINTS, RunSignals
from whyrl.doctor.verdict import FALLS
from whyrl.recipe.schema import Recipe
from whyrl.runs import Run
from whyrl.runs.checkpoint import find_damage
from whyrl.runs.folder import RunFolder
from whyrl.stats.series import Change, Series, deepest_dip
from whyrl.trainer.result import best_step

# A drop of this many standard errors is too weak to report, but enough to keep one checkpoint for.
SUSPECT_Z = 2.0


def checkpoints_to_keep(run: Run, diagnosis: Diagnosis, checkpoints: Sequence[int]) -> set[int | None]:
    """Return the last checkpoint before the first warning, before a break, and before a drop."""
    onsets = [f.onset_step for f in diagnosis.findings if f.severity != "info" and f.onset_step is not None]
    return {
        latest(checkpoints, min(onsets, default=0) - 1),
        latest(checkpoints, diagnosis.last_good_step),
        before_drop(run, checkpoints),
        before_deepest_dip(run, checkpoints),
    }


def propose_export(folder: RunFolder, recipe: Recipe, last: int, stopped: bool) -> tuple[int, str, set[int | None]]:
    """Return the step that the log favours, the reason if it is not the last, and the steps to compare it with."""
    run = read(folder.path)[0].without_timings()
    diagnosis, saved = diagnose_run(run), folder.steps("checkpoints")
    dip = before_deepest_dip(run, saved)
    if not (stopped or diagnosis.verdict == "broken"):
        return last, "", {before_late_drop(run, diagnosis, saved, recipe.target_set, last), dip}
    rivals = {0, last, dip, before_drop(run, saved), best_step(folder, recipe)}
    good = diagnosis.last_good_step
    if good is None and not any(finding.id in FALLS for finding in diagnosis.findings):
        return last, "", rivals  # The setup was wrong, but training did no harm that going back would undo.
    reason = f"The run broke after step {good}." if good else "The run broke from the start."
    for step in reversed(saved):
        if 0 < step <= (good or 0) and is_exportable(folder, recipe, step, last):
            return step, reason, rivals
    # After a slow decline, the oldest checkpoint may be past the onset and still far better than the start.
    score, peak = training_score(run), before_drop(run, saved)
    if peak and is_exportable(folder, recipe, peak, last) and (following := score.between(peak + 1, peak + 5)):
        return peak if following.values.mean() > score.start + score.noise else 0, reason, rivals
    return 0, reason, rivals


def is_exportable(folder: RunFolder, recipe: Recipe, step: int, last: int) -> bool:
    """Return whether the weights of `step` are intact. The starting model needs no checkpoint, unless it was warmed."""
    if (checkpoint := folder.checkpoint(step)).exists():
        return step == last or not find_damage(checkpoint)
    return step == 0 and not recipe.warm_start.data


def before_late_drop(run: Run, diagnosis: Diagnosis, saved: list[int], target_set: str, last: int) -> int | None:
    """Return an earlier checkpoint if there are signs of a collapse too late or too mild to be called one."""
    drop = suspected_drop(run)
    fell = any(finding.id in FALLS and finding.severity != "info" for finding in diagnosis.findings)
    if drop and (fell or drop.z >= CLEAR):
        return before_drop(run, saved)
    # No rollout is sampled after the last update, so only the evaluation can show that it did harm.
    signals = RunSignals(run)
    trained, held_out = training_score(run).gain, signals[f"eval/{target_set}"].gain
    unconfirmed = signals.learned and held_out.after - held_out.before < trained.size / 2
    return latest(saved, last - 1) if fell or unconfirmed else None


def latest(steps: Iterable[int], until: int | None) -> int | None:
    return None if until is None else max((step for step in steps if step <= until), default=None)


def training_score(run: Run) -> Series:
    """Return the curve that shows how good the policy is, with higher being better."""
    signals = RunSignals(run)
    if signals.target == "teacher_kl":
        return Series(signals["teacher_kl"].steps, -signals["teacher_kl"].values)
    return signals[signals.correctness or signals.target]


def suspected_drop(run: Run) -> Change | None:
    """Return the clearest drop in the training score, even if only one step shows it."""
    score = training_score(run)
    if len(score) < FEWEST_POINTS:
        return None
    drop = Series(score.steps, score.values, known_noise=score.noise).fall(points=1)
    return drop if drop and drop.z >= SUSPECT_Z else None


def before_drop(run: Run, checkpoints: Sequence[int]) -> int | None:
    """Return the checkpoint to keep in case a suspected drop is real: the last before it, or else the first after.

    The doctor needs several steps to be sure of a collapse, by which time this checkpoint would have been pruned.
    """
    trained = [step for step in checkpoints if step > 0]
    if not trained or not (drop := suspected_drop(run)):
        return None
    return latest(trained, drop.onset - 2) or min(trained)


def before_deepest_dip(run: Run, checkpoints: Sequence[int]) -> int | None:
    """Return the checkpoint before a clear drop, even if the reward has recovered, as it does by exploiting a fault."""
    score = training_score(run)
    if len(score) < FEWEST_POINTS:
        return None
    drop = Series(score.steps, score.values, known_noise=score.noise).between(last=deepest_dip(score)).fall(points=1)
    return latest(checkpoints, drop.onset - 2) if drop and drop.z >= CLEAR else None
