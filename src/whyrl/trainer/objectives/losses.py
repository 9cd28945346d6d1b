"""The loss of every algorithm, as pure functions of per-token tensors. `logprobs` are the current policy's.

Under top-p or top-k, a log-prob is that of the truncated distribution, which is the one that was sampled. Adding the
log of the kept tokens' mass gives the model's own, and only that is compared with the reference's.
"""

from dataclasses import dataclass, fields

import torch
from torch import Tensor

from whyrl.recipe.sections import AlgorithmConfig

MIN_REMAINDER = 1e-7  # fp32 cannot tell a smaller remainder from 0
MAX_LOG_RATIO = 20.0  # keeps exp() finite


@dataclass
class LossInputs:
    """The trained tokens in one flat row, with no padding. Each field is [tokens], and no episode is ever split."""

    episode: Tensor  # the index of the token's episode
    advantage: Tensor
    loss_weight: Tensor  # the token's weight in its minibatch's loss, from `reduction_weights`
    rollout_logprobs: Tensor  # under the sampler that generated the token
    old_logprobs: Tensor  # under the trainer, before the rollout's first optimizer step
    ref_logprobs: Tensor  # under the reference model
    cov_selected: Tensor  # whether Clip-Cov or KL-Cov selected the token
    old_log_mass: Tensor  # of the tokens that top-p and top-k kept, under the trainer as in `old_logprobs`

    @property
    def old_untruncated(self) -> Tensor:
        return self.old_logprobs + self.old_log_mass

    def __getitem__(self, index: Tensor) -> "LossInputs":
        return LossInputs(*(getattr(self, field.name)[index] for field in fields(self)))

    def to(self, device: torch.device) -> "LossInputs":
        return LossInputs(*(getattr(self, field.name).to(device) for field in fields(self)))


def compute_loss(
    logprobs: Tensor,
    entropy: Tensor | None,
    tokens: LossInputs,
    algorithm: AlgorithmConfig,
    log_mass: Tensor | float = 0.0,
) -> Tensor:
    """Return these tokens' part of the minibatch's loss. `entropy` is needed only for an entropy bonus."""
    if algorithm.is_supervised:
        return -(tokens.loss_weight * logprobs).sum()
    loss = policy_loss(logprobs, tokens, algorithm) * mismatch_weights(tokens, algorithm)
    if algorithm.kl_coef and algorithm.kl_in == "loss":
        kl = kl_estimate(logprobs + log_mass, tokens.old_untruncated, tokens.ref_logprobs, algorithm.kl_estimator)
        loss = loss + algorithm.kl_coef * kl
    if entropy is not None:
        loss = loss - algorithm.entropy_coef * entropy
    return (tokens.loss_weight * loss).sum()


def policy_loss(logprobs: Tensor, tokens: LossInputs, algorithm: AlgorithmConfig) -> Tensor:  # [tokens] -> [tokens]
    """Return the clipped policy-gradient loss of each token."""
    ratio, advantage = importance_ratio(logprobs, tokens, algorithm.ratio), tokens.advantage
    bounded = ratio.clamp(1 - algorithm.clip_low, 1 + algorithm.clip_high)
    match algorithm.clip:
        case "none":
            return -advantage * ratio
        case "cispo":  # bounds the weight, and so keeps every token's gradient
            return -advantage * bounded.detach() * logprobs
        case "kl-cov":
            penalty = algorithm.cov_coef * (logprobs - tokens.old_logprobs).abs()
            return -advantage * ratio + penalty * tokens.cov_selected
        case "ppo" | "clip-cov":  # the latter is PPO without the selected tokens
            return torch.maximum(-advantage * ratio, -advantage * bounded) * ~tokens.cov_selected


def importance_ratio(logprobs: Tensor, tokens: LossInputs, level: str) -> Tensor:  # [tokens] -> [tokens]
    """Return the current probability over the old one, per token or as the episode's geometric mean (GSPO)."""
    log_ratio = logprobs - tokens.old_logprobs
    if level == "sequence":
        # This has the episode's value and the token's gradient, so a token's mask or weight acts on that token.
        mean = episode_sum(log_ratio, tokens.episode) / episode_sum(torch.ones_like(log_ratio), tokens.episode)
        log_ratio = mean.detach() + (logprobs - logprobs.detach())
    return safe_exp(log_ratio)


def is_clipped(logprobs: Tensor, tokens: LossInputs, algorithm: AlgorithmConfig) -> Tensor:  # -> [tokens], boolean
    """Return which tokens have their gradient removed by the clip, or limited by it under CISPO."""
    ratio = importance_ratio(logprobs, tokens, algorithm.ratio)
    low, high = ratio < 1 - algorithm.clip_low, ratio > 1 + algorithm.clip_high
    match algorithm.clip:
        case "none" | "kl-cov":
            return torch.zeros_like(low)
        case "cispo":
            return (low | high) & (tokens.advantage != 0)
        case "ppo" | "clip-cov":
            return low & (tokens.advantage < 0) | high & (tokens.advantage > 0)


