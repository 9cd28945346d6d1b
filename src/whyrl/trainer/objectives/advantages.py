"""Credit: from rewards to advantages."""

import torch
from torch import Tensor

STD_EPS = 1e-6
ZERO_VARIANCE_TOLERANCE = 1e-9  # rewards closer than this differ by rounding alone


def group_advantages(
    rewards: Tensor,  # [episodes]; NaN where unscored
    groups: Tensor,  # [episodes], the id of each episode's group, in any order
    baseline: str,
) -> Tensor:  # [episodes]
    """An unscored episode gets 0 and leaves its siblings' baseline. A tied group gets exact zeros."""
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


def turn_advantages(
    rewards: Tensor,  # [episodes], in all, the turns' own included
    turn_rewards: Tensor,  # [episodes, turns], 0 past an episode's end
    groups: Tensor,
    baseline: str,
) -> Tensor:  # [episodes, turns]
    """A turn is credited with what came from it onwards, against what came to its siblings from the same turn on."""
    to_go = rewards[:, None] - (turn_rewards.cumsum(1) - turn_rewards)
    return torch.stack([group_advantages(column, groups, baseline) for column in to_go.T], dim=1)


def overlong_penalty(length: int, max_tokens: int, buffer: int, penalty: float) -> float:
    """DAPO's soft limit: 0 until the last `buffer` tokens, then linearly down to `-penalty`."""
    return min(0.0, penalty * (max_tokens - buffer - length) / buffer)
