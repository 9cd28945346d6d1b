"""`make test-vllm` runs vLLM's own IPC and NCCL engines, on both sides. Only their use of CUDA is replaced."""

import os

import cpu_transport
import pytest
import tiny
from vllm_trials import CLOSE, OWN, PYTHON, SHAPE, SMALL, logged, recipe_on

import whyrl
from whyrl.trainer.vllm.server import VllmServer

pytestmark = [
    pytest.mark.vllm,
    pytest.mark.skipif(not PYTHON, reason="`make test-vllm` runs it"),
    pytest.mark.usefixtures("quick_to_start"),
]
ARGS = [*SMALL, "--worker-extension-cls", "cpu_transport.WorkerExtension"]


def kill_in_third_transfer(monkeypatch):
    """Kill the server just before it would receive the weights. Return the routes that are posted to."""
    post, routes = VllmServer.post, []

    def post_or_kill(server, route, body=None):
        routes.append(route)
        if routes[-2:] == ["/start_weight_update", "/update_weights"] and routes.count("/start_weight_update") == 3:
            os.killpg(server.process.watchdog.pid, 9)
        return post(server, route, body)

    monkeypatch.setattr(VllmServer, "post", post_or_kill)
    return routes


def assert_trains_through_a_restart(folder, caplog, **changes):
    model = tiny.save_model(folder / "model", "qwen3", **SHAPE)
    whyrl.train(recipe_on(folder, model, train__lr=1e-2, **OWN | changes), folder / "run")
    assert max(logged(folder / "run", "mismatch")) < CLOSE / 4 and min(logged(folder / "run", "grad_norm")) > 0
    assert caplog.text.count("It is being restarted") == 1


def test_a_colocated_server_takes_weights_by_ipc_also_after_it_is_killed(tmp_path, monkeypatch, caplog):
    for module in ("launch", "sampler"):
        monkeypatch.setattr(f"whyrl.trainer.vllm.{module}.pick_transfer", lambda *_: "ipc")
    monkeypatch.setattr("whyrl.trainer.vllm.ipc.share_tensor", cpu_transport.share_tensor)
    routes, args = kill_in_third_transfer(monkeypatch), [*ARGS, "--no-enable-sleep-mode"]  # A CPU frees nothing.
    assert_trains_through_a_restart(tmp_path, caplog, vllm__colocate=True, vllm__args=args)
    assert "/sleep?level=2" in routes and "/collective_rpc" not in routes


def test_nccl_sends_weights_and_a_server_that_dies_in_the_broadcast_hangs_nothing(tmp_path, monkeypatch, caplog):
    pytest.importorskip("vllm", reason="NCCL needs vLLM beside the trainer")
    cpu_transport.install(monkeypatch.setattr)
    routes = kill_in_third_transfer(monkeypatch)
    assert_trains_through_a_restart(tmp_path, caplog, vllm__transfer="nccl", vllm__args=ARGS)
    assert routes.count("/init_weight_transfer_engine") == 2 and "/collective_rpc" not in routes
