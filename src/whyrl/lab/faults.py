"""Bugs that no recipe can ask for. Each tampers with a job's training; evaluation always stays honest."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from whyrl.models.policy import Policy
from whyrl.rewards.functions import RewardFunction
from whyrl.rollout.local import LocalSampler
from whyrl.rollout.sampler import Completion, Request
from whyrl.training.job import Job

SAMPLER_BITS = 3
CORRUPT_FROM = 30  # a step


def stale_weights(job: Job) -> None:
    """Every sync is acknowledged, and none arrives."""
    sample_from_copy(job, lambda name, new, old, version: old)


def lossy_weights(job: Job) -> None:
    sample_from_copy(job, lambda name, new, old, version: quantise(new) if "_proj" in name else new)


def corrupt_sync(job: Job) -> None:
    """From one sync on, the first layer's attention arrives as zeros."""

    def transfer(name: str, new: Tensor, old: Tensor, version: int) -> Tensor:
        return torch.zeros_like(new) if version >= CORRUPT_FROM and "layers.0.self_attn" in name else new

    sample_from_copy(job, transfer)


def shared_seed(job: Job) -> None:
    """All completions of a prompt draw the same random numbers."""

    class Cloning(LocalSampler):
        def sample(self, requests: Sequence[Request], max_tokens: int, temperature: float) -> list[Completion]:
            by_prompt = {tuple(request.prompt): request for request in requests}
            return super().sample([by_prompt[tuple(request.prompt)] for request in requests], max_tokens, temperature)

    in_training(job, sampler=Cloning(**vars(job.sampler)))


def padded_logprobs(job: Job) -> None:
    """The stop token is also the padding token, and the sampler blanks the log-prob of whatever looks like padding."""

    class Blanking(LocalSampler):
        def sample(self, requests: Sequence[Request], max_tokens: int, temperature: float) -> list[Completion]:
            completions = super().sample(requests, max_tokens, temperature)
            for completion in completions:
                if completion.stopped:
                    completion.logprobs[-1] = math.nan
            return completions

    in_training(job, sampler=Blanking(**vars(job.sampler)))


def string_grader(job: Job) -> None:
    """Compares the reply's last word with the reference as text, so that 57 is not 57.0."""

    def same_text(completions: list[str], answer: list[str]) -> list[float]:
        return [float(text.split()[-1:] == [gold]) for text, gold in zip(completions, answer, strict=True)]

    scorer = replace(job.setup.scorer, correctness=RewardFunction("same_text", same_text))
    in_training(job, setup=replace(job.setup, scorer=scorer))


# (a weight's name, the learner's value, the sampler's value, the version) -> the sampler's new value
Transfer = Callable[[str, Tensor, Tensor, int], Tensor]


@dataclass(kw_only=True)
class CopySampler(LocalSampler):
    """Has weights of its own, as an inference server does."""

    source: Policy
    transfer: Transfer

    @torch.no_grad()
    def sync(self, version: int) -> None:
        self.version = version
        for name, weight in self.policy.model.named_parameters():
            weight.copy_(self.transfer(name, self.source.model.get_parameter(name), weight, version))


def sample_from_copy(job: Job, transfer: Transfer) -> None:
    policy = job.learner.policy
    sampler = CopySampler(copy.deepcopy(policy), job.setup.chat.stop_ids, source=policy, transfer=transfer)
    sampler.sync(0)
    in_training(job, sampler=sampler)


def quantise(weight: Tensor) -> Tensor:  # [out, in] -> [out, in]
    """Round to the nearest of 2^bits - 1 levels, scaled row by row."""
    step = weight.abs().amax(1, keepdim=True) / (2 ** (SAMPLER_BITS - 1) - 1)
    return (weight / step).round() * step


def in_training(job: Job, **faulty: Any) -> None:
    """Replace parts of the job, and put the sound ones back for the length of each evaluation."""
    sound, evaluate = {name: getattr(job, name) for name in faulty}, job.evaluate

    def evaluate_soundly(step: int) -> dict[str, float]:
        current = {name: getattr(job, name) for name in faulty}
        vars(job).update(sound)
        try:
            return evaluate(step)
        finally:
            vars(job).update(current)

    vars(job).update(faulty, evaluate=evaluate_soundly)
