"""Real files from TRL, TensorBoard and W&B; folders; and whyrl's own runs."""

import argparse
import gzip
import io
import json
import pickle
import shutil
import subprocess
import sys
import zipfile

import pytest
from log_files import TRL_RUN, WANDB_RUN, curve, read_one, write

from whyrl.doctor.diagnose import diagnose_run
from whyrl.doctor.logs import read
from whyrl.doctor.logs.samples import MAX_SAMPLES
from whyrl.doctor.report.files import write_reports

STATE = TRL_RUN / "checkpoint-6" / "trainer_state.json"


def rows(steps, reward=0.5):
    return [{"step": step, "reward": reward + step, "loss": 0.1} for step in steps]


@pytest.mark.parametrize("part", [".", "console.log", "runs", "checkpoint-6/trainer_state.json"])
def test_every_format_of_a_real_trl_run_gives_the_same_curves(part):
    history = json.loads(STATE.read_text())["log_history"]
    (run,) = read(TRL_RUN / part)
    assert (run.framework, run.method, run.crash) == ("trl", "rl", None)
    assert set(run.family("reward")) == {"reward/says_red", "reward/is_brief"}
    for name, key in [("reward", "reward"), ("entropy", "entropy"), ("eval/heldout", "eval_reward")]:
        assert curve(run, name) == pytest.approx({row["step"]: row[key] for row in history if key in row}, rel=1e-3)


@pytest.mark.parametrize("part", [".", "console.log", "completions"])
def test_the_reward_of_a_trl_completion_is_the_sum_of_its_components(part):
    (run,) = read(TRL_RUN / part)
    assert {sample.step for sample in run.samples} == {2, 4, 6}
    for sample in run.samples:
        assert sample.components["says_red"] == ("red" in sample.completion)
        assert sample.reward == sample.components["says_red"] + sample.components["is_brief"]


def test_the_trainers_arguments_come_from_tensorboard():
    (run,) = read(TRL_RUN / "runs")
    assert run.settings.items() >= {"train.lr": 0.01, "rollout.group_size": 4, "rollout.max_tokens": 5}.items()


def test_reading_imports_no_training_library(tmp_path):
    events = shutil.copytree(TRL_RUN / "runs", tmp_path / "runs")  # without the Parquet files beside them
    code = "import sys, pathlib, whyrl.doctor.logs as r; r.read(pathlib.Path(sys.argv[1])); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code, events], capture_output=True, text=True, check=True)
    assert not {"torch", "tensorboard", "wandb", "google.protobuf", "pyarrow", "scipy"} & set(loaded.stdout.split())


@pytest.mark.slow
def test_tensorboard_tensors_are_read_and_a_truncated_event_is_skipped(tmp_path):
    from tensorboard.summary import Writer

    writer = Writer(str(tmp_path / "tb"))
    for step in range(200):
        writer.add_scalar("reward", step / 4, step)
    writer.close()
    (events,) = (tmp_path / "tb").iterdir()
    assert curve(read_one(tmp_path, events.read_bytes()[:-10])) == {step: step / 4 for step in range(199)}


