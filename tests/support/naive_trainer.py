"""The objective written the slow way, to hold the learner against.

It pads, runs transformers' own forward pass on whole updates, skips nothing, and shares no code with whyrl's.
"""

from math import exp
from statistics import mean, stdev

import torch
from torch.func import functional_call
from torch.nn.utils.rnn import pad_sequence
from transformers import TopKLogitsWarper, TopPLogitsWarper


class NaiveTrainer:
    """Tensors are [episodes, longest episode]. Weights are dicts, by parameter name."""

    def __init__(self, model, recipe, episodes, old_weights, reference_weights):
        self.model, self.recipe, self.algorithm = model, recipe, recipe.algorithm
        self.sft = recipe.algorithm.name == "sft"
        self.episodes = [episode for episode in episodes if episode.kept]
        self.mask = pad([torch.ones(episode.length) for episode in self.episodes])
        self.sampler = pad([torch.tensor([p for s in e.segments for p in s.logprobs]) for e in self.episodes])
        self.sizes = None  # how many tokens top-p and top-k keep at each position, under the old weights
        with torch.no_grad():
            self.old, _, self.old_whole = self.forward(old_weights)
            self.reference = self.forward(reference_weights)[2]
        self.advantage = torch.tensor([self.advantage_of(row) for row in range(len(self.episodes))])[:, None]

    def forward(self, weights):
        """Return the log-probs as sampled, and the entropies and log-probs of the whole distribution."""
        segments = [segment for episode in self.episodes for segment in episode.segments]
        ids, own = pad([torch.tensor(s.ids) for s in segments]), pad([torch.tensor(s.mask) for s in segments])
        attended = pad([torch.ones(len(segment.ids)) for segment in segments])
        logits = functional_call(self.model, weights, (ids,), {"attention_mask": attended}).logits[:, :-1]
        policy = torch.distributions.Categorical(logits=logits / (1 if self.sft else self.recipe.rollout.temperature))
        lengths = [episode.length for episode in self.episodes]
        outputs = self.truncated(policy.logits, ids[:, 1:]), policy.entropy(), policy.log_prob(ids[:, 1:])
        return [pad(values[own[:, 1:]].split(lengths)) for values in outputs]

    def truncated(self, logits, ids):
        """Return log-probs among the sampled token and its likeliest rivals, as many in all as transformers keeps."""
        if self.recipe.rollout.top_p == 1 and not self.recipe.rollout.top_k:
            return logits.gather(2, ids[..., None])[..., 0]
        if self.sizes is None:
            kept = TopKLogitsWarper(self.recipe.rollout.top_k or logits.shape[-1])(None, logits.flatten(0, 1))
            kept = TopPLogitsWarper(self.recipe.rollout.top_p)(None, kept) if self.recipe.rollout.top_p < 1 else kept
            self.sizes = kept.isfinite().sum(-1).view(*ids.shape, 1)
        ranks = logits.scatter(2, ids[..., None], torch.inf).argsort(-1, descending=True).argsort(-1)
        return torch.distributions.Categorical(logits=logits.masked_fill(ranks >= self.sizes, -torch.inf)).log_prob(ids)

    def reward_of(self, row):
        kl = self.kl(self.old_whole, self.algorithm.kl_estimator)[row].sum().item()
        return self.episodes[row].reward - (self.algorithm.kl_coef * kl if self.algorithm.kl_in == "reward" else 0)

    def component_of(self, episode, name):
        value, correct = episode.rewards.get(name), episode.rewards["correct"]
        is_gated = value is not None and name != "correct" and self.recipe.reward.combine == "gate"
        return value * max(0, correct) / (1 + exp(-correct)) if is_gated else value

    def decoupled_sum(self, episode):
        """Return GDPO's weighted sum of the components, each normalised in the episode's group."""
        group, total = [e for e in self.episodes if e.group == episode.group and e.reward is not None], 0.0
        for name in episode.rewards:
            values = [value for other in group if (value := self.component_of(other, name)) is not None]
            if (own := self.component_of(episode, name)) is not None and len(values) > 1:
                total += self.recipe.reward.weights.get(name, 1) * (own - mean(values)) / (stdev(values) + 1e-6)
        return total

    def advantage_of(self, row):
        if self.recipe.reward.normalize and self.episodes[row].reward is not None:
            sums = [self.decoupled_sum(e) for e in self.episodes if e.reward is not None]
            return (self.decoupled_sum(self.episodes[row]) - mean(sums)) / (stdev(sums) + 1e-6)
        group = self.episodes[row].group
        rows = [other for other, e in enumerate(self.episodes) if e.group == group and e.reward is not None]
        if row not in rows or len(rows) == 1:
            return 0.0
        rewards = [self.reward_of(other) for other in rows]
        if self.algorithm.baseline == "leave-one-out":
            return self.reward_of(row) - mean(self.reward_of(other) for other in rows if other != row)
        scale = stdev(rewards) + 1e-6 if self.algorithm.baseline == "group-std" else 1
        return (self.reward_of(row) - mean(rewards)) / scale

    def kl(self, logprobs, estimator):
        d = logprobs - self.reference
        k3 = (-d).exp() - 1 + d
        return {"k1": d, "k2": d**2 / 2, "k3": k3, "k3-corrected": (logprobs - self.old_whole).exp() * k3}[estimator]

    def updates(self):
        """Return each minibatch's mask. Groups are assigned round robin."""
        trained = [
            episode
            for episode in self.episodes
            if episode.length
            and (self.sft or episode.reward is not None)
            and not (self.algorithm.mask_truncated and episode.stop == "length")
        ]
        groups, count = list(dict.fromkeys(episode.group for episode in trained)), self.algorithm.updates
        turns = torch.tensor([groups.index(e.group) % count if e in trained else -1 for e in self.episodes])
        return [self.mask * (turns == turn)[:, None] for turn in range(count)] * self.algorithm.epochs

    def correction(self):
        """Return the raw importance ratios, and the weights made of them."""
        level, _, kind = self.algorithm.correction.partition("-")
        if level == "none":
            return self.mask, self.mask
        gap, cap, floor = self.old - self.sampler, self.algorithm.correction_cap, self.algorithm.correction_floor
        raw = gap.exp() if level == "token" else gap.exp().prod(1, keepdim=True).expand_as(gap)
        return raw, raw.clamp(max=cap) if kind == "truncate" else torch.where((raw < floor) | (raw > cap), 0, raw)

    def policy_term(self, logprobs, mask):
        """Return each token's loss, and the metrics about them."""
        algorithm, advantage, valid = self.algorithm, self.advantage.expand_as(mask), mask.bool()
        ratio = (logprobs - self.old).exp()
        if algorithm.ratio == "sequence":
            ratio = (ratio.prod(1) ** (1 / self.mask.sum(1).clamp(min=1)))[:, None].expand_as(mask)
        bounded = ratio.clamp(1 - algorithm.clip_low, 1 + algorithm.clip_high)
        loss, cut = -advantage * ratio, torch.zeros_like(valid)
        covariance = (advantage - advantage[valid].mean()) * (logprobs - logprobs[valid].mean())
        count, logged = max(1, int(algorithm.cov_fraction * valid.sum().item())), {}

        if algorithm.clip == "cispo":
            loss, cut = -bounded.detach() * advantage * logprobs, (ratio != bounded) & (advantage != 0)
        if algorithm.clip in ("ppo", "clip-cov"):
            loss, cut = torch.maximum(loss, -advantage * bounded), -advantage * bounded > loss
        if algorithm.clip == "clip-cov":
            eligible = valid & ~cut & (algorithm.cov_low < covariance) & (covariance < algorithm.cov_high)
            assert eligible.sum() <= count, "this trainer cannot repeat a random draw"
            loss, logged["cov_tokens"] = loss * ~eligible, eligible.sum()
        if algorithm.clip == "kl-cov":
            top = covariance >= covariance[valid].sort().values[-count]
            loss, logged["cov_tokens"] = loss + algorithm.cov_coef * (logprobs - self.old).abs() * top, count
        if algorithm.updates * algorithm.epochs > 1:
            logged["clip_fraction"] = cut[valid].float().mean()
        return loss, logged

    def gradient(self, weights, mask):
        """Return the gradient of one minibatch's loss at these weights, and its metrics."""
        algorithm = self.algorithm
        weights = {name: weight.clone().requires_grad_() for name, weight in weights.items()}
        logprobs, entropy, whole = self.forward(weights)
        losses, logged = -logprobs, {}
        if not self.sft:
            losses, logged = self.policy_term(logprobs, mask)
            losses = losses * self.correction()[1] - algorithm.entropy_coef * entropy
            if algorithm.kl_in == "loss":
                losses = losses + algorithm.kl_coef * self.kl(whole, algorithm.kl_estimator)

        rows = mask.any(1)
        sums, lengths = (losses * mask).sum(1)[rows], mask.sum(1)[rows]
        loss = {
            "token-mean": sums.sum() / lengths.sum(),
            "sequence-mean": (sums / lengths).mean(),
            "constant": sums.mean() / self.recipe.rollout.max_tokens,
        }[algorithm.reduction]
        gradient = torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(weights.values()))])
        logged |= {"loss": loss.item(), "grad_norm": gradient.norm()}
        return gradient, {name: float(value) for name, value in logged.items()}


def pad(rows):
    return pad_sequence(rows, batch_first=True)
