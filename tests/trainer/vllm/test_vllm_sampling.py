from dataclasses import replace

import pytest
import tiny
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from vllm_stand_in import Refused
from vllm_trials import (
    REQUESTS,
    check_stop_strings,
    check_truncation,
    logged,
    move,
    multi_turn,
    recipe_on,
    sampling,
    worst_gap,
)

import whyrl
from whyrl.errors import InputError
from whyrl.recipe.load import load_recipe
from whyrl.trainer.inference.sampler import Request
from whyrl.trainer.preflight import full_check
from whyrl.trainer.vllm.server import http_client

pytestmark = pytest.mark.usefixtures("short_probe")


def after(server, answers, act):
    """Call `act` once, when the server has sampled that many more completions."""
    limit = len(server.sampled()) + answers

    def hook(body):
        if len(server.sampled()) > limit and "cache_salt" in body:
            del server.hooks["/v1/completions"]
            act()

    server.hooks["/v1/completions"] = hook


def die(server):
    return lambda: setattr(server, "is_dead", True)


def test_samples_come_from_the_recipes_distribution(tmp_path, tiny_model, serve, monkeypatch):
    proxy = serve()
    monkeypatch.setenv("http_proxy", proxy.url)
    monkeypatch.setenv("no_proxy", "")
    http_client.cache_clear()
    with sampling(tmp_path, tiny_model(), serve()) as (learner, sampler):
        assert worst_gap(learner, sampler, temperature=0.6) < 1e-4
        requests = [replace(request, max_tokens=20 + request.seed) for request in REQUESTS]
        completions = sampler.sample(requests, 25, 1.0)
        assert completions == sampler.sample(requests[::-1], 25, 1.0)[::-1]
    assert not proxy.calls and len({tuple(each.ids) for each in completions}) == len(requests)
    assert {each.ids[-1] for each in completions if each.stopped} == {tiny.END, tiny.EOS}
    for request, each in zip(requests, completions, strict=True):
        assert each.stopped or len(each.ids) == min(25, request.max_tokens)
        assert not {tiny.END, tiny.EOS} & set(each.ids[:-1])


def test_the_entropy_estimate_has_the_true_mean(tmp_path, tiny_model, serve):
    with sampling(tmp_path, tiny_model(), serve()) as (learner, sampler):
        drawn = sampler.sample([Request([0, 20], seed) for seed in range(100)], 1, 0.7)
    true = torch.distributions.Categorical(logits=learner.policy.logits([[0, 20]])[-1] / 0.7).entropy().item()
    estimates = torch.tensor([each.entropy for each in drawn])
    assert abs(estimates.mean() - true) < 3 * estimates.std() / 100**0.5


def test_a_group_and_an_episode_stay_on_one_replica(tmp_path, tiny_model, serve):
    servers = serve(), serve()
    with sampling(tmp_path, tiny_model(), *servers) as (_, sampler):
        turns = sampler.sample(REQUESTS, 3, 1.0)
        later = [Request([*a.prompt, *b.ids, 30], a.seed, cache=b.cache) for a, b in zip(REQUESTS, turns, strict=True)]
        sampler.sample(later[::-1], 3, 1.0)
    assert [[body["prompt"][1] for body in server.sampled()] for server in servers] == [[20] * 8, [21] * 8]


def test_a_transient_error_is_retried_and_a_lasting_one_moves_the_work(tmp_path, tiny_model, serve):
    first, second = serve(), serve()

    def fail(*_):
        raise Refused(503, "busy")

    with sampling(tmp_path, tiny_model(), first, second) as (_, sampler):
        expected = sampler.sample(REQUESTS, 6, 1.0)
        after(first, 0, fail)
        assert sampler.sample(REQUESTS, 6, 1.0) == expected and len(second.sampled()) == 8
        first.hooks["/v1/completions"], asked = fail, len(first.sampled())
        assert sampler.sample(REQUESTS, 6, 1.0) == expected
        assert len(first.sampled()) - asked <= 4 * 3
        with pytest.raises(InputError, match="maximum context length"):
            sampler.sample(REQUESTS, 300, 1.0)


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_a_server_that_restarts_is_not_used_until_it_is_synced(tmp_path, tiny_model, serve, lora_rank, caplog):
    first, second = serve(), serve()
    with sampling(tmp_path, tiny_model(), first, second, model__lora_rank=lora_rank) as (learner, sampler):
        move(learner, 0.03)
        sampler.sync(1)
        after(first, 1, first.restart)  # so quickly that no request meets a closed port
        assert worst_gap(learner, sampler) < 1e-4 and first.url in caplog.text
        asked = len(first.sampled())
        sampler.sample(REQUESTS, 2, 1.0)
        assert len(first.sampled()) == asked
        sampler.sync(2)
        assert worst_gap(learner, sampler) < 1e-4 and len(first.sampled()) > asked


