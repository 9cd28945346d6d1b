"""`whyrl eval` scores one model on one set outside a run, with the same code that evaluates inside one."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from whyrl.errors import InputError
from whyrl.files.targets import require_writable
from whyrl.recipe.schema import Recipe
from whyrl.runs.folder import write_lines
from whyrl.runs.measurement import Measurement
from whyrl.stats.intervals import Estimate, Samples, filled, mean_interval, pass_at_k, tries_up_to
from whyrl.trainer.evaluate import evaluate
from whyrl.trainer.inference.local import LocalSampler
from whyrl.trainer.models.policy import load_policy
from whyrl.trainer.preflight.word_answers import require_gradable_answers
from whyrl.trainer.setup import build_setup


@dataclass(frozen=True)
class EvalResult:
    items: int
    score: Estimate
    pass_at_k: dict[int, Estimate]  # empty unless every score is 0 or 1
    truncated: float  # this and the next two are fractions of the samples
    no_answer: float | None  # finished without an answer; None if a user's function does its own extraction
    unscored: float
    response_length: float
    method: dict[str, Any]
    accuracy: float | None = None  # if the grader returns `acc` beside its score
    confounds: list[str] = field(default_factory=list)  # why a high score shows no gain


def benchmark(recipe: Recipe, out: Path, confounds: Sequence[str] = ()) -> EvalResult:
    """Evaluate the recipe's model on its target set, and write one line per sample to `out`."""
    require_writable(out, recipe.eval_sets.values(), "scores")
    setup = build_setup(recipe, training=False)
    require_gradable_answers(setup)
    policy = load_policy(setup.source, recipe.model.device, recipe.model.precision)
    sampler = LocalSampler(policy, setup.chat.stop_ids, recipe.rollout.concurrency)
    setup.set_reward_state(0, 0)
    records = evaluate(setup, sampler, setup.eval_sets[recipe.target_set])
    if confounds:
        records = [record | {"confounds": list(confounds)} for record in records]
    try:
        write_lines(out, records)
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Make room, or name another file.") from None
    return summarize_scores(records)


def summarize_scores(records: list[dict[str, Any]]) -> EvalResult:
    measurement = Measurement.of_records(records)
    scores, no_answers = list(measurement.scores.values()), [record["no_answer"] for record in records]
    return EvalResult(
        items=len(scores),
        score=mean_interval(scores),
        pass_at_k=estimate_pass_at_k(scores) if measurement.is_scored else {},
        truncated=fmean(record["truncated"] for record in records),
        no_answer=None if None in no_answers else fmean(no_answers),
        unscored=fmean(record["score"] is None for record in records),
        response_length=fmean(record["tokens"] for record in records),
        method=records[0]["method"],
        accuracy=measurement.accuracy,
        confounds=measurement.confounds,
    )


def estimate_pass_at_k(scores: Sequence[Samples]) -> dict[int, Estimate]:
    """Return pass@k at powers of two and at the number of samples. Only the interval lets an unscored sample pass."""
    if any(score not in (0, 1, None) for item in scores for score in item):
        return {}

    def rate(k: int, unscored: float) -> Estimate:
        return mean_interval([[pass_at_k(len(item), int(sum(filled(item, unscored))), k)] for item in scores])

    return {
        k: replace(rate(k, 0), high=max(rate(k, 0).high, rate(k, 1).high)) for k in tries_up_to(min(map(len, scores)))
    }
