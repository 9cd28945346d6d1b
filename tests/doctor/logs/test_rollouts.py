"""Every trainer's rollouts are found, and read into records of one shape."""

import gzip
import json
import shutil

import numpy as np
import pytest

from tests.support.rollout_files import (
    SEARCH,
    nemo_gym_rollout,
    sums,
    verifiers_episode,
    verifiers_result,
    write_art,
    write_episodes,
    write_lines,
    write_nemo_rl,
    write_slime,
    write_trl,
    write_verl,
)
from whyrl.doctor.audit.analysis import audit_episodes, find_episode
from whyrl.doctor.audit.episodes import EpisodeReader
from whyrl.doctor.logs import read, rollout_curves, rollout_runs
from whyrl.doctor.logs.rollouts import RolloutFile, find_rollout_files, find_rollouts_beside, read_rollouts
from whyrl.envs import Call
from whyrl.envs.fields import as_messages
from whyrl.errors import InputError


def records(path):
    return [record for file in find_rollout_files(path) for _, record in read_rollouts(file)]


def test_trl_gives_components_their_sum_and_the_advantage(tmp_path):
    write_trl(tmp_path, 10, sums())
    write_trl(tmp_path, 9, sums())
    assert [(file.step, file.trainer) for file in find_rollout_files(tmp_path)] == [(9, "trl"), (10, "trl")]
    read = records(tmp_path)
    assert read[0]["group"] == read[1]["group"] != read[2]["group"] == read[3]["group"]
    assert read[1] == {
        **{"step": 9, "group": read[0]["group"], "prompt": "What is 0 + 1?", "completion": "It is 2.", "answer": None},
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


def write_prime_rl(run, step, rows):
    for subset in ("train/all", "train/effective", "eval/all"):
        write_episodes(run / f"rollouts/step_{step}/{subset}/traces.jsonl", verifiers_episode, rows)


BY_STEP = {
    "trl": write_trl,
    "verl": lambda run, step, rows: write_verl(run / "rollout_data", step, rows),
    "slime": lambda run, step, rows: write_slime(run / "debug", step, rows, name="data_{}.pt"),
    "verifiers": write_prime_rl,
    "nemo-rl": write_nemo_rl,
    "art": write_art,
}
AGENTS = [("verifiers", verifiers_episode), ("verifiers", verifiers_result), ("nemo-gym", nemo_gym_rollout)]


@pytest.mark.parametrize("trainer", BY_STEP)
def test_each_trainers_steps_reach_the_audit_and_the_doctor(tmp_path, trainer):
    for step in (2, 10):
        BY_STEP[trainer](tmp_path, step, sums())
    assert [(file.step, file.trainer) for file in find_rollout_files(tmp_path)] == [(2, trainer), (10, trainer)]
    reader = EpisodeReader.at(tmp_path)
    audit = audit_episodes(reader)
    assert (audit.episodes, audit.groups, audit.stretches) == (8, 4, [(2, 2), (10, 10)])
    assert find_episode(reader, "10:4").messages[-1] == {"role": "assistant", "content": "It is 3."}
    (alone,) = read(tmp_path)
    assert alone.signals["reward"].steps.tolist() == [2, 10]
    log = write_lines(tmp_path / "metrics.jsonl", [{"step": n, "reward": 0.1, "loss": 0.2} for n in range(1, 11)])
    for (run,) in (read(tmp_path), read(log)):
        assert len(run.signals["reward"].steps) == 10
        assert [sample.step for sample in run.samples] == [2] * 4 + [10] * 4


@pytest.mark.parametrize(("trainer", "layout"), AGENTS)
def test_an_agents_episodes_keep_their_calls_and_are_not_steps(tmp_path, trainer, layout):
    path = write_episodes(tmp_path / "out.jsonl", layout, sums())
    assert find_rollout_files(tmp_path) == [RolloutFile(path, None, trainer)]
    episodes = list(EpisodeReader.at(path))
    groups = list(dict.fromkeys(each.line.group for each in episodes))
    assert [(each.line.id, groups.index(each.line.group), each.score) for each in episodes] == [
        (0, 0, 1),
        (0, 0, 0),
        (1, 1, 1),
        (1, 1, 0),
    ]
    first = episodes[0]
    assert first.calls == [Call("search", {"query": "What is 0 + 1?"}, "Found.")]
    assert (first.opening, first.line.completion, first.line.answer, first.stop) == (1, "It is 1.", "1", "stop")
    assert first.messages[1]["content"] == "<think>Look.</think>" and first.tools[0]["function"] == SEARCH
    assert as_messages(first.messages, "user") == first.messages
    assert first.line.rewards == {"accuracy_reward": 1.0, "format_reward": 0.25}
    (run,) = read(path)
    assert not run.signals and run.samples[0].calls == ["search(What is 0 + 1?) -> Found."]


def test_verifiers_weighs_rewards_follows_the_last_branch_and_keeps_failures(tmp_path):
    episode = verifiers_episode(sums()[0], 0)
    (trace,) = episode["traces"]
    trace["nodes"].append({"parent": 2, "sampled": True, "message": {"role": "assistant", "content": "Again."}})
    trace["calls"].append({"node": 4, "finish_reason": "length", "usage": {"completion_tokens": 3}})
    episode["traces"].append(trace | {"agent": {"name": "judge", "trainable": False}})
    failed = episode | {"ok": False, "traces": [], "errors": [{"type": "SandboxError", "message": "no image"}]}
    good, bad = records(write_lines(tmp_path / "traces.jsonl", [episode, failed]))
    assert (good["reward"], good["completion"], good["stop"], good["turns"]) == (1.5, "Again.", "length", [6, 3])
    assert (bad["reward"], bad["stop"], bad["error"]) == (None, "fault", "SandboxError: no image")


def test_a_malformed_call_is_kept_as_the_model_wrote_it(tmp_path):
    row = nemo_gym_rollout(sums()[0], 0)
    row["response"]["output"][1]["arguments"] = '{"query": '
    (episode,) = EpisodeReader.at(write_lines(tmp_path / "out.jsonl", [row]))
    assert episode.calls[0].arguments == {"unparsed": '{"query": '}


def test_trl_ties_results_to_calls_and_does_not_add_extra_columns_to_the_reward(tmp_path):
    def turns(**arguments):
        call = {"type": "function", "function": {"name": "add", "arguments": arguments}}
        reply = {"role": "assistant", "content": "3"}
        return [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "name": "add", "content": "3"}, reply]

    row = {"prompt": [{"role": "user", "content": "?"}], "extra": {"extracted": "42", "tries": 3}}
    rows = [row | {"completion": turns(a=1), "rewards": {"f": 1.0, "g": None}}]
    write_trl(tmp_path, 1, [*rows, row | {"completion": turns(b=2), "rewards": {"f": 0.0, "g": 0.5}}])
    episodes = list(EpisodeReader.at(tmp_path))
    assert [each.calls for each in episodes] == [[Call("add", {"a": 1}, "3")], [Call("add", {"b": 2}, "3")]]
    assert [(each.reward, each.score) for each in episodes] == [(1.0, None), (0.5, None)]


