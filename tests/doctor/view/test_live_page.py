"""What the live page holds as logs come and go, without a server."""

import json

import pytest
import view_fixtures as made
from rollout_files import sums, write_lines, write_verl

from whyrl.cli import doctor_steps
from whyrl.cli.doctor_steps import DoctorRequest
from whyrl.cli.follow import LogFollower
from whyrl.doctor.view.index import RolloutIndex
from whyrl.doctor.view.live_page import LivePage
from whyrl.doctor.view.search import RolloutQuery


@pytest.fixture
def refresh(tmp_path, tmp_path_factory):
    page = LivePage([tmp_path], RolloutIndex(tmp_path_factory.mktemp("index")))
    follower = LogFollower(DoctorRequest([tmp_path], {}, None, None, None, False, False), assumes_live=False)

    def refresh():
        page.update_rollout_files()
        while page.index.load_next():
            pass
        if result := follower.poll():
            page.set_diagnoses(result.runs, result.diagnoses, result.page_outlooks)
        page.update_snapshot()
        return page

    yield refresh
    page.index.close()


def write_log(path, collapse_at=None):
    return write_lines(path, map(json.loads, made.log_lines(120, collapse_at)))


def test_a_broken_run_stays_on_the_page_when_its_log_is_deleted(refresh, tmp_path):
    write_log(tmp_path / "aa/metrics.jsonl")
    assert refresh().snapshot.title == "healthy: aa"
    log = write_log(tmp_path / "bb/metrics.jsonl", 60)
    assert refresh().snapshot.title == "1 broken; 1 healthy"
    log.unlink()
    state = json.loads(refresh().state_as_json(0))
    assert state["snapshot"]["title"] == "1 broken; 1 healthy" and "The log of bb" in state["problems"][0]
    write_log(log)
    state = json.loads(refresh().state_as_json(0))
    assert (state["snapshot"]["title"], state["problems"]) == ("2 healthy", [])


def test_a_reading_that_failed_is_tried_again_although_the_log_has_not_changed(refresh, tmp_path, monkeypatch):
    write_log(tmp_path / "metrics.jsonl", 60)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(doctor_steps, "read_and_diagnose", lambda request: 1 / 0)
        refresh()
    assert refresh().snapshot.title.startswith("broken")


def test_groups_are_told_apart_across_files_and_sources_and_a_link_counts_nothing_twice(refresh, tmp_path):
    def rows(prompt, reward, **more):
        return [{"step": 1, "prompt": prompt, "completion": "Yes.", "reward": reward, **more}] * 2

    write_lines(tmp_path / "rollouts/rank0.jsonl", rows("A", 1) + rows("C", 1, problem_id=0, data_source="math"))
    write_lines(tmp_path / "rollouts/rank1.jsonl", rows("B", 0) + rows("D", 0, problem_id=0, data_source="code"))
    (tmp_path / "rollouts/latest.jsonl").symlink_to("rank1.jsonl")
    html = refresh().render_rollouts(RolloutQuery())
    assert "8 episodes" in html and html.count("zero variance") == 4
    assert len({link.partition('"')[0] for link in html.split("prompt=")[1:]}) == 4


def test_a_completion_is_shown_as_written_but_for_a_real_key(refresh, tmp_path):
    key = "hf_" + "aB3" * 12
    code = f"token = tokens_list2\n{'x' * 24_970} {key} {'x' * 49_000}\n{key}"
    write_lines(tmp_path / "rollouts/1.jsonl", [{"prompt": "Write code.", "completion": code, "reward": 1}])
    page = refresh()
    for html in (page.render_rollouts(RolloutQuery()), page.snapshot.html):
        assert "token = tokens_list2" in html and "aB3" not in html


def test_rollouts_that_several_paths_lead_to_are_one_run(tmp_path):
    files = [write_verl(tmp_path / "run/rollouts", step, sums()) for step in (1, 2)]
    log = write_log(tmp_path / "run/train.jsonl")
    page = LivePage([*files, log, tmp_path / "run/rollouts"], RolloutIndex(tmp_path))
    page.update_rollout_files()
    assert [len(page.index.entries(run)) for run in page.index.runs.values()] == [2]
    page.index.close()


def test_rollouts_that_come_before_their_log_do_not_stay_as_a_run_of_their_own(tmp_path):
    paths = [tmp_path / "a/train.jsonl", tmp_path / "dump"]
    page = LivePage(paths, RolloutIndex(tmp_path))
    follower = LogFollower(DoctorRequest(paths, {}, None, None, None, False, False), assumes_live=False)
    for step in (1, 2, 3):
        write_verl(paths[1], step, sums())
        if step > 1:
            write_lines(paths[0], [{"step": at, "reward": 0.75, "grad_norm": 1.0} for at in range(1, step + 1)])
        result = follower.poll()
        page.set_diagnoses(result.runs, result.diagnoses, result.page_outlooks)
        page.update_snapshot()
        assert (len(page.snapshot.data["names"]), page.problems["gone"]) == (1, [])
    page.index.close()
