import io
from dataclasses import replace

import pytest
import view_fixtures as made
from rich.console import Console

from whyrl.doctor.report import terminal
from whyrl.doctor.report.findings import render_findings


def printed(show, *arguments, width=80, encoding="utf-8", **options):
    stream = io.TextIOWrapper(io.BytesIO(), encoding=encoding)
    show(Console(file=stream, width=width, height=24, force_terminal=False), *arguments, **options)
    stream.seek(0)
    return stream.read()


def test_the_verdict_comes_first_and_the_rest_follows():
    text = printed(terminal.show_run, *made.broken())
    assert text.startswith("BROKEN run-a")
    expected = [
        "Roll back to step 58",
        "^60",
        "log/entropy",
        "began to climb",
        "Fix for learning-rate",
        "kl-blowup",
    ]
    assert [part for part in expected if part not in text] == []


@pytest.mark.parametrize("width", [80, 100, 200])
def test_a_crowded_diagnosis_still_fits_one_screen(width):
    run, diagnosis = made.broken()
    signals = run.signals | {f"reward/{'long_' * 20}{index}": run.signals["reward"] for index in range(30)}
    diagnosis = replace(diagnosis, story=["A long sentence. " * 9] * 8, notes=["A note."] * 9)
    lines = printed(terminal.show_run, replace(run, signals=signals), diagnosis, width=width).splitlines()
    assert len(lines) < 24
    assert max(map(len, lines)) <= width
    assert any("Fix for learning-rate" in line for line in lines)


def test_verbose_leaves_nothing_out():
    text = printed(terminal.show_run, *made.broken(), verbose=True)
    expected = ["Evidence of reward-collapse", "Fix for entropy-bonus", "val/acc", "needs kl", "train.lr"]
    assert [part for part in expected if part not in text] == []


@pytest.mark.parametrize("case", [made.broken, made.healthy, made.empty])
@pytest.mark.parametrize("width", [30, 80])
def test_an_ascii_terminal_gets_only_ascii(case, width):
    run, diagnosis = case()
    assert diagnosis.verdict.upper() in printed(terminal.show_run, run, diagnosis, encoding="ascii", width=width)
    assert printed(terminal.show_table, [run], [diagnosis], encoding="ascii", width=width).isascii()


@pytest.mark.parametrize("verbose", [False, True])
def test_text_from_a_log_stays_text(verbose):
    text = printed(terminal.show_run, *made.marked_up(), verbose=verbose, width=132)
    assert "\x1b" not in text
    assert "[bold red]x[/]" in text


def test_many_runs_take_a_row_each():
    runs, diagnoses = zip(made.broken(), made.healthy(), made.empty(), strict=True)
    rows = printed(terminal.show_table, runs, diagnoses).splitlines()[1:4]
    assert [row.split()[:2] for row in rows] == [["BROKEN", "run-a"], ["HEALTHY", "run-b"], ["INCONCLUSIVE", "empty"]]
    assert "entropy-explosion@60 +1" in rows[0]
    for width in (64, 72, 80, 100):
        assert printed(terminal.show_table, runs, diagnoses, width=width).splitlines()[1].endswith("learning-rate")


def test_long_names_that_differ_in_the_middle_stay_distinct():
    run, diagnosis = made.healthy()
    names = [
        f"/data/experiments/{name}/baseline" for name in ("a", "sweep-of-rates-1e-5-long", "sweep-of-rates-3e-5-long")
    ]
    text = printed(terminal.show_table, [run] * 3, [replace(diagnosis, name=name) for name in names])
    assert text.splitlines()[1].split()[1] == "a/baseline"
    assert "rates-1e" in text and "rates-3e" in text


def test_findings_render_without_a_run():
    text = printed(Console.print, render_findings([made.finding(onset=None)], causes=1))
    assert text.splitlines()[0] == "critical reward-collapse"
    assert "Check for learning-rate" in text
    assert "off-policy-drift" not in text


def test_a_fix_is_given_once_however_many_findings_share_it():
    text = printed(Console.print, render_findings(made.broken()[1].findings, causes=1))
    assert (text.count("Cause learning-rate"), text.count("Fix for learning-rate")) == (2, 1)


def test_beside_a_stated_cause_a_guess_is_only_named():
    text = printed(terminal.show_run, *made.broken(), width=100)
    assert "Cause learning-rate (80%)" in text
    assert "Less likely off-policy-drift (10%)" in text
    assert "Fix for off-policy-drift" not in text
    assert text.endswith("whyrl explain learning-rate\n")


def test_if_no_cause_is_stated_there_are_checks_and_no_fix():
    run, diagnosis = made.broken()
    unsure = replace(diagnosis, causes=made.ranked(0.4, 0.3), next_check="To tell, log the KL.")
    text = printed(terminal.show_run, run, unsure, width=100)
    assert "The log cannot tell the cause. To tell, log the KL." in text
    assert "learning-rate (40%)" in text and "Check for learning-rate" in text
    assert "Fix for" not in text