def test_slimes_pickle_gives_its_data_and_runs_nothing(tmp_path):
    class Planted:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    extra = {"metadata": {"planted": Planted(), "source_name": "sums"}, "status": "truncated"}
    extra["reward"] = {"score": np.float32(-0.5), "acc": np.True_, "pred": "7"}
    (record,) = records(write_slime(tmp_path, 3, [sums()[0] | {"extra": extra}]))
    assert not (tmp_path / "ran").exists()
    expected = {"step": 3, "reward": -0.5, "score": 1.0, "stop": "length", "source": "sums", "length": 2, "answer": "1"}
    assert {key: record[key] for key in expected} == expected


def test_a_file_that_is_half_written_or_gone_raises_only_when_it_is_read(tmp_path):
    for write in (write_trl, write_slime):
        run = tmp_path / write.__name__
        _, torn = (write(run, step, sums()) for step in (1, 2))
        torn.write_bytes(torn.read_bytes()[:200])
        first, second = find_rollout_files(run)
        with pytest.raises(InputError, match="damaged or cut short"):
            list(read_rollouts(second))
        reader = EpisodeReader.at(run)
        assert len(list(reader)) == 4 and list(reader.damaged) == [f"all of {torn.name}"]
        shutil.rmtree(run)
        assert find_rollout_files(run) == []
        with pytest.raises(InputError, match="No such file"):
            list(read_rollouts(first))


