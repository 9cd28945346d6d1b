"""These test each of the sandbox's guards with bounded loads, on the test's own files and loopback server."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import uuid
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import whyrl
from whyrl.envs import Unscored
from whyrl.envs.sandbox import Sandbox, bubblewrap

SMALL = {"memory_mb": 100, "disk_mb": 8, "processes": 12}
HOLD = "python3 -c 'import time; x = b\"x\" * ({} << 20); time.sleep({})'"
# Starts up to 40 sleeping children, and prints how many there have been.
FORK_MANY = """python3 -u -c 'import os, time
for n in range(1, 41):
    if not os.fork():
        time.sleep(20)
        os._exit(0)
    print(n)'"""


@pytest.fixture(scope="module")
def box():
    with Sandbox(**SMALL) as sandbox:
        yield sandbox


def running(mark):
    """Return the host's processes whose command line holds `mark`."""
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            found += [path] * (mark.encode() in path.read_bytes())
        except OSError:
            continue
    return found


def soon(condition):
    for _ in range(1200):
        if condition():
            return True
        time.sleep(0.05)
    return False


def test_files_last_and_a_command_reports_its_output_and_status(box):
    assert box.run("cat > a.txt", stdin="é" * 200_000).status == 0
    result = box.run("wc -c < a.txt; echo oops >&2; rm a.txt; exit 3")
    assert (result.output, result.status, result.limit) == ("400000\noops\n", 3, None)
    assert str(result) == "400000\noops\n[exit 3]"
    assert box.run("true", stdin=b"unread" * 100_000).status == 0
    assert [box.run(command).status for command in ("a\0b", "#" * 200_000, "echo \ud800 é")] == [126, 126, 0]


def test_a_server_on_the_host_cannot_be_reached(box):
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"echo hello > /dev/tcp/127.0.0.1/{server.getsockname()[1]}"
        assert "refused" in box.run(connect).output
        assert subprocess.run(["bash", "-c", connect]).returncode == 0


def test_the_users_files_and_variables_are_out_of_sight(tmp_path, monkeypatch):
    (tmp_path / "secret.txt").write_text("swordfish")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("TOKEN", "swordfish")
    with Sandbox() as sandbox:
        looked = sandbox.run(f"cat {tmp_path}/secret.txt ~/secret.txt /proc/*/environ; env; ls {__file__}")
        assert "swordfish" not in looked.output and looked.status
        assert sandbox.run("id -u; grep CapEff /proc/self/status").output.split() == ["65534", "CapEff:", "0" * 16]


def test_only_the_python_of_a_project_is_shown_and_it_is_read_only(tmp_path):
    venv.create(project := tmp_path / "project", symlinks=True)  # as `python -m venv .` does
    for name in ("tasks.jsonl", "lib/tasks.jsonl", "lib/clones/fix.py", "lib/shown.txt"):
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).write_text(name + "\n")
        (project / name).chmod(0o666)
    with Sandbox(python=f"{project}/bin/python", hide=[project / "lib/tasks.jsonl", project / "lib/clones"]) as sandbox:
        assert sandbox.run("python -c 'import sys; print(sys.prefix)'").output.strip() == str(project)
        seen = sandbox.run(f"cd {project}; cat tasks.jsonl lib/*.* lib/clones/* 2>/dev/null")
        assert seen.output == "lib/shown.txt\n"
        assert "Read-only" in sandbox.run(f"echo x > {project}/lib/shown.txt").output
        assert "Read-only" in sandbox.run("echo x > /dev/new").output
    with Sandbox(python=f"{project}/bin/python", hide=f"{project}/lib/tasks.jsonl") as sandbox:
        assert sandbox.run(f"cat {project}/lib/*.* 2>/dev/null").output == "lib/shown.txt\n"


def test_a_command_is_stopped_at_its_time_and_what_it_printed_is_kept(box):
    result = box.run("trap '' TERM; echo begun; sleep 100", timeout=1.5)
    assert (result.output, result.limit) == ("begun\n", "time")


def test_memory_is_limited_for_one_process_and_for_all_together(box):
    assert box.run(HOLD.format(50, 0)).status == 0
    assert "MemoryError" in box.run(HOLD.format(150, 0)).output
    assert box.run(f"for n in 1 2 3; do {HOLD.format(50, 40)} & done; wait").limit == "memory"
    assert "not implemented" in box.run("python3 -c 'import os; os.memfd_create(\"x\")'").output


def test_processes_are_limited_in_each_sandbox_by_itself(box):
    assert 8 <= max(int(word) for word in box.run(FORK_MANY).output.split() if word.isdigit()) <= 13
    assert box.run("for n in $(seq 40); do sleep 20 & done; wait").limit == "processes"
    assert box.run("for n in $(seq 8); do sleep 0.1 & done; wait").status == 0


def test_output_is_limited(box):
    result = box.run("head -c 50M /dev/zero", max_output=1000)
    assert (len(result.data), result.limit) == (1000, "output")


