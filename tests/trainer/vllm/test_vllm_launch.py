import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import cpu_transport
import pytest
import tiny
import torch
from vllm_stand_in import Refused
from vllm_trials import REQUESTS, logged, move, multi_turn, recipe_on, sampling, worst_gap

import whyrl
from whyrl.errors import InputError
from whyrl.recipe.load import build_recipe
from whyrl.trainer.learner.learner import Learner
from whyrl.trainer.versions import check_versions, check_vllm
from whyrl.trainer.vllm import watchdog
from whyrl.trainer.vllm.launch import assign_gpus, server_environment, server_flags

pytestmark = pytest.mark.usefixtures("short_probe")
URL = "http://127.0.0.1:8000"  # only ever parsed
# In vLLM's place: it notes how it was started, and passes its socket on to a stand-in.
RELAY = """
import json, os, socket, sys, threading
noted = {"pid": os.getpid(), "args": sys.argv, "env": dict(os.environ)}
json.dump(noted | {"mode": os.stat(os.path.dirname(sys.argv[-1])).st_mode & 0o777}, open(sys.argv[0] + ".json", "w"))
def pump(a, b):
    try:
        while data := a.recv(65536):
            b.sendall(data)
        b.shutdown(socket.SHUT_WR)
    except OSError:
        pass
listener = socket.create_server(sys.argv[-1], family=socket.AF_UNIX, backlog=256)
while True:
    ends = listener.accept()[0], socket.create_connection(("127.0.0.1", PORT))
    for pair in (ends, ends[::-1]):
        threading.Thread(target=pump, args=pair).start()
"""


def as_python(folder, code, **metadata):
    found = json.dumps({"is_found": True, "version": "0.32.0", "requires": [], "installed": {}} | metadata)
    describe = f"[ \"$1\" = -c ] && exec echo '{found}'"
    (folder / "python").write_text(f"#!/bin/sh\n{describe}\nexec '{sys.executable}' '{folder}/server.py' \"$@\"\n")
    (folder / "python").chmod(0o755)
    (folder / "server.py").write_text(code)
    return str(folder / "python")


def has_ended(pid):
    for _ in range(300):
        state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
        if not state or state.startswith("Z"):
            return True
        time.sleep(0.1)
    return False


def vllm_recipe(**changes):
    return build_recipe(tiny.tables("model", **{"sampler__engine": "vllm"} | changes), "test")


def test_a_colocated_server_alternates_with_the_trainer_and_ends_with_the_run(tmp_path, tiny_model, serve, monkeypatch):
    server, turns, step = serve(), [], Learner.step

    @contextmanager
    def offloaded(learner):
        turns.append("rest")
        yield
        turns.append(server.is_asleep)

    monkeypatch.setattr(Learner, "offloaded", offloaded)
    monkeypatch.setattr(Learner, "step", lambda *args: turns.append(server.is_asleep) or step(*args))
    monkeypatch.setenv("MASTER_PORT", "1")
    python = relay_to(tmp_path, server)
    changes = multi_turn(tmp_path) | {"train__steps": 2}
    changes |= {"vllm__colocate": True, "vllm__python": python, "vllm__args": ["--gpu-memory-utilization", "0.5"]}
    whyrl.train(recipe_on(tmp_path, tiny_model(), **changes), tmp_path / "run")
    assert max(logged(tmp_path / "run", "mismatch")) < 1e-4 and all(turns)
    # The first sync, the first gate, two evaluations and two steps: not once a turn.
    assert len(server.bodies("/wake_up")) == 6 == turns.count("rest") - 1

    noted = json.loads((tmp_path / "server.py.json").read_text())
    flags = dict(zip(noted["args"], noted["args"][1:], strict=False))
    assert flags["--gpu-memory-utilization"] == "0.5" and "--enable-sleep-mode" in flags
    sockets = Path(flags["--uds"]).parent
    assert (noted["mode"], "--port" in flags, noted["env"]["VLLM_RPC_BASE_PATH"]) == (0o700, False, str(sockets))
    assert not sockets.exists()
    assert noted["env"]["VLLM_NO_USAGE_STATS"] == "1" and "MASTER_PORT" not in noted["env"]
    assert has_ended(noted["pid"])


