"""Rows are read in the order in which they happened, however the file is sorted."""

import json
import random
from datetime import UTC, datetime, timedelta

import pytest
from log_files import curve, read_one

from whyrl.errors import InputError

REWARDS = [number / 100 for number in range(1, 31)]
CURVE = dict(enumerate(REWARDS, 1))
TIMES = [datetime(2026, 1, 31, 22, tzinfo=UTC) + timedelta(minutes=10 * row) for row in range(30)]
FORMATS = [
    "%Y-%m-%d %H:%M:%S",
    "%Y-%m-%dT%H:%M:%S.%fZ",
    "%d.%m.%Y %H:%M",
    "%d/%m/%Y %H:%M:%S",
    "%m/%d/%y %I:%M %p",
    "%a %b %d %H:%M:%S %Y",
    "%Y%m%d-%H%M%S",
]


def table(header, rows):
    return header + "\n" + "".join(";".join(map(str, row)) + "\n" for row in rows)


def shuffled(rows):
    return random.Random(0).sample(list(rows), len(rows))


@pytest.mark.parametrize("arrange", [list, reversed, shuffled])
def test_rows_with_no_step_are_ordered_by_their_time(tmp_path, arrange):
    clocks = {form: [time.strftime(form) for time in TIMES] for form in FORMATS}
    clocks["seconds"] = [time.timestamp() for time in TIMES]
    clocks["milliseconds"] = [int(time.timestamp() * 1000) for time in TIMES]
    clocks["spreadsheet days"] = [time.timestamp() / 86_400 + 25_569 for time in TIMES]
    for form, times in clocks.items():
        rows = arrange(list(zip(times, REWARDS, strict=True)))
        assert curve(read_one(tmp_path, table("timestamp;reward", rows))) == CURVE, form


def test_newest_first_is_read_backwards_in_every_format(tmp_path):
    rows = list(zip(TIMES, REWARDS, strict=True))[::-1]
    logs = [
        "".join(json.dumps({"created_at": time.isoformat(), "reward": reward}) + "\n" for time, reward in rows),
        "".join(f"{time:%Y-%m-%d %H:%M:%S} INFO reward={reward} loss=0.1\n" for time, reward in rows),
        "".join(f"{time:%Y-%m-%d %H:%M:%S} {{'loss': 0.1, 'reward': {reward}}}\n" for time, reward in rows),
        "".join(f"{{'loss': 0.1, 'reward': {reward}, 'epoch': {reward}}}\n" for _, reward in rows),
        table("date;time;reward", [(f"{time:%d.%m.%Y}", f"{time:%H:%M}", reward) for time, reward in rows]),
        table("time;reward", [(f"{time:%H:%M:%S}", reward) for time, reward in rows]),
        table("elapsed;reward", [((time - TIMES[0]).seconds, reward) for time, reward in rows]),
        table("step;reward", list(CURVE.items())[::-1]),
    ]
    for log in logs:
        run = read_one(tmp_path, log)
        assert curve(run) == CURVE, log
        assert not run.restarts
        assert any("newest first" in note for note in run.notes), log


def test_a_countdown_or_the_time_of_a_step_does_not_reorder_rows(tmp_path):
    rows = [(f"0:{40 - row}:00", 60 - row, reward) for row, reward in CURVE.items()]
    assert curve(read_one(tmp_path, table("eta;time;reward", rows))) == CURVE


def test_the_end_of_daylight_saving_time_does_not_reorder_rows(tmp_path):
    times = [time - timedelta(hours=row >= 15) for row, time in enumerate(TIMES)]
    rows = [(f"{time:%Y-%m-%d %H:%M}", reward) for time, reward in zip(times, REWARDS, strict=True)]
    assert curve(read_one(tmp_path, table("timestamp;reward", rows))) == CURVE


def test_dates_whose_order_depends_on_the_locale_are_refused(tmp_path):
    rows = zip(["01/02/2026", "03/01/2026", "02/03/2026", "01/01/2026"], REWARDS, strict=False)
    with pytest.raises(InputError, match="may have the day or the month first"):
        read_one(tmp_path, table("date;reward", rows))
