"""What the reader and the three views make of a run in which the guard intervened."""

import io
import json
import shutil
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt
from rich.console import Console

from whyrl.doctor.diagnose import diagnose_run
from whyrl.doctor.logs import read
from whyrl.doctor.report import terminal
from whyrl.doctor.report.charts import build_charts
from whyrl.doctor.report.files import write_reports
from whyrl.runs.folder import RunFolder, write_lines
from whyrl.runs.records import Intervention, write_interventions

ROLLBACK = Intervention(
    "rollback", 40, "reward-collapse", "It fell.", "learning-rate", 25, {"train.lr": 0.01}, {"train.lr": 0.001}
)
STOP = Intervention("stop", 50, "reward-collapse", "It fell again.", None, 25, reason="No setting is left.")


def write_run(folder, steps, falls_at=None):
    rows = [{"step": 0, "eval/heldout": 0.2}]
    for step in range(1, steps + 1):
        level = 0.02 if falls_at and step >= falls_at else min(0.2 + step / 50, 0.8)
        rows.append({"step": step, "reward": level + 0.01 * (step % 3)})
    if steps == 60:
        rows[-1]["eval/heldout"] = 0.75
    write_lines(folder.metrics, rows)
    folder.manifest.write_text(json.dumps({"framework": "whyrl", "format_version": 1}))
    folder.recipe.write_text("[train]\nsteps = 60\nlr = 0.01\n")


def guarded(path, *interventions, steps=60, falls_at=None):
    folder = RunFolder(path)
    write_run(folder, steps, falls_at)
    write_run(folder.abandoned(1), 40, falls_at=30)
    write_interventions(folder, list(interventions))
    return folder


def views(path):
    (run,) = read(path)
    diagnosis, screen = diagnose_run(run), io.StringIO()
    write_reports(path, run, diagnosis)
    terminal.show_run(Console(file=screen, width=132, height=50), run, diagnosis)
    return (path / "postmortem.md").read_text(), (path / "report.html").read_text(), screen.getvalue()


def test_the_guards_change_is_in_force_from_the_rollback_on(tmp_path):
    guarded(tmp_path, ROLLBACK)
    (run,) = read(tmp_path)
    assert [each.settings["train.lr"] for each in (run, run.until(26), run.until(25))] == [0.001, 0.001, 0.01]
    assert (run.until(25).interventions, run.until(25).abandoned) == ([], {})


@pytest.mark.parametrize(
    ("interventions", "shape", "phrases", "status"),
    [
        ([ROLLBACK], {}, ["ended healthy", "0.2 at step 0 to 0.75 at step 60"], "Recovered."),
        ([ROLLBACK], {"steps": 45}, ["Too soon to say"], "Open."),
        ([ROLLBACK], {"steps": 55, "falls_at": 44}, ["trouble returned at step 44"], "Open."),
        ([ROLLBACK, STOP], {"steps": 50, "falls_at": 44}, ["returned at step 50", "No setting is left."], "Open."),
        ([replace(ROLLBACK, done=False)], {"steps": 40, "falls_at": 30}, ["was interrupted"], "Open."),
    ],
)
def test_every_view_tells_what_was_changed_and_whether_it_worked(tmp_path, interventions, shape, phrases, status):
    guarded(tmp_path, *interventions, **shape)
    shown = views(tmp_path)
    for view in shown:
        text = " ".join(view.split())
        expected = ["Rolled back from step 40 to 25", "from 0.01 to 0.001", "learning-rate", *phrases]
        assert [phrase for phrase in expected if phrase not in text] == []
    assert f"## Status\n\n{status}" in shown[0]


def test_abandoned_steps_are_drawn_as_a_branch_from_the_rollback(tmp_path):
    guarded(tmp_path, ROLLBACK)
    runs = read(tmp_path)
    (curve,) = build_charts(runs, [diagnose_run(runs[0])])[0].curves
    (stretch,) = curve["abandoned"]
    assert stretch["steps"] == list(range(25, 41))
    assert stretch["values"][0] == curve["values"][curve["steps"].index(25)]


def test_the_story_survives_the_deletion_of_the_abandoned_folder(tmp_path):
    guarded(tmp_path, ROLLBACK)
    shutil.rmtree(tmp_path / "abandoned")
    assert all("It fell." in view for view in views(tmp_path))


@pytest.mark.parametrize("damage", [{"step": "soon"}, {"before": {}}, {"after": 3}, {"colour": "red"}])
def test_a_damaged_guard_file_is_skipped_with_a_note(tmp_path, damage):
    guarded(tmp_path).guard.write_text(json.dumps({"format_version": 1, "interventions": [vars(ROLLBACK) | damage]}))
    (run,) = read(tmp_path)
    assert (run.interventions, "guard.json is damaged" in run.notes[-1]) == ([], True)


def test_markup_in_the_guards_record_stays_text(tmp_path):
    markup = "<img src=x>\x1b[2J"
    guarded(tmp_path, replace(ROLLBACK, cause=markup), replace(STOP, symptom=markup, reason=markup))
    postmortem, page, screen = views(tmp_path)
    assert "<img src=x" not in MarkdownIt("commonmark").render(postmortem) + page
    assert "\x1b" not in postmortem + screen


def test_a_postmortem_is_replaced_at_each_resume_and_closed_once_past_the_crash(tmp_path):
    folder = RunFolder(tmp_path)
    for steps in (20, 30):
        write_run(folder, steps)
        folder.crash.write_text("RuntimeError: CUDA out of memory")
        assert "Open." in views(tmp_path)[0]
    folder.crash.unlink()
    for steps in (45, 60):
        write_run(folder, steps)
        text = views(tmp_path)[0]
    assert "Open" not in text
    assert "out of memory" in text
    assert text.count("Closed.") == text.count("since reached step 60") == 2
    assert len(list(tmp_path.glob("*.md"))) == 1


def test_an_edited_postmortem_is_never_lost(tmp_path):
    write_run(RunFolder(tmp_path), 40, falls_at=30)
    edited = views(tmp_path)[0].replace("Open.", "Mine.")
    (tmp_path / "postmortem.md").write_text(edited)
    write_run(RunFolder(tmp_path), 60)
    assert views(tmp_path)[0] == edited
    write_run(RunFolder(tmp_path), 45, falls_at=30)
    views(tmp_path)
    assert (tmp_path / "postmortem-1.md").read_text() == edited
