import math

import pytest
import torch

from whyrl.trainer.objectives.advantages import group_advantages, overlong_penalty

every_baseline = pytest.mark.parametrize("baseline", ["group-std", "group-mean", "leave-one-out"])


def advantages(rewards, baseline, groups=None):
    groups = torch.tensor(groups or [0] * len(rewards))
    return group_advantages(torch.tensor(rewards, dtype=torch.float64), groups, baseline).tolist()


@pytest.mark.parametrize(
    ("baseline", "winner"), [("group-std", 0.75 / 0.500001), ("group-mean", 0.75), ("leave-one-out", 1.0)]
)
def test_one_right_answer_in_four(baseline, winner):
    assert advantages([0, 1, 0, 0], baseline) == pytest.approx([-winner / 3, winner, -winner / 3, -winner / 3], 2e-7)


@every_baseline
def test_an_unscored_episode_gets_zero_and_is_left_out_of_the_baseline(baseline):
    assert advantages([math.nan, 1, 0, 0.5], baseline) == [0, *advantages([1, 0, 0.5], baseline)]


@every_baseline
@pytest.mark.parametrize("rewards", [[0.95] * 7, [0.1 + 0.2, 0.3], [0.7], [0.7, math.nan], [math.nan] * 2])
def test_a_group_with_nothing_to_compare_gets_exact_zeros(baseline, rewards):
    assert advantages(rewards, baseline) == [0] * len(rewards)


@every_baseline
def test_one_outlier_among_equal_rewards_gets_a_bounded_advantage(baseline):
    assert max(map(abs, advantages([0.95] * 7 + [0], baseline))) < 7 / math.sqrt(8)


@every_baseline
def test_groups_are_found_by_id_whatever_their_order_and_size(baseline):
    a, b = advantages([1, 0, 0.25], baseline), advantages([3, 5], baseline)
    assert advantages([3, 1, 0, 5, 0.25], baseline, groups=[90, 4, 4, 90, 4]) == [b[0], a[0], a[1], b[1], a[2]]


@every_baseline
def test_a_large_offset_in_the_rewards_changes_nothing(baseline):
    assert advantages([1e8 + 1, 1e8, 1e8], baseline) == pytest.approx(advantages([1, 0, 0], baseline))


def test_the_overlong_penalty_reaches_its_full_size_at_the_limit():
    assert [overlong_penalty(length, 10, 4, 0.5) for length in (1, 6, 7, 10)] == [0, 0, -0.125, -0.5]
