"""A mixture of experts' part in a step: freeze, jitter, replay and the balance loss, and a watch on the routers.

What the routers do when left alone: in the sampler, and in the trainer before and after a step's updates.

A token's route is that of the position which predicts it. Only the policy's own tokens count, once for each episode.
"""

from dataclasses import replace
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor

from whyrl.errors import InputError
from whyrl.recipe.schema import Recipe
from whyrl.trainer.inference.sampler import derive_seed
from whyrl.trainer.learner.batch import Batch
from whyrl.trainer.models.policy import Policy
from whyrl.trainer.models.routers import Reader, RoutingOverride
from whyrl.trainer.objectives.losses import balance_loss, expert_counts
from whyrl.trainer.rollout.episode import Episode, Segment, by_group

# The watch costs two forward passes over at most this much of a rollout, though never less than one episode.
MAX_EPISODES = 16
MAX_TOKENS = 4096  # prompts included

NOISE_DRAWS = 1021  # a step. Tokens and layers take theirs from these, so no noise is kept for each token


class RouterMetrics:
    def __init__(self, policy: Policy, batch: Batch) -> None:
        routers = policy.routers
        assert routers
        self.policy, self.routers = policy, routers
        self.rollout = [episode for episode in batch.rollout if episode.length]
        self.sample = Batch.of(pick(self.rollout), batch.temperature, batch.micro_batch_tokens)
        self.sample.steer = lambda segments: RoutingOverride(routers, reader=read)
        self.before = self.look()

    def look(self) -> dict[str, Tensor]:
        return self.sample.measure(self.policy, range(len(self.sample.episodes)))

    def mismatch(self) -> dict[str, float]:
        gap = (self.before["logprobs"] - self.sample.tokens.sampler).abs()
        return {"mismatch": gap.mean().item(), "mismatch_max": gap.max().item()} if len(gap) else {}

    def metrics(self, has_updated: bool) -> dict[str, float]:
        return router_metrics(self.sums(has_updated), list(self.routers.modules)) if self.rollout else {}

    def sums(self, has_updated: bool) -> dict[str, Tensor]:
        """Each is [layers, ...], and those of several ranks would simply be added."""
        before, experts = self.before["routes"], self.routers.experts
        flips, overlap = agreement(before, self.look()["routes"] if has_updated else before)
        sums = {
            "tokens": torch.full_like(flips, len(before)),
            "entropy": self.before["entropy"].double().sum(0),
            "flips": flips,
            "overlap": overlap,
        }
        if any(segment.routes is None for episode in self.rollout for segment in episode.segments):
            return sums | {"counts": expert_counts(before, experts)}
        sampled = torch.cat([sampled_routes(episode) for episode in self.sample.episodes])
        sums["sampler_flips"], sums["sampler_overlap"] = agreement(before, sampled)
        # The sampler's routes cost nothing, and the more tokens there are, the fewer experts look dead by chance.
        counts = [expert_counts(sampled_routes(episode), experts) for episode in self.rollout]
        return sums | {"counts": torch.stack(counts).sum(0)}


def pick(episodes: list[Episode]) -> list[Episode]:
    """One episode from each group in turn, whatever its reward, until the budget is spent."""
    dealt = [episode for turn in zip_longest(*by_group(episodes)) for episode in turn if episode][:MAX_EPISODES]
    sizes = np.cumsum([sum(len(segment.ids) for segment in episode.segments) for episode in dealt])
    return dealt[: max(1, int((sizes <= MAX_TOKENS).sum()))]


def read(shares: Tensor, routes: Tensor) -> dict[str, Tensor]:
    return {"entropy": -torch.xlogy(shares, shares).sum(-1), "routes": routes.short()}


def sampled_routes(episode: Episode) -> Tensor:  # -> [the policy's tokens, layers, k]
    routes = [segment.routes[segment.mask[1:]] for segment in episode.segments if segment.routes is not None]
    return torch.from_numpy(np.concatenate(routes))


