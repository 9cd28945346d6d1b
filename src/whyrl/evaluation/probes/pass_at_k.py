"""pass@k of both models: did training make known answers likelier, or reach problems that the base could not?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from scipy.stats import fisher_exact

from whyrl.stats.intervals import ALPHA, Estimate, mean_interval, pass_at_k, tries_up_to
from whyrl.stats.paired import compare

Verdict = Literal["sharpened", "expanded", "narrowed", "unresolved"]


@dataclass(frozen=True)
class Point:
    k: int
    base: Estimate
    trained: Estimate
    change: Estimate  # trained minus base, paired by problem


@dataclass(frozen=True)
class Tally:
    """One problem: right samples, and scored samples."""

    id: str
    prompt: str
    base: tuple[int, int]
    trained: tuple[int, int]


@dataclass(frozen=True)
class Crossing:
    """The problems that only one of the two models ever solved."""

    ids: list[str]  # the most lopsided first
    beyond_luck: list[str]  # those whose counts equally good models would rarely give
    share: Estimate


@dataclass(frozen=True)
class Reach:
    verdict: Verdict
    curve: list[Point]
    gained: Crossing
    lost: Crossing
    problems: list[Tally]


def reach(
    base: Mapping[str, Sequence[float]], trained: Mapping[str, Sequence[float]], prompts: Mapping[str, str]
) -> Reach | None:
    """Scores by problem id; a sample passes with 1 or more. None if the grader left too few of them scored."""
    tallies = [Tally(id, prompts[id], count(base[id]), count(trained[id])) for id in base if id in trained]
    scored = [min(each.base[1], each.trained[1]) for each in tallies]
    # Every point of the curve is about the same problems. A tenth may be dropped, so that one cannot cut it short.
    if not scored or (most := sorted(scored)[len(scored) // 10]) < 2:
        return None
    tallies = [each for each, samples in zip(tallies, scored, strict=True) if samples >= most]
    curve = [point(tallies, k) for k in tries_up_to(most)]
    gained = crossing([each for each in tallies if each.trained[0] and not each.base[0]], len(tallies))
    lost = crossing([each for each in tallies if each.base[0] and not each.trained[0]], len(tallies))
    # The base's curve ends with a slope of (this share) / k, and only flattens. So k more tries add at most this.
    solved_once = sum(each.base[0] == 1 for each in tallies) / len(tallies)
    return Reach(judge(curve[0].change, curve[-1].change, solved_once), curve, gained, lost, tallies)


def count(scores: Sequence[float]) -> tuple[int, int]:
    return sum(score >= 1 for score in scores), len(scores)


def point(tallies: list[Tally], k: int) -> Point:
    base = {each.id: [pass_at_k(each.base[1], each.base[0], k)] for each in tallies}
    trained = {each.id: [pass_at_k(each.trained[1], each.trained[0], k)] for each in tallies}
    paired = compare([base], [trained])
    change = Estimate(paired.delta, *paired.ci, paired.n)
    return Point(k, mean_interval(list(base.values())), mean_interval(list(trained.values())), change)


def judge(first: Estimate, last: Estimate, headroom: float) -> Verdict:
    """From the differences at k = 1 and at the largest k, and the most that twice the tries would add to the base."""
    if last.low > headroom:
        return "expanded"
    if first.low > 0 and last.high < first.low:  # a gain, which more tries let the base make up
        return "sharpened"
    return "narrowed" if last.high < 0 else "unresolved"


def crossing(tallies: list[Tally], among: int) -> Crossing:
    """0 right against 1 is what two equal models often give on a hard problem, so each gets Fisher's exact test."""
    chances = {
        each.id: fisher_exact([[right, scored - right] for right, scored in (each.base, each.trained)]).pvalue
        for each in tallies
    }
    ids = sorted(chances, key=chances.__getitem__)
    share = mean_interval([[1.0]] * len(ids) + [[0.0]] * (among - len(ids)))
    return Crossing(ids, [id for id in ids if chances[id] < ALPHA], share)
