import json
import os
import subprocess
import sys

import pytest
from view_fixtures import log_lines

import whyrl
from whyrl.cli import main


@pytest.fixture
def logs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "good.jsonl").write_text("".join(log_lines(120)))
    (tmp_path / "bad.jsonl").write_text("".join(log_lines(120, collapse_at=60)))
    (tmp_path / "short.jsonl").write_text("".join(log_lines(2)))
    return tmp_path


@pytest.fixture
def doctor(logs, monkeypatch, capsys):
    def doctor(*arguments):
        monkeypatch.setattr(sys, "argv", ["whyrl", "doctor", *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return doctor


@pytest.mark.parametrize(
    ("arguments", "verdicts", "status"),
    [
        ("good.jsonl", ["healthy"], 0),
        ("bad.jsonl", ["broken"], 1),
        ("short.jsonl", ["inconclusive"], 3),
        ("bad.jsonl --until 55", ["healthy"], 0),
        ("good.jsonl short.jsonl", ["healthy", "inconclusive"], 3),
        ("short.jsonl bad.jsonl good.jsonl", ["inconclusive", "broken", "healthy"], 1),
    ],
)
def test_the_exit_status_is_that_of_the_worst_verdict(doctor, arguments, verdicts, status):
    code, out, _ = doctor(*arguments.split(), "--json")
    assert ([run["verdict"] for run in json.loads(out)["runs"]], code) == (verdicts, status)


def test_json_keeps_its_keys_and_is_strict(doctor, logs):
    with (logs / "bad.jsonl").open("a") as log:
        log.write('{"step": 121, "reward": 0, "kl": NaN}\n')
    document = json.loads(doctor("bad.jsonl", "--json", "--html", "out/page.html")[1], parse_constant=pytest.fail)
    (run,) = document["runs"]
    assert document["format_version"] == 1
    assert run.keys() >= {"name", "framework", "verdict", "action", "last_good_step", "findings", "unchecked"}
    assert run["signals"]["kl"] == {"key": "kl", "points": 1, "mean": None}
    assert run["findings"][0]["causes"][0].keys() == {"id", "why", "check", "fix"}
    assert (logs / "out/page.html").read_text(encoding="utf-8").startswith("<!doctype html>")


def test_an_unreadable_path_does_not_stop_the_others(doctor, logs):
    code, out, err = doctor("gone.log", "bad.jsonl", "--json", "--postmortem", "why.md")
    assert code == 2
    assert "gone.log" in err
    assert [run["verdict"] for run in json.loads(out)["runs"]] == ["broken"]
    assert [error["path"] for error in json.loads(out)["errors"]] == ["gone.log"]
    assert "entropy-explosion" in (logs / "why.md").read_text()


def test_runs_that_share_a_name_get_unique_names(doctor, logs):
    for folder in ("a/run", "b/run"):
        (logs / folder).mkdir(parents=True)
        (logs / folder / "metrics.jsonl").write_text("".join(log_lines(30)))
    runs = json.loads(doctor("a/run", "b/run", "--json")[1])["runs"]
    assert len({run["name"] for run in runs}) == 2


def test_a_key_can_be_mapped(doctor, logs):
    (logs / "odd.jsonl").write_text("".join(log_lines(120)).replace('"reward"', '"q=1"'))
    (run,) = json.loads(doctor("odd.jsonl", "--map", "q=1=reward", "--json")[1])["runs"]
    assert run["signals"]["reward"]["key"] == "q=1"


@pytest.mark.parametrize(
    ("arguments", "fix"),
    [
        ("gone.log --json", "gone.log"),
        ("good.jsonl --map reward", "KEY=SIGNAL"),
        ("good.jsonl --map x=rewrad --watch", "Did you mean `reward`"),
        ("good.jsonl --html good.jsonl", "is being read"),
        (". --postmortem good.jsonl", "exists"),
        ("--html good.jsonl bad.jsonl", "exists"),
        ("good.jsonl --html .", "folder"),
        ("good.jsonl --html x --postmortem x", "its own file"),
        ("good.jsonl --webhook http://127.0.0.1/", "Add --watch"),
        ("good.jsonl --watch --webhook hooks", "whole URL"),
        ("good.jsonl --watch --until 5", "one of them"),
        ("- --watch", "tee"),
    ],
)
def test_bad_usage_names_the_fix_and_touches_nothing(doctor, logs, arguments, fix):
    before = {path: path.read_bytes() for path in logs.iterdir()}
    code, out, err = doctor(*arguments.split())
    assert (code, out) == (2, "")
    assert fix in err
    assert {path: path.read_bytes() for path in logs.iterdir()} == before


def test_the_verdict_is_printed_even_if_the_page_cannot_be_written(doctor):
    code, out, err = doctor("bad.jsonl", "--html", "good.jsonl/page.html")
    assert code == 2
    assert out.startswith("BROKEN")
    assert "page.html" in err


def test_a_piped_log_on_an_ascii_terminal_fits_one_screen_and_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "whyrl", "doctor", "-"]
    log = "".join(log_lines(120, collapse_at=60)).replace('"grad_norm"', '"reward/形式"')
    environment = os.environ | {"PYTHONIOENCODING": "ascii", "COLUMNS": "80", "LINES": "24", "NO_COLOR": "1"}
    done = subprocess.run(command, input=log.encode(), capture_output=True, env=environment)
    assert done.returncode == 1
    assert done.stdout.decode("ascii").startswith("BROKEN")
    assert len(done.stdout.splitlines()) < 24
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.decode().splitlines()}
    assert not imported & {"torch", "plotly", "jinja2", "httpx", "pyarrow", "sympy"}


def test_diagnose_returns_the_one_run_or_names_the_choices(logs):
    assert whyrl.diagnose("bad.jsonl").verdict == "broken"
    with pytest.raises(whyrl.InputError, match=r"holds \d runs.*run=.*good"):
        whyrl.diagnose(logs)
    assert whyrl.diagnose(logs, run="good").verdict == "healthy"
    with pytest.raises(whyrl.InputError, match="no run named `other`"):
        whyrl.diagnose("bad.jsonl", run="other")
