"""The pass@k probe asks whether training made known answers likelier, or solved problems that the base could not."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from scipy.stats import fisher_exact

from whyrl.stats.intervals import ALPHA, Estimate, mean_interval, pass_at_k, tries_up_to
from whyrl.stats.paired import compare

PassAtKVerdict = Literal["sharpened", "expanded", "narrowed", "unresolved"]


@dataclass(frozen=True)
class PassAtKPoint:
    k: int
    base: Estimate
    trained: Estimate
    change: Estimate  # trained minus base, paired by problem


@dataclass(frozen=True)
class ProblemCounts:
    """One problem's counts for each model, as (correct samples, scored samples)."""

    id: str
    prompt: str
    base: tuple[int, int]
    trained: tuple[int, int]


@dataclass(frozen=True)
class ExclusiveSolves:
    """The problems that only one of the two models ever solved."""

    ids: list[str]  # the most significant first
    beyond_luck: list[str]  # those whose counts equally good models would rarely give
    share: Estimate


@dataclass(frozen=True)
class PassAtKResult:
    verdict: PassAtKVerdict
    curve: list[PassAtKPoint]
    gained: ExclusiveSolves
    lost: ExclusiveSolves
    problems: list[ProblemCounts]


def compare_pass_at_k(
    base: Mapping[str, Sequence[float]], trained: Mapping[str, Sequence[float]], prompts: Mapping[str, str]
) -> PassAtKResult | None:
    """Compare scores by problem id. A sample passes with 1 or more. Return None if too few samples were scored."""
    counts = [
        ProblemCounts(id, prompts[id], _count_correct(base[id]), _count_correct(trained[id]))
        for id in base
        if id in trained
    ]
    scored = [min(each.base[1], each.trained[1]) for each in counts]
    # Every point of the curve is about the same problems. A tenth may be dropped, so that one cannot cut it short.
    if not scored or (max_k := sorted(scored)[len(scored) // 10]) < 2:
        return None
    counts = [each for each, samples in zip(counts, scored, strict=True) if samples >= max_k]
    curve = [_compare_at_k(counts, k) for k in tries_up_to(max_k)]
    gained = _test_exclusive_solves([each for each in counts if each.trained[0] and not each.base[0]], len(counts))
    lost = _test_exclusive_solves([each for each in counts if each.base[0] and not each.trained[0]], len(counts))
    # The base's curve ends with a slope of (this fraction) / k, and only flattens. So k more tries add at most this.
    solved_once = sum(each.base[0] == 1 for each in counts) / len(counts)
    return PassAtKResult(_judge_curves(curve[0].change, curve[-1].change, solved_once), curve, gained, lost, counts)


def _count_correct(scores: Sequence[float]) -> tuple[int, int]:
    return sum(score >= 1 for score in scores), len(scores)


def _compare_at_k(counts: list[ProblemCounts], k: int) -> PassAtKPoint:
    base = {each.id: [pass_at_k(each.base[1], each.base[0], k)] for each in counts}
    trained = {each.id: [pass_at_k(each.trained[1], each.trained[0], k)] for each in counts}
    paired = compare([base], [trained])
    change = Estimate(paired.delta, *paired.ci, paired.n)
    return PassAtKPoint(k, mean_interval(list(base.values())), mean_interval(list(trained.values())), change)


def _judge_curves(first: Estimate, last: Estimate, headroom: float) -> PassAtKVerdict:
    """Decide from the changes at k = 1 and at the largest k. `headroom` is what k more tries could add to the base."""
    if last.low > headroom:
        return "expanded"
    if first.low > 0 and last.high < first.low:  # a gain, which more tries let the base make up
        return "sharpened"
    return "narrowed" if last.high < 0 else "unresolved"


def _test_exclusive_solves(counts: list[ProblemCounts], total: int) -> ExclusiveSolves:
    """Give each problem Fisher's exact test, since two equal models often score 0 against 1 on a hard problem."""
    p_values = {
        each.id: fisher_exact([[right, scored - right] for right, scored in (each.base, each.trained)]).pvalue
        for each in counts
    }
    ids = sorted(p_values, key=p_values.__getitem__)
    share = mean_interval([[1.0]] * len(ids) + [[0.0]] * (total - len(ids)))
    return ExclusiveSolves(ids, [id for id in ids if p_values[id] < ALPHA], share)
