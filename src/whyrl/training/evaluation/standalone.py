"""`whyrl eval`: one model on one set, outside a run, by the code that evaluates inside one."""

from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from whyrl.errors import InputError
from whyrl.files.targets import require_writable
from whyrl.models.policy import load_policy
from whyrl.recipe.schema import Recipe
from whyrl.rollout.local import LocalSampler
from whyrl.runs.folder import write_lines
from whyrl.stats.intervals import Estimate, mean_interval, pass_at_k, tries_up_to
from whyrl.training.evaluation.evaluate import evaluate, scores_by_item
from whyrl.training.setup import prepare


@dataclass(frozen=True)
class Result:
    items: int
    score: Estimate
    pass_at_k: dict[int, Estimate]  # empty unless every score is 0 or 1
    truncated: float  # shares of the samples
    no_answer: float | None  # finished without one. None: a user's function does its own extraction
    unscored: float
    response_length: float
    method: dict[str, Any]


def benchmark(recipe: Recipe, out: Path) -> Result:
    """Evaluates the recipe's model on its target set, and writes a line a sample to `out`."""
    require_writable(out, recipe.eval_sets.values())
    setup = prepare(recipe, training=False)
    policy = load_policy(setup.source, recipe.model.device, recipe.model.precision)
    sampler = LocalSampler(policy, setup.chat.stop_ids, recipe.rollout.concurrency)
    setup.tell_rewards(0, 0)
    records = evaluate(setup, sampler, setup.eval_sets[recipe.target_set])
    try:
        write_lines(out, records)
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Make room, or name another file.") from None
    return summarise(records)


def summarise(records: list[dict[str, Any]]) -> Result:
    scores, lacking = list(scores_by_item(records).values()), [record["no_answer"] for record in records]
    return Result(
        items=len({record["id"] for record in records}),
        score=mean_interval(scores),
        pass_at_k=pass_rates(scores),
        truncated=fmean(record["truncated"] for record in records),
        no_answer=None if None in lacking else fmean(lacking),
        unscored=fmean(record["score"] is None for record in records),
        response_length=fmean(record["tokens"] for record in records),
        method=records[0]["method"],
    )


def pass_rates(scores: list[list[float]]) -> dict[int, Estimate]:
    """At powers of two and at the number of samples, each over the items that have that many scored."""
    if not scores or any(score not in (0, 1) for item in scores for score in item):
        return {}
    most = max(map(len, scores))
    return {
        k: mean_interval([[pass_at_k(len(item), int(sum(item)), k)] for item in scores if len(item) >= k])
        for k in tries_up_to(most)
    }
