"""Budgets for the operations and transfers of a step of Qwen3-4B on a GPU of 80 GB, counted on the meta device."""

from dataclasses import replace

import pytest
import tiny
import torch
from meta_gpu import MetaGpu, Operations
from qwen3_configs import qwen3_config
from torch.utils import checkpoint
from transformers import AutoConfig, AutoModelForCausalLM

from whyrl.recipe.load import build_recipe
from whyrl.trainer.learner.learner import Learner
from whyrl.trainer.learner.offload import HostMemory
from whyrl.trainer.learner.update import train_step
from whyrl.trainer.models.loading import find_model
from whyrl.trainer.models.logprobs import chunk_logits, score_tokens

WEIGHTS, H100 = 4_022_468_096, 80 * 2**30
# Two groups of eight, each with a prompt of 100 tokens and completions of 300.
EPISODES = [tiny.episode([9 + n // 8] * 100, [20 + n] * 300, n // 8, n % 2) for n in range(16)]


@pytest.fixture
def build(tiny_model, monkeypatch):
    """`build(**settings)` returns an offloaded learner on the meta GPU, which counts transfers from then on."""
    config, allocations = AutoConfig.for_model(**qwen3_config("4B")), []
    source = replace(find_model(str(tiny_model("qwen3"))), config=config)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

    def allocate(_, tensor, dtype=None):
        allocations.append(tensor.shape)
        return torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device="meta")

    monkeypatch.setattr("whyrl.trainer.learner.learner.load_weights", lambda *_: model)
    monkeypatch.setattr("whyrl.trainer.models.logprobs.gpu_memory", lambda _: H100)
    monkeypatch.setattr(HostMemory, "empty_like", allocate)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setitem(checkpoint._allowed_determinism_checks_to_fns, "default", lambda tensor: tensor.shape)

    def build(**changes):
        settings = {"model__device": "mps", "model__precision": "bf16", "learner__offload": True} | changes
        recipe = build_recipe(tiny.tables("unused", **settings), "test")
        return Learner(source, recipe), recipe, gpu, allocations

    with MetaGpu() as gpu, Operations():
        yield build


def with_budget(recipe, tokens):
    return recipe.model_copy(update={"train": recipe.train.model_copy(update={"micro_batch_tokens": tokens})})


def test_a_step_moves_the_optimizers_state_once_however_many_micro_batches_it_has(build):
    learner, recipe, gpu, allocations = build()
    assert sum(master.numel() for master in learner.masters.values()) == WEIGHTS
    allocations.clear()
    steps = []
    for tokens in (5000, 2500):  # These make one micro-batch, and two.
        gpu.reset_counts()
        train_step(learner, EPISODES, with_budget(recipe, tokens), 1)
        steps.append(gpu.counts.copy())
        # The masters and both moments go each way. Tokens and log-probs take under a megabyte.
        assert 0 <= gpu.counts["uploaded"] - 12 * WEIGHTS < 1e6 and 0 <= gpu.counts["downloaded"] - 12 * WEIGHTS < 1e6
        assert gpu.counts["copies in backward"] == 0
    assert steps[1]["downloads"] - steps[0]["downloads"] <= 4  # Each makes the host wait for the GPU.

    gpu.reset_counts()
    with learner.offloaded():
        assert not any(map(gpu.is_on_gpu, learner.hf_model.parameters()))
    assert (gpu.counts["downloaded"], gpu.counts["uploaded"]) == (0, 4 * WEIGHTS)
    assert not allocations


def test_frozen_weights_go_to_the_host_only_once(build):
    learner, _, gpu, allocations = build(model__lora_rank=32, model__lora_targets=["o_proj"])
    for downloaded in (2 * WEIGHTS, 0):
        gpu.reset_counts()
        allocations.clear()
        with learner.offloaded():
            pass
        assert gpu.counts["downloaded"] == downloaded and bool(allocations) == bool(downloaded)
        assert gpu.counts["uploaded"] == 2 * WEIGHTS + sum(master.nbytes for master in learner.masters.values())


def test_a_full_micro_batch_keeps_to_its_operations_and_its_memory_traffic(build):
    learner, *_ = build(learner__offload=False)
    segments = [tiny.episode([9 + n // 8] * 100, [20 + n] * 300).segments[0] for n in range(52)]  # 16,300 tokens
    with Operations() as operations:
        outputs = score_tokens(learner.policy, [each.ids for each in segments], [each.mask for each in segments], 1.0)
        outputs["logprobs"].sum().backward()
    # These are about 7% above the counts. Chunks of a CPU's size would exceed both.
    assert operations.count < 9200 and operations.bytes < 3300e9


@pytest.mark.parametrize(("gib", "logits"), [(4, 2**24), (24, 2**26), (80, 2**28), (141, 2**29)])
def test_a_chunk_of_logits_grows_with_the_gpu(gib, logits):
    assert chunk_logits(gib * 2**30) == logits