@pytest.fixture
def by_ipc(monkeypatch):
    monkeypatch.setattr("whyrl.trainer.vllm.sampler.pick_transfer", lambda *_: "ipc")
    monkeypatch.setattr("whyrl.trainer.vllm.ipc.share_tensor", cpu_transport.share_tensor)


def relay_to(folder, server):
    return as_python(folder, RELAY.replace("PORT", str(server.server_port)))


@pytest.mark.parametrize("architecture", ["qwen3", "deepseek_v3"])  # tied; fused experts and a stored buffer
def test_colocated_weights_go_by_ipc_while_the_kv_cache_sleeps(tmp_path, tiny_model, serve, by_ipc, architecture):
    server, asleep = serve(tiny_model(architecture)), []
    server.hooks["/update_weights"] = lambda _: asleep.append(set(server.sleeping))
    changes = {"vllm__colocate": True, "vllm__python": relay_to(tmp_path, server)}
    with sampling(tmp_path, tiny_model(architecture), **changes) as (learner, sampler):
        move(learner, 0.03)
        sampler.sync(1)
        assert not (tmp_path / "servers/weights").exists()
        for _ in range(2):  # The second wake-up has no new weights, but level 2 has dropped the old ones.
            assert worst_gap(learner, sampler, REQUESTS[:2]) < 1e-4
    assert asleep and all(tags == {"kv_cache"} for tags in asleep)
    assert {body["level"] for body in server.bodies("/sleep")} == {"2"} and not server.bodies("/collective_rpc")


@pytest.mark.parametrize(
    ("changes", "allocator", "transfer"),
    [
        ({}, "", "ipc"),
        ({}, "expandable_segments:True", "disk"),
        ({"vllm__ipc": False}, "", "disk"),
        ({"model__lora_rank": 4}, "", "disk"),
        ({"vllm__colocate": False}, "", "disk"),
    ],
)
def test_only_a_server_that_takes_ipc_handles_may_unpickle(monkeypatch, tmp_path, changes, allocator, transfer):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", allocator)
    recipe, source = (
        vllm_recipe(**{"vllm__colocate": True} | changes),
        SimpleNamespace(name="m", revision="main", adapters=()),
    )
    flags = server_flags(recipe, source, torch.device("cuda"), torch.bfloat16, tmp_path, "0.sock")
    assert ('{"backend": "ipc"}' in flags) == (transfer == "ipc")
    assert ("VLLM_ALLOW_INSECURE_SERIALIZATION" in server_environment(recipe, ["0"])) == (transfer == "ipc")


@pytest.mark.parametrize("changes", [{"vllm__colocate": True}, {"sampler__max_staleness": 1}, {"model__lora_rank": 2}])
def test_a_lost_server_is_restarted_and_the_run_goes_on(tmp_path, tiny_model, serve, caplog, changes):
    server, killed = serve(), []

    def kill_at_step_1(body):
        if "-1-" in body.get("cache_salt", "") and not killed:
            killed.append(json.loads((tmp_path / "server.py.json").read_text())["pid"])
            os.kill(killed[0], signal.SIGKILL)
            server.restart()
            raise Refused(500, "killed")

    server.hooks["/v1/completions"] = kill_at_step_1
    changes |= {"vllm__python": relay_to(tmp_path, server), "rollout__prompts": 2, "eval__limit": 1}
    assert whyrl.train(recipe_on(tmp_path, tiny_model(), **changes), tmp_path / "run").step == 3
    assert killed and caplog.text.count("It is being restarted") == 1
    assert logged(tmp_path / "run", "mismatch")[1] < (1 if "sampler__max_staleness" in changes else 1e-4)


