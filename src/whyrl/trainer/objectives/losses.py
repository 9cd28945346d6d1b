"""One objective for every algorithm. Losses are minimised.

The objective's input: trained tokens in one flat row, so there is no padding to mask.

Clip-Cov and KL-Cov: find the few tokens that drive entropy down.

Entropy falls with the covariance of advantage and log-prob. The choice is made once an update, over all its tokens,
so it does not depend on micro-batches.

The load-balancing loss of the Switch Transformer, over a whole update.

Reverse KL from the student to its teacher, at the places that the student itself reached.
"""

from dataclasses import dataclass, fields

import torch
from torch import Tensor

from whyrl.recipe.schema import AlgorithmConfig

LEAST_REST = 1e-7  # fp32 cannot tell a smaller remainder from 0

MAX_LOG_RATIO = 20.0  # keeps exp() finite


@dataclass
class LossInputs:
    """Each field is [tokens]. An episode's tokens are always together in one `Tokens`."""

    episode: Tensor  # the index of the token's episode
    advantage: Tensor
    weight: Tensor  # its share of the update's loss, from `reduction_weights`
    sampler: Tensor  # log-prob under the sampler
    old: Tensor  # log-prob under the trainer, before the rollout's first update
    reference: Tensor  # log-prob under the reference
    chosen: Tensor  # picked by Clip-Cov or KL-Cov

    def __getitem__(self, index: Tensor) -> "LossInputs":
        return LossInputs(*(getattr(self, field.name)[index] for field in fields(self)))

    def to(self, device: torch.device) -> "LossInputs":
        return LossInputs(*(getattr(self, field.name).to(device) for field in fields(self)))


def episode_sum(values: Tensor, episode: Tensor) -> Tensor:  # [tokens], [tokens] -> [tokens]
    """For each token, the sum of `values` over its episode."""
    return values.new_zeros(int(episode.max()) + 1).index_add(0, episode, values).index_select(0, episode)


def reduction_weights(episode: Tensor, reduction: str, max_tokens: int) -> Tensor:  # [tokens] -> [tokens]
    """Weights that turn a sum over tokens into the chosen mean.

    They are fixed over the whole update, tied groups included, before anything is split or skipped. The loss of any
    micro-batch is then a plain weighted sum, and the sums add up to the same gradient however the batch is cut.
    """
    ones = torch.ones(len(episode), device=episode.device)
    if reduction == "token-mean":
        return ones / len(episode)
    episodes = len(episode.unique())
    if reduction == "constant":
        return ones / (episodes * max_tokens)
    return ones / (episodes * episode_sum(ones, episode))


def expert_counts(routes: Tensor, experts: int) -> Tensor:  # [tokens, layers, k] -> [layers, experts]
    layers = routes.shape[1]
    slots = routes.long() + experts * torch.arange(layers, device=routes.device)[:, None]
    return slots.flatten().bincount(minlength=layers * experts).view(layers, experts)


def balance_loss(
    shares: Tensor,  # [tokens, layers, experts], the routers' probabilities at some of the update's tokens
    counts: Tensor,  # [layers, experts], over all of them
    top_k: int,
) -> Tensor:  # [tokens]
    """Summed over the update: experts × Σ load × mean probability, averaged over layers. Even use gives 1."""
    choices = counts[0].sum()
    load, tokens = counts / choices, choices / top_k
    return counts.shape[1] * (shares * load).sum(-1).mean(-1) / tokens


def full_kl(student: Tensor, teacher: Tensor) -> Tensor:  # log-probs, [rows, vocabulary] each -> [rows]
    """Models of one family pad their vocabularies to different sizes, with tokens that are never written."""
    size = min(student.shape[1], teacher.shape[1])
    return (student[:, :size].exp() * (student[:, :size] - teacher[:, :size])).sum(-1)


