"""Mixture-of-experts training: router freezing, jitter, routing replay, the balance loss, and router metrics.

A token's route is that of the position which predicts it. Only the policy's tokens count, once for each episode.
"""

from functools import partial
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor

from whyrl.errors import InputError
from whyrl.recipe.schema import Recipe
from whyrl.trainer.inference.sampler import derive_seed
from whyrl.trainer.learner.batch import Batch
from whyrl.trainer.models.policy import Policy
from whyrl.trainer.models.routers import RouterStatistic, RoutingOverride
from whyrl.trainer.objectives.losses import balance_loss, expert_counts
from whyrl.trainer.objectives.mismatch import LogprobGap
from whyrl.trainer.rollout.episode import Episode, Segment, by_group

# The metrics cost two forward passes over at most this much of a rollout, though never less than one episode.
MAX_EPISODES = 16
MAX_TOKENS = 4096  # prompts included
NOISE_DRAWS = 1021  # per step. Tokens and layers index into these, so no noise is stored per token


class StepRouting:
    """Applies `[moe]` to every pass over `batch` until `finish`. The teacher and the reference have already run."""

    def __init__(self, policy: Policy, batch: Batch, recipe: Recipe, step: int) -> None:
        assert policy.routers
        self.policy, self.routers, self.batch, self.settings = policy, policy.routers, batch, recipe.moe
        self.is_sampled = not recipe.algorithm.is_supervised
        self.replays = self.settings.replay and self.is_sampled
        if self.replays and any(each.routes is None for episode in batch.episodes for each in episode.segments):
            raise InputError("`moe.replay` needs the sampler's routes, and this sampler gave none. Turn it off.")
        if self.settings.freeze_router:
            for router in self.routers.modules.values():
                router.requires_grad_(False)  # AdamW skips a weight with no gradient, weight decay included
        self.noise = self.sample_noise(derive_seed(recipe.seed, "jitter", step)) if self.settings.jitter else None
        self.router_metrics = RouterMetrics(policy, batch)
        self.has_updated = False
        batch.routing_override = self.make_override
        # On several CPU threads the experts' backward pass adds in a varying order, and a resumed run would differ.
        self.determinism = torch.get_deterministic_debug_mode()
        if policy.device.type == "cpu" and not self.determinism:
            torch.set_deterministic_debug_mode("warn")

    def sample_noise(self, seed: int) -> Tensor:  # -> [draws, width]
        """Draw one jitter for all of a step's passes. Fresh noise in each would show in the importance ratio."""
        width, jitter = self.policy.model.config.get_text_config().hidden_size, self.settings.jitter
        noise, generator = torch.empty(NOISE_DRAWS, width), torch.Generator().manual_seed(seed)
        return noise.uniform_(1 - jitter, 1 + jitter, generator=generator).to(self.policy.device)

    def make_override(self, segments: list[Segment], statistic: RouterStatistic | None = None) -> RoutingOverride:
        routes = [each.routes for each in segments if each.routes is not None] if self.replays else None
        return RoutingOverride(self.routers, routes, self.noise, statistic)

    def before_minibatch(self, minibatch: list[int]) -> None:
        """Count the expert loads first, which turns the balance loss into a plain sum over micro-batches."""
        self.has_updated = True
        if not self.settings.balance_coef:
            return
        counts = torch.zeros(len(self.routers.modules), self.routers.experts, device=self.policy.device).long()

        def count(probs: Tensor, routes: Tensor) -> dict[str, Tensor]:
            counts.add_(expert_counts(routes, self.routers.experts))
            return {}

        def balance_penalty(probs: Tensor, routes: Tensor) -> dict[str, Tensor]:
            return {"balance": self.settings.balance_coef * balance_loss(probs, counts, self.routers.top_k)}

        self.batch.routing_override = partial(self.make_override, statistic=count)
        self.batch.measure(self.policy, minibatch)
        counts.copy_(torch.stack(self.policy.all_gather_object(counts.cpu())).sum(0))
        self.batch.routing_override = partial(self.make_override, statistic=balance_penalty)

    def finish(self) -> dict[str, float]:
        """Remove the override, and return the step's router metrics."""
        self.batch.routing_override = None
        torch.set_deterministic_debug_mode(self.determinism)
        metrics = self.router_metrics.metrics(self.has_updated)
        if self.settings.jitter and self.is_sampled:  # the old log-probs include the jitter, and the sampler's do not
            sample, before = self.router_metrics.sample, self.router_metrics.before
            metrics |= LogprobGap(before["logprobs"], sample.tokens.rollout_logprobs).metrics()
        return metrics


