"""A recipe's top-p, top-k and stop strings reach the sampler on each request."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from whyrl.recipe.schema import Recipe
from whyrl.trainer.inference.sampler import Completion, Request, Sampler, is_concurrent
from whyrl.trainer.models.truncation import Truncation


@dataclass
class ConfiguredSampler:
    """This adds the settings to every request, and passes it on. A request keeps any stop strings of its own."""

    sampler: Sampler
    truncation: Truncation
    stop: tuple[str, ...]

    def __post_init__(self) -> None:
        self.version, self.is_concurrent = self.sampler.version, is_concurrent(self.sampler)

    def sample(self, requests: Sequence[Request], max_tokens: int, temperature: float) -> list[Completion]:
        requests = [replace(each, truncation=self.truncation, stop=each.stop + self.stop) for each in requests]
        return self.sampler.sample(requests, max_tokens, temperature)

    def sync(self, version: int) -> None:
        self.sampler.sync(version)
        self.version = version


def with_settings(sampler: Sampler, recipe: Recipe, is_evaluation: bool) -> Sampler:
    """Return a sampler that samples as `[rollout]` says or, in an evaluation, as `[eval]` does."""
    section = recipe.eval if is_evaluation else recipe.rollout
    truncation, stop = Truncation(section.top_p, section.top_k), tuple(recipe.rollout.stop)
    return ConfiguredSampler(sampler, truncation, stop) if truncation.is_active or stop else sampler