def agreement(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:  # twice [tokens, layers, k] -> twice [layers]
    """Summed over tokens: whether the top expert differs, and the share of the k experts that both have."""
    shared = (a[..., None] == b[..., None, :]).any(-1)
    return (a[..., 0] != b[..., 0]).sum(0).double(), shared.sum((0, 2)).double() / a.shape[2]


def router_metrics(sums: dict[str, Tensor], layers: list[int]) -> dict[str, float]:
    counts = sums["counts"].double()
    by_layer = {name: total / sums["tokens"] for name, total in sums.items() if name not in ("tokens", "counts")}
    by_layer |= {"load": counts.amax(1) / counts.mean(1), "dead": (counts == 0).double().mean(1)}
    return {f"router/{name}": values.mean().item() for name, values in by_layer.items()} | {
        f"layer/{layer}/router/{name}": round(value, 6)  # there can be hundreds to a line
        for name, values in by_layer.items()
        for layer, value in zip(layers, values.tolist(), strict=True)
    }


class Routing:
    """From here until `finish`, every pass over `batch` is steered. The teacher and the reference have had theirs."""

    def __init__(self, policy: Policy, batch: Batch, recipe: Recipe, step: int) -> None:
        assert policy.routers
        self.policy, self.routers, self.batch, self.settings = policy, policy.routers, batch, recipe.moe
        self.is_sampled = not recipe.algorithm.is_supervised
        self.replays = self.settings.replay and self.is_sampled
        if self.replays and any(each.routes is None for episode in batch.episodes for each in episode.segments):
            raise InputError("`moe.replay` needs the sampler's routes, and this sampler gave none. Turn it off.")
        if self.settings.freeze_router:
            for router in self.routers.modules.values():
                router.requires_grad_(False)  # AdamW passes over a weight with no gradient, decay and all
        self.noise = self.draw_noise(derive_seed(recipe.seed, "jitter", step)) if self.settings.jitter else None
        self.watch = RouterMetrics(policy, batch)
        self.has_updated = False
        batch.steer = self.steering
        # On several CPU threads the experts' backward pass adds in a varying order, and a resumed run would differ.
        self.determinism = torch.get_deterministic_debug_mode()
        if policy.device.type == "cpu" and not self.determinism:
            torch.set_deterministic_debug_mode("warn")

    def draw_noise(self, seed: int) -> Tensor:  # -> [draws, width]
        """One draw serves all of a step's passes. Fresh noise in each would show up in the importance ratio."""
        width, jitter = self.policy.model.config.get_text_config().hidden_size, self.settings.jitter
        noise = torch.empty(NOISE_DRAWS, width)
        return noise.uniform_(1 - jitter, 1 + jitter, generator=torch.Generator().manual_seed(seed)).to(
            self.policy.device
        )

    def steering(self, segments: list[Segment], reader: Reader | None = None) -> RoutingOverride:
        routes = [each.routes for each in segments if each.routes is not None] if self.replays else None
        return RoutingOverride(self.routers, routes, self.noise, reader)

    def before_update(self, share: list[int]) -> None:
        """The balance loss multiplies two means over the update. With the loads known first, it is a plain sum."""
        self.has_updated = True
        if not self.settings.balance_coef:
            return
        counts = torch.zeros(len(self.routers.modules), self.routers.experts, device=self.policy.device).long()

        def count(shares: Tensor, routes: Tensor) -> dict[str, Tensor]:
            counts.add_(expert_counts(routes, self.routers.experts))
            return {}

        def penalise(shares: Tensor, routes: Tensor) -> dict[str, Tensor]:
            return {"balance": self.settings.balance_coef * balance_loss(shares, counts, self.routers.top_k)}

        replace(self.batch, steer=lambda segments: self.steering(segments, count)).measure(self.policy, share)
        counts.copy_(torch.stack(self.policy.all_gather_object(counts.cpu())).sum(0))
        self.batch.steer = lambda segments: self.steering(segments, penalise)

    def finish(self) -> dict[str, float]:
        """The step's routing metrics."""
        self.batch.steer = None
        torch.set_deterministic_debug_mode(self.determinism)
        # The old log-probs hold the jitter, which is no fault of the sampler's.
        mismatch = self.watch.mismatch() if self.settings.jitter and self.is_sampled else {}
        return self.watch.metrics(self.has_updated) | mismatch
