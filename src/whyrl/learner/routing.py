"""A mixture of experts' part in a step: freeze, jitter, replay and the balance loss, and a watch on the routers."""

from dataclasses import replace

import torch
from torch import Tensor

from whyrl.errors import InputError
from whyrl.learner.batch import Batch
from whyrl.learner.router_watch import Watch
from whyrl.models.policy import Policy
from whyrl.models.steering import Reader, Steering
from whyrl.objectives.balance import balance_loss, expert_counts
from whyrl.recipe.schema import Recipe
from whyrl.rollout.episode import Segment
from whyrl.rollout.seeds import derive_seed

NOISE_DRAWS = 1021  # a step. Tokens and layers take theirs from these, so no noise is kept for each token


class Routing:
    """From here until `finish`, every pass over `batch` is steered. The teacher and the reference have had theirs."""

    def __init__(self, policy: Policy, batch: Batch, recipe: Recipe, step: int) -> None:
        assert policy.routers
        self.policy, self.routers, self.batch, self.settings = policy, policy.routers, batch, recipe.moe
        self.is_sampled = recipe.algorithm.name != "sft"
        self.replays = self.settings.replay and self.is_sampled
        if self.replays and any(each.routes is None for episode in batch.episodes for each in episode.segments):
            raise InputError("`moe.replay` needs the sampler's routes, and this sampler gave none. Turn it off.")
        if self.settings.freeze_router:
            for router in self.routers.modules.values():
                router.requires_grad_(False)  # AdamW passes over a weight with no gradient, decay and all
        self.noise = self.draw_noise(derive_seed(recipe.seed, "jitter", step)) if self.settings.jitter else None
        self.watch = Watch(policy, batch)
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

    def steering(self, segments: list[Segment], reader: Reader | None = None) -> Steering:
        routes = [each.routes for each in segments if each.routes is not None] if self.replays else None
        return Steering(self.routers, routes, self.noise, reader)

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
        counts.copy_(torch.stack(self.policy.from_all(counts.cpu())).sum(0))
        self.batch.steer = lambda segments: self.steering(segments, penalise)

    def finish(self) -> dict[str, float]:
        """The step's routing metrics."""
        self.batch.steer = None
        torch.set_deterministic_debug_mode(self.determinism)
        # The old log-probs hold the jitter, which is no fault of the sampler's.
        mismatch = self.watch.mismatch() if self.settings.jitter and self.is_sampled else {}
        return self.watch.metrics(self.has_updated) | mismatch
