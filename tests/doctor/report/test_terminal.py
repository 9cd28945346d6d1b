import io
from dataclasses import replace

import pytest
import view_fixtures as made
from rich.console import Console

from whyrl.doctor.diagnosis import NO_EVIDENCE
from whyrl.doctor.report import summary, terminal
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
    assert printed(terminal.show_table, runs, diagnoses, width=100).splitlines()[1].endswith("learning-rate")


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


def test_beside_a_cause_with_evidence_a_guess_is_only_named():
    run, diagnosis = made.broken()
    finding = made.finding()
    causes = [finding.causes[0], replace(finding.causes[1], why=NO_EVIDENCE, is_guess=True)]
    text = printed(terminal.show_run, run, replace(diagnosis, findings=[replace(finding, causes=causes)]), width=100)
    assert "Less likely off-policy-drift" in text
    assert "Fix for off-policy-drift" not in text
    assert text.endswith("whyrl explain learning-rate\n")


def test_a_suspected_schedule_comes_early_and_signals_that_add_nothing_last():
    run, diagnosis = made.broken()
    more = {"reward/only": run.signals["reward"], "truncated": made.signal([0] * 9), "lr": made.signal(range(9))}
    names = summary.signals_to_show([replace(run, signals=run.signals | more)], diagnosis.findings)
    assert names[:3] == ["reward", "entropy", "lr"]
    assert set(names[-2:]) == {"reward/only", "truncated"}


def test_a_cause_is_listed_once_and_critical_findings_lead():
    warning, critical = made.finding("truncation", "warning", 5), made.finding()
    warning = replace(warning, causes=warning.causes[::-1])
    suspects = summary.top_causes([warning, critical])
    assert [each.cause.id for each in suspects] == ["learning-rate", "entropy-bonus", "off-policy-drift"]
    assert suspects[0].explains == ["reward-collapse", "truncation"]