def top_k_kl(student: Tensor, teacher: Tensor) -> Tensor:  # log-probs of the same K tokens, [rows, K] each -> [rows]
    """All other tokens count as one more. Without that, a student could lower the sum by leaving the K altogether."""
    return full_kl(with_rest(student), with_rest(teacher))


def with_rest(logprobs: Tensor) -> Tensor:  # [rows, K] -> [rows, K + 1]
    rest = (1 - logprobs.exp().sum(-1, keepdim=True)).clamp(min=LEAST_REST)
    return torch.cat([logprobs, rest.log()], dim=-1)


def objective(
    logprobs: Tensor,  # [tokens], under the current policy
    entropy: Tensor | None,  # [tokens], needed for an entropy bonus
    tokens: LossInputs,
    algorithm: AlgorithmConfig,
) -> Tensor:  # []
    """These tokens' part of the update's loss."""
    if algorithm.is_supervised:
        return -(tokens.weight * logprobs).sum()
    loss = policy_loss(logprobs, tokens, algorithm) * mismatch_weights(tokens, algorithm)
    if algorithm.kl_coef and algorithm.kl_in == "loss":
        loss = loss + algorithm.kl_coef * kl_estimate(logprobs, tokens.old, tokens.reference, algorithm.kl_estimator)
    if entropy is not None:
        loss = loss - algorithm.entropy_coef * entropy
    return (tokens.weight * loss).sum()


def policy_loss(logprobs: Tensor, tokens: LossInputs, algorithm: AlgorithmConfig) -> Tensor:  # [tokens] -> [tokens]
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


def importance_ratio(logprobs: Tensor, tokens: LossInputs, level: str) -> Tensor:  # [tokens] -> [tokens]
    log_ratio = logprobs - tokens.old
    if level == "sequence":
        # The episode's value with the token's own gradient, so that masking or weighing a token acts on that token.
        mean = episode_sum(log_ratio, tokens.episode) / episode_sum(torch.ones_like(log_ratio), tokens.episode)
        log_ratio = mean.detach() + (logprobs - logprobs.detach())
    return safe_exp(log_ratio)


def clipped(
    logprobs: Tensor, tokens: LossInputs, algorithm: AlgorithmConfig
) -> Tensor:  # [tokens] -> [tokens], boolean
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


def mismatch_ratio(tokens: LossInputs, correction: str) -> Tensor:  # -> [tokens]
    """Trainer over sampler probability: of the token, or of its whole episode."""
    gap = tokens.old - tokens.sampler
    return safe_exp(episode_sum(gap, tokens.episode) if correction.startswith("sequence") else gap)


def mismatch_weights(tokens: LossInputs, algorithm: AlgorithmConfig) -> Tensor:  # -> [tokens]
    """Truncated or masked importance sampling, for tokens that came from a slightly different policy."""
    if algorithm.correction == "none":
        return torch.ones_like(tokens.old)
    ratio = mismatch_ratio(tokens, algorithm.correction)
    if algorithm.correction.endswith("truncate"):
        return ratio.clamp(max=algorithm.correction_cap)
    return ratio * ((ratio >= algorithm.correction_floor) & (ratio <= algorithm.correction_cap))


def safe_exp(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


def choose_tokens(
    logprobs: Tensor,  # [tokens], under the current policy
    tokens: LossInputs,
    algorithm: AlgorithmConfig,
    generator: torch.Generator,
) -> Tensor:  # [tokens], boolean
    covariance = (tokens.advantage - tokens.advantage.mean()) * (logprobs - logprobs.mean())
    count = max(1, int(algorithm.cov_fraction * len(covariance)))
    if algorithm.clip == "kl-cov":
        picks = covariance.topk(count).indices
    else:
        in_band = (covariance > algorithm.cov_low) & (covariance < algorithm.cov_high)
        eligible = (in_band & ~clipped(logprobs, tokens, algorithm)).nonzero().flatten()
        picks = eligible[torch.randperm(len(eligible), generator=generator)[:count]]
    return torch.zeros_like(tokens.chosen).index_fill(0, picks, True)
