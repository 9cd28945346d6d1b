"""The index of rollouts, and the browser's queries."""

import pytest
from agent_logs import episode
from rollout_files import sums, write_trl, write_verl

from whyrl.doctor.logs.rollouts import RolloutFile, find_rollout_files
from whyrl.doctor.view import index as index_module
from whyrl.doctor.view.index import RolloutIndex
from whyrl.doctor.view.search import RolloutQuery, search
from whyrl.runs.folder import RunFolder, write_lines


@pytest.fixture
def index(tmp_path_factory):
    index = RolloutIndex(tmp_path_factory.mktemp("index"))
    yield index
    index.close()


def line(step, group, text, reward, **more):
    prompt = [{"role": "user", "content": f"Question {group}: «why»?"}]
    scored = {
        "reward": reward,
        "rewards": {"correct": reward},
        "stop": "stop",
        "source": "ba"[group % 2],
        "length": len(text.split()),
    }
    return (
        {"step": step, "group": 10 * step + group, "id": f"q{group}", "prompt": prompt, "completion": text}
        | scored
        | more
    )


def save(folder, step, lines):
    write_lines(RunFolder(folder).rollouts(step), lines)


def track(index, folder, load=True):
    files = [
        RolloutFile(RunFolder(folder).rollouts(step), step, "whyrl") for step in RunFolder(folder).steps("rollouts")
    ]
    index.track({"run": files or find_rollout_files(folder)})
    while load and index.load_next():
        pass


def texts(index, **query):
    return [match.row["completion"] for group in search(index, RolloutQuery(**query)).groups for match in group.matches]


def test_episodes_are_searched_filtered_and_sorted(index, tmp_path):
    folder = tmp_path / "lr=1e-5 [a]*"  # DuckDB would take this for a partition and a pattern.
    odd = "100% sure; DROP TABLE episodes; ' \\ (.*"
    save(folder, 1, [line(1, 0, "one", 0.0), line(1, 0, "Один two", 1.0), line(1, 1, odd, 0.5)])
    save(folder, 3, [line(3, 0, "a b c d", 0.0, stop="length"), line(3, 1, "lost", None, error="The grader failed.")])
    track(index, folder)
    assert texts(index) == ["a b c d", "lost", "Один two", "one", odd]
    cases = [
        ({"text": "ОДИН"}, ["Один two"]),
        *(({"text": text}, [odd]) for text in ("%", "'", "\\", "(.*", "; drop table episodes;")),
        ({"text": "_"}, []),
        ({"text": "b  c"}, ["a b c d"]),
        ({"text": "b\nc\u00a0"}, ["a b c d"]),
        ({"text": "1: «WHY", "within": "prompt"}, ["lost", odd]),
        ({"text": "role", "within": "prompt"}, []),
        ({"first": 2}, ["a b c d", "lost"]),
        ({"step": 900}, ["a b c d", "lost"]),
        ({"min_reward": 0.5, "max_reward": 0.9}, [odd]),
        ({"correctness": "right"}, ["Один two"]),
        ({"correctness": "wrong", "last": 1}, ["one", odd]),
        ({"correctness": "unknown"}, ["lost"]),
        ({"min_length": 2, "max_length": 4, "sort": "length", "order": "asc"}, ["Один two", "a b c d"]),
        ({"source": "a"}, ["lost", odd]),
        ({"stop": "length"}, ["a b c d"]),
        ({"sort": "reward"}, ["Один two", odd, "a b c d", "one", "lost"]),
        ({"sort": "correctness", "order": "asc"}, ["a b c d", "one", odd, "Один two", "lost"]),
        ({"sort": "source", "order": "asc", "last": 1}, [odd, "Один two", "one"]),
        ({"page": 2}, []),
    ]
    assert [texts(index, **query) for query, _ in cases] == [expected for _, expected in cases]

    found = search(index, RolloutQuery(text="one"))
    (group,) = found.groups
    assert (found.total, group.size, group.mean_reward, group.is_zero_variance) == (1, 2, 0.5, False)
    assert [(each.first, each.matches, each.episodes) for each in found.bins] == [(1, 1, 3), (3, 0, 2)]
    row = group.matches[0].row
    assert texts(index, group=row["group_key"]) == ["Один two", "one"]
    assert texts(index, prompt=row["prompt_key"], order="asc") == ["Один two", "one", "a b c d"]


