"""`make test-vllm` runs these against vLLM itself. WHYRL_VLLM_PYTHON names the Python that has it."""

import os
import socket
import socketserver
import threading
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

import pytest
import tiny
import torch
from torch.testing import assert_close
from vllm_trials import (
    CLOSE,
    OWN,
    PYTHON,
    REQUESTS,
    SHAPE,
    SMALL,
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
from whyrl.recipe.load import build_recipe
from whyrl.trainer.inference.sampler import Request
from whyrl.trainer.models.loading import find_model
from whyrl.trainer.vllm.launch import start_servers
from whyrl.trainer.vllm.server import VllmServer, thread_map

pytestmark = [
    pytest.mark.vllm,
    pytest.mark.skipif(not PYTHON, reason="`make test-vllm` runs it"),
    pytest.mark.usefixtures("quick_to_start"),
]

LONG = [Request([0, *range(4, 44), *range(10 + seed, 45)], seed) for seed in range(2)]  # two blocks of its cache


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The model ships sampling defaults, which must never be used."""
    folder = tiny.save_model(tmp_path_factory.mktemp("model"), **SHAPE)
    defaults = '{"do_sample": true, "top_k": 2, "top_p": 0.5, "temperature": 0.1, "repetition_penalty": 2.0}'
    (folder / "generation_config.json").write_text(defaults)
    return folder


@pytest.fixture(scope="module")
def servers(model, quick_to_start, tmp_path_factory):
    """Start two servers for `vllm.urls`. Only the first takes adapters, and the second is killed in the end."""
    changes, source = OWN | {"vllm__args": [*SMALL, "--generation-config", "auto"]}, find_model(str(model))
    recipes = [tiny.tables(model, sampler__engine="vllm", model__lora_rank=rank, **changes) for rank in (4, 0)]
    starts = [
        start_servers(
            build_recipe(recipe, "test"), source, torch.device("cpu"), torch.float32, tmp_path_factory.mktemp("logs")
        )
        for recipe in recipes
    ]
    with ExitStack() as stack:
        yield [stack.enter_context(on_a_port(server)) for (server,) in thread_map(stack.enter_context, starts)]


@contextmanager
def on_a_port(server):
    """Relay a loopback port to a server's socket, since `vllm.urls` takes only ports."""

    def pump(source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.socket(socket.AF_UNIX) as upstream, suppress(OSError):
                upstream.connect(server.socket)
                threading.Thread(target=pump, args=(self.request, upstream), daemon=True).start()
                pump(upstream, self.request)

    class Listener(socketserver.ThreadingTCPServer):
        daemon_threads, request_queue_size = True, 256

    with Listener(("127.0.0.1", 0), Relay) as listener:
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        yield replace(server, url=f"http://127.0.0.1:{listener.server_address[1]}")
        listener.shutdown()


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_training_keeps_the_server_in_step(tmp_path, model, servers, lora_rank):
    changes = {"model__lora_rank": lora_rank, "rollout__temperature": 0.7, "train__lr": 1e-2}
    whyrl.train(recipe_on(tmp_path, model, servers[0], **changes), tmp_path / "run")
    assert max(logged(tmp_path / "run", "mismatch")) < CLOSE / 4 and min(logged(tmp_path / "run", "grad_norm")) > 0


def test_top_p_top_k_and_stop_strings_hold(tmp_path, model, servers):
    with sampling(tmp_path, model, servers[0]) as (learner, sampler):
        check_truncation(learner, sampler)
        check_stop_strings(sampler)


def test_seeds_limits_and_stops_hold_and_no_cache_outlives_a_sync(tmp_path, model, servers):
    with sampling(tmp_path, model, servers[0]) as (learner, sampler):
        completions = sampler.sample(REQUESTS, 40, 1.0)
        assert [each.ids for each in completions] == [each.ids for each in sampler.sample(REQUESTS, 40, 1.0)]
        assert len({tuple(each.ids) for each in completions}) == len(REQUESTS)
        assert all(each.stopped or len(each.ids) == 40 for each in completions)
        assert any(each.stopped for each in completions)
        assert not any({tiny.END, tiny.EOS} & set(each.ids[:-1]) for each in completions)
        sampler.sample(LONG, 1, 1.0)
        move(learner, 0.03)
        assert worst_gap(learner, sampler, LONG) > 10 * CLOSE
        sampler.sync(1)
        assert worst_gap(learner, sampler, LONG) < CLOSE


def test_weights_reach_a_server_that_sleeps_between_rollouts(tmp_path, model, servers):
    """This tests only the routes: without --enable-sleep-mode it stops scheduling, and frees nothing."""
    with sampling(tmp_path, model, servers[0]) as (learner, sampler):
        sampler.sleep()
        move(learner, 0.03)
        sampler.sync(1)
        assert worst_gap(learner, sampler) < CLOSE and servers[0].get("/is_sleeping")["is_sleeping"]
        assert worst_gap(learner, sampler) < CLOSE
        servers[0].post("/wake_up")


def test_a_stale_sync_is_caught_at_a_small_learning_rate(tmp_path, model, servers, monkeypatch):
    post = VllmServer.post

    def drop_weights(server, route, body=None):
        return None if route == "/collective_rpc" and "whyrl-weights-2-" in str(body) else post(server, route, body)

    monkeypatch.setattr(VllmServer, "post", drop_weights)
    with pytest.raises(InputError, match="A sync did not arrive: at step 2"):
        whyrl.train(recipe_on(tmp_path, model, servers[0], train__lr=1e-5), tmp_path / "run")
    assert len(logged(tmp_path / "run", "reward")) == 2


def test_episodes_of_several_turns_are_sampled_while_training(tmp_path, model, servers):
    changes = multi_turn(tmp_path) | {"sampler__max_staleness": 1}
    whyrl.train(recipe_on(tmp_path, model, *servers, train__lr=1e-2, **changes), tmp_path / "run")
    assert logged(tmp_path / "run", "staleness") == [0, 1, 1] and max(logged(tmp_path / "run", "turns")) > 1
    assert [gap > CLOSE / 4 for gap in logged(tmp_path / "run", "mismatch")] == [False, True, True]


def test_a_served_teacher_teaches_as_a_loaded_one(tmp_path, model, servers):
    with sampling(tmp_path, model, servers[1]):  # which puts the model's own weights back
        student = tiny.save_model(tmp_path / "student", "qwen3")
    distill = {"algorithm__name": "distill", "teacher__name": str(model), "teacher__kl": "top-k", "teacher__top_k": 5}
    for name, url in (("loaded", ""), ("served", servers[1].url)):
        whyrl.train(tiny.write_recipe(tmp_path, student, teacher__url=url, train__steps=1, **distill), tmp_path / name)
    for key in ("teacher_kl", "grad_norm"):
        assert_close(logged(tmp_path / "served", key), logged(tmp_path / "loaded", key), rtol=0.02, atol=0)


def test_two_ranks_train_through_a_server_and_share_a_served_teacher_as_one_does(tmp_path, model, servers, serve):
    teacher = tiny.save_model(tmp_path / "teacher", "qwen3")
    distill = {"teacher__name": str(teacher), "teacher__url": serve(teacher).url, "teacher__kl": "top-k"}
    for ranks in (1, 2):
        changes = distill | {"teacher__top_k": 5, "train__steps": 2, "parallel__devices": ranks}
        whyrl.train(recipe_on(tmp_path, model, servers[0], **changes), tmp_path / str(ranks))
    for key in ("teacher_kl", "grad_norm"):
        assert_close(logged(tmp_path / "2", key)[0], logged(tmp_path / "1", key)[0], rtol=0.02, atol=0)
    assert max(logged(tmp_path / "2", "mismatch")) < CLOSE / 4


def test_a_server_that_is_killed_in_mid_step_costs_nothing(tmp_path, model, servers, monkeypatch, caplog):
    recipe, victim, post, answered = recipe_on(tmp_path, model, *servers), servers[1], VllmServer.post, []
    whyrl.train(recipe, tmp_path / "whole")

    def kill_after_one_answer(server, route, body=None):
        reply = post(server, route, body)
        if server.url == victim.url and "whyrl-weights-1-" in (body or {}).get("cache_salt", "") and not answered:
            answered.append(reply)
            os.killpg(victim.process.watchdog.pid, 9)
        return reply

    monkeypatch.setattr(VllmServer, "post", kill_after_one_answer)
    whyrl.train(recipe, tmp_path / "broken")
    assert answered and victim.url in caplog.text
    assert logged(tmp_path / "broken", "reward") == logged(tmp_path / "whole", "reward")


def test_prefill_and_decode_run_on_separate_servers(tmp_path, model):
    changes = OWN | {"vllm__prefill_replicas": 1, "vllm__connector": "ExampleConnector", "train__lr": 1e-2}
    changes |= {"task__system_prompt": "add these two numbers. " * 3, "rollout__prompts": 10, "rollout__group_size": 2}
    whyrl.train(recipe_on(tmp_path, model, **changes), tmp_path / "run")
    # Every step has the same prompts, so a cache that outlived a sync would be found, and would show here.
    assert max(logged(tmp_path / "run", "mismatch")) < CLOSE / 4
    assert "Inject KV cache of 64 tokens" in (tmp_path / "run/servers/vllm-1.log").read_text()
    assert sorted(path.suffix for path in (tmp_path / "run/servers").iterdir()) == [".log"] * 3
