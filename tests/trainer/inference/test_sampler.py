import shutil
from collections import Counter

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from whyrl.trainer.inference.local import DecodeState, LocalSampler
from whyrl.trainer.inference.sampler import Request
from whyrl.trainer.models.logprobs import score_tokens
from whyrl.trainer.models.policy import Policy
from whyrl.trainer.rollout.episode import Segment

STOPS = frozenset({tiny.END, tiny.EOS})
PROMPTS = [[0, 5, 6, 7, 8, 9, 10, 11, 12], [0, 5, tiny.EOS, 20], [0]]
REQUESTS = [Request(prompt, 10 * group + member) for group, prompt in enumerate(PROMPTS) for member in range(5)]


def sampler_for(folder, concurrency=128, **changes):
    return LocalSampler(tiny.learner_for(folder, **changes)[0].policy, STOPS, concurrency)


def ids(completions):
    return [completion.ids for completion in completions]


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_logprobs_and_entropy_are_those_of_the_sampled_distribution(tiny_model, architecture):
    hf = AutoModelForCausalLM.from_pretrained(tiny_model(architecture), attn_implementation="eager").eval()
    completions = sampler_for(tiny_model(architecture)).sample(REQUESTS, 14, 0.6)
    for request, completion in zip(REQUESTS, completions, strict=True):
        logprobs, entropies = tiny.plain_logprobs(hf, Segment.of(request.prompt, completion.ids, []), 0.6)
        assert completion.logprobs == pytest.approx(logprobs.tolist(), abs=1e-4)
        assert completion.entropy == pytest.approx(entropies.sum().item(), abs=1e-3)


@pytest.mark.parametrize("temperature", [0.0, 0.3, 1.0])
def test_forking_rows_give_the_tokens_of_transformers_own_cache(tiny_model, temperature):
    hf = Policy(AutoModelForCausalLM.from_pretrained(tiny_model()).eval())
    expected = LocalSampler(hf, STOPS).sample(REQUESTS, 20, temperature)
    assert ids(sampler_for(tiny_model()).sample(REQUESTS, 20, temperature)) == ids(expected)


def test_a_completion_depends_on_its_seed_and_not_on_its_batch(tiny_model):
    together = ids(sampler_for(tiny_model()).sample(REQUESTS, 12, 1.0))
    assert ids(sampler_for(tiny_model(), concurrency=2).sample(REQUESTS[::-1], 12, 1.0)) == together[::-1]
    assert len(set(map(tuple, together))) > 10


def test_any_stop_token_ends_a_completion_and_truncation_edits_nothing(tiny_model):
    requests = [Request([0, 5], seed) for seed in range(200)]
    short, long = (sampler_for(tiny_model()).sample(requests, limit, 1.5) for limit in (6, 12))
    assert {completion.ids[-1] for completion in long if completion.stopped} == STOPS
    for cut, whole in zip(short, long, strict=True):
        assert cut.ids == whole.ids[:6]
        assert not STOPS & set(cut.ids[:-1])
        assert cut.stopped == (cut.ids[-1] in STOPS)
        assert cut.stopped or len(cut.ids) == 6


def test_tokens_are_drawn_with_their_probabilities():
    probs, count = torch.tensor([[0.0, 0.5, 0.0, 0.3, 0.19, 0.01, 0.0]]), 5000
    decoding = DecodeState([Request([0], seed) for seed in range(count)], 1, 1.0, STOPS)
    drawn = Counter(decoding.sample_tokens(probs.log(), [0] * count, list(range(count))))
    assert set(drawn) == {1, 3, 4, 5}
    assert [drawn[token] / count for token in range(7)] == pytest.approx(probs[0].tolist(), abs=0.02)


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_the_checkpoints_generation_settings_are_ignored(tiny_model, tmp_path, architecture):
    greedy = shutil.copytree(tiny_model(architecture), tmp_path / "greedy")
    GenerationConfig(do_sample=True, top_k=1, repetition_penalty=5.0, min_new_tokens=9).save_pretrained(greedy)
    expected = sampler_for(tiny_model(architecture)).sample(REQUESTS, 10, 1.0)
    assert sampler_for(greedy).sample(REQUESTS, 10, 1.0) == expected


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_in_bf16_the_sampler_follows_every_trained_tensor_and_changes_none(tiny_model, lora_rank):
    learner, _ = tiny.learner_for(tiny_model(), model__precision="bf16", model__lora_rank=lora_rank)
    sampler, noise = LocalSampler(learner.policy, STOPS), torch.Generator().manual_seed(0)
    frozen = {name: p.clone() for name, p in learner.policy.model.named_parameters() if not p.requires_grad}
    previous = sampler.sample(REQUESTS, 6, 1.0)
    for name in sorted(learner.masters, key=lambda name: "lora_A" in name):  # A has no effect while B is zero
        learner.masters[name] += 0.05 * torch.randn(learner.masters[name].shape, generator=noise)
        learner.copy_master_to_model()
        sampler.sync(1)
        completions = sampler.sample(REQUESTS, 6, 1.0)
        assert completions != previous, name
        previous = completions

    segments = [Segment.of(r.prompt, c.ids, c.logprobs) for r, c in zip(REQUESTS, previous, strict=True)]
    trainer = score_tokens(learner.policy, [s.ids for s in segments], [s.mask for s in segments], 1.0)["logprobs"]
    assert (trainer - torch.tensor([logprob for s in segments for logprob in s.logprobs])).abs().mean() < 0.03
    assert all(torch.equal(learner.policy.model.get_parameter(name), weight) for name, weight in frozen.items())
