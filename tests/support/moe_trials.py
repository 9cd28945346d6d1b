"""Rollouts from a tiny mixture of experts, and its routing as transformers alone computes it."""

from dataclasses import replace

import tiny
import torch
from transformers import AutoModelForCausalLM

from whyrl.trainer.inference.local import LocalSampler
from whyrl.trainer.inference.sampler import Request
from whyrl.trainer.rollout.episode import Segment

STOPS = frozenset({tiny.END, tiny.EOS})
PROMPTS = [[0, 5, 6, 7, 8], [0, 5, 9], [0, 5, 6, 20, 21, 22], [0, 30]]


def hf_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder).eval()


def hf_routing(model, segment):
    """Return the router logits, [tokens - 1, layers, experts], and routes, [tokens - 1, layers, k], of a segment."""
    outputs = []
    hooks = [
        module.register_forward_hook(lambda module, inputs, output: outputs.append(output))
        for module in model.modules()
        if type(module).__name__.endswith("Router")
    ]
    model(torch.tensor([segment.ids[:-1]]), use_cache=False)
    for hook in hooks:
        hook.remove()
    outputs = [each if each[0].is_floating_point() else each[::-1] for each in outputs]  # as in an older Granite
    logits, weights, experts = (torch.stack(each, dim=1) for each in zip(*outputs, strict=True))
    return logits, experts.gather(2, weights.argsort(descending=True))


def rollout(learner, zero_variance=False):
    """Sample four groups of three, of uneven lengths. The third group always has zero variance."""
    requests = [Request(PROMPTS[seed // 3], seed, max_tokens=3 + seed % 5) for seed in range(12)]
    completions = LocalSampler(learner.policy, STOPS).sample(requests, 8, 1.0)
    return [
        replace(
            tiny.episode([], [], n // 3, reward=0.0 if zero_variance or n // 3 == 2 else n % 3 / 2),
            segments=[Segment.from_completion(request.prompt, completion, 0)],
        )
        for n, (request, completion) in enumerate(zip(requests, completions, strict=True))
    ]


def with_other_experts(episode, experts=4):
    """Return the episode as if the sampler had sent every token to other experts."""
    return replace(episode, segments=[replace(s, routes=(s.routes + 1) % experts) for s in episode.segments])
