"""The first gate for a faster sampler: does it draw from the policy that is being trained?"""

from dataclasses import dataclass

from torch import Tensor

from whyrl.errors import PreflightFailed
from whyrl.formatting import number
from whyrl.stats.intervals import Estimate
from whyrl.trainer.generate import generate_episodes, next_prompts
from whyrl.trainer.inference.sampler import Sampler
from whyrl.trainer.learner.batch import Batch
from whyrl.trainer.learner.routing import RouterMetrics
from whyrl.trainer.models.policy import Policy
from whyrl.trainer.objectives.losses import safe_exp
from whyrl.trainer.preflight.consistency import as_batch, by_episode
from whyrl.trainer.setup import RunSetup

PROMPTS = 100


@dataclass(frozen=True)
class Fidelity:
    """Both score the tokens that the sampler wrote. KLs are in nats a token."""

    kl: Estimate  # from the trainer to the sampler
    reverse_kl: Estimate  # it sees what the other misses: tokens that only the sampler likes
    outside_clip: float  # the share of tokens whose ratio starts outside 0.8 to 1.2
    worst_gap: float  # nats
    router_flips: float | None  # the share of tokens whose top expert differs. None: not an MoE, or not reported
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
    """By sampling, and not by scoring given text: a lossy cache or a draft model acts only while decoding."""
    recipe = setup.recipe
    problems = next_prompts(setup.problems, 0, PROMPTS, recipe.seed)
    played = generate_episodes(setup, sampler, problems, 1, recipe.rollout.temperature, "fidelity")
    if not (episodes := [episode for episode in played if episode.length]):
        raise PreflightFailed(f"No episode could start. {played[0].error}")
    batch = as_batch(setup, episodes)
    gap = batch.logprobs(policy, range(len(episodes))).double() - batch.tokens.sampler.double()
    ratio = safe_exp(gap)
    # Each has its KL as its mean over the sampler's draws, and is never negative.
    kl, reverse = by_episode(batch, ratio * gap - ratio + 1), by_episode(batch, ratio - 1 - gap)
    worst = gap.abs().max().item()
    return Fidelity(kl, reverse, outside(ratio), worst, flips(policy, batch), len(gap), recipe.sampler.max_kl)


def outside(ratio: Tensor) -> float:
    return ((ratio - 1).abs() > 0.2).double().mean().item()


def flips(policy: Policy, batch: Batch) -> float | None:
    return (
        RouterMetrics(policy, batch).metrics(has_updated=False).get("router/sampler_flips") if policy.routers else None
    )
