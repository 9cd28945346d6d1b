"""Advantages, computed from rewards."""

import torch
from torch import Tensor

STD_EPS = 1e-6
CANCELLED = 1e-4  # opposite components leave this much through STD_EPS, which scaling would blow up
ZERO_VARIANCE_TOLERANCE = 1e-9  # rewards closer than this differ by rounding alone


def group_advantages(rewards: Tensor, groups: Tensor, baseline: str) -> Tensor:  # [episodes] each
    """Return each reward relative to the baseline of its group. `groups` holds ids, in any order.

    An unscored episode (NaN) gets 0 and is left out of the baseline. A zero-variance group gets exact zeros.
    """
    advantages = torch.zeros_like(rewards, dtype=torch.float64)
    for group in groups.unique():
        members = (groups == group) & rewards.isfinite()
        scored = rewards[members].double()
        if len(scored) < 2 or scored.max() - scored.min() <= ZERO_VARIANCE_TOLERANCE:
            continue
        centred = scored - scored.mean()
        if baseline == "group-std":
            centred /= scored.std() + STD_EPS
        elif baseline == "leave-one-out":
            centred *= len(scored) / (len(scored) - 1)
        advantages[members] = centred
    return advantages.float()


def decoupled_advantages(components: Tensor, weights: Tensor, scored: Tensor, groups: Tensor) -> Tensor:
    """Return GDPO's advantages: normalise each component in its group, sum with `weights`, and scale over the batch.

    `components` are [episodes, components], and NaN where one does not apply. `scored` is False for unscored episodes.
    Each group sums to 0 already, so the batch's mean needs no subtracting, and a zero-variance group keeps its zeros.
    """
    columns = components.double().masked_fill(~scored[:, None], torch.nan).T
    total = weights.double() @ torch.stack([group_advantages(each, groups, "group-std") for each in columns]).double()
    total[total.abs() < CANCELLED * weights.abs().max()] = 0.0
    return (total / (total[scored].std() + STD_EPS) if total.any() else total).float()


def turn_advantages(
    rewards: Tensor, turn_rewards: Tensor, groups: Tensor, baseline: str, withheld: Tensor | float = 0.0
) -> Tensor:
    """Return each turn's reward-to-go relative to its group's from the same turn on, as [episodes, turns].

    `rewards` are totals, which include `turn_rewards`. Those are [episodes, turns], and 0 past an episode's end. So is
    `withheld`, the part of its reward-to-go for which a turn gets no credit.
    """
    reward_to_go = rewards[:, None] - (turn_rewards.cumsum(1) - turn_rewards) - withheld
    return torch.stack([group_advantages(column, groups, baseline) for column in reward_to_go.T], dim=1)


def overlong_penalty(length: int, max_tokens: int, buffer: int, penalty: float) -> float:
    """Return DAPO's soft length penalty: 0 until the last `buffer` tokens, then linear down to `-penalty`."""
    return min(0.0, penalty * (max_tokens - buffer - length) / buffer)