def test_wandb_records_that_span_blocks_are_joined(tmp_path):
    data = gzip.decompress(WANDB_RUN.read_bytes())
    write(tmp_path / "wandb/run-20260102_030405-a1/run-a1.wandb", data)
    table = {"columns": ["prompt", "completion", "reward"], "data": [["1+1", "2", 1.0]]}
    write(tmp_path / "wandb/run-20260102_030405-a1/files/media/table/table_300_f0.table.json", json.dumps(table))
    (run,) = read(tmp_path)
    assert curve(run) == {2 * step: step / 4 for step in range(300)}
    assert (run.settings["train.lr"], run.crash.error) == (3e-6, "ValueError: the end")
    assert [sample.completion for sample in run.samples] == ["2"]
    torn = curve(read_one(tmp_path, data[: len(data) // 2]))
    assert 100 < len(torn) < 300
    assert torn.items() <= curve(run).items()


def test_parquet_may_be_gzipped(tmp_path):
    table = min((TRL_RUN / "completions").iterdir()).read_bytes()
    assert read_one(tmp_path, gzip.compress(table)).samples == read_one(tmp_path, table).samples != []


def test_checkpoints_are_one_run_and_sibling_folders_are_two(tmp_path):
    for name, last in [("a", 9), ("a", 10), ("b", 3)]:
        state = json.dumps({"log_history": rows(range(1, last + 1))})
        write(tmp_path / name / f"checkpoint-{last}" / "trainer_state.json", state)
    assert [(run.name, max(curve(run))) for run in read(tmp_path)] == [("a", 10), ("b", 3)]


def test_files_are_joined_if_one_resumes_the_other(tmp_path):
    write(tmp_path / "grpo-1.jsonl", rows(range(10)))
    write(tmp_path / "grpo-2.jsonl", rows(range(6, 14), reward=100))
    (run,) = read(tmp_path)
    assert (len(curve(run)), curve(run)[6], run.restarts) == (14, 106, [6])


def test_files_that_both_start_afresh_are_two_runs(tmp_path):
    write(tmp_path / "seed1.jsonl", rows(range(10)))
    write(tmp_path / "seed2.jsonl", rows(range(10), reward=100))
    assert [run.name for run in read(tmp_path)] == ["seed1", "seed2"]


def test_an_eval_file_and_a_console_add_to_the_run(tmp_path):
    write(tmp_path / "train.jsonl", rows(range(5)))
    write(tmp_path / "eval.jsonl", [{"step": step, "reward": 0.25} for step in (0, 4)])
    write(tmp_path / "job.err", "Traceback (most recent call last):\nRuntimeError: boom\n")
    (run,) = read(tmp_path)
    assert (len(curve(run)), curve(run, "eval/heldout"), run.crash.step) == (5, {0: 0.25, 4: 0.25}, 4)


def pickled_arguments():
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as file:
        arguments = argparse.Namespace(output_dir=None, learning_rate=3e-6, bf16=True, num_generations=6)
        file.writestr("training_args/data.pkl", pickle.dumps(arguments, protocol=2))
    return archive.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("args.json", '{"learning_rate": 3e-6, "num_generations": 6}'),
        ("config.yaml", "learning_rate:\n  value: 3.0e-06\nnum_generations:\n  value: 6\n"),
        (".hydra/config.yaml", "critic:\n  lr: 1\nactor:\n  optim:\n    lr: 3e-6\nrollout:\n  n: 6\n"),
        ("checkpoint-5/training_args.bin", pickled_arguments()),
    ],
    ids=["json", "wandb", "hydra", "pickle"],
)
def test_settings_come_from_beside_the_log(tmp_path, name, content):
    write(tmp_path / name, content)
    write(tmp_path / "generation_config.json", '{"temperature": 0.6, "transformers_version": "5"}')
    assert read_one(tmp_path, rows(range(3))).settings == {"train.lr": 3e-6, "rollout.group_size": 6}


def test_dumps_take_their_step_from_their_path(tmp_path):
    for step in (2, 10):
        write(tmp_path / f"{step}.jsonl", [{"input": "q", "output": "a", "score": n, "gts": "b"} for n in (0, 1)])
    (run,) = read(tmp_path)
    assert curve(run) == {2: 0.5, 10: 0.5}
    assert [(sample.step, sample.answer) for sample in run.samples] == [(2, "b")] * 2 + [(10, "b")] * 2


def test_samples_are_bounded_in_whole_groups_over_the_whole_run(tmp_path):
    groups = [{"step": step, "prompt": "q", "completions": ["a"] * 10, "rewards": [1] * 10} for step in range(1000)]
    steps = [sample.step for sample in read_one(tmp_path, groups).samples]
    assert MAX_SAMPLES / 3 < len(steps) <= MAX_SAMPLES
    assert len(steps) == 10 * len(set(steps))
    assert (steps[0], steps[-1] > 990) == (0, True)


def test_a_whyrl_run_folder_is_read_with_its_settings_and_samples(tmp_path):
    folder = tmp_path / "mine"
    write(folder / "manifest.json", '{"format_version": 1, "framework": "whyrl", "eval_items": {"heldout": 200}}')
    write(folder / "recipe.toml", "seed = 3\n[train]\nlr = 1e-5\n")
    step = {
        "step": 1,
        "reward": 0.5,
        "reward_std": 0.1,
        "zero_variance": 0,
        "time/step": 2,
        "kl": "inf",
        "reward_max": 1,
    }
    write(folder / "metrics.jsonl", [{"step": 0, "eval/heldout": 0.25}, step])
    episode = {"step": 1, "prompt": [{"role": "user", "content": "1+1"}], "completion": "3", "answer": "2"}
    write(folder / "rollouts/step-000001.jsonl", [episode | {"reward": None, "rewards": {"math": 0}, "stop": "length"}])
    write(folder / "warm_start.jsonl", rows(range(3)))
    write(folder / "crash.txt", OSError.__name__ + ": disk full\n")
    for path in (folder, tmp_path, folder / "metrics.jsonl"):
        (run,) = read(path)
        assert (run.name, run.framework, run.eval_items) == ("mine", "whyrl", {"eval/heldout": 200})
        assert (run.settings, run.crash.step, run.unmapped) == ({"seed": 3, "train.lr": 1e-5}, 1, ["reward_max"])
        (sample,) = run.samples
        assert (sample.prompt, sample.reward, sample.components, sample.truncated) == ("1+1", None, {"math": 0}, True)
    bare = read_one(tmp_path, (folder / "metrics.jsonl").read_bytes())
    assert (bare.framework, bare.signals.keys()) == ("whyrl", run.signals.keys())


def test_a_console_above_the_output_folder_is_the_same_run(tmp_path):
    write(tmp_path / "job.out", (TRL_RUN / "console.log").read_bytes())
    write(tmp_path / "sweep" / "a" / "trainer_state.json", STATE.read_bytes())
    (run,) = read(tmp_path)
    assert (run.name, run.settings["train.steps"], bool(run.samples)) == ("a", 6, True)


def test_our_own_report_beside_a_log_is_not_a_second_run(tmp_path):
    (tmp_path / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows(range(1, 9))))
    (run,) = read(tmp_path)
    write_reports(tmp_path, run, diagnose_run(run))
    assert len(read(tmp_path)) == 1


def test_tensorboards_csv_exports_are_joined_and_named_by_their_files(tmp_path):
    for tag, values in {"train_reward": [0.25, 0.5, 0.75], "train_entropy": [0.9, 0.8, 0.7]}.items():
        lines = [f"{1.7e9 + step},{step},{value}" for step, value in enumerate(values, start=1)]
        (tmp_path / f"run-grpo-tag-{tag}.csv").write_text("\n".join(["Wall time,Step,Value", *lines, ""]))
    (run,) = read(tmp_path)
    assert run.signals["reward"].steps.tolist() == [1, 2, 3]
    assert run.signals["reward"].values.tolist() == [0.25, 0.5, 0.75]
    assert run.signals["entropy"].values.tolist() == [0.9, 0.8, 0.7]
