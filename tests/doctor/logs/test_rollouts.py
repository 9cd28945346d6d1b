"""Every trainer's rollouts are found, and read into records of one shape."""

import json

from tests.support.rollout_files import sums, write_lines, write_trl, write_verl
from whyrl.doctor.logs.rollouts import find_rollout_files, find_rollouts_beside, read_rollouts


def records(path):
    return [record for file in find_rollout_files(path) for _, record in read_rollouts(file)]


def test_trl_gives_components_their_sum_and_the_advantage(tmp_path):
    write_trl(tmp_path, 10, sums())
    write_trl(tmp_path, 9, sums())
    assert [(file.step, file.trainer) for file in find_rollout_files(tmp_path)] == [(9, "trl"), (10, "trl")]
    read = records(tmp_path)
    assert [record["group"] for record in read[:4]] == [0, 0, 1, 1]
    assert read[1] == {
        **{"step": 9, "group": 0, "prompt": "What is 0 + 1?", "completion": "It is 2.", "answer": None},
        **{"reward": 0.25, "rewards": {"accuracy_reward": 0.0, "format_reward": 0.25}, "score": 0.0},
        **{"advantage": -0.5, "stop": None, "error": None},
    }


def test_verl_is_read_in_step_order_without_its_validation_or_metrics(tmp_path):
    for step in (10, 2):
        write_verl(tmp_path / "rollout_data", step, sums())
    write_verl(tmp_path / "validation_data", 5, sums())
    write_lines(tmp_path / "metrics.jsonl", [{"step": 1, "data": {"critic/score/mean": 0.5}}])
    assert [(file.step, file.trainer) for file in find_rollout_files(tmp_path)] == [(2, "verl"), (10, "verl")]
    first = records(tmp_path)[0]
    assert (first["reward"], first["score"], first["answer"]) == (1.25, 1.0, "1")
    assert first["rewards"] == {"acc": 1.0, "format": 0.25}


def test_whyrl_keeps_its_line_without_segments_and_marks_a_torn_one(tmp_path):
    (tmp_path / "manifest.json").write_text(json.dumps({"framework": "whyrl"}))
    line = {"step": 3, "group": 7, "id": "a", "prompt": "p", "completion": "c", "rewards": {"correct": 1.0}}
    path = write_lines(tmp_path / "rollouts/step-000003.jsonl", [line | {"segments": [{"mask": [0, 1, 1]}]}])
    write_lines(tmp_path / "abandoned/1/rollouts/step-000004.jsonl", [line])
    path.write_text(path.read_text() + '{"step": 3, "gro')
    assert records(tmp_path) == [line | {"score": 1.0, "length": 2}, None]


def test_a_metric_log_leads_to_its_own_run_only(tmp_path):
    own = write_trl(tmp_path / "a", 1, sums())
    write_trl(tmp_path / "b", 1, sums())
    assert [file.path for file in find_rollouts_beside(tmp_path / "a/checkpoint-5/trainer_state.json")] == [own]
    assert find_rollouts_beside(tmp_path / "trainer_state.json") == []
    assert find_rollout_files(tmp_path) == []
