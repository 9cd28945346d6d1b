"""What a run achieved, read back from its folder. These fields are public: `whyrl.train` and `--json` give them."""

from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from whyrl.recipe.schema import Recipe
from whyrl.rollout.seeds import derive_seed
from whyrl.runs.folder import RunFolder, read_lines
from whyrl.stats.paired import Verdict, compare, looks
from whyrl.training.evaluation.evaluate import stored_scores

Scores = dict[str, list[float]]


@dataclass(frozen=True)
class Gain:
    n: int  # items that were scored both times
    before: float
    after: float
    delta: float
    ci: tuple[float, float]
    verdict: Verdict


@dataclass(frozen=True)
class Best:
    step: int
    checkpoint: Path
    gain: Gain  # on the items that had no say in the choice


@dataclass(frozen=True)
class Outcome:
    folder: Path
    step: int | None  # the last that was completed
    verdict: str | None = None  # the doctor's
    evals: dict[str, Gain] = field(default_factory=dict)
    best: Best | None = None
    rollbacks: int = 0  # by the guard
    halted: bool = False  # by the guard
    interrupted_by: int | None = None  # the number of the signal that stopped it early
    model_step: int | None = None  # the step whose weights are in `model/` and were evaluated; None without a model


def gains(folder: RunFolder, recipe: Recipe) -> dict[str, Gain]:
    """Several sets share the 5% of false verdicts."""
    comparisons = looks(len(recipe.eval_sets))
    found = {
        name: gain(stored_scores(folder.evals("before"), name), stored_scores(folder.evals("after"), name), comparisons)
        for name in recipe.eval_sets
        if measured_alike(folder, name, "after")
    }
    return {name: result for name, result in found.items() if result}


def measured_alike(folder: RunFolder, name: str, when: int | str) -> bool:
    """As before training. If the grader was edited in between, a difference is not the model's."""
    before, later = (read_lines(folder.evals(time) / f"{name}.jsonl")[:1] for time in ("before", when))
    # A later version may record more of the method than the one that began the run.
    return all(old["method"].items() <= new["method"].items() for old in before for new in later)


def gain(before: Scores, after: Scores, comparisons: int = 1) -> Gain | None:
    both = [item for item in before if item in after]
    if not both:
        return None
    before, after = ({item: scores[item] for item in both} for scores in (before, after))
    change = compare([before], [after], comparisons=comparisons)
    return Gain(change.n, *change.means, change.delta, change.ci, change.verdict)


def best_step(folder: RunFolder, recipe: Recipe) -> int | None:
    """The evaluated step that does best on one half of the target set; the later on a tie.

    The highest of several noisy scores is partly luck, so the other half is kept back to measure the winner.
    """
    if not recipe.eval.every:
        return None
    halves = {step: half(folder, recipe, step, choosing=True) for step in folder.steps("evals")}
    means = [(fmean(map(fmean, scores.values())), step) for step, scores in halves.items() if scores]
    return max(means)[1] if means else None


def best_checkpoint(folder: RunFolder, recipe: Recipe) -> Best | None:
    step = best_step(folder, recipe)
    if step is None or not folder.checkpoint(step).exists() or not measured_alike(folder, recipe.target_set, step):
        return None
    measured = gain(half(folder, recipe, "before", choosing=False), half(folder, recipe, step, choosing=False))
    return Best(step, folder.checkpoint(step), measured) if measured else None


def half(folder: RunFolder, recipe: Recipe, when: int | str, choosing: bool) -> Scores:
    scores = stored_scores(folder.evals(when), recipe.target_set)
    return {item: samples for item, samples in scores.items() if derive_seed("half", item) % 2 == choosing}