def test_an_empty_file_is_found_once_it_has_a_row(tmp_path):
    (tmp_path / "1.jsonl").write_text('{"input": "Wh')
    assert find_rollout_files(tmp_path) == []
    write_verl(tmp_path, 1, sums())
    assert len(find_rollout_files(tmp_path)) == 1


def test_any_table_of_completions_is_read_with_its_own_steps(tmp_path):
    for rank in (0, 1):
        text = (
            f'sep=;\r\nA title;;;\r\n \r\nStep;Question;Response;Reward\r\n0;a;"x\r\ny";0,5\r\n7;b{rank};z;1\r\n8;cut'
        )
        (tmp_path / f"rollouts_{rank}.CSV.gz").write_bytes(gzip.compress(text.encode("utf-16")))
    write_lines(tmp_path / "data/train.jsonl", [{"prompt": "a", "completion": "from the data set"}])
    assert [file.step for file in find_rollout_files(tmp_path)] == [None, None]
    found = [record and (record["step"], record["completion"], record["reward"]) for record in records(tmp_path)]
    assert found == [(0, "x\ny", 0.5), (7, "z", 1.0), None] * 2
    assert len({episode.address for episode in EpisodeReader.at(tmp_path)}) == 4


def test_a_bare_number_in_a_name_is_not_a_step_unless_the_trainer_means_one(tmp_path):
    for task in (3, 4):
        write_lines(tmp_path / f"{task}.jsonl", [{"task_id": task, "prompt": "p", "completion": "c", "reward": 1.0}])
    assert [record["step"] for record in records(tmp_path)] == [None, None]
    assert not read(tmp_path)[0].signals


def test_early_results_of_verifiers_have_a_column_for_each_function(tmp_path):
    row = {"id": 0, "task": "default", "prompt": "p", "completion": [], "reward": 0.5, "total_ms": 9.0, "lcs": 0.5}
    (record,) = records(write_lines(tmp_path / "results.jsonl", [row]))
    assert (record["id"], record["completion"], record["rewards"]) == (0, "", {"lcs": 0.5})


def test_the_audit_counts_an_agents_turns_without_the_tokens_of_each(tmp_path):
    audit = audit_episodes(EpisodeReader.at(write_episodes(tmp_path / "out.jsonl", nemo_gym_rollout, sums())))
    assert {each.name: each.overall.mean for each in audit.measures} == {"success": 0.5, "turns": 2, "tokens": 14}


def test_the_doctor_reads_one_episode_or_very_long_ones(tmp_path):
    for rows in (sums()[:1], [row | {"completion": "x" * 70_000} for row in sums()]):
        (run,) = read(write_episodes(tmp_path / "traces.jsonl", verifiers_episode, rows))
        assert (run.signals, len(run.samples), run.notes) == ({}, len(rows), [])


def test_folders_of_validation_and_data_are_not_other_runs(tmp_path):
    own = write_verl(tmp_path / "qwen_dumps", 1, sums())
    write_verl(tmp_path / "qwen_val", 1, sums())
    write_lines(tmp_path / "data/train.jsonl", [{"prompt": "a", "completion": "from the data set"}])
    assert [file.path for file in find_rollout_files(tmp_path)] == [own]


def test_skyrls_evaluations_sum_the_reward_over_tokens(tmp_path):
    row = {
        "input_prompt": "p",
        "output_response": "c",
        "score": [0, 0.5, 1],
        "stop_reason": "length",
        "data_source": "a",
    }
    for step in (0, 5):
        write_lines(tmp_path / f"exports/dumped_evals/global_step_{step}_evals/a.jsonl", [row])
    found = [tuple(record[key] for key in ("step", "reward", "stop", "source")) for record in records(tmp_path)]
    assert found == [(0, 1.5, "length", "a"), (5, 1.5, "length", "a")]


