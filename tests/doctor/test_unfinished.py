"""A run that was killed or hangs is unfinished, and one that lives or has ended is not."""

import itertools
import json
import shutil
import struct
import time
from dataclasses import asdict, replace
from pathlib import Path

import pytest
from log_files import TRL_RUN, write
from run_states import PLANNED, aged, export, learning, own_run, save_weights, trl_console
from typer.testing import CliRunner

import whyrl
from whyrl.cli import app
from whyrl.doctor.logs import read
from whyrl.runs.folder import append_line, write_document
from whyrl.runs.heartbeat import TIMEOUT, Beat, Heartbeat, read_heartbeat

NEVER = 3600  # the heartbeat's thread stays out of the way
HOUR = 3600


def doctor(path, *options):
    """Return the exit status, the verdict and the state, having checked that the finding agrees with them."""
    result = CliRunner().invoke(app, ["doctor", str(path), "--json", *options])
    (run,) = json.loads(result.stdout)["runs"]
    assert ("unfinished" in [finding["id"] for finding in run["findings"]]) == (result.exit_code == 1)
    return result.exit_code, run["verdict"], run["status"]


def leave_beat(folder, age=0.0, **changes):
    """Leave the heartbeat of a process that no longer holds its lock."""
    with Heartbeat(folder, NEVER):
        beat = read_heartbeat(folder)
    then = time.time() - age
    write_document(folder.heartbeat, asdict(replace(beat, started=then - 900, time=then, progressed=then, **changes)))


def test_a_killed_run_is_unfinished_at_once_and_resumes_from_a_checkpoint_that_exists(tmp_path):
    folder = own_run(tmp_path, learning(36), checkpoints=[30, 35])
    folder.checkpoint(35).rename(folder.checkpoint(35).with_name("damaged-step-000035"))
    leave_beat(folder)
    assert doctor(tmp_path) == (1, "at-risk", "killed")
    printed = CliRunner().invoke(app, ["doctor", str(tmp_path)], env={"COLUMNS": "130"}).stdout
    assert "UNFINISHED" in printed
    assert "after step 36 of 100" in printed
    assert "from step 30 (checkpoints/step-000030)" in printed
    assert doctor(tmp_path, "--until", "35") == (0, "healthy", "unknown")


@pytest.mark.parametrize("steps", [0, 2, 36])
def test_a_run_without_a_heartbeat_is_alive_only_while_its_folder_is_locked(tmp_path, steps):
    folder = own_run(tmp_path, learning(steps))
    with folder.locked():
        assert doctor(tmp_path)[2] == "running"
    assert doctor(tmp_path) == (1, "at-risk", "killed")


def test_the_stored_runs_of_version_1_are_told_apart(tmp_path):
    runs = shutil.copytree(Path(__file__).parents[1] / "fixtures/runs/v1", tmp_path / "runs")
    assert doctor(runs / "killed")[::2] == (1, "killed")
    assert whyrl.diagnose(runs / "finished").status == "finished"
    assert not whyrl.diagnose(runs / "finished/abandoned/1").is_unfinished


def test_a_live_run_hangs_only_after_four_times_its_longest_pause(tmp_path):
    folder = own_run(tmp_path, learning(36))
    with Heartbeat(folder, NEVER) as heartbeat:
        started = read_heartbeat(folder).started
        assert doctor(tmp_path) == (0, "healthy", "running")
        append_line(folder.metrics, learning(37)[-1])
        heartbeat.beat(started + 500)  # this step had an evaluation
        heartbeat.beat(started + 500 + 1900)
        assert doctor(tmp_path) == (0, "healthy", "running")
        heartbeat.beat(started + 500 + 2100)
        assert doctor(tmp_path) == (1, "at-risk", "hung")
        assert "test_unfinished.py" in whyrl.diagnose(tmp_path).findings[-1].examples[0]


@pytest.mark.parametrize(("age", "status"), [(10, "running"), (TIMEOUT + 10, "killed")])
def test_a_run_on_another_machine_lives_while_its_heartbeat_is_fresh(tmp_path, age, status):
    then = time.time() - age
    write_document(own_run(tmp_path, learning(36)).heartbeat, asdict(Beat("another-node", 1, 0.0, then, then)))
    assert doctor(tmp_path)[2] == status


