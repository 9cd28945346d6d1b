"""When the guard saves a checkpoint of its own, and which checkpoints hold weights from before any trouble."""

from collections.abc import Iterable, Sequence

from whyrl.doctor.diagnosis import Diagnosis
from whyrl.doctor.signals import CLEAR, FEWEST_POINTS, RunSignals
from whyrl.doctor.stopping import last_good_weights
from whyrl.recipe.schema import Recipe
from whyrl.runs import Run
from whyrl.stats.series import Change, Series, deepest_dip

# A drop of this many standard errors is too weak to report, but enough to keep one checkpoint for.
SUSPECT_Z = 2.0


def is_guarded(recipe: Recipe) -> bool:
    return recipe.guard.mode != "off" and not recipe.algorithm.is_supervised


def is_guard_checkpoint(recipe: Recipe, step: int) -> bool:
    """The interval doubles whenever the run is ten intervals long, until the recipe's own checkpoints will do."""
    interval = recipe.guard.checkpoint_every
    if not (is_guarded(recipe) and interval and step):
        return False
    while step > 10 * interval:
        interval *= 2
    return step % interval == 0 and recipe.train.checkpoint_every > 2 * interval


def latest(steps: Iterable[int], until: int | None) -> int | None:
    return None if until is None else max((step for step in steps if step <= until), default=None)


def training_score(run: Run) -> Series:
    """Return the curve that shows how good the policy is, with higher being better."""
    chart = RunSignals(run)
    if chart.target == "teacher_kl":
        return Series(chart["teacher_kl"].steps, -chart["teacher_kl"].values)
    return chart[chart.correctness or chart.target]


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


def worth_keeping(run: Run, diagnosis: Diagnosis, checkpoints: Sequence[int]) -> set[int | None]:
    """Return the last checkpoint before the first warning, before a break, and before a drop."""
    onsets = [f.onset_step for f in diagnosis.findings if f.severity != "info" and f.onset_step is not None]
    return {
        latest(checkpoints, min(onsets, default=0) - 1),
        latest(checkpoints, last_good_weights(diagnosis)),
        before_drop(run, checkpoints),
        before_deepest_dip(run, checkpoints),
    }
