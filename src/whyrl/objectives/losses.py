"""One objective for every algorithm. Losses are minimised."""

import torch
from torch import Tensor

from whyrl.objectives.tokens import Tokens, episode_sum
from whyrl.recipe.schema import Algorithm

MAX_LOG_RATIO = 20.0  # keeps exp() finite


def objective(
    logprobs: Tensor,  # [tokens], under the current policy
    entropy: Tensor | None,  # [tokens], needed for an entropy bonus
    tokens: Tokens,
    algorithm: Algorithm,
) -> Tensor:  # []
    """These tokens' part of the update's loss."""
    if algorithm.name == "sft":
        return -(tokens.weight * logprobs).sum()
    loss = policy_loss(logprobs, tokens, algorithm) * mismatch_weights(tokens, algorithm)
    if algorithm.kl_coef and algorithm.kl_in == "loss":
        loss = loss + algorithm.kl_coef * kl_estimate(logprobs, tokens.old, tokens.reference, algorithm.kl_estimator)
    if entropy is not None:
        loss = loss - algorithm.entropy_coef * entropy
    return (tokens.weight * loss).sum()


def policy_loss(logprobs: Tensor, tokens: Tokens, algorithm: Algorithm) -> Tensor:  # [tokens] -> [tokens]
    ratio, advantage = importance_ratio(logprobs, tokens, algorithm.ratio), tokens.advantage
    bounded = ratio.clamp(1 - algorithm.clip_low, 1 + algorithm.clip_high)
    match algorithm.clip:
        case "none":
            return -advantage * ratio
        case "cispo":  # bounds the weight, and so keeps every token's gradient
            return -advantage * bounded.detach() * logprobs
        case "kl-cov":
            return -advantage * ratio + algorithm.cov_coef * (logprobs - tokens.old).abs() * tokens.chosen
        case "ppo" | "clip-cov":  # the latter is PPO without the chosen tokens
            return torch.maximum(-advantage * ratio, -advantage * bounded) * ~tokens.chosen


def importance_ratio(logprobs: Tensor, tokens: Tokens, level: str) -> Tensor:  # [tokens] -> [tokens]
    log_ratio = logprobs - tokens.old
    if level == "sequence":
        # The episode's value with the token's own gradient, so that masking or weighing a token acts on that token.
        mean = episode_sum(log_ratio, tokens.episode) / episode_sum(torch.ones_like(log_ratio), tokens.episode)
        log_ratio = mean.detach() + (logprobs - logprobs.detach())
    return safe_exp(log_ratio)


def clipped(logprobs: Tensor, tokens: Tokens, algorithm: Algorithm) -> Tensor:  # [tokens] -> [tokens], boolean
    """The tokens whose gradient the clip removes, or under CISPO limits."""
    ratio = importance_ratio(logprobs, tokens, algorithm.ratio)
    low, high = ratio < 1 - algorithm.clip_low, ratio > 1 + algorithm.clip_high
    match algorithm.clip:
        case "none" | "kl-cov":
            return torch.zeros_like(low)
        case "cispo":
            return (low | high) & (tokens.advantage != 0)
        case "ppo" | "clip-cov":
            return low & (tokens.advantage < 0) | high & (tokens.advantage > 0)


def kl_estimate(logprobs: Tensor, old: Tensor, reference: Tensor, estimator: str) -> Tensor:  # all [tokens]
    """KL(policy ‖ reference) from sampled tokens.

    As a loss, plain k3 has the gradient of the KL in the other direction. Times the importance ratio, it has the
    right one.
    """
    gap = logprobs - reference
    if estimator == "k1":
        return gap
    if estimator == "k2":
        return gap.square() / 2
    k3 = safe_exp(-gap) - 1 + gap
    return k3 if estimator == "k3" else safe_exp(logprobs - old) * k3


def mismatch_ratio(tokens: Tokens, correction: str) -> Tensor:  # -> [tokens]
    """Trainer over sampler probability: of the token, or of its whole episode."""
    gap = tokens.old - tokens.sampler
    return safe_exp(episode_sum(gap, tokens.episode) if correction.startswith("sequence") else gap)


def mismatch_weights(tokens: Tokens, algorithm: Algorithm) -> Tensor:  # -> [tokens]
    """Truncated or masked importance sampling, for tokens that came from a slightly different policy."""
    if algorithm.correction == "none":
        return torch.ones_like(tokens.old)
    ratio = mismatch_ratio(tokens, algorithm.correction)
    if algorithm.correction.endswith("truncate"):
        return ratio.clamp(max=algorithm.correction_cap)
    return ratio * ((ratio >= algorithm.correction_floor) & (ratio <= algorithm.correction_cap))


def safe_exp(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