def test_a_colocated_server_that_is_refused_stops_before_the_trainer_returns(tmp_path, tiny_model, serve, monkeypatch):
    ended = []

    @contextmanager
    def offloaded(learner):
        try:
            yield
        finally:
            ended.append(not Path(f"/proc/{json.loads((tmp_path / 'server.py.json').read_text())['pid']}").exists())

    monkeypatch.setattr(Learner, "offloaded", offloaded)
    changes = {"vllm__colocate": True, "vllm__python": relay_to(tmp_path, serve(context=12))}
    with pytest.raises(InputError, match="--max-model-len"), sampling(tmp_path, tiny_model(), **changes):
        pass
    assert ended == [True]


def test_a_server_that_keeps_failing_ends_the_run_with_a_checkpoint(tmp_path, tiny_model, serve, monkeypatch, caplog):
    def fail_after_step_1(body):
        if "-1-" in body.get("cache_salt", ""):
            raise Refused(500, "out of memory")

    monkeypatch.setattr("whyrl.trainer.vllm.restarts.MAX_RESTARTS", 2)
    server = serve()
    server.hooks["/v1/completions"] = fail_after_step_1
    recipe = recipe_on(tmp_path, tiny_model(), vllm__python=relay_to(tmp_path, server), eval__limit=1)
    with pytest.raises(InputError, match=r"(?s)No vLLM server is left.*out of memory"):
        whyrl.train(recipe, tmp_path / "run")
    assert caplog.text.count("It is being restarted") == 2 and (tmp_path / "run/checkpoints/step-000001").is_dir()


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"is_found": False}, r"vLLM is not installed for .*python.*\[gpu\]"),
        ({"version": "0.11.2"}, "vLLM 0.11.2 .* is too old"),
        (
            {"requires": ["transformers<5.20,>=5.10"], "installed": {"transformers": "5.27.1"}},
            r"needs transformers<5.20,>=5.10, and 5.27.1 is installed",
        ),
    ],
)
def test_an_unfit_vllm_is_refused_before_anything_loads(tmp_path, metadata, message):
    recipe = recipe_on(tmp_path, tmp_path / "no-model", vllm__python=as_python(tmp_path, "", **metadata))
    with pytest.raises(InputError, match=message):
        whyrl.train(recipe, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_an_environments_folder_is_not_taken_for_its_python(tmp_path):
    with pytest.raises(InputError, match=f"such as {tmp_path}/bin/python"):
        check_vllm(str(tmp_path), is_imported=False)


def test_a_newer_vllm_gets_a_warning_but_cannot_use_nccl(tmp_path, caplog):
    python = as_python(tmp_path, "", version="0.36.0", requires=["torch==2.14.0"], installed={"torch": "2.14.0a0+nv"})
    check_vllm(python, is_imported=False)
    assert "tested with vLLM 0.32, and this is vLLM 0.36.0" in caplog.text
    with pytest.raises(InputError, match=r"works only with vLLM 0\.32"):
        check_vllm(python, is_imported=True)


def test_a_transformers_below_the_floor_is_refused(monkeypatch):
    monkeypatch.setattr("whyrl.trainer.versions.version", {"torch": "2.11.0", "transformers": "4.57.1"}.get)
    with pytest.raises(InputError, match=r"whyrl needs transformers<6,>=5\.17, and 4\.57\.1 is installed"):
        check_versions(vllm_recipe(sampler__engine="local"))


def test_servers_on_a_cpu_leave_the_trainer_memory_and_split_no_prompt(tmp_path):
    recipe, source = vllm_recipe(vllm__replicas=2), SimpleNamespace(name="model", revision="main", adapters=())
    flags = server_flags(recipe, source, torch.device("cpu"), torch.float32, tmp_path, "0.sock")
    assert flags[flags.index("--gpu-memory-utilization") + 1] == "0.15"
    assert "--no-enable-chunked-prefill" in flags


def test_a_server_and_its_workers_end_when_the_trainer_is_killed():
    server = ["sh", "-c", "(trap '' TERM; exec sleep 120) & echo $$ $!; wait"]
    start = "subprocess.Popen([sys.executable, sys.argv[1], str(os.getpid()), *sys.argv[2:]], start_new_session=True)"
    command = [sys.executable, "-c", f"import os, subprocess, sys; {start}.wait()", watchdog.__file__, *server]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as trainer:
        pids = trainer.stdout.readline().split()
        os.kill(trainer.pid, signal.SIGKILL)
    assert len(pids) == 2 and all(has_ended(int(pid)) for pid in pids)


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        (
            "print('(EngineCore) ERROR ValueError: Free memory on device is too low.')\n"
            "raise RuntimeError('Engine core initialization failed. See root cause above.')",
            "It has ended: ValueError: Free memory on device is too low. Its log is .*vllm-0.log",
        ),
        ("import os; os.kill(os.getpid(), 9)", "killed by SIGKILL"),
        ("import time; time.sleep(120)", "within `vllm.timeout`"),
        (None, "No such file"),
    ],
)
def test_a_server_that_does_not_start_says_why(tmp_path, tiny_model, code, cause):
    python = as_python(tmp_path, code) if code else str(tmp_path / "nowhere")
    changes = {"vllm__python": python, "vllm__timeout": 0.3 if "timeout" in cause else 120.0}
    with pytest.raises(InputError, match=cause), sampling(tmp_path, tiny_model(), **changes):
        pass


