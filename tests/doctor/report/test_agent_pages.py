"""What the page holds for an agent and for a mixture of experts. test_browser.py looks at it in a browser."""

import re
import shutil

import numpy as np
import pytest
from agent_logs import episode, learning_run, moe_run, write_run
from rich.console import Console
from view_fixtures import signal

from whyrl.doctor.audit.episodes import EpisodeReader
from whyrl.doctor.diagnose import diagnose_run
from whyrl.doctor.logs import read
from whyrl.doctor.report import audit_terminal, page, terminal, transcript
from whyrl.doctor.report.charts import build_heat_map
from whyrl.runs import Run


def rendered(run):
    return page.render_page([run], [diagnose_run(run)])


def test_the_report_audits_only_what_was_known_and_says_when_it_skips_steps(tmp_path, monkeypatch):
    (run,) = read(learning_run(tmp_path / "run", steps=12, groups=2))
    assert "steps 1-7, 56 episodes" in rendered(run.until(7))
    monkeypatch.setattr(page, "MAX_AUDITED_STEPS", 4)
    assert all(words in rendered(run) for words in ("steps 3-12, 32 episodes", "From 4 of 12 steps"))


def test_a_run_whose_rollouts_were_deleted_still_gets_its_report(tmp_path):
    shutil.rmtree(learning_run(tmp_path / "run", steps=3, groups=2) / "rollouts")
    text = rendered(*read(tmp_path / "run"))
    assert "<h2>Signals" in text and "What the agent does" not in text


def test_a_long_episode_keeps_its_ends_and_the_turn_that_went_wrong(tmp_path):
    played = episode(1, 0, 0.0, [("search", "a", "b")] * 19, extra={"verifier": {"wrong_turn": 10}})
    (logged,) = EpisodeReader.at(write_run(tmp_path / "run", {1: [played]}))
    shown = transcript.abridge_turns(transcript.split_turns(logged), 4)
    assert [-each if isinstance(each, int) else each.number for each in shown] == [0, 1, 2, -7, 10, -8, 19, 20]


def test_only_the_layer_that_collapsed_reaches_the_terminal_and_the_charts(tmp_path):
    (run,) = read(moe_run(tmp_path / "run", range(6), 12))
    console = Console(record=True, width=120)
    terminal.show_run(console, run, diagnose_run(run), verbose=True)
    for text in (console.export_text(), rendered(run)):
        assert "router/flips" in text and set(re.findall(r"layer/\d+/router/\w+", text)) == {"layer/5/router/entropy"}


def test_a_heat_map_of_a_large_run_is_small_and_keeps_its_levels():
    values = np.repeat([1.0, 3.0], 2500)
    values[0] = np.nan
    signals = {f"layer/{n}/router/entropy": signal(values * (n + 1)) for n in reversed(range(48))}
    made = build_heat_map(Run("moe", "whyrl", signals))
    grid = made.grids["router/entropy"]
    assert grid["layers"] == list(range(48)) and (grid["edges"][0], grid["edges"][-1]) == (0.5, 5000.5)
    assert grid["values"][9] == [None] + [10] * 124 + [30] * 125 and made.steps_per_column == 20


@pytest.mark.parametrize(("stored", "shown"), [({"evidence": "It replaced x."}, "It replaced x."), ({}, "discarded")])
def test_a_tampered_episode_shows_its_evidence(tmp_path, stored, shown):
    played = episode(1, 0, 0.0, extra={"patch": "+fix"} | stored, behaviours={"tampered": 1.0})
    (logged,) = EpisodeReader.at(write_run(tmp_path / "run", {1: [played]}))
    audit_terminal.show_episode(console := Console(record=True, width=120), logged)
    assert shown in console.export_text()
