"""Which models have routers that whyrl can hook, and that the sampler records what the model itself chooses."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from moe_trials import STOPS, hf_model, hf_routing
from safetensors.torch import load_file, save_file

from whyrl import InputError
from whyrl.trainer.inference.local import LocalSampler
from whyrl.trainer.inference.sampler import Request
from whyrl.trainer.learner import learner as learner_module
from whyrl.trainer.learner.saving import save_learner
from whyrl.trainer.models import routers
from whyrl.trainer.models.logprobs import score_tokens
from whyrl.trainer.rollout.episode import Segment, add_turn

PROMPTS = [[0, 5, 6, 7, 8], [0, 5, 9], [0, 5, 6, 7, 8, 20, 21, 22]]


@pytest.mark.parametrize("architecture", tiny.MIXTURES)
def test_the_samplers_routes_are_the_models_own_over_two_turns(tiny_model, architecture):
    policy = tiny.learner_for(tiny_model(architecture))[0].policy
    sampler, hf = LocalSampler(policy, frozenset(range(1, 9))), hf_model(tiny_model(architecture))
    requests = [Request(prompt, seed, keep_cache=True) for seed, prompt in enumerate(PROMPTS * 3)]
    episodes, caches = [], []
    for request, completion in zip(requests, sampler.sample(requests, 6, 1.0), strict=True):
        episodes.append([Segment.from_completion(request.prompt, completion, 0)])
        caches.append(completion.cache)
    assert not policy.packs or 0 < sum(map(bool, caches)) < len(caches)

    prompts = [[*segments[0].ids, 30, 31] for segments in episodes]
    prompts[0][3], prompts[1][2] = 12, 12  # the template has rewritten the first turn
    requests = [Request(prompt, 0, cache=cache) for prompt, cache in zip(prompts, caches, strict=True)]
    for segments, prompt, completion in zip(episodes, prompts, sampler.sample(requests, 4, 1.0), strict=True):
        add_turn(segments, Segment.from_completion(prompt, completion, 0))
    assert [len(segments) for segments in episodes] == [2, 2] + [1] * 7
    for segment in (segment for segments in episodes for segment in segments):
        np.testing.assert_array_equal(segment.routes, hf_routing(hf, segment)[1])


@pytest.mark.parametrize("architecture", ["qwen3_moe", "mixtral", "granitemoe", "gpt_oss", "deepseek_v3"])
def test_the_start_up_check_passes_in_bf16(tiny_model, architecture):
    assert tiny.learner_for(tiny_model(architecture), model__precision="bf16", moe__replay=True)[0].policy.routers


def test_a_dense_model_has_no_hooks_and_no_routes(tiny_model):
    policy = tiny.learner_for(tiny_model())[0].policy
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in policy.model.modules())
    assert LocalSampler(policy, STOPS).sample([Request([0, 5], 0)], 3, 1.0)[0].routes is None


@pytest.mark.parametrize(
    ("architecture", "reason"), [("llama", "dense model"), ("phimoe", "know the router of Phimoe")]
)
@pytest.mark.parametrize("asked", [{"freeze_router": True}, {"jitter": 0.1}, {"balance_coef": 0.1}, {"replay": True}])
def test_moe_options_that_cannot_apply_are_refused_before_the_weights_load(
    tiny_model, monkeypatch, architecture, reason, asked
):
    monkeypatch.setattr(learner_module, "load_weights", None)
    with pytest.raises(InputError, match=reason):
        tiny.learner_for(tiny_model(architecture), moe=asked)


def test_an_unknown_router_is_announced_if_nothing_is_asked_of_it(tiny_model):
    policy = tiny.learner_for(tiny_model("phimoe"))[0].policy
    assert policy.routers is None
    assert "Routing is not measured" in policy.notes[-1]


def test_a_router_that_chooses_everything_is_refused(tmp_path):
    with pytest.raises(InputError, match="every token goes to every expert"):
        tiny.learner_for(tiny.save_model(tmp_path, "mixtral", num_experts_per_tok=4), moe__replay=True)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"moe__freeze_router": True, "model__lora_rank": 2}, "`moe.freeze_router` would have no effect"),
        ({"moe__replay": True, "algorithm__name": "sft"}, "`moe.replay` would have no effect"),
    ],
)
def test_an_unused_key_is_refused(tiny_model, settings, reason):
    with pytest.raises(InputError, match=reason):
        tiny.learner_for(tiny_model("mixtral"), **settings)


def test_a_wrong_formula_for_the_gate_is_noticed(tiny_model, monkeypatch):
    monkeypatch.setitem(routers.GATES, "MixtralTopKRouter", replace(routers.SOFTMAX, weights=unnormalised))
    with pytest.raises(InputError, match="does not give its own output"):
        tiny.learner_for(tiny_model("mixtral"), moe__replay=True)
    assert "not measured" in tiny.learner_for(tiny_model("mixtral"))[0].policy.notes[-1]


def unnormalised(router, logits, experts):
    return logits.softmax(-1).gather(1, experts)


def test_a_block_that_ignores_the_hook_is_noticed(tiny_model, monkeypatch):
    def forward(self, states):
        flat = states.flatten(0, 1)
        self.gate(flat)
        _, weights, experts = self.gate.forward(flat)  # past the hooks
        return self.experts(flat, experts, weights).view_as(states)

    monkeypatch.setattr("transformers.models.mixtral.modeling_mixtral.MixtralSparseMoeBlock.forward", forward)
    with pytest.raises(InputError, match="forcing other experts does not change"):
        tiny.learner_for(tiny_model("mixtral"), moe__replay=True)


def test_the_stored_expert_bias_survives_loading_and_saving(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("glm4_moe"), tmp_path / "biased")
    weights, name = load_file(folder / "model.safetensors"), "model.layers.1.mlp.gate.e_score_correction_bias"
    weights = {key: value.clone() for key, value in weights.items()} | {name: torch.tensor([0.0] * 6 + [5.0] * 2)}
    save_file(weights, folder / "model.safetensors")
    learner, _ = tiny.learner_for(folder, model__precision="bf16")
    (completion,) = LocalSampler(learner.policy, STOPS).sample([Request([0, 5, 6], 0)], 4, 1.0)
    assert set(completion.routes.flatten()) == {6, 7}
    save_learner(learner, tmp_path / "saved", STOPS)
    assert torch.equal(load_file(tmp_path / "saved" / "model.safetensors")[name], weights[name])


@pytest.mark.parametrize("architecture", ["qwen3_moe", "mixtral", "olmoe", "granitemoe"])
def test_saved_experts_reload_to_the_same_output(tiny_model, tmp_path, architecture):
    learner, _ = tiny.learner_for(tiny_model(architecture))
    for master in learner.masters.values():
        master.mul_(1.1)
    learner.copy_master_to_model()
    save_learner(learner, tmp_path, STOPS)
    segment = tiny.episode([0, 5], range(6, 20)).segments[0]
    expected = score_tokens(learner.policy, [segment.ids], [segment.mask], 1.0)["logprobs"]
    torch.testing.assert_close(tiny.plain_logprobs(hf_model(tmp_path), segment)[0], expected)