def kl_estimate(logprobs: Tensor, old_logprobs: Tensor, ref_logprobs: Tensor, estimator: str) -> Tensor:
    """Estimate KL(policy ‖ reference) at each sampled token.

    As a loss, plain k3 has the gradient of the KL in the other direction. Times the importance ratio, it has the right
    one.
    """
    log_ratio = logprobs - ref_logprobs
    if estimator == "k1":
        return log_ratio
    if estimator == "k2":
        return log_ratio.square() / 2
    k3 = safe_exp(-log_ratio) - 1 + log_ratio
    return k3 if estimator == "k3" else safe_exp(logprobs - old_logprobs) * k3


def mismatch_weights(tokens: LossInputs, algorithm: AlgorithmConfig) -> Tensor:  # -> [tokens]
    """Return truncated or masked importance weights, for tokens that a slightly different policy sampled."""
    if algorithm.correction == "none":
        return torch.ones_like(tokens.old_logprobs)
    ratio = mismatch_ratio(tokens, algorithm.correction)
    if algorithm.correction.endswith("truncate"):
        return ratio.clamp(max=algorithm.correction_cap)
    return ratio * ((ratio >= algorithm.correction_floor) & (ratio <= algorithm.correction_cap))


def mismatch_ratio(tokens: LossInputs, correction: str) -> Tensor:  # -> [tokens]
    """Return the trainer's probability over the sampler's, for each token or for its whole episode."""
    log_ratio = tokens.old_logprobs - tokens.rollout_logprobs
    return safe_exp(episode_sum(log_ratio, tokens.episode) if correction.startswith("sequence") else log_ratio)


def select_covariance_tokens(
    logprobs: Tensor, tokens: LossInputs, algorithm: AlgorithmConfig, generator: torch.Generator
) -> Tensor:  # [tokens], boolean
    """Select the few tokens that drive entropy down, for Clip-Cov and KL-Cov.

    Entropy falls with the covariance of advantage and log-prob. `tokens` is a whole minibatch, so that the selection
    does not depend on micro-batches.
    """
    covariance = (tokens.advantage - tokens.advantage.mean()) * (logprobs - logprobs.mean())
    count = max(1, int(algorithm.cov_fraction * len(covariance)))
    if algorithm.clip == "kl-cov":
        selected = covariance.topk(count).indices
    else:
        in_band = (covariance > algorithm.cov_low) & (covariance < algorithm.cov_high)
        eligible = (in_band & ~is_clipped(logprobs, tokens, algorithm)).nonzero().flatten()
        selected = eligible[torch.randperm(len(eligible), generator=generator)[:count]]
    return torch.zeros_like(tokens.cov_selected).index_fill(0, selected, True)


def reduction_weights(episode: Tensor, reduction: str, max_tokens: int) -> Tensor:  # [tokens] -> [tokens]
    """Return the weights that turn a sum over a minibatch's tokens into the chosen mean.

    They are fixed before anything is split or skipped, zero-variance groups included. A micro-batch's loss is then a
    plain weighted sum, and the sums add up to the same gradient however the minibatch is split.
    """
    ones = torch.ones(len(episode), device=episode.device)
    if reduction == "token-mean":
        return ones / len(episode)
    episodes = len(episode.unique())
    if reduction == "constant":
        return ones / (episodes * max_tokens)
    return ones / (episodes * episode_sum(ones, episode))


def full_kl(student: Tensor, teacher: Tensor) -> Tensor:  # log-probs, [rows, vocabulary] each -> [rows]
    """Return KL(student ‖ teacher), ignoring the unused tokens with which models pad their vocabularies."""
    size = min(student.shape[1], teacher.shape[1])
    return (student[:, :size].exp() * (student[:, :size] - teacher[:, :size])).sum(-1)


def top_k_kl(student: Tensor, teacher: Tensor) -> Tensor:  # log-probs of the same K tokens, [rows, K] each -> [rows]
    """Return that KL with all other tokens as one outcome, or the student could lower it by leaving the top K."""
    return full_kl(append_remainder(student), append_remainder(teacher))


def append_remainder(logprobs: Tensor) -> Tensor:  # [rows, K] -> [rows, K + 1]
    remainder = (1 - logprobs.exp().sum(-1, keepdim=True)).clamp(min=MIN_REMAINDER)
    return torch.cat([logprobs, remainder.log()], dim=-1)


def expert_counts(routes: Tensor, experts: int) -> Tensor:  # [tokens, layers, k] -> [layers, experts]
    layers = routes.shape[1]
    slots = routes.long() + experts * torch.arange(layers, device=routes.device)[:, None]
    return slots.flatten().bincount(minlength=layers * experts).view(layers, experts)


def balance_loss(probs: Tensor, counts: Tensor, top_k: int) -> Tensor:  # -> [tokens]
    """Return the Switch Transformer's loss: experts × Σ load × mean probability. Under even use it sums to 1.

    `probs` are [tokens, layers, experts] for a micro-batch, and `counts` are [layers, experts] over its minibatch.
    """
    choices = counts[0].sum()
    load, tokens = counts / choices, choices / top_k
    return counts.shape[1] * (probs * load).sum(-1).mean(-1) / tokens


def episode_sum(values: Tensor, episode: Tensor) -> Tensor:  # [tokens], [tokens] -> [tokens]
    """Return, for each token, the sum of `values` over its episode."""
    return values.new_zeros(int(episode.max()) + 1).index_add(0, episode, values).index_select(0, episode)


def safe_exp(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
