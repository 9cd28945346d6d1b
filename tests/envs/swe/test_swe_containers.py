"""These run Podman on an image that is laid out like SWE-bench's and built from this machine's own programs."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from swe_tasks import FIX, FIX_ADD, git, make_clone, open_task, play

from whyrl import InputError
from whyrl.envs import Unscored
from whyrl.envs.sandbox import Sandbox

IMAGE = "localhost/whyrl-test:latest"
PROGRAMS = "bash sh git tar find python3 cat cp rm mkdir sed grep xargs tail head sleep ls seq"
CONDA = 'conda() { [ "$*" = "activate testbed" ] && export CONDA_DEFAULT_ENV=testbed; }\n'


def build_root(root):
    programs = [Path("/usr/bin", name) for name in PROGRAMS.split()]
    library = Path("/usr/lib", Path("/usr/bin/python3").resolve().name)
    linked = subprocess.run(
        ["ldd", *programs, *library.glob("lib-dynload/*.so")], capture_output=True, text=True
    ).stdout
    for path in {*programs, *map(Path, re.findall(r"(/\S+) \(0x", linked))}:
        (copy := root / path.relative_to("/")).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
    shutil.copytree(
        library, root / library.relative_to("/"), symlinks=True, ignore=shutil.ignore_patterns("config-*", "test")
    )
    (root / "bin").symlink_to("usr/bin")
    for folder in ("opt/miniconda3/envs/testbed", "opt/miniconda3/bin", "tmp"):
        (root / folder).mkdir(parents=True)
    (root / "opt/miniconda3/bin/activate").write_text(CONDA)
    row = make_clone(root / "testbed")
    git(root / "testbed", "checkout", "-q", row["base_commit"])
    (root / "testbed/build").write_text("compiled")
    return row


@pytest.fixture(scope="module")
def row(tmp_path_factory):
    needed = [shutil.which("podman"), *(shutil.which(name, path="/usr/bin") for name in PROGRAMS.split())]
    if not all(needed) or subprocess.run(["podman", "info"], capture_output=True).returncode:
        pytest.skip("Podman does not work here")
    folder = tmp_path_factory.mktemp("image")
    made = build_root(folder / "root")
    subprocess.run(["tar", "-C", folder / "root", "-cf", folder / "root.tar", "."], check=True)
    name = f"{IMAGE}-{os.getpid()}"
    subprocess.run(["podman", "import", "-q", "-c", "ENV PATH=/usr/bin", folder / "root.tar", name], check=True)
    try:
        plain = ["podman", "run", "--rm", "--network=none", "--ulimit=nofile=1024", "--ulimit=nproc=1024", name, "ls"]
        if (tried := subprocess.run(plain, capture_output=True, text=True)).returncode:
            pytest.skip(f"Podman runs no container here: {tried.stderr}")
        yield made | {"image": name}
    finally:
        subprocess.run(["podman", "rmi", name], check=True)  # which fails if a container was left behind


def test_a_task_runs_in_its_image(row, tmp_path):
    task = open_task(row, tmp_path, sandbox="podman")
    look = (
        "echo $CONDA_DEFAULT_ENV $PWD; cat build; git log --all --format=%s; git cat-file --batch-all-objects --batch"
    )
    right, half = play(task, look, FIX), play(task, FIX_ADD)
    assert right.shown[0].startswith("testbed /testbed\ncompiledbase\n") and "a + b" not in right.shown[0]
    assert (right.reward, half.reward, half.partial) == (1, 0, 0.25)


def test_the_limits_hold_in_a_container(row, monkeypatch):
    monkeypatch.setenv("no_proxy", "swordfish")
    hold = "python3 -c 'import time; x = b\"x\" * (50 << 20); time.sleep(40)'"
    with (
        Sandbox(image=row["image"], engine="podman", memory_mb=100, disk_mb=8, processes=12) as sandbox,
        socket.create_server(("127.0.0.1", 0)) as server,
    ):
        assert sandbox.run(f"echo hello > /dev/tcp/127.0.0.1/{server.getsockname()[1]}").status
        assert "swordfish" not in sandbox.run("export").output and sandbox.run("ls -A").output == ""
        assert sandbox.run("sleep 100", timeout=0.2).limit == "time"
        assert sandbox.run("for n in $(seq 40); do sleep 20 & done; wait").limit == "processes"
        assert sandbox.run(f"for n in 1 2 3; do {hold} & done; wait").limit == "memory"
        assert "No space" in sandbox.run("head -c 20M /dev/zero > a").output
        assert "Read-only" in sandbox.run("echo > /a").output


def test_docker_is_asked_for_swe_benchs_image_and_its_failure_is_unscored(tmp_path, monkeypatch):
    row, log = make_clone(tmp_path / "clone"), tmp_path / "log"
    (tmp_path / "docker").write_text(
        f"#!{sys.executable} -S\nimport json, sys\nprint(json.dumps(sys.argv[1:]), file=open({str(log)!r}, 'a'))\n"
        "sys.exit('no such thing' if sys.argv[1] == 'image' or '--interactive' in sys.argv else 0)"
    )
    (tmp_path / "docker").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(Unscored, match="does not start: no such thing"):
        play(open_task(row, tmp_path, sandbox="docker"))
    asked = [json.loads(line) for line in log.read_text().splitlines()]
    assert [arguments[0] for arguments in asked] == ["info", "image", "pull", "image", "run", "run"]
    assert all("docker.io/swebench/sweb.eval.x86_64.acme_1776_shop-1:latest" in each for each in asked[1:])
    assert {"--network=none", "--read-only", "--rm", "--user=65534:65534"} <= set(asked[-1])
    assert "notmpcopyup" not in str(asked)
    with pytest.raises(InputError, match="`podman` is not installed"):
        open_task(row, tmp_path, sandbox="podman")
