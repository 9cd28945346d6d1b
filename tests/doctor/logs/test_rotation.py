"""A rotated log is one run, and every run has a name of its own."""

import gzip
import json

import pytest
import view_fixtures as made
from log_files import curve, write

from whyrl.cli.doctor_steps import DoctorRequest, read_and_diagnose
from whyrl.cli.watch import LogWatcher
from whyrl.doctor.logs import read


def lines(start, stop, offset=0):
    return "".join(json.dumps({"step": at, "reward": at + offset, "loss": 1}) + "\n" for at in range(start, stop))


def request(*paths):
    return DoctorRequest(list(paths), {}, None, None, None, as_json=True, verbose=False)


@pytest.mark.parametrize(
    "names",
    [
        ("metrics.jsonl.10.gz", "metrics.jsonl.9"),
        ("metrics.jsonl.1", "metrics.jsonl.2"),
        ("metrics.jsonl-20260228.gz", "metrics.jsonl-20260301"),
        ("metrics.jsonl.2026-03-01_09", "metrics.jsonl.2026-03-01_10"),
        ("metrics.2026-03-01_09-00-00.jsonl", "metrics.2026-03-01_10-00-00.jsonl"),
    ],
)
def test_parts_join_in_a_folder_under_the_live_name_and_from_a_glob(tmp_path, names):
    for name, text in zip(names, (lines(0, 5), lines(5, 10) + '{"step": 10, "rew'), strict=True):
        write(tmp_path / name, gzip.compress(text.encode()) if name.endswith(".gz") else text)
    live = write(tmp_path / "metrics.jsonl", lines(10, 15))
    for paths in ([tmp_path], [live], sorted(tmp_path.iterdir())):
        (run,) = read_and_diagnose(request(*paths)).runs
        assert (run.name, curve(run), run.restarts) == (tmp_path.name, {at: at for at in range(15)}, [])


@pytest.mark.parametrize("header", ["", "step,reward\n"])
def test_a_later_part_of_a_table_may_lack_the_header(tmp_path, header):
    write(tmp_path / "log.csv.1", "step,reward\n1,0.5\n2,0.25\n")
    (run,) = read(write(tmp_path / "log.csv", f"{header}3,0.75\n4,1\n"))
    assert curve(run) == {1: 0.5, 2: 0.25, 3: 0.75, 4: 1}


def test_parts_without_steps_are_counted_on_and_one_that_is_being_compressed_counts_once(tmp_path):
    write(tmp_path / "train.jsonl.1", [{"reward": 0.1}, {"reward": 0.2}])
    write(tmp_path / "train.jsonl.1.gz", gzip.compress(b'{"reward": 0.1}\n'))
    write(tmp_path / "train.jsonl", [{"reward": 0.3}, {"reward": 0.4}])
    (run,) = read(tmp_path)
    assert curve(run) == {1: 0.1, 2: 0.2, 3: 0.3, 4: 0.4}


def test_an_earlier_launch_is_another_run_with_another_name(tmp_path):
    write(tmp_path / "metrics.jsonl.1", lines(0, 9, offset=100))
    live = write(tmp_path / "metrics.jsonl", lines(0, 5))
    assert {run.name: len(curve(run)) for run in read(tmp_path)} == {tmp_path.name: 5, "metrics.jsonl.1": 9}
    assert len(curve(read(live)[0])) == 5


def test_a_run_folder_is_joined_too_and_a_log_cannot_take_its_name(tmp_path):
    write(tmp_path / "a/manifest.json", '{"format_version": 1, "framework": "whyrl"}')
    write(tmp_path / "a/metrics.jsonl.1", lines(0, 5))
    write(tmp_path / "a/metrics.jsonl", lines(5, 9))
    write(tmp_path / "a.jsonl", lines(0, 5, offset=100))
    assert {run.name: len(curve(run)) for run in read(tmp_path)} == {"a": 9, "a (2)": 5}


@pytest.mark.parametrize("given", [".", "metrics.jsonl"])
def test_a_watch_does_not_repeat_its_alerts(tmp_path, capsys, given):
    log, rows = tmp_path / "metrics.jsonl", made.log_lines(120, collapse_at=60)
    watcher = LogWatcher(request(tmp_path / given))

    def alerts():
        watcher.poll()
        return [alert for line in capsys.readouterr().out.splitlines() for alert in json.loads(line)["alerts"]]

    write(log, "".join(rows[:115]))
    assert alerts()
    log.rename(f"{log}.1")
    assert (alerts(), watcher.errors) == ([], [])
    write(log, "".join(rows[115:]))
    assert (alerts(), [len(curve(run)) for run in watcher.latest.runs]) == ([], [120])
    (tmp_path / "metrics.jsonl.1").rename(f"{log}.2")
    log.rename(f"{log}.1")
    write(log, "".join(made.log_lines(20, collapse_at=60)).replace('"reward": 0.', '"reward": 0.0'))
    assert alerts() == []  # A new launch has taken the name, and the old run is not news.
