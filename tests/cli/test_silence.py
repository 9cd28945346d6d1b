"""A watch alerts when a log goes quiet. Its clock is the test's, so nothing here waits."""

import json
import time
from contextlib import ExitStack

import pytest
from run_states import PLANNED, export, learning, own_run, trl_console

from whyrl.cli.doctor_steps import DoctorRequest
from whyrl.cli.watch import LogWatcher
from whyrl.runs.folder import append_line
from whyrl.runs.heartbeat import Heartbeat

ROWS = [{"step": row["step"], "reward": row["reward"]} for row in learning(60)]


@pytest.fixture
def watching(capsys):
    class Watching:
        def __init__(self, path):
            self.path, self.now = path, time.time()
            self.watch = LogWatcher(DoctorRequest([path], {}, None, None, None, True, False), clock=lambda: self.now)

        def after(self, seconds, *rows):
            """Let time pass, log the rows, and return the ids of the new alerts."""
            self.now += seconds
            for row in rows:
                append_line(self.path, row)
            self.watch.poll()
            documents = map(json.loads, capsys.readouterr().out.splitlines())
            return [alert["finding"]["id"] for document in documents for alert in document["alerts"]]

        def follow(self, rows, pace):
            assert [alert for row in rows for alert in self.after(pace, row)] == []

    return Watching


@pytest.mark.parametrize(("pace", "patience"), [(1, 30), (20, 80), (900, 3600)])
def test_silence_is_measured_against_the_logs_own_pace_and_alerts_once_each_time(tmp_path, watching, pace, patience):
    log = watching(tmp_path / "train.jsonl")
    log.follow(ROWS[:6], pace)
    assert (log.after(patience - 1), log.after(2), log.after(10 * patience)) == ([], ["unfinished"], [])
    log.follow(ROWS[6:9], pace)
    assert log.after(patience + 1) == ["unfinished"]
    assert log.watch.finish() == 1


def test_evaluations_may_take_much_longer_than_steps(tmp_path, watching):
    log = watching(tmp_path / "train.jsonl")
    log.after(0, *(row | ({"eval/accuracy": 0.5} if row["step"] % 10 == 0 else {}) for row in ROWS[:24]))
    log.follow(ROWS[24:29], 2)
    assert log.after(300) == []  # an evaluation is due, and the watch has not yet timed one
    log.follow([ROWS[29] | {"eval/accuracy": 0.5}, *ROWS[30:33]], 2)
    assert (log.after(1200), log.after(20)) == ([], ["unfinished"])


def test_a_log_that_prints_only_warnings_alerts_too(tmp_path, watching):
    log = watching(tmp_path / "train.jsonl")
    log.follow(ROWS[:6], 20)
    alerts = [log.after(70, {"message": "still waiting for the server"}) for _ in range(5)]
    assert alerts == [[], [], [], [], ["unfinished"]]


def test_a_log_that_has_reached_its_plan_may_be_silent(tmp_path, watching):
    log = watching(tmp_path / "train.log")
    for steps in range(PLANNED - 5, PLANNED + 1):
        log.path.write_text(trl_console(steps))
        assert log.after(20) == []
    assert (log.after(99_999), log.watch.finish()) == ([], 0)


@pytest.mark.parametrize(("end", "alerts"), [("hangs", ["unfinished"]), ("dies", ["unfinished"]), ("finishes", [])])
def test_a_run_of_whyrl_alerts_although_none_of_its_logs_changes(tmp_path, watching, end, alerts):
    folder, run = own_run(tmp_path, learning(36)), watching(tmp_path)
    with ExitStack() as process:
        heartbeat = process.enter_context(Heartbeat(folder, 3600))
        append_line(folder.metrics, learning(37)[-1])
        heartbeat.beat(run.now + 20)
        assert run.after(25) == []
        if end == "finishes":
            export(own_run(tmp_path, learning(PLANNED)), PLANNED)
        if end != "hangs":
            process.close()
        assert run.after(1 if end == "dies" else 100) == alerts
