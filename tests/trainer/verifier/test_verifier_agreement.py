from statistics import NormalDist

import numpy as np
import pytest
from scipy.stats import mannwhitneyu

from whyrl.envs import Problem
from whyrl.stats.intervals import auc
from whyrl.trainer.rollout.episode import Episode
from whyrl.trainer.verifier.agreement import agreement, verifier_metrics


def verified(problem, group, score, correct):
    extra = {"verifier": {"score": score, "turns": [], "wrong_turn": None}}
    return Episode(Problem(str(problem), "", None), group, [], rewards={"correct": float(correct)}, extra=extra)


def simulate(generator, skill, problems=32):
    """Problems differ in difficulty and in how the verifier likes them. The true AUC is known."""
    episodes = []
    for problem in range(problems):
        right = generator.random(8) < generator.beta(1, 1)
        scores = skill * right + generator.normal() + generator.normal(size=8)
        episodes += [verified(problem, problem, *each) for each in zip(scores, right, strict=True)]
    return episodes


def test_auc_is_mann_whitneys_with_ties():
    generator = np.random.default_rng(0)
    scores, right = generator.integers(5, size=60), generator.random(60) < 0.3
    expected = mannwhitneyu(scores[right], scores[~right]).statistic / (right.sum() * (~right).sum())
    assert auc(list(zip(scores, right, strict=True))) == pytest.approx(expected)


def test_auc_takes_graded_outcomes_and_needs_two_that_differ():
    assert auc([(0.1, 0.0), (0.9, 0.5), (0.5, 1.0)]) == pytest.approx(2 / 3)
    assert auc([(0.1, 1.0), (0.9, 1.0)]) is None and auc([]) is None


def test_knowing_which_problems_are_easy_is_not_agreement():
    episodes = [verified(p, p, p / 40, n < 1 + 6 * p // 39) for p in range(40) for n in range(8)]
    measured = agreement(episodes)
    assert measured.overall.low > 0.6 and measured.within.mean == 0.5 and not measured.beats_chance


def test_a_problem_drawn_many_times_counts_once():
    measured = agreement([verified(group % 2, group, right, right) for group in range(40) for right in (0, 1)])
    assert (measured.within.n, measured.within.mean, measured.beats_chance) == (2, 1, False)
    assert measured.overall.low < 0.5


def test_the_intervals_cover_and_chance_rarely_passes():
    generator = np.random.default_rng(0)
    blind, skilled = ([agreement(simulate(generator, skill)) for _ in range(100)] for skill in (0, 1))
    assert sum(each.beats_chance for each in blind) <= 6 and sum(each.beats_chance for each in skilled) >= 90
    for name, spread in (("within", 2**0.5), ("overall", 2)):
        intervals = [getattr(each, name) for each in skilled]
        assert sum(each.low <= NormalDist().cdf(1 / spread) <= each.high for each in intervals) >= 89


def test_unscored_episodes_are_counted_and_left_out():
    episodes = [verified(0, 0, 0.75, 1), verified(0, 0, 0.25, 0), verified(0, 0, None, 1), verified(1, 1, None, 0)]
    assert verifier_metrics(episodes) == {
        "verifier/score": 0.5,
        "verifier/auc": 1,
        "verifier/auc_within": 1,
        "verifier/unscored": 0.5,
    }
    assert verifier_metrics(episodes[2:]) == {"verifier/unscored": 1}
    assert "unknown" in agreement(episodes[2:]).describe()


def test_a_users_own_column_is_not_taken_for_the_verifiers():
    assert verifier_metrics([Episode(Problem("1", "", None), 0, [], extra={"verifier": "sympy"})]) == {}
