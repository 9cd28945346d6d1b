"""The fidelity gate for a faster sampler: does it sample from the policy that is being trained?"""

from dataclasses import dataclass

import torch

from whyrl.errors import PreflightFailed
from whyrl.formatting import number
from whyrl.stats.intervals import Estimate
from whyrl.trainer.generate import generate_episodes
from whyrl.trainer.inference.sampler import Sampler
from whyrl.trainer.learner.routing import RouterMetrics
from whyrl.trainer.models.policy import Policy
from whyrl.trainer.preflight.consistency import as_batch, by_episode
from whyrl.trainer.prompt_stream import next_problems
from whyrl.trainer.setup import RunSetup

PROMPTS = 100
CLIP = 0.2  # PPO's usual clip range


@dataclass(frozen=True)
class Fidelity:
    """How well sampler and trainer agree on the sampled tokens. KLs are in nats per token. Fields are JSON keys."""

    kl: Estimate  # from the trainer to the sampler
    reverse_kl: Estimate  # it sees what the other misses: tokens that only the sampler likes
    outside_clip: float  # the fraction of tokens whose ratio starts outside 0.8 to 1.2
    worst_gap: float  # nats
    router_flips: float | None  # the fraction of tokens whose top expert differs. None: not an MoE, or not reported
    tokens: int
    max_kl: float

    @property
    def passed(self) -> bool:
        return self.kl.mean < self.max_kl and self.reverse_kl.mean < self.max_kl

    def describe(self) -> str:
        flips = "" if self.router_flips is None else f"; {self.router_flips:.1%} of tokens change their top expert"
        return (
            f"KL {number(self.kl.mean)} ({number(self.kl.low)} to {number(self.kl.high)}) and "
            f"{number(self.reverse_kl.mean)} in reverse, against a bound of {self.max_kl:g}; "
            f"{self.outside_clip:.1%} of {self.tokens:,} ratios are outside the clip; "
            f"the worst gap is {number(self.worst_gap)} nats{flips}"
        )


def measure_fidelity(setup: RunSetup, policy: Policy, sampler: Sampler) -> Fidelity:
    """Measure on freshly sampled tokens, since a lossy KV cache or a draft model acts only while decoding."""
    recipe = setup.recipe
    problems = next_problems(setup, 0, PROMPTS)
    generated = generate_episodes(setup, sampler, problems, 1, recipe.rollout.temperature, "fidelity")
    if not (episodes := [episode for episode in generated if episode.length]):
        raise PreflightFailed(f"No episode could start. {generated[0].error}")
    batch = as_batch(setup, episodes)
    gap = batch.sampler_gap(policy, torch.float64)
    kl, reverse_kl = (by_episode(batch, values) for values in gap.kl_per_token())
    routing = RouterMetrics(policy, batch).metrics(has_updated=False) if policy.routers else {}
    flips, tokens = routing.get("router/sampler_flips"), len(gap.log_ratio)
    return Fidelity(kl, reverse_kl, gap.fraction_outside(CLIP), gap.max, flips, tokens, recipe.sampler.max_kl)