def test_servers_get_the_free_gpus_or_the_trainers_if_colocated(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 6)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,6,5,4,3,2")

    def gpus(**changes):
        return ["".join(each) for each in assign_gpus(vllm_recipe(**changes), torch.device("cuda:0"))]

    assert gpus(vllm__tensor_parallel=2) == ["65", "43"]
    assert gpus(parallel__devices=4, vllm__prefill_replicas=1) == ["3", "2"]
    assert gpus(parallel__devices=2, vllm__colocate=True) == ["7", "6"]
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "6")
    with pytest.raises(InputError, match=r"leaves 0.*vllm.colocate"):
        gpus()


@pytest.mark.parametrize("address", ["203.0.113.7", "2001:db8::7"])  # of the ranges for documentation
def test_a_public_address_is_refused(tmp_path, tiny_model, serve, monkeypatch, address):
    """Only the guard is told of it: the URL stays that of the stand-in."""
    server = serve()
    monkeypatch.setattr("whyrl.trainer.vllm.server.resolve_host", lambda host: [host, address])
    with pytest.raises(InputError, match="neither loopback nor a private"), sampling(tmp_path, tiny_model(), server):
        pass
    assert not server.calls


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sampler__engine": "local", "vllm__replicas": 2}, "`sampler.engine` is not vllm"),
        ({"vllm__args": ["--host=x"]}, "private socket"),
        ({"vllm__urls": [URL], "vllm__replicas": 2}, "yours to start"),
        ({"vllm__urls": [URL], "vllm__prefill_urls": [f"{URL}/v1"]}, "twice"),
        ({"vllm__urls": ["127.0.0.1:8000"]}, "should be like http://"),
        ({"vllm__colocate": True, "sampler__max_staleness": 1}, "take turns"),
        ({"vllm__transfer": "nccl", "model__lora_rank": 4}, "always goes by disk"),
        ({"teacher__name": "t", "teacher__url": URL}, "whole vocabulary"),
        ({"teacher__name": "t", "teacher__url": URL, "teacher__kl": "sampled", "rollout__temperature": 0.7}, "be 1"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(changes, message):
    with pytest.raises(InputError, match=message):
        vllm_recipe(**changes)


@pytest.mark.parametrize(
    ("python", "path"),
    [
        ("/venv/bin/python", "/venv/bin:/usr/bin"),
        ("python3", "/usr/bin"),
        ("", f"{Path(sys.executable).parent}:/usr/bin"),
    ],
)
def test_a_servers_path_begins_with_its_pythons_folder_and_never_the_working_one(monkeypatch, python, path):
    monkeypatch.setenv("PATH", "/usr/bin")
    recipe = build_recipe(tiny.tables("model", sampler__engine="vllm", vllm__python=python), "test")
    assert server_environment(recipe, [])["PATH"] == path
