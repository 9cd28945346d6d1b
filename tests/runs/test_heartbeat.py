import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace

from whyrl.runs.folder import RunFolder, append_line
from whyrl.runs.heartbeat import TIMEOUT, Heartbeat, is_alive, read_heartbeat

NEVER = 3600  # the thread stays out of the way, and the test calls `beat` with a time of its own

TRAINER = """
import os, pathlib, sys
from whyrl.runs.folder import RunFolder
from whyrl.runs.heartbeat import Heartbeat

with Heartbeat(RunFolder(pathlib.Path(sys.argv[1]))):
    if os.fork() == 0:
        print("the worker has started", flush=True)
    sys.stdin.read()
"""


def alive(folder):
    return is_alive(folder, read_heartbeat(folder), time.time())


def test_a_run_is_alive_until_it_exits_and_its_copy_never_is(tmp_path):
    folder = RunFolder(tmp_path / "run")
    folder.path.mkdir()
    with Heartbeat(folder, NEVER):
        assert alive(folder)
        assert not alive(RunFolder(shutil.copytree(folder.path, tmp_path / "copy")))
    assert not alive(folder)
    assert [path.name for path in folder.path.iterdir()] == ["heartbeat.json"]


def test_a_killed_run_is_dead_at_once_although_its_forked_worker_lives(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", TRAINER, tmp_path], **pipes) as trainer:
        trainer.stdout.readline()
        assert alive(RunFolder(tmp_path))
        os.kill(trainer.pid, signal.SIGKILL)
        trainer.wait()
        assert not alive(RunFolder(tmp_path))


def test_another_machine_goes_by_the_age_of_the_last_beat(tmp_path):
    folder = RunFolder(tmp_path)
    with Heartbeat(folder, NEVER):
        beat = replace(read_heartbeat(folder), host="another-node")
    assert is_alive(folder, beat, beat.time + TIMEOUT - 1)
    assert not is_alive(folder, beat, beat.time + TIMEOUT + 1)


def test_a_beat_records_progress_only_when_a_step_was_logged_and_a_resumed_run_keeps_its_pace(tmp_path):
    folder = RunFolder(tmp_path)
    with Heartbeat(folder, NEVER) as heartbeat:
        started = read_heartbeat(folder).started
        append_line(folder.metrics, {"step": 1})
        heartbeat.beat(started + 40)
        heartbeat.beat(started + 500)
        beat = read_heartbeat(folder)
    assert (beat.time, beat.progressed, beat.longest_pause) == (started + 500, started + 40, 40)
    assert any(call.startswith("test_heartbeat.py:") for call in beat.stack)
    with Heartbeat(folder, NEVER):
        assert read_heartbeat(folder).longest_pause == 40


def test_a_damaged_heartbeat_is_ignored(tmp_path):
    for damage in ("", "{", '{"format_version": 1, "time": "soon"}'):
        RunFolder(tmp_path).heartbeat.write_text(damage)
        assert read_heartbeat(RunFolder(tmp_path)) is None
