"""No recipe can express these bugs. Each alters the trainer's rollouts or loss, and leaves evaluation correct."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from whyrl.recipe.load import with_changes
from whyrl.rewards.functions import RewardFunction
from whyrl.rewards.scoring import Score, Scorer
from whyrl.trainer.generate import add_overlong_penalty
from whyrl.trainer.inference.local import LocalSampler
from whyrl.trainer.inference.sampler import Completion, Request, Sampler
from whyrl.trainer.learner.replica import Replica
from whyrl.trainer.loop import generate_and_reward
from whyrl.trainer.prompt_stream import PromptStream
from whyrl.trainer.rollout.episode import Episode, Segment
from whyrl.trainer.rollout_queue import Generate, RolloutBatch, RolloutQueue
from whyrl.trainer.setup import RunSetup
from whyrl.trainer.trainer import Trainer

SAMPLER_BITS = 3
BALANCE_GRADIENT_SCALE = 50  # It is not in the recipe, since so large a weight would also harm the fixed run.


def stale_weights(trainer: Trainer) -> None:
    """Make the sampler acknowledge every weight sync without copying the weights."""

    class StaleReplica(Replica):
        def sync(self, version: int) -> None:
            self.version = version

    sample_from_copy(trainer, StaleReplica)


def lossy_weights(trainer: Trainer) -> None:
    """Make the sampler quantise the weights after every sync."""

    class RoundingReplica(Replica):
        @torch.no_grad()
        def sync(self, version: int) -> None:
            super().sync(version)
            for weight in self.policy.model.parameters():
                if weight.ndim > 1:
                    weight.copy_(quantize(weight))

    sample_from_copy(trainer, RoundingReplica)


def shared_seed(trainer: Trainer) -> None:
    """Make all completions of a prompt draw the same random numbers."""

    class SharedSeedSampler(LocalSampler):
        def sample(self, requests: Sequence[Request], max_tokens: int, temperature: float) -> list[Completion]:
            by_prompt = {tuple(request.prompt): request for request in requests}
            return super().sample([by_prompt[tuple(request.prompt)] for request in requests], max_tokens, temperature)

    trainer.rollouts.sampler = SharedSeedSampler(**vars(trainer.rollouts.sampler))


def padded_logprobs(trainer: Trainer) -> None:
    """Make the sampler take the stop token for padding, and report its log-prob as NaN."""

    class PaddingSampler(LocalSampler):
        def sample(self, requests: Sequence[Request], max_tokens: int, temperature: float) -> list[Completion]:
            completions = super().sample(requests, max_tokens, temperature)
            for completion in completions:
                if completion.stopped:
                    completion.logprobs[-1] = math.nan
            return completions

    trainer.rollouts.sampler = PaddingSampler(**vars(trainer.rollouts.sampler))


def unmasked_results(trainer: Trainer) -> None:
    """Extend the loss mask over the tool output between the model's turns.

    The sampler has no log-probs for that output, so they are filled in with 0.
    """

    def unmask(segment: Segment) -> Segment:
        first, sampled = segment.mask.index(True), iter(segment.logprobs)
        logprobs = [next(sampled) if is_sampled else 0.0 for is_sampled in segment.mask[first:]]
        return Segment.of(segment.ids[:first], segment.ids[first:], logprobs, segment.version)

    def generate_unmasked(setup: RunSetup, sampler: Sampler, stream: PromptStream) -> list[Episode]:
        no_penalty = with_changes(setup.recipe, {"algorithm.overlong_buffer": 0})
        episodes = generate_and_reward(replace(setup, recipe=no_penalty), sampler, stream)
        for episode in episodes:
            episode.segments = list(map(unmask, episode.segments))
        # The length penalty counts the tokens under the mask, so it is added only now.
        if setup.recipe.algorithm.overlong_buffer:
            add_overlong_penalty(episodes, setup.recipe)
        return episodes

    class UnmaskedQueue(RolloutQueue):
        def next_batch(self, generate: Generate, setup: RunSetup, step: int, stream: PromptStream) -> RolloutBatch:
            return super().next_batch(generate_unmasked, setup, step, stream)

    trainer.rollouts = UnmaskedQueue(trainer.rollouts.sampler)


def inverted_balance(trainer: Trainer) -> None:
    """Reverse and enlarge the gradient of the router probabilities, which only the balance loss reads."""
    routers = trainer.learner.policy.routers
    assert routers
    original = routers.gate.shares

    def shares(logits: Tensor) -> Tensor:
        value = original(logits)
        return value.detach() - BALANCE_GRADIENT_SCALE * (value - value.detach())

    routers.gate = replace(routers.gate, shares=shares)


def exact_match(trainer: Trainer) -> None:
    """Make the training reward compare the whole reply with the reference, as text."""

    def same_text(completions: list[str], answer: list[str]) -> list[float]:
        return [float(text.strip() == gold) for text, gold in zip(completions, answer, strict=True)]

    original = trainer.setup.scorer
    strict = replace(original, correctness=RewardFunction("same_text", same_text))

    class StrictTrainingScorer(Scorer):
        def score(self, *batch: Any, auxiliary: bool = True, **named: Any) -> list[Score]:
            grader = strict if auxiliary else original  # Only an evaluation goes without auxiliaries.
            return grader.score(*batch, auxiliary=auxiliary, **named)

    trainer.setup = replace(trainer.setup, scorer=StrictTrainingScorer(**vars(original)))


def sample_from_copy(trainer: Trainer, replica_class: type[Replica]) -> None:
    """Replace the trainer's sampler with a replica of the given class, synced to version 0."""
    sampler = replica_class.of(trainer.learner, trainer.recipe, trainer.setup.chat.stop_ids)
    sampler.sync(0)
    trainer.rollouts.sampler = sampler


def quantize(weight: Tensor) -> Tensor:  # [out, in] -> [out, in]
    """Round to the nearest of 2^bits - 1 levels, with one scale for the whole matrix."""
    step = weight.abs().max() / (2 ** (SAMPLER_BITS - 1) - 1)
    return (weight / step).round() * step
