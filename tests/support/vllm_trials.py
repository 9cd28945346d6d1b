"""The tests on the stand-in and those on real vLLM share these helpers."""

import os
import shutil
from contextlib import contextmanager
from dataclasses import replace

import tiny
import torch

from whyrl.recipe.load import load_recipe
from whyrl.runs.folder import read_lines
from whyrl.trainer.build import open_sampler
from whyrl.trainer.inference.sampler import Request
from whyrl.trainer.learner.batch import Batch
from whyrl.trainer.learner.learner import Learner
from whyrl.trainer.models.truncation import Truncation
from whyrl.trainer.rollout.episode import Segment
from whyrl.trainer.setup import build_setup

PYTHON = os.environ.get("WHYRL_VLLM_PYTHON", "")
SMALL = ["--enforce-eager", "--kv-cache-memory-bytes", "64M", "--gpu-memory-utilization", "0.05"]
SMALL += ["--max-num-seqs", "32", "--max-num-batched-tokens", "512", "--block-size", "32"]
SMALL += ["--dtype", "float16"] if shutil.which("nvidia-smi") else []  # its LoRA kernels for GPUs have no fp32
OWN = {"vllm__python": PYTHON, "vllm__args": SMALL}
SHAPE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32}  # the least that its kernels take
CLOSE = 0.02  # nats. fp16 is within this, and stale weights are off by ten times as much
REQUESTS = [Request([0, 20 + seed // 4, 21, 22], seed) for seed in range(8)]  # two groups of four
ENVIRONMENT = """
from whyrl.envs import Environment

class Digits(Environment):
    def respond(self, messages):
        return f"more {len(messages[-1]['content'])}"
    def reward(self, messages):
        return sum(letter.isdigit() for m in messages if m["role"] == "assistant" for letter in m["content"]) / 40
"""


def recipe_on(folder, model, *servers, **changes):
    urls = {"vllm__urls": [server.url for server in servers]} if servers else {}
    return tiny.write_recipe(folder, model, sampler__engine="vllm", **urls | changes)


def multi_turn(folder):
    (folder / "env.py").write_text(ENVIRONMENT)
    few = {"rollout__prompts": 2, "rollout__group_size": 2, "rollout__max_tokens": 20, "eval__limit": 1}
    return {"task__env": "env.py:Digits", "reward__correctness": "env"} | few


@contextmanager
def sampling(folder, model, *servers, **changes):
    setup = build_setup(load_recipe(recipe_on(folder, model, *servers, **changes)))
    learner = Learner(setup.source, setup.recipe)
    with open_sampler(setup, learner, folder / "servers") as sampler:
        yield learner, sampler


def move(learner, by, seed=0):
    """Move the weights as Adam's first step would, at the learning rate `by`."""
    generator = torch.Generator().manual_seed(seed)
    for master in learner.masters.values():
        master += by * torch.randn(master.shape, generator=generator).sign()
    learner.copy_master_to_model()


@torch.no_grad()
def worst_gap(learner, sampler, requests=REQUESTS, temperature=1.0):
    """Return the largest gap between the samples' log-probs and those of transformers' own forward pass."""
    gaps = []
    for request, completion in zip(requests, sampler.sample(requests, 6, temperature), strict=True):
        ids = request.prompt + completion.ids
        logits = learner.policy.logits([ids])[len(request.prompt) - 1 : -1] / temperature
        own = logits.log_softmax(-1)[range(len(completion.ids)), completion.ids]
        gaps.append((own - torch.tensor(completion.logprobs)).abs().max().item())
    return max(gaps)


def check_truncation(learner, sampler):
    """The trainer scores what the server sampled, whether or not the server's list shows how many tokens it kept."""
    for truncation in (Truncation(0.3), Truncation(0.9), Truncation(top_k=3), Truncation(0.9, 30)):
        requests = [replace(request, truncation=truncation) for request in REQUESTS[:4]]
        sampled = zip(requests, sampler.sample(requests, 4, 0.8), strict=True)
        segments = [Segment.from_completion(request.prompt, completion, 0) for request, completion in sampled]
        batch = Batch.of([replace(tiny.episode([], []), segments=[segment]) for segment in segments], 0.8, 512)
        assert batch.sampler_gap(learner.policy).mean < CLOSE / 4
        assert (batch.tokens.rollout_logprobs - batch.logprobs(learner.policy)).mean() > 4 * CLOSE
        if truncation == Truncation(0.3):
            assert (batch.top_p == 1).all()


def check_stop_strings(sampler):
    """A completion ends with the token that completes a stop string, even if that is the last that the limit allows."""
    decode = tiny.tokenizer().decode
    free = next(each for each in zip(REQUESTS, sampler.sample(REQUESTS, 8, 1.0), strict=True) if len(each[1].ids) == 8)
    request, ids = free[0], free[1].ids
    for limit in (5, 8):
        (cut,) = sampler.sample([replace(request, stop=("never said", decode(ids[2:5])))], limit, 1.0)
        assert cut.ids == ids[:5] and len(cut.logprobs) == 5 and cut.stopped
    (whole,) = sampler.sample([replace(request, stop=(decode([request.prompt[-1], *ids[:2]]),))], 7, 1.0)
    assert whole.ids == ids[:7] and not whole.stopped


def logged(run, key):
    return [row[key] for row in read_lines(run / "metrics.jsonl")[1:]]
