import sys
import threading
from collections import namedtuple
from queue import SimpleQueue
from types import SimpleNamespace

import pytest
import tiny
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from vllm_stand_in import Refused
from vllm_trials import REQUESTS, move, sampling, worst_gap

from whyrl.errors import InputError
from whyrl.trainer.learner.saving import save_learner
from whyrl.trainer.vllm.sync_check import LogprobSnapshot, WeightSyncCheck
from whyrl.trainer.vllm.weight_sync import as_checkpoint


def ignore_new_weights(server):
    server.take = lambda weights: None
    adapter = next(iter(server.adapters.values()), None)
    server.v1_load_lora_adapter = lambda lora_name, lora_path: server.adapters.update({lora_name: adapter})


@pytest.mark.parametrize("architecture", ["qwen3", "mixtral", "deepseek_v3"])  # tied; fused experts; a stored buffer
def test_weights_are_sent_as_a_checkpoint_has_them(tiny_model, architecture):
    learner, _ = tiny.learner_for(tiny_model(architecture))
    layers = as_checkpoint(learner.policy.model, learner.trained_weights())
    sent = {name: tensor for layer in layers for name, tensor in layer.items()}
    assert_close(sent, load_file(tiny_model(architecture) / "model.safetensors"), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("trainer", "served", "lora_rank", "lr"),
    [
        ("fp32", torch.float32, 0, 1e-6),
        ("bf16", torch.bfloat16, 0, 1e-5),
        ("fp32", torch.bfloat16, 0, 3e-4),
        ("fp32", torch.float32, 4, 1e-5),
    ],
)
def test_small_steps_raise_no_alarm_and_one_that_is_dropped_does(
    tmp_path, tiny_model, serve, trainer, served, lora_rank, lr
):
    server, changes = serve(dtype=served), {"model__precision": trainer, "model__lora_rank": lora_rank}
    with sampling(tmp_path, tiny_model(), server, **changes) as (learner, sampler):
        for step, size in enumerate([0, 1e-9, 1e-7, lr, lr, 100 * lr], start=1):
            move(learner, size, step)
            sampler.sync(step)
            sampler.sample(REQUESTS[:1], 1, 1.0)
        ignore_new_weights(server)
        move(learner, lr)
        sampler.sync(7)
        with pytest.raises(InputError, match=f"A sync did not arrive: at step 7, {server.url}"):
            sampler.sample(REQUESTS[:1], 1, 1.0)


def test_a_sync_that_loses_one_tensor_is_caught(tmp_path, tiny_model, serve):
    server, name = serve(), "model.layers.1.mlp.down_proj.weight"
    take, old = server.take, server.model.state_dict()[name].clone()
    server.take = lambda weights: take(weights | {name: old})
    with sampling(tmp_path, tiny_model(), server) as (learner, sampler):
        move(learner, 1e-3)
        sampler.sync(1)
        with pytest.raises(InputError, match="has not followed the trainer"):
            sampler.sample(REQUESTS, 1, 1.0)


@pytest.mark.parametrize("seed", range(5))
def test_a_nondeterministic_stale_server_is_caught_once_the_steps_add_up(seed):
    """Each side has heavy-tailed noise of its own at every reading, and a step is a fifth of that."""
    torch.manual_seed(seed)
    noise, direction = torch.distributions.StudentT(3.0, 0.0, 0.01), 0.003 * torch.randn(250)

    def first_alarm(stale_from):
        sync_check = WeightSyncCheck()
        for step in range(300):
            trainer, server = (at * direction + noise.sample((250,)) for at in (step, min(step, stale_from)))
            if sync_check.find_error(LogprobSnapshot(trainer, server), quantised=False):
                return step
        return None

    assert first_alarm(stale_from=300) is None
    # At worst, four times the noise passes into a new anchor, and then four times that must add up.
    assert 100 < first_alarm(stale_from=100) <= 100 + 5 * (4 + 16)


def test_no_cache_outlives_a_sync(tmp_path, tiny_model, serve):
    server = serve()
    with sampling(tmp_path, tiny_model(), server) as (learner, sampler):
        sampler.sample(REQUESTS, 6, 1.0)
        server.reset_prefix_cache = lambda: {"success": True}  # as for a connector that cannot be reset
        move(learner, 0.03)
        sampler.sync(1)
        assert worst_gap(learner, sampler) < 1e-4
        server.reset_prefix_cache = lambda: {"success": False}
        sampler.sync(2)
        with pytest.raises(InputError, match="could not empty its prefix cache"):
            sampler.sample(REQUESTS, 1, 1.0)
    assert not server.is_paused


def test_an_adapter_gets_the_base_that_it_is_trained_on(tmp_path, tiny_model, serve):
    server = serve()
    with sampling(tmp_path, tiny_model(), server) as (learner, sampler):
        move(learner, 1e-3)
        sampler.sync(1)
    with sampling(tmp_path, tiny_model(), server, model__lora_rank=4) as (learner, sampler):  # it was overwritten
        move(learner, 0.05)
        sampler.sync(1)
        assert worst_gap(learner, sampler) < 1e-4 and len(server.adapters) == 1
        save_learner(learner, tmp_path / "adapter", frozenset())
    assert not server.adapters
    with sampling(tmp_path, tmp_path / "adapter", server, model__lora_rank=4) as (learner, sampler):  # it is merged
        sampler.sync(1)
        assert worst_gap(learner, sampler) < 1e-4
    assert len(server.bodies("/collective_rpc")) == 4


