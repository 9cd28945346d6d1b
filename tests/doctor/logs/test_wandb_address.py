import importlib.util
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from wandb_server import KEY, WandbServer

from whyrl.doctor.logs import read
from whyrl.doctor.logs.trackers.wandb_address import is_address, parse_address
from whyrl.errors import InputError

ADDRESS = "https://wandb.ai/team/maths/runs/abc123/overview?nw=nwuser"
# The client keeps its settings and a helper process for as long as Python runs, so it gets a process of its own.
# Each line of input is an address to watch, and how many seconds an answer is reused.
WATCHER = """
import json, os, sys
from pathlib import Path
from whyrl.doctor.logs import read
from whyrl.doctor.logs.changes import fingerprint
from whyrl.doctor.logs.trackers import wandb_client
from whyrl.errors import InputError

for line in sys.stdin:
    address, wandb_client.POLL_SECONDS = json.loads(line)
    answer = {"fingerprint": hash(fingerprint([Path(address)])), "reporting": os.environ["WANDB_ERROR_REPORTING"]}
    wandb_client.POLL_SECONDS = 3600
    try:
        (run,) = read(Path(address))
        answer |= {"name": run.name, "status": run.activity.status, "settings": run.settings}
        answer |= {name: signal.values.tolist() for name, signal in run.signals.items()}
    except InputError as error:
        answer["error"] = str(error)
    print(json.dumps(answer), flush=True)
"""


def rows(steps):
    start = time.time() - 2 * steps[-1]
    return [{"_step": n, "_timestamp": start + 2 * n, "train/global_step": n + 1, "train/reward": n} for n in steps]


@pytest.fixture
def server():
    pytest.importorskip("wandb")
    with WandbServer() as server:
        server.rows, server.config = rows(range(1200)), {"max_steps": 3000, "learning_rate": 1e-6}
        yield server
        server.shutdown()


def environment(server, home):
    return {name: value for name, value in os.environ.items() if "WANDB" not in name} | server.environment(home)


@pytest.mark.parametrize(
    "address",
    [
        ADDRESS,
        "https://wandb.ai/team/maths/runs/abc123",
        "https://wandb.ai/team/maths/runs/abc123/files/code/runs/train.py#L3",
        "https://wandb.ai/team/maths/groups/first/runs/abc123?next=/a/b/runs/c",
        "https://forge.coreweave.com/wandb/team/m%61ths/runs/abc123/",
        "wandb.ai/team/maths/runs/abc123",
        "wandb://team/maths/abc123",
        "wandb://team/maths/runs/abc123",
    ],
)
def test_every_form_of_an_address_names_the_same_run(address):
    assert is_address(Path(address))
    assert str(parse_address(Path(address))) == "wandb://team/maths/abc123"


@pytest.mark.parametrize(
    "address", ["https://wandb.ai/team/maths?key=secret", "wandb://maths/abc123", "wandb://../a/b"]
)
def test_an_address_that_names_no_run_is_refused_without_its_query(address):
    with pytest.raises(InputError, match="not the address of a W&B run") as raised:
        read(Path(address))
    assert "secret" not in str(raised.value)


def test_without_the_client_the_error_gives_the_install_command(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"^This needs wandb.*pip install.*\[wandb\]"):
        read(Path("wandb://team/maths/no-client"))


@pytest.mark.slow
def test_a_run_is_read_whole_and_then_followed_by_its_new_rows(server, tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", WATCHER], env=environment(server, tmp_path), **pipes) as watcher:

        def poll(address=ADDRESS, reuse=0):
            server.queries.clear()
            print(json.dumps([address, reuse]), file=watcher.stdin, flush=True)
            return json.loads(watcher.stdout.readline())

        first = poll()
        assert first["reward"] == list(range(1200))
        assert (first["name"], first["status"], first["reporting"]) == ("brisk-sun-7", "running", "false")
        assert (first["settings"]["train.lr"], first["time/step"][-1]) == (1e-6, pytest.approx(2))
        assert (poll(), len(server.queries)) == (first, 1)

        server.rows += rows(range(1200, 1210))
        assert (poll(reuse=3600), server.queries) == (first, [])
        grown = poll()
        assert grown["reward"] == list(range(1210))
        assert grown["fingerprint"] != first["fingerprint"]
        assert [asked["minStep"] for _, asked in server.queries if "minStep" in asked] == [1200]

        server.status = 401
        assert "not logged in" in poll()["error"]
        server.status, server.state, server.rows = 200, "failed", server.rows[:30]
        assert (poll()["status"], poll()["reward"]) == ("crashed", list(range(30)))
        assert "no such run" in poll("wandb://team/maths/other")["error"]

        with WandbServer() as other:
            assert "set WANDB_BASE_URL" in poll(f"{other.url}/team/maths/runs/abc123")["error"]
            assert other.queries == server.queries == []
            other.shutdown()
        assert poll(f"{server.url}/team/maths/runs/abc123")["name"] == "brisk-sun-7"


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("fault", ["no key", "wrong key", "no network"])
def test_the_command_names_what_keeps_it_from_the_run(server, tmp_path, fault):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        variables = environment(server, tmp_path) | {"WANDB_HTTP_TIMEOUT": "2"}
        if fault == "no network":
            variables["WANDB_BASE_URL"] = f"http://127.0.0.1:{closed.getsockname()[1]}"
        else:
            variables["WANDB_API_KEY"] = "" if fault == "no key" else KEY.upper()
        command = [sys.executable, "-m", "whyrl", "doctor", ADDRESS]
        done = subprocess.run(command, env=variables, capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (2, "")
    assert ("Check the network" if fault == "no network" else "Run `wandb login`") in line
    assert KEY not in line.lower()