def test_arts_recorded_exchanges_are_a_conversation(tmp_path):
    request, reply = {"messages": [{"role": "user", "content": "p"}]}, {"role": "assistant", "content": "c"}
    exchanges = {"chat_completions": [{"request": request, "response": {"choices": [{"message": reply}]}}]}
    row = {"group_index": 2, "reward": 1.0, "messages": None, "trajectory_json": json.dumps({"exchanges": exchanges})}
    (record,) = records(write_lines(tmp_path / "0001.jsonl", [row]))
    assert (record["group"], record["prompt"], record["completion"]) == (2, request["messages"], "c")


def test_a_wandb_file_has_the_rollouts_beside_it_only_while_it_is_the_only_run(tmp_path):
    write_trl(tmp_path, 1, sums())
    log = write_lines(tmp_path / "wandb/run-20260101_100000-a/run-a.wandb", [])
    assert len(find_rollouts_beside(log)) == 1
    write_lines(tmp_path / "wandb/run-20260101_110000-b/run-b.wandb", [])
    assert find_rollouts_beside(log) == []


def test_logs_that_share_a_folder_take_only_the_rollouts_named_after_them(tmp_path):
    logs = [write_lines(tmp_path / f"{name}.jsonl", [{"step": 1, "loss": 1}]) for name in ("seed1", "seed12", "third")]
    own = [write_verl(tmp_path / "seed1", 1, sums()), write_verl(tmp_path / "rollouts/seed12", 1, sums())]
    assert [[file.path for file in find_rollouts_beside(log)] for log in logs] == [own[:1], own[1:], []]
    with pytest.raises(InputError, match="rollouts of 2 runs"):
        EpisodeReader.at(tmp_path)


@pytest.mark.thorough
@pytest.mark.parametrize("layout", [layout for _, layout in AGENTS])
def test_a_value_of_the_wrong_type_anywhere_raises_nothing(tmp_path, layout):
    def changed(tree):
        for key in tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ():
            for value in (None, 7, "x", [], [None], [[]], {}, float("nan"), *changed(tree[key])):
                copy = tree.copy()
                copy[key] = value
                yield copy

    path = write_lines(tmp_path / "out.jsonl", [layout(sums()[0], 0), *changed(layout(sums()[0], 0))])
    assert audit_episodes(EpisodeReader.at(path)).episodes > 100
    assert len(read(path)[0].samples) > 100


@pytest.mark.parametrize("has_log", [True, False])
def test_a_folder_of_many_steps_is_not_read_whole_each_time_and_shuffled_groups_stay_whole(
    tmp_path, monkeypatch, has_log
):
    rows, opened = sums(prompts=3), []
    for step in range(1, 31):
        write_verl(tmp_path / "rollouts", step, rows[::2] + rows[1::2])
    if has_log:
        write_lines(tmp_path / "metrics.jsonl", [{"step": at, "reward": 0.75, "grad_norm": 1} for at in range(1, 31)])
    monkeypatch.setattr(rollout_curves, "read_rollouts", lambda file: opened.append(file) or read_rollouts(file))
    for _ in range(2):
        (run,) = read(tmp_path)
        assert run.signals["reward"].values.tolist() == [0.75] * 30 and len(run.samples) == 180
        assert [sample.prompt for sample in run.samples[:6]] == [row["prompt"] for row in rows]
        assert len(opened) == (rollout_runs.FEW_FILES if has_log else 30)


def test_a_pickle_that_doubles_itself_is_refused(tmp_path):
    prompt = ["text"]
    for _ in range(60):
        prompt = [prompt, prompt]
    write_slime(tmp_path, 0, [sums()[0] | {"extra": {"prompt": prompt}}])
    with pytest.raises(InputError, match="repeat parts of themselves"):
        list(read_rollouts(RolloutFile(tmp_path / "0.pt", 0, "slime")))