def test_a_server_that_cannot_tell_its_settings_is_used_with_a_warning(tmp_path, tiny_model, serve, caplog):
    def without_pip(_):
        raise Refused(500, "Could not collect pip list output")

    server = serve()
    server.hooks["/server_info"] = without_pip
    with sampling(tmp_path, tiny_model(), server) as (learner, sampler):
        assert worst_gap(learner, sampler) < 1e-4 and "settings are not checked" in caplog.text


def test_a_server_that_does_not_fit_the_run_is_refused_untouched(tmp_path, tiny_model, byte_model, serve):
    plain = serve()
    plain.resume = None
    for server, changes, message in [
        (serve(byte_model), {}, "another vocabulary"),
        (serve(context=12), {}, "--max-model-len"),
        (serve(mode="raw_logprobs"), {}, "--logprobs-mode processed_logprobs"),
        (serve(), {"model__lora_rank": 20}, "--max-lora-rank 32"),
        (serve(connector="ExampleConnector"), {}, "outlive a sync"),
        (plain, {}, "VLLM_SERVER_DEV_MODE=1"),
    ]:
        with pytest.raises(InputError, match=message), sampling(tmp_path, tiny_model(), server, **changes):
            pass
        assert not server.bodies("/pause")
    other = serve(tiny.save_model(tmp_path / "other", hidden_size=32, initializer_range=0.1))
    with pytest.raises(InputError, match="another model"), sampling(tmp_path, tiny_model(), other, model__lora_rank=4):
        pass


@pytest.fixture
def group(monkeypatch):
    """vLLM's trainer-side engine, in the order of its calls, with a queue to each server for a broadcast."""
    group = SimpleNamespace(queues={}, sizes=[])
    Info = namedtuple("Info", "master_address master_port world_size rank")

    def trainer_init(info, *, client, source):
        group.queues.clear()
        group.sizes.append(info.world_size)
        client.init_weight_transfer_engine(info._asdict() | {"rank_offset": 1})

        def send_weights():
            described = source.metadata()
            client.start_weight_update()
            receiving = threading.Thread(target=client.update_weights, args=({"names": [m.name for m in described]},))
            receiving.start()
            for meta, (name, tensor) in zip(described, source, strict=True):
                assert meta == (name, tensor.dtype, tensor.shape)
                for queue in group.queues.values():
                    queue.put(tensor.clone())
            receiving.join()
            client.finish_weight_update()

        return SimpleNamespace(client=client, send_weights=send_weights, shutdown=group.queues.clear)

    def enrol(server, size):
        server.get_world_size = lambda: {"world_size": size}
        server.init_weight_transfer_engine = lambda init_info: group.queues.update({server: SimpleQueue()})
        server.start_weight_update = server.finish_weight_update = server.shutdown_weight_transfer_engine = lambda: None
        server.update_weights = lambda update_info: server.take(
            {name: group.queues[server].get(timeout=20) for name in update_info["names"]}
        )
        return server

    api = SimpleNamespace(ParamMeta=namedtuple("ParamMeta", "name dtype shape"), NCCLTrainerInitInfo=Info)
    api.WeightTransferTrainerFactory, group.enrol = SimpleNamespace(trainer_init=trainer_init), enrol
    for module in ("vllm.distributed.weight_transfer", "vllm.distributed.weight_transfer.nccl_engine"):
        monkeypatch.setitem(sys.modules, module, api)
    return group


def test_nccl_makes_one_group_of_all_replicas_and_another_when_one_has_gone(tmp_path, tiny_model, serve, group):
    first, second = group.enrol(serve(), 2), group.enrol(serve(), 4)
    with sampling(tmp_path, tiny_model(), first, second, vllm__transfer="nccl") as (learner, sampler):
        for step in (1, 2):
            move(learner, 0.03, step)
            sampler.sync(step)
            assert worst_gap(learner, sampler) < 1e-4
            first.is_dead = True
    offsets = [
        [body["init_info"]["rank_offset"] for body in each.bodies("/init_weight_transfer_engine")]
        for each in (first, second)
    ]
    assert group.sizes == [7, 5] and offsets == [[1], [3, 1]]
    assert not second.bodies("/collective_rpc") and second.calls[-1][0] == "/shutdown_weight_transfer_engine"


def test_an_nccl_error_in_the_trainer_drops_the_servers_and_leaves_the_step_whole(tmp_path, tiny_model, serve, group):
    def fail():
        raise RuntimeError("NCCL error: remote process exited or there was a network error")

    with sampling(tmp_path, tiny_model(), group.enrol(serve(), 1), vllm__transfer="nccl") as (_, sampler):
        sampler.transfer.engine.send_weights = fail
        sampler.sync(1)
        with pytest.raises(InputError, match="NCCL transfer that failed: NCCL error: remote process exited"):
            sampler.sample(REQUESTS, 1, 1.0)
