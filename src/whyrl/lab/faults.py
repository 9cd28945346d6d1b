"""Bugs that no recipe can ask for. Each tampers with a job's training; evaluation always stays honest."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from whyrl.rewards.functions import RewardFunction
from whyrl.rewards.scoring import Score, Scorer
from whyrl.trainer.inference.local import LocalSampler
from whyrl.trainer.inference.sampler import Completion, Request, Sampler
from whyrl.trainer.job import Job
from whyrl.trainer.learner.replica import Replica
from whyrl.trainer.rollout.episode import Segment

SAMPLER_BITS = 3
BALANCE_EXCESS = 50  # in the fault, not the recipe: with the right sign, so large a weight would harm too


def stale_weights(job: Job) -> None:
    """Every sync is acknowledged, and none arrives."""

    class Deaf(Replica):
        def sync(self, version: int) -> None:
            self.version = version

    sample_from_copy(job, Deaf)


def lossy_weights(job: Job) -> None:
    """Every sync arrives, and is rounded."""

    class Rounding(Replica):
        @torch.no_grad()
        def sync(self, version: int) -> None:
            super().sync(version)
            for weight in self.policy.model.parameters():
                if weight.ndim > 1:
                    weight.copy_(quantise(weight))

    sample_from_copy(job, Rounding)


def shared_seed(job: Job) -> None:
    """All completions of a prompt draw the same random numbers."""

    class Cloning(LocalSampler):
        def sample(self, requests: Sequence[Request], max_tokens: int, temperature: float) -> list[Completion]:
            by_prompt = {tuple(request.prompt): request for request in requests}
            return super().sample([by_prompt[tuple(request.prompt)] for request in requests], max_tokens, temperature)

    train_with(job, Cloning(**vars(job.sampler)))


def padded_logprobs(job: Job) -> None:
    """The stop token is also the padding token, and the sampler blanks the log-prob of whatever looks like padding."""

    class Blanking(LocalSampler):
        def sample(self, requests: Sequence[Request], max_tokens: int, temperature: float) -> list[Completion]:
            completions = super().sample(requests, max_tokens, temperature)
            for completion in completions:
                if completion.stopped:
                    completion.logprobs[-1] = math.nan
            return completions

    train_with(job, Blanking(**vars(job.sampler)))


def unmasked_results(job: Job) -> None:
    """The loss mask runs from the model's first token to its last, over the tools' output between its turns.

    The sampler has no log-probs for that output, so they are filled in with 0.
    """
    stops = job.setup.chat.stop_ids

    class Unmasked(Completion):
        def after(self, prompt: list[int], version: int) -> Segment:
            start = max((index + 1 for index, id in enumerate(prompt) if id in stops), default=len(prompt))
            output = prompt[start:]  # all that came since the model's last turn
            return Segment.of(prompt[:start], output + self.ids, [0.0] * len(output) + self.logprobs, version)

    class Unmasking(LocalSampler):
        def sample(self, requests: Sequence[Request], max_tokens: int, temperature: float) -> list[Completion]:
            return [Unmasked(**vars(completion)) for completion in super().sample(requests, max_tokens, temperature)]

    train_with(job, Unmasking(**vars(job.sampler)))


def inverted_balance(job: Job) -> None:
    """The balance loss is the only one that reads the routers' shares. Its gradient is reversed, and enlarged."""
    routers = job.learner.policy.routers
    assert routers
    sound = routers.gate.shares

    def shares(logits: Tensor) -> Tensor:
        value = sound(logits)
        return value.detach() - BALANCE_EXCESS * (value - value.detach())

    routers.gate = replace(routers.gate, shares=shares)


def exact_match(job: Job) -> None:
    """Training compares the whole reply with the reference, as text."""

    def same_text(completions: list[str], answer: list[str]) -> list[float]:
        return [float(text.strip() == gold) for text, gold in zip(completions, answer, strict=True)]

    honest = job.setup.scorer
    strict = replace(honest, correctness=RewardFunction("same_text", same_text))

    class TwoGraders(Scorer):
        def score(self, *batch: Any, auxiliary: bool = True, **named: Any) -> list[Score]:
            grader = strict if auxiliary else honest  # only an evaluation goes without auxiliaries
            return grader.score(*batch, auxiliary=auxiliary, **named)

    job.setup.scorer = TwoGraders(**vars(honest))


def sample_from_copy(job: Job, kind: type[Replica]) -> None:
    sampler = kind.of(job.learner, job.setup.recipe, job.setup.chat.stop_ids)
    sampler.sync(0)
    train_with(job, sampler)


def quantise(weight: Tensor) -> Tensor:  # [out, in] -> [out, in]
    """Round to the nearest of 2^bits - 1 levels, with one scale for the whole matrix."""
    step = weight.abs().max() / (2 ** (SAMPLER_BITS - 1) - 1)
    return (weight / step).round() * step


def train_with(job: Job, faulty: Sampler) -> None:
    """Replace the job's sampler, and put the sound one back for the length of each evaluation."""
    sound, evaluate = job.sampler, job.evaluate

    def evaluate_soundly(step: int) -> dict[str, float]:
        job.sampler = sound
        try:
            return evaluate(step)
        finally:
            job.sampler = faulty

    vars(job).update(sampler=faulty, evaluate=evaluate_soundly)