def test_pages_hold_every_episode_once(index, tmp_path):
    save(tmp_path, 1, [line(1, at % 5, str(at), at % 2) for at in range(150)])
    track(index, tmp_path)
    found = [text for page in (1, 2, 3) for text in texts(index, sort="reward", page=page)]
    assert sorted(map(int, found)) == list(range(150))


def test_a_step_that_is_asked_for_is_loaded_ahead_of_the_others(index, tmp_path):
    for step in (1, 2, 3):
        save(tmp_path, step, [line(step, 0, f"at {step}", 1.0)])
    track(index, tmp_path, load=False)
    index.load_next()
    assert (texts(index), texts(index, step=1)) == (["at 3"], ["at 1"])
    overview = search(index, RolloutQuery()).overview
    assert (overview.steps, overview.files_loaded, overview.files) == ([1, 2, 3], 2, 3)


def test_the_index_follows_files_that_are_torn_rewritten_and_deleted(index, tmp_path):
    for step in (1, 2):
        save(tmp_path, step, [line(step, 0, f"at {step}", float("nan")), line(step, 0, "whole", 1.0)])
    second = RunFolder(tmp_path).rollouts(2)
    second.write_bytes(second.read_bytes()[:-20])
    track(index, tmp_path)
    assert texts(index) == ["at 2", "whole", "at 1"]
    assert search(index, RolloutQuery()).overview.problems == [
        "Skipped what is not a whole episode: step-000002.jsonl, line 2."
    ]
    save(tmp_path, 2, [line(2, 0, "after a rollback", 1.0)])
    second.write_text(second.read_text(), encoding="utf-16")
    track(index, tmp_path, load=False)
    assert "at 2" in texts(index)  # until the new rows have arrived
    track(index, tmp_path)
    assert texts(index) == ["after a rollback", "whole", "at 1"]
    second.unlink()
    track(index, tmp_path)
    assert texts(index) == ["whole", "at 1"] and search(index, RolloutQuery()).overview.problems == []


@pytest.mark.parametrize("write", [write_trl, write_verl])
def test_another_trainers_groups_have_their_components(index, tmp_path, write):
    for step in (5, 10):
        write(tmp_path, step, sums())
    track(index, tmp_path)
    found = search(index, RolloutQuery(step=6))
    assert (found.query.first, found.overview.length_unit) == (5, "characters")
    assert [[each.row["reward"] for each in group.matches] for group in found.groups] == [[1.25, 0.25]] * 2
    first = found.groups[0].matches[0]
    assert 0.25 in first.components.values() and first.row["score"] == 1
    assert texts(index, prompt=first.row["prompt_key"], correctness="wrong") == ["It is 2."] * 2


def test_an_agents_calls_and_results_are_searched_but_not_its_prompt(index, tmp_path):
    save(tmp_path, 1, [episode(1, 0, calls=[("open_page", 'say "Cusco"', "No passage matches.")]), episode(1, 0)])
    track(index, tmp_path)
    totals = [
        search(index, RolloutQuery(text=text)).total for text in ("open_page", 'y "cusco', "passage", "Lima", "born")
    ]
    assert totals == [1, 1, 1, 2, 0]
    (match,) = search(index, RolloutQuery(text="passage")).groups[0].matches
    assert [call.name for call in match.transcript.calls] == ["open_page"]


def test_rows_are_not_doubled_after_a_load_that_failed(index, tmp_path, monkeypatch):
    for count, sql in ((2, index_module.INSERT), (3, "SELECT error('The disk is full.')"), (4, index_module.INSERT)):
        monkeypatch.setattr(index_module, "INSERT", sql)
        save(tmp_path, 1, [line(1, 0, "text", 1.0)] * count)
        track(index, tmp_path)
        found = search(index, RolloutQuery())
        assert (found.total, len(found.overview.problems)) == ((2, 1) if count == 3 else (count, 0))