def test_a_finished_run_stays_finished_when_its_weights_are_moved_away(tmp_path):
    folder = export(own_run(tmp_path, learning(PLANNED), checkpoints=[PLANNED]), PLANNED)
    leave_beat(folder, age=99 * HOUR, exited=True)
    assert doctor(tmp_path) == (0, "healthy", "finished")
    shutil.rmtree(folder.model)
    assert doctor(tmp_path) == (0, "healthy", "finished")


def test_a_run_that_was_killed_during_its_export_is_unfinished(tmp_path):
    folder = export(own_run(tmp_path, learning(PLANNED), checkpoints=[PLANNED]), PLANNED)
    shutil.rmtree(folder.model)
    leave_beat(folder)
    assert doctor(tmp_path) == (1, "at-risk", "killed")
    assert "before its model was exported" in whyrl.diagnose(tmp_path).summary


@pytest.mark.parametrize("reached", [50, 70, PLANNED])
def test_the_model_of_an_earlier_end_does_not_make_a_lengthened_run_finished(tmp_path, reached):
    leave_beat(export(own_run(tmp_path, learning(reached)), 50), exited=True)
    assert doctor(tmp_path) == (1, "at-risk", "interrupted")
    diagnosis = whyrl.diagnose(tmp_path)
    assert (diagnosis.result.model_step, diagnosis.checkpoint) == (50, None)


EVALUATION_BAR = " 50%|█████     | 4/8 [00:04<00:04,  1.00s/it]\n"
CONSOLES = {
    "stops short": (trl_console(36), HOUR, (1, "at-risk", "quiet")),
    "stops in an evaluation": (trl_console(36) + EVALUATION_BAR, HOUR, (1, "at-risk", "quiet")),
    "is being written": (trl_console(36), 60, (0, "healthy", "running")),
    "was killed by the kernel": (trl_console(36) + "Killed\n", 0, (1, "broken", "crashed")),
    "got Ctrl-C": (trl_console(36) + "KeyboardInterrupt\n", 0, (1, "at-risk", "interrupted")),
    "was cancelled": (
        trl_console(36) + "slurmstepd: error: *** JOB 81 ON gpu3 CANCELLED AT 2026-03-01T10:00:00 ***\n",
        0,
        (1, "at-risk", "interrupted"),
    ),
    "was terminated": (trl_console(36) + "Terminated\n", 0, (1, "at-risk", "interrupted")),
    "reached its plan": (trl_console(PLANNED), HOUR, (0, "healthy", "finished")),
    "stopped early on purpose": (trl_console(36) + "{'train_runtime': 720.0}\n", HOUR, (0, "healthy", "finished")),
    "states no plan": (learning(36), 99 * HOUR, (0, "healthy", "unknown")),
}


@pytest.mark.parametrize(("content", "age", "expected"), CONSOLES.values(), ids=CONSOLES)
def test_another_trainers_log_is_unfinished_only_if_it_says_so(tmp_path, content, age, expected):
    assert doctor(aged(write(tmp_path / "train.log", content), age)) == expected


def test_a_trainer_state_is_as_old_as_the_last_checkpoint_and_says_nothing_once_there_is_a_later_one(tmp_path):
    history = [{"step": row["step"], "reward": row["reward"], "step_time": 20.0} for row in learning(40)]
    state = {"global_step": 40, "max_steps": PLANNED, "save_steps": 40, "log_history": history}
    path = write(tmp_path / "checkpoint-40/trainer_state.json", json.dumps(state))
    assert doctor(aged(path, 40 * 20))[2] == "running"
    assert doctor(aged(path, 2 * HOUR))[2] == "quiet"
    save_weights(tmp_path / "checkpoint-80")
    assert doctor(path)[2] == "unknown"


def test_the_pace_of_a_tensorboard_log_comes_from_its_wall_times(tmp_path):
    events, position = bytearray(next(TRL_RUN.rglob("events.out.*")).read_bytes()), 0
    times = itertools.count(1.7e9, 900)
    while position < len(events):
        struct.pack_into("<d", events, position + 13, next(times))
        position += 16 + struct.unpack_from("<Q", events, position)[0]
    (run,) = read(write(tmp_path / "events", bytes(events).replace(b"step_time", b"step_tame")))
    assert run.activity.longest_pause == 900