def test_a_run_outlives_one_replica_and_resumes_exactly_after_losing_both(tmp_path, tiny_model, serve):
    first, second = serve(), serve()
    recipe = recipe_on(tmp_path, tiny_model(), first, second, rollout__prompts=2, rollout__max_tokens=4, eval__limit=1)
    whyrl.train(recipe, tmp_path / "whole")
    assert max(logged(tmp_path / "whole", "mismatch")) < 1e-4
    assert [path.name for path in (tmp_path / "whole/servers").iterdir()] == ["syncs.log"]

    after(first, 5, die(first))
    second.hooks["/collective_rpc"] = lambda body: (
        "-2-" in body["kwargs"]["weights_path"].split("/")[-1] and die(second)()
    )
    with pytest.raises(InputError, match=rf"(?s)No vLLM server is left.*{first.url}.*{second.url}.*--resume"):
        whyrl.train(recipe, tmp_path / "parts")
    assert [path.name[-1] for path in (tmp_path / "parts/checkpoints").iterdir()] == ["2"]
    whyrl.train(recipe, tmp_path / "parts", resume=True, overrides=[f'vllm.urls=["{serve().url}"]'])
    assert_close(*(load_file(tmp_path / run / "model/model.safetensors") for run in ("whole", "parts")), atol=0, rtol=0)


def test_episodes_of_several_turns_are_sampled_while_training(tmp_path, tiny_model, serve):
    changes = multi_turn(tmp_path) | {"sampler__max_staleness": 1}
    whyrl.train(recipe_on(tmp_path, tiny_model(), serve(), train__lr=1e-2, **changes), tmp_path / "run")
    assert logged(tmp_path / "run", "staleness") == [0, 1, 1] and max(logged(tmp_path / "run", "turns")) > 1
    assert [gap > 1e-4 for gap in logged(tmp_path / "run", "mismatch")] == [False, True, True]


def test_prefill_hands_over_to_decode_and_is_synced_too(tmp_path, tiny_model, serve):
    prefill, decode = serve(connector="NixlConnector"), serve(connector="NixlConnector")
    with sampling(tmp_path, tiny_model(), decode, vllm__prefill_urls=[prefill.url]) as (learner, sampler):
        move(learner, 0.03)
        sampler.sync(1)
        assert worst_gap(learner, sampler) < 1e-4 and decode.fetched == len(REQUESTS)
        assert {body["max_tokens"] for body in prefill.sampled()} == {1}
        prefill.restart()  # its caches are now those of the old weights
        assert worst_gap(learner, sampler) < 1e-4


def test_routes_are_those_of_the_layers_with_a_router(tmp_path, serve):
    model = tiny.save_model(tmp_path / "moe", "qwen3_moe", num_hidden_layers=3, mlp_only_layers=[1])
    with sampling(tmp_path, model, serve(model), moe__replay=True) as (learner, sampler):
        move(learner, 0.03)
        sampler.sync(1)
        (served,) = sampler.sample(REQUESTS[:1], 5, 0.0)
        (local,) = learner.sampler(sampler.pool.stop_ids, 8).sample(REQUESTS[:1], 5, 0.0)
    assert served.ids == local.ids and served.routes.dtype == local.routes.dtype
    assert served.routes.tolist() == local.routes.tolist()


def test_the_consistency_checks_run_on_the_server(tmp_path, tiny_model, serve):
    server = serve()
    result = full_check.check(load_recipe(recipe_on(tmp_path, tiny_model(), server)), prompts=4)
    assert all(result.seams.values()) and len(server.bodies("/collective_rpc")) == 2


def test_top_p_top_k_and_stop_strings_hold(tmp_path, tiny_model, serve, short_probe):
    with sampling(tmp_path, tiny_model(), serve()) as (learner, sampler):
        check_truncation(learner, sampler)
        check_stop_strings(sampler)
