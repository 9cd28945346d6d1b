import json
import re
from dataclasses import replace

import view_fixtures as made
from markdown_it import MarkdownIt

from whyrl.doctor.logs import read
from whyrl.doctor.report.charts import build_charts
from whyrl.doctor.report.differences import MatchedValues, compare_at_matched_steps, compare_settings
from whyrl.doctor.report.files import write_reports
from whyrl.doctor.report.page import choose_samples, render_page
from whyrl.doctor.report.postmortem import render_postmortem
from whyrl.runs import Run, Sample


def test_a_healthy_run_gets_a_page_and_no_postmortem(tmp_path):
    write_reports(tmp_path, *made.healthy())
    assert [path.name for path in tmp_path.iterdir()] == ["report.html"]


def test_a_postmortem_holds_what_the_log_knows_and_leaves_the_rest_blank(tmp_path):
    (tmp_path / "manifest.json").write_text(json.dumps({"model_revision": "abc123"}))
    write_reports(tmp_path, *made.broken())
    text = (tmp_path / "postmortem.md").read_text()
    sections = dict(section.split("\n\n", 1) for section in text.split("\n## ")[1:])
    assert sections["First signal to move"].startswith("entropy, at step 60")
    assert "learning-rate" in sections["Hypotheses, ranked"].splitlines()[0]
    assert "abc123" in sections["Manifest"]
    for unknown in ("What changed", "Confirmed cause", "Fix applied", "Outcome"):
        assert sections[unknown].startswith("_To fill in")


def test_notes_in_an_earlier_postmortem_survive_as_does_a_torn_manifest(tmp_path):
    (tmp_path / "manifest.json").write_text('{"torn": ')
    (tmp_path / "postmortem.md").write_text("my notes")
    write_reports(tmp_path, *made.broken())
    write_reports(tmp_path, *made.broken())
    assert (tmp_path / "postmortem-1.md").read_text() == "my notes"
    assert len(list(tmp_path.glob("*.md"))) == 2


def test_the_page_states_a_cause_only_if_it_is_likely_enough():
    run, diagnosis = made.empty()
    assert "Cause (60%): The learning rate" in render_page([run], [replace(diagnosis, causes=made.ranked(0.6))])
    page = render_page([run], [replace(diagnosis, causes=made.ranked(0.59), next_check="To tell, log the KL.")])
    assert "Cause (" not in page
    assert "The log cannot tell the cause. To tell, log the KL." in page


def test_markup_stays_text_in_a_postmortem():
    html = MarkdownIt("commonmark").render(render_postmortem(*made.marked_up()))
    assert [tag for tag in ("<img", "<script", "<a ", "<!--", "\x1b") if tag in html] == []
    assert "<h2>Manifest</h2>" in html


def test_samples_come_from_just_before_the_onset_and_from_the_end():
    before, after = choose_samples(made.broken()[0].samples, onset=60)
    assert [(sample.step, sample.reward) for sample in before.samples] == [(50, 1), (50, 0.5), (50, 0)]
    assert after.heading == "After the onset: step 120"


def test_samples_are_not_called_before_an_onset_that_they_follow():
    assert [each.heading.split()[0] for each in choose_samples(made.broken()[0].samples, onset=3)] == ["After", "After"]


def test_only_settings_that_differ_are_listed():
    runs = [made.broken()[0], made.healthy()[0], made.empty()[0]]
    assert compare_settings(runs).differing == {"train.lr": ["0.0001", "1e-06", "not logged"]}


def test_runs_are_compared_at_steps_that_both_reached():
    long, short = (Run("run", "trl", {"reward": made.signal(range(1, steps + 1))}) for steps in (100, 10))
    assert compare_at_matched_steps([long, short]) == [MatchedValues("reward", 10, 10, [10.0, 10.0])]


def test_a_thinned_curve_keeps_every_step_near_an_onset():
    run, diagnosis = made.broken(steps=50_000)
    (curve,) = build_charts([run], [diagnosis])[0].curves
    assert set(range(1, 170)) <= set(curve["steps"])
    assert len(curve["steps"]) < 4200


def test_a_long_run_makes_a_page_of_bounded_size():
    run, diagnosis = made.healthy(steps=100_000)
    short = replace(run, signals={name: signal.until(10) for name, signal in run.signals.items()})
    assert len(render_page([run], [diagnosis])) - len(render_page([short], [diagnosis])) < 400_000


def test_settings_that_whyrl_does_not_know_are_compared_too_and_metrics_are_not(tmp_path):
    def run(name, clipped, **settings):
        rows = [{"step": at, "reward": at / 9, "odd_metric": clipped * at, "note": f"step {at}"} for at in range(9)]
        (tmp_path / name).write_text("".join(json.dumps(row | settings) + "\n" for row in rows))
        return read(tmp_path / name)[0]

    first = run("a.jsonl", 0, loss_type="no_baseline", learning_rate=1e-5, mystery=8, api_key="k3y-" + "a1" * 12)
    second = run("b.jsonl", 1, loss_type="grpo_clip", learning_rate=1e-4, mystery=8.0, only_here="yes please")
    found = compare_settings([first, second])
    assert found.differing == {"learning_rate": ["1e-05", "0.0001"], "loss_type": ["no_baseline", "grpo_clip"]}
    assert found.partly_logged == {"api_key": ["***", "not logged"], "only_here": ["not logged", "yes please"]}


def test_completions_are_not_ranked_by_a_reward_that_they_lack():
    def chosen(*rewards):
        (section,) = choose_samples([Sample(1, "p", "c", reward) for reward in rewards], None)
        return [sample.reward for sample in section.samples], section.caption

    assert chosen(None, None) == ([None, None], "These completions have no logged reward.")
    assert chosen(0.0, None, 1.0) == ([1.0, 0.0], "The completions with the highest and the lowest reward.")
    assert chosen(0.0, 0.0)[1] == "No scored completion here has another reward than 0."


def test_a_long_list_of_signals_is_shortened_by_whole_names():
    run, diagnosis = made.healthy()
    more = {f"behaviour/kind_number_{n}": made.signal([0.1, 0.5, 0.2]) for n in range(24)}
    page = render_page([replace(run, signals=run.signals | more)], [diagnosis])
    assert re.search(r"<summary>\d+ more: [\w/]+(, [\w/]+)+ and \d+ more</summary>", page)
