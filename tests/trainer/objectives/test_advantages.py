import inspect
import math
import textwrap
from types import SimpleNamespace

import pytest
import torch

from whyrl.trainer.objectives.advantages import decoupled_advantages, group_advantages, overlong_penalty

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


def decoupled(components, weights, groups):
    scored = torch.ones(len(groups), dtype=torch.bool)
    return decoupled_advantages(torch.tensor(components), torch.tensor(weights), scored, torch.tensor(groups))


def test_decoupled_advantages_tell_apart_the_groups_that_a_summed_reward_makes_alike():
    """Under GRPO, totals of (0, 1) and of (0, 2) get the same advantages."""
    advantages = decoupled([[0.0, 0], [1, 0], [0, 0], [1, 1], [1, 1], [1, 1]], [1.0, 1.0], [0, 0, 1, 1, 2, 2])
    assert advantages.tolist() == pytest.approx([-(0.5**0.5), 0.5**0.5, -(2**0.5), 2**0.5, 0, 0], abs=1e-5)
    assert not advantages[4:].any()


def test_decoupled_components_that_cancel_leave_nothing_to_scale_up():
    assert not decoupled([[0.0, 0], [1, -100]], [1.0, 1.0], [0, 0]).any()


@pytest.mark.thorough
def test_decoupled_advantages_equal_those_of_trls_own_code():
    from trl.trainer import grpo_trainer

    source = inspect.getsource(grpo_trainer)
    branch = source.split('elif self.multi_objective_aggregation == "normalize_then_sum":\n')[1].split("\n\n")[0]
    components, weights = torch.rand(12, 3, generator=torch.Generator().manual_seed(0)), torch.tensor([1.0, 0.3, 2.0])
    components[1, 2] = components[5] = torch.nan
    unscored = components.isnan().all(1)
    names = vars(grpo_trainer) | {"rewards_per_func": components, "num_generations": 4, "unscorable_mask": unscored}
    names |= {"self": SimpleNamespace(reward_funcs="abc", reward_weights=weights), "device": "cpu"}
    exec(textwrap.dedent(branch), names)
    ours = decoupled_advantages(components, weights, ~unscored, torch.arange(12) // 4)
    assert ours.tolist() == pytest.approx(names["advantages"].nan_to_num().tolist(), abs=2e-3)
