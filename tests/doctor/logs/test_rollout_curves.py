"""Rollouts give curves of their own, extend a log that lags, and join the log that is given beside them."""

import json
import os

import pyarrow
import pyarrow.parquet
import pytest
from log_files import curve, write

from whyrl.cli.doctor_steps import DoctorRequest, read_and_diagnose
from whyrl.doctor.diagnose import diagnose_run
from whyrl.doctor.logs import read
from whyrl.doctor.logs.rollout_records import to_records


def episodes(step, rewards=(0, 1, 0, 1, 1, 1, 1, 1)):
    return [
        {"step": step, "prompt": f"p{at // 4}", "completion": "c", "reward": reward, "completion_tokens": 10}
        | {"finish_reason": ("stop" if at % 2 else "tool_calls") if at else "length"}
        for at, reward in enumerate(rewards)
    ]


def as_messages(row):
    turns = [{"role": "user", "content": row.pop("prompt")}, {"role": "assistant", "content": row.pop("completion")}]
    return row | {"messages": turns}


def write_trl(folder, steps):
    (folder / "completions").mkdir(parents=True, exist_ok=True)
    for step in steps:
        table = {"step": [step] * 4, "prompt": list("ppqq"), "completion": ["c" * step] * 4, "advantage": [0.0] * 4}
        table |= {"accuracy_reward": [0.0, 0.5] * 2, "safety": [float(step)] * 4}
        pyarrow.parquet.write_table(pyarrow.table(table), folder / f"completions/completions_{step:05}.parquet")


def write_state(folder, last, weight=1):
    history = [
        {"step": at, "reward": 0.25 + weight * at, "rewards/safety/mean": at, "loss": 0.1, "epoch": at / 9}
        | {"rewards/accuracy_reward/mean": 0.25}
        for at in range(1, last + 1)
    ]
    return write(folder / f"checkpoint-{last}/trainer_state.json", json.dumps({"log_history": history}))


def write_verl(folder, steps, reward=0):
    for step in steps:
        rows = [{"input": f"p{at // 2}", "output": "c", "score": reward + at % 2, "step": step} for at in range(8)]
        write(folder / f"{step}.jsonl", rows)
    return folder


def diagnose(*paths):
    return read_and_diagnose(DoctorRequest(list(paths), {}, None, None, None, as_json=True, verbose=False))


@pytest.mark.parametrize("layout", ["file", "messages", "steps", "ranks", "rotated"])
def test_groups_give_their_true_variance_length_and_truncation(tmp_path, layout):
    rows = [row for step in range(1, 13) for row in episodes(step)]
    files = {
        "file": {"rollouts.jsonl": rows},
        "messages": {"rollouts.jsonl": [as_messages(dict(row)) for row in rows]},
        "steps": {f"step_{step}.jsonl": episodes(step) for step in range(1, 13)},
        "ranks": {f"rank{rank}.jsonl": rows[rank::2] for rank in (0, 1)},
        "rotated": {"rollouts.jsonl.1": rows[:43], "rollouts.jsonl": rows[43:]},
    }[layout]
    paths = [write(tmp_path / name, content) for name, content in files.items()]
    expected = {"reward": 0.75, "zero_variance": 0.5, "reward_std": 0.288675, "response_length": 10, "truncated": 0.125}
    for path in [tmp_path, *paths[-1:] * ("rollouts.jsonl" in files)]:
        (run,) = read(path)
        for name, value in expected.items():
            assert curve(run, name) == dict.fromkeys(range(1, 13), value)
    assert "no-reward-variance" not in [finding.id for finding in diagnose_run(run).findings]


def test_a_table_of_wandb_has_groups_and_a_mean_beside_completions_has_none(tmp_path):
    table = {"columns": list(episodes(1)[0]), "data": [list(row.values()) for row in episodes(1) + episodes(2)]}
    assert curve(read(write(tmp_path / "a.table.json", json.dumps(table)))[0], "zero_variance") == {1: 0.5, 2: 0.5}
    means = [{"step": step, "reward": step / 9, "prompt": "p", "completions": ["a", "b"]} for step in range(9)]
    assert "zero_variance" not in read(write(tmp_path / "means.jsonl", means))[0].signals


def test_trls_reward_is_the_sum_of_all_components(tmp_path):
    write_trl(tmp_path, [1, 2])
    (run,) = read(tmp_path)
    assert curve(run) == {1: 1.25, 2: 2.25}
    assert (curve(run, "reward/safety"), curve(run, "reward/accuracy_reward")) == ({1: 1, 2: 2}, {1: 0.25, 2: 0.25})
    assert (curve(run, "response_length"), run.signals["response_length"].unit) == ({1: 1, 2: 2}, "characters")
    assert curve(read(tmp_path / "completions/completions_00002.parquet")[0]) == {2: 2.25}
    assert curve(read(tmp_path, {"safety": "reward"})[0]) == {1: 1, 2: 2}


def test_completions_extend_a_checkpoints_log_only_if_they_agree_and_are_not_left_over(tmp_path):
    write_trl(tmp_path, range(1, 8))
    state = write_state(tmp_path, 4)
    (run,) = read(tmp_path)
    assert curve(run) == {step: step + 0.25 for step in range(1, 8)}
    assert (max(curve(run, "reward/safety")), max(curve(run, "loss")), max(curve(read(state)[0]))) == (7, 4, 4)
    assert "The log ends at step 4" in run.notes[-1]
    os.utime(tmp_path / "completions/completions_00007.parquet", (1e9, 1e9))
    assert max(curve(read(tmp_path)[0])) == 6
    write_state(tmp_path, 4, weight=2)
    assert max(curve(read(tmp_path)[0])) == 4
    assert len(diagnose(state, tmp_path / "completions").runs) == 1


@pytest.mark.parametrize("folder", ["a/rollouts", "dump"])
def test_rollouts_that_are_given_beside_one_log_are_its_own(tmp_path, folder):
    log = write(tmp_path / "a/train.jsonl", [{"step": step, "reward": 0.5} for step in range(1, 6)])
    rollouts = write_verl(tmp_path / folder, range(1, 6))
    for paths in ([rollouts], sorted(rollouts.iterdir())):
        result = diagnose(*paths, log)
        (run,) = result.runs
        assert (len(run.samples), result.sources) == (40, [log])
        assert "are taken for this run's" in run.notes[-1]


def test_rollouts_stay_apart_if_they_contradict_the_log_or_there_are_two_logs(tmp_path):
    logs = [write(tmp_path / f"{name}/train.jsonl", [{"step": at, "reward": 0.5} for at in range(6)]) for name in "ab"]
    fitting = write_verl(tmp_path / "fitting", range(1, 6))
    logged, _ = diagnose(logs[0], write_verl(tmp_path / "higher", range(1, 6), reward=1)).runs
    assert "steps or rewards differ" in logged.notes[-1]
    assert len(diagnose(logs[0], write_verl(tmp_path / "later", range(20, 23))).runs) == 2
    assert len(diagnose(*logs, fitting).runs) == 3
    write_verl(tmp_path / "a/rollouts", [1])
    assert len(diagnose(logs[0], fitting).runs) == 2


def test_a_row_with_messages_keeps_the_columns_of_any_other_row():
    row = episodes(1)[0] | {"data_source": "a", "advantage": 0.5, "prompt_id": 3, "answer": "4", "format_reward": 1}
    (plain,), (chat,) = to_records(row), to_records(as_messages(dict(row)))
    assert (chat["source"], chat["stop"]) == ("a", "length")
    assert chat | {"prompt": plain["prompt"]} == plain
