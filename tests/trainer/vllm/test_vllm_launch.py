import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
from vllm_trials import logged, multi_turn, recipe_on, sampling

import whyrl
from whyrl.errors import InputError
from whyrl.recipe.load import build_recipe
from whyrl.trainer.learner.learner import Learner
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
    python = as_python(tmp_path, RELAY.replace("PORT", str(server.server_port)))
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