class RouterMetrics:
    """Measures routing with no override: in the sampler, and in the trainer before and after a step's updates."""

    def __init__(self, policy: Policy, batch: Batch) -> None:
        assert policy.routers
        self.policy, self.routers = policy, policy.routers
        self.episodes = [episode for episode in batch.all_episodes if episode.length]
        self.sample = Batch.of(select_episodes(self.episodes), batch.temperature, batch.micro_batch_tokens)
        self.sample.routing_override = lambda segments: RoutingOverride(self.routers, statistic=entropy_and_routes)
        self.before = self.sample.measure(self.policy)

    def metrics(self, has_updated: bool) -> dict[str, float]:
        return format_metrics(self.sums(has_updated), list(self.routers.modules)) if self.episodes else {}

    def sums(self, has_updated: bool) -> dict[str, Tensor]:
        """Return sums over tokens, each [layers, ...]."""
        before, experts = self.before["routes"], self.routers.experts
        flips, overlap = route_agreement(before, self.sample.measure(self.policy)["routes"] if has_updated else before)
        sums = {
            "tokens": torch.full_like(flips, len(before)),
            "entropy": self.before["entropy"].double().sum(0),
            "flips": flips,
            "overlap": overlap,
        }
        if any(segment.routes is None for episode in self.episodes for segment in episode.segments):
            return sums | {"counts": expert_counts(before, experts)}
        sampled = torch.cat([sampled_routes(episode) for episode in self.sample.episodes])
        sums["sampler_flips"], sums["sampler_overlap"] = route_agreement(before, sampled)
        # The sampler's routes cost nothing, and the more tokens there are, the fewer experts look dead by chance.
        counts = [expert_counts(sampled_routes(episode), experts) for episode in self.episodes]
        return sums | {"counts": torch.stack(counts).sum(0)}


def select_episodes(episodes: list[Episode]) -> list[Episode]:
    """Take one episode from each group in turn, whatever its reward, until the budget is spent."""
    interleaved = [episode for turn in zip_longest(*by_group(episodes)) for episode in turn if episode][:MAX_EPISODES]
    sizes = np.cumsum([sum(len(segment.ids) for segment in episode.segments) for episode in interleaved])
    return interleaved[: max(1, int((sizes <= MAX_TOKENS).sum()))]


def entropy_and_routes(probs: Tensor, routes: Tensor) -> dict[str, Tensor]:
    return {"entropy": -torch.xlogy(probs, probs).sum(-1), "routes": routes.short()}


def sampled_routes(episode: Episode) -> Tensor:  # -> [the policy's tokens, layers, k]
    routes = [segment.routes[segment.mask[1:]] for segment in episode.segments if segment.routes is not None]
    return torch.from_numpy(np.concatenate(routes))


def route_agreement(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:  # twice [tokens, layers, k] -> twice [layers]
    """Sum over tokens whether the top expert differs, and the fraction of the k experts that both have."""
    shared = (a[..., None] == b[..., None, :]).any(-1)
    return (a[..., 0] != b[..., 0]).sum(0).double(), shared.sum((0, 2)).double() / a.shape[2]


def format_metrics(sums: dict[str, Tensor], layers: list[int]) -> dict[str, float]:
    counts = sums["counts"].double()
    by_layer = {name: total / sums["tokens"] for name, total in sums.items() if name not in ("tokens", "counts")}
    by_layer |= {"load": counts.amax(1) / counts.mean(1), "dead": (counts == 0).double().mean(1)}
    return {f"router/{name}": values.mean().item() for name, values in by_layer.items()} | {
        f"layer/{layer}/router/{name}": round(value, 6)  # there can be hundreds in a row of the log
        for name, values in by_layer.items()
        for layer, value in zip(layers, values.tolist(), strict=True)
    }
