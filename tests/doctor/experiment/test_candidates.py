"""What an ablation tries, how it reads the failure, and what its free checks find."""

import random
from dataclasses import replace

import pytest

from whyrl.doctor.diagnosis import Diagnosis, RankedCause
from whyrl.doctor.experiment import reward_checks
from whyrl.doctor.experiment.candidates import find_candidates, requested
from whyrl.doctor.experiment.plan import find_failure
from whyrl.doctor.experiment.scores import LoggedScore
from whyrl.recipe.schema import DEFAULTS
from whyrl.runs import Run, Sample

NO_CAUSES = Diagnosis("run", "whyrl", "healthy", "continue", None, "", [], {}, [], [])


def first_candidate(diagnosis=NO_CAUSES, weights=10**10, **settings):
    settings = DEFAULTS | {key.replace("__", "."): value for key, value in settings.items()}
    return find_candidates(Run("run", "whyrl", {}, settings=settings), diagnosis, weights)[0]


@pytest.mark.parametrize(
    ("settings", "changes", "cause"),
    [
        ({"algorithm__kl_coef": 5.0}, {"algorithm.kl_coef": 0}, "strong-kl-anchor"),
        ({"rollout__temperature": 0.01}, {"rollout.temperature": 1}, "sampling-override"),
        (
            {"algorithm__updates": 4, "algorithm__epochs": 4},
            {"algorithm.updates": 1, "algorithm.epochs": 1},
            "off-policy-drift",
        ),
        ({"train__lr": 1e-3}, {"train.lr": 1e-6}, "learning-rate"),
        ({"weights": 10**5}, {"train.lr": 3e-4}, "learning-rate"),
    ],
)
def test_an_unusual_setting_is_put_back_first(settings, changes, cause):
    candidate = first_candidate(**settings)
    assert (candidate.changes, candidate.cause) == (changes, cause)


def test_the_doctor_names_a_change_that_several_causes_share_and_a_users_change_takes_that_name():
    diagnosis = replace(NO_CAUSES, causes=[RankedCause("wrong-reference", "", "", "", probability=0.2)])
    candidate = first_candidate(diagnosis, algorithm__kl_coef=0.2)
    assert (candidate.changes, candidate.cause) == ({"algorithm.kl_coef": 0}, "wrong-reference")
    causes = [
        requested({"algorithm.kl_coef": value}, {"algorithm.kl_coef": 0.2}, [candidate]).cause for value in (0.1, 1)
    ]
    assert causes == ["wrong-reference", None]


def test_a_log_without_settings_gives_no_candidates():
    diagnosis = replace(NO_CAUSES, causes=[RankedCause("length-cap", "", "", "", probability=0.9)])
    assert find_candidates(Run("run", "trl", {}), diagnosis, None) == []


@pytest.mark.parametrize(
    ("means", "kind", "fork"),
    [
        ([0.3, 0.6, 0.7, 0.1], "collapse", 20),
        ([0.3, 0.3, 0.3, 0.3], "stall", 0),
        ([0.0, 0.0, 0.01, 0.02], "stall", 0),
        ([0.3, 0.39, 0.36, 0.33], "stall", 10),
        ([0.3, 0.5, 0.6, 0.7], "none", 0),
    ],
)
def test_the_held_out_curve_shows_a_failure_that_the_doctor_missed(means, kind, fork):
    curve = {10 * n: LoggedScore([mean], mean * (1 - mean), 500, 1) for n, mean in enumerate(means)}
    failure = find_failure(Run("run", "whyrl", {}), NO_CAUSES, curve, curve, is_suspect=False)
    assert (failure.kind, failure.fork_step) == (kind, fork)


def test_a_rising_score_does_not_clear_a_reward_that_failed_a_check():
    curve = {0: LoggedScore([0.3], 0.2, 500, 1), 40: LoggedScore([0.9], 0.1, 500, 1)}
    failure = find_failure(Run("run", "whyrl", {}), NO_CAUSES, curve, [0], is_suspect=True)
    assert (failure.kind, "found a fault" in failure.objection) == ("slow", True)


def graded(reward, bonus=lambda is_right: 0.0):
    """Return the checks of 40 groups of sums, half of whose answers are right."""
    samples, rng = [], random.Random(0)
    for step in range(40):
        for number in range(8):
            is_right = number % 2 == 0
            parts = {"correct": float(reward(is_right, rng)), "style": bonus(is_right)}
            total = parts["correct"] + 2 * parts["style"]
            samples.append(
                Sample(step, f"{step}+1?", f"so {step + 1 + 7 * (not is_right)}", total, parts, str(step + 1))
            )
    run = Run.of_rows("run", "whyrl", [{"step": 1, "reward/correct": 0.5}])
    return reward_checks.graded_samples(replace(run, samples=samples))


@pytest.mark.parametrize(
    ("reward", "cause"),
    [
        (lambda is_right, rng: is_right, None),
        (lambda is_right, rng: is_right != (rng.random() < 0.05), None),
        (lambda is_right, rng: not is_right, "inverted-reward"),
        (lambda is_right, rng: is_right or rng.random() < 0.6, "reward-false-positive"),
        (lambda is_right, rng: is_right and rng.random() < 0.1, "reward-false-negative"),
        (lambda is_right, rng: rng.random() < 0.5, "unreliable-reward"),
    ],
)
def test_the_reward_is_compared_with_the_references(reward, cause):
    (check,) = reward_checks.check_references(graded(reward), NO_CAUSES)
    assert (check.cause, len(check.examples)) == (cause, 3 if cause else 0)


@pytest.mark.parametrize(
    ("bonus", "cause"),
    [
        (lambda is_right: 0.2 * (not is_right), None),
        (lambda is_right: 0.6 * (not is_right), "ungated-auxiliary"),
        (lambda is_right: -0.6 * is_right, "penalty-outweighs-task"),
    ],
)
def test_a_component_is_at_fault_if_wrong_completions_come_first_only_with_it(bonus, cause):
    (check,) = reward_checks.check_components(graded(lambda is_right, rng: is_right, bonus))
    assert (check.component, check.cause) == ("style", cause)


def test_scoring_twice_shows_a_random_reward_and_a_missing_one():
    texts, scores = ["text"] * 40, [0.0, 1.0] * 20
    causes = [
        reward_checks.check_rescoring(texts, scores, again).cause for again in (scores, scores[::-1], [None] * 40)
    ]
    assert causes == [None, "unreliable-reward", "missing-reward"]
