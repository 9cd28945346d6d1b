import json
import sqlite3
import time
from contextlib import closing
from datetime import UTC, datetime

import numpy as np
import pytest

from whyrl.doctor.forecast import outlook_of
from whyrl.doctor.logs import read
from whyrl.doctor.logs.changes import fingerprint
from whyrl.doctor.logs.trackers import history, trackio_store
from whyrl.errors import InputError


class Store:
    """Writes the tables of trackio 0.47, or without `run_id` those of its early versions."""

    def __init__(self, path, run_id=True):
        self.connection, self.keys = sqlite3.connect(path, isolation_level=None), 1 + run_id
        names = "run_id TEXT, run_name TEXT" if run_id else "run_name TEXT"
        self.connection.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = OFF;"
            f"CREATE TABLE metrics ({names}, timestamp TEXT, step INTEGER, metrics TEXT);"
            + f"CREATE TABLE configs ({names}, config TEXT);"
            * run_id
        )

    def insert(self, table, run, *cells):
        row = [*run[-self.keys :], *cells[:-1], json.dumps(cells[-1]).encode()]
        self.connection.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", row)

    def log(self, run, steps, age=0):
        for step in steps:
            logged = datetime.fromtimestamp(int(time.time()) - age - 3 * (steps[-1] - step), UTC).isoformat()
            row = {"train/global_step": step, "train/reward": step / 100, "train/loss": "NaN" if step == 2 else 0.1}
            self.insert("metrics", run, logged, step - 1, row | {"rewards": {"_type": "trackio.histogram", "n": 3}})

    def close(self):
        self.connection.close()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my #1 project?.db"


def test_a_store_gives_each_run_with_its_settings_pace_and_status_and_is_left_untouched(path):
    with closing(Store(path)) as store:
        for run, last, age in ((("a1", "base"), 20, 9000), (("b2", "base"), 40, 5000), (("c3", "new"), 20, 0)):
            store.log(run, range(1, last + 1), age)
            store.insert("configs", run, {"max_steps": 40, "learning_rate": 1e-6, "_Created": "today"})
    before = path.read_bytes()
    runs = read(path)
    statuses = {run.name: run.activity.status for run in runs}
    assert statuses == {"base (a1)": "quiet", "base (b2)": "finished", "new": "running"}
    assert runs[2].settings["train.lr"] == 1e-6
    assert "_Created" not in runs[2].config
    assert runs[2].signals["reward"].values.tolist() == [step / 100 for step in range(1, 21)]
    assert np.isnan(runs[2].signals["loss"].values[1])
    assert not any("rewards" in key for key in runs[2].unmapped)
    assert outlook_of(runs[2], None).seconds_left == pytest.approx(60, abs=5)
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], before)


@pytest.mark.parametrize("as_folder", [False, True])
def test_a_store_is_followed_while_its_rows_are_only_in_the_write_ahead_log(path, as_folder):
    given = path.parent if as_folder else path
    with closing(Store(path, run_id=False)) as store:
        store.log(["run"], range(1, 11))
        before = fingerprint([given])
        (run,) = read(given)
        assert (run.name, run.last_step, run.notes) == ("my #1 project?/run" if as_folder else "run", 10, [])
        assert fingerprint([given]) == before
        store.log(["run"], [11])
        assert fingerprint([given]) != before
        store.connection.execute("BEGIN")
        store.log(["run"], [12])
        assert read(given)[0].last_step == 11


def test_a_damaged_row_is_reported(path):
    with closing(Store(path)) as store:
        store.log(["id", "run"], range(1, 11))
        store.connection.execute("UPDATE metrics SET metrics = '{\"train/rew' WHERE step = 4")
    (run,) = read(path)
    assert len(run.signals["reward"].steps) == 9
    assert "1 row" in run.notes[0]


def test_a_store_that_cannot_be_used_is_refused_with_the_cause(path, monkeypatch):
    monkeypatch.setattr(trackio_store, "LOCK_SECONDS", 0)
    with closing(Store(path)) as store:
        with pytest.raises(InputError, match="no training metrics"):
            read(path)
        store.log(["id", "run"], range(1, 11))
        with monkeypatch.context() as patch, pytest.raises(InputError, match="limit of 9 rows"):
            patch.setattr(history, "MAX_ROWS", 9)
            read(path)
        store.connection.executescript(
            "ALTER TABLE metrics RENAME TO other; CREATE VIEW metrics AS SELECT * FROM other"
        )
        with pytest.raises(InputError, match="not a trackio store"):
            read(path)
        store.connection.executescript("PRAGMA locking_mode = EXCLUSIVE; DELETE FROM other")
        with pytest.raises(InputError, match="locked"):
            read(path)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(InputError, match="malformed"):
        read(path)