def test_disk_is_limited_wherever_one_can_write():
    with Sandbox(**SMALL) as sandbox:
        assert sandbox.run("head -c 5M /dev/zero > a").status == 0
        for path in ("b", "/tmp/b", "~/b", "/b"):
            assert "No space" in sandbox.run(f"head -c 5M /dev/zero > {path}; rm {path}").output
        assert "No space" in sandbox.run("head -c 80M /dev/zero > /dev/shm/b").output
        assert sandbox.run("unshare -Urm true").status  # where one could mount a disk of one's own
        assert sandbox.run("touch $(seq 3000); sleep 30").limit == "disk"
        assert sandbox.run("rm *").status == 0


def test_a_command_cannot_stop_the_supervisor_or_outlive_its_turn(box):
    box.run("kill -INT 1; kill -STOP 1; kill -KILL 1; prlimit --pid 1 --nofile=1; setsid sleep 100 &")
    assert box.run("echo x > /proc/1/fd/1").status
    assert "sleep" not in box.run("cat /proc/*/comm").output


def test_a_sandbox_outlives_its_thread_and_can_be_closed_during_a_command():
    made, mark = [], uuid.uuid4().hex
    maker = threading.Thread(target=lambda: made.append(Sandbox()))
    maker.start()
    maker.join()
    with ThreadPoolExecutor() as pool:
        command = pool.submit(made[0].run, f"exec -a {mark} sleep 100", timeout=100)
        assert soon(lambda: running(mark))
        made[0].close()
    assert isinstance(command.exception(), Unscored) and not running(mark)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_nothing_is_left_when_the_program_is_ended(tmp_path, ending):
    mark = uuid.uuid4().hex
    code = "from whyrl.envs.sandbox import Sandbox; Sandbox().run(input(), timeout=100)"
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    restore = "import signal; signal.signal(2, signal.default_int_handler); "  # a background job ignores it
    with subprocess.Popen(
        [sys.executable, "-c", restore + code], env=os.environ | {"TMPDIR": tmp_path}, **pipes
    ) as host:
        host.stdin.write(f"touch left; exec -a {mark} sleep 100\n".encode())
        host.stdin.flush()
        assert soon(lambda: running(mark))
        host.send_signal(ending)
    assert soon(lambda: not running(mark)) and not list(tmp_path.iterdir())


AS_USER = """
import json, os, sys
from whyrl.envs.sandbox import Sandbox
limits, commands = json.loads(sys.argv[1])
os.setgroups([]); os.setgid(54321); os.setuid(54321); os.chdir("/")
with Sandbox(python="/usr/bin/python3", **limits) as sandbox:
    print(json.dumps([str(sandbox.run(command)) for command in commands]))
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="the other tests already run as an ordinary user")
@pytest.mark.skipif(not Path("/usr/bin/python3").exists(), reason="it needs a Python that every user can read")
def test_the_limits_hold_for_an_ordinary_user_too():
    with tempfile.NamedTemporaryFile() as own:
        os.chown(own.name, 54321, 54321)
        commands = {
            "for n in $(seq 40); do sleep 20 & done; wait": "processes limit",
            f"for n in 1 2 3; do {HOLD.format(50, 40)} & done; wait": "memory limit",
            "head -c 20M /dev/zero > a": "No space",
            "head -c 20M /dev/zero": "output limit",
            f"cat {own.name}": "No such file",
        }
        output = subprocess.check_output([sys.executable, "-c", AS_USER, json.dumps([SMALL, list(commands)])])
    assert all(expected in result for expected, result in zip(commands.values(), json.loads(output), strict=True))


def test_whyrl_itself_is_hidden_where_it_is_installed():
    package = Path(whyrl.__file__).parent
    python = bubblewrap.find_python(sys.executable)
    assert ["--tmpfs", str(package)] == bubblewrap.mask_arguments([package.parent], python, [])[:2]


def test_without_a_sandbox_nothing_runs_and_the_error_names_the_fix(monkeypatch, tmp_path):
    fake = tmp_path / "bwrap"
    fake.touch(0o755)
    monkeypatch.setattr(shutil, "which", lambda name, **_: str(fake))
    for output, fix in (("Unknown option --disable-userns", "0.8 or newer"), ("uid map: Permission denied", "sysctl")):
        fake.write_text(f"#!/bin/sh\necho 'bwrap: {output}' >&2; exit 1")
        with pytest.raises(Unscored, match=f"{output}.*{fix}"):
            Sandbox()
    (switch := tmp_path / "switch").write_text("1\n")
    monkeypatch.setattr(bubblewrap, "UBUNTU_RESTRICTION", switch)
    with pytest.raises(Unscored, match="AppArmor profile"):
        Sandbox()
    monkeypatch.setattr(shutil, "which", lambda name, **_: None)
    with pytest.raises(Unscored, match="apt-get install bubblewrap"):
        Sandbox()
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(Unscored, match=r"needs Linux.*Docker"):
        Sandbox()
