"""What a run achieved, read back from its folder. These fields are public: `whyrl.train` and `--json` give them."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from whyrl.recipe.schema import Recipe
from whyrl.runs.folder import RunFolder, read_lines
from whyrl.runs.gains import compare_models
from whyrl.runs.measurement import Measurement
from whyrl.runs.records import PreflightFinding, confounds, read_result
from whyrl.stats.intervals import mean_interval
from whyrl.stats.paired import Verdict, looks
from whyrl.trainer.evaluate import read_evaluation
from whyrl.trainer.inference.sampler import derive_seed


@dataclass(frozen=True)
class EvalGain:
    n: int  # items, of which a repeated problem is one
    before: float
    after: float
    delta: float
    ci: tuple[float, float]
    verdict: Verdict
    scale: tuple[float, float] = (0.0, 1.0)  # the range of the scores
    unscored: tuple[float, float] = (0.0, 0.0)  # the fraction of the samples, before and after
    confounds: list[str] = field(default_factory=list)  # why the verdict was withheld
    accuracy: tuple[float, float] | None = None  # before and after, if the grader returns `acc` beside its score


@dataclass(frozen=True)
class Best:
    step: int
    checkpoint: Path
    gain: EvalGain  # on the items that had no say in the choice


@dataclass(frozen=True)
class TrainResult:
    folder: Path
    step: int | None  # the last that was completed
    verdict: str | None = None  # the doctor's
    evals: dict[str, EvalGain] = field(default_factory=dict)
    best: Best | None = None
    rollbacks: int = 0  # by the guard
    halted: bool = False  # by the guard
    interrupted_by: int | None = None  # the number of the signal that stopped it early
    model_step: int | None = None  # the step whose weights are in `model/` and were evaluated; None without a model
    preflight: list[PreflightFinding] = field(default_factory=list)  # of the checks before step 1


def gains(folder: RunFolder, recipe: Recipe) -> dict[str, EvalGain]:
    """The sets, and the steps among which their scores chose the model, share the 5% of false verdicts."""
    result = read_result(folder)
    comparisons = looks(len(recipe.eval_sets)) * (result.candidates if result else 1)
    found = {
        name: gain(read_evaluation(folder, "before", name), with_confounds(folder, "after", name), comparisons)
        for name in recipe.eval_sets
        if measured_alike(folder, name, "after")
    }
    return {name: each for name, each in found.items() if each}


def with_confounds(folder: RunFolder, stage: int | str, name: str) -> Measurement:
    return replace(read_evaluation(folder, stage, name), confounds=confounds(folder, name))


def measured_alike(folder: RunFolder, name: str, when: int | str) -> bool:
    """As before training. If the grader was edited in between, a difference is not the model's."""
    before, later = (read_lines(folder.evals(time) / f"{name}.jsonl")[:1] for time in ("before", when))
    # A later version may record more of the method than the one that began the run.
    return all(old["method"].items() <= new["method"].items() for old in before for new in later)


def gain(before: Measurement, after: Measurement, comparisons: int = 1) -> EvalGain | None:
    if not (before.is_scored and after.is_scored):
        return None
    change = compare_models(replace(before, problems=after.problems), after, comparisons)
    old, new = before.accuracy, after.accuracy
    accuracy = None if old is None or new is None else (old, new)
    estimate = EvalGain(change.n, *change.means, change.delta, change.ci, change.verdict)
    return replace(
        estimate, scale=change.scale, unscored=change.unscored, confounds=change.confounds, accuracy=accuracy
    )


def best_step(folder: RunFolder, recipe: Recipe) -> int | None:
    """The evaluated step that does best on one half of the target set; the later on a tie.

    The highest of several noisy scores is partly luck, so the other half is kept back to measure the winner.
    """
    if not recipe.eval.every:
        return None
    halves = {step: half(folder, recipe, step, choosing=True) for step in folder.steps("evals")}
    means = [(mean_interval([*each.scores.values()]).mean, step) for step, each in halves.items() if each.is_scored]
    return max(means)[1] if means else None


def best_checkpoint(folder: RunFolder, recipe: Recipe) -> Best | None:
    step = best_step(folder, recipe)
    if step is None or not folder.checkpoint(step).exists() or not measured_alike(folder, recipe.target_set, step):
        return None
    measured = gain(half(folder, recipe, "before", choosing=False), half(folder, recipe, step, choosing=False))
    return Best(step, folder.checkpoint(step), measured) if measured else None


def half(folder: RunFolder, recipe: Recipe, when: int | str, choosing: bool) -> Measurement:
    """The rows of a repeated problem all fall in one half."""
    whole = (read_evaluation if when == "before" else with_confounds)(folder, when, recipe.target_set)
    items = {item: samples for item, samples in whole.by_item.items() if derive_seed("half", item) % 2 == choosing}
    return replace(whole, samples=items)
