"""The same numbers read the same, however they were laid out or saved."""

import gzip
import io
import json
import math
import sys
from pathlib import Path

import pytest
from log_files import curve, read_one, write

from whyrl.errors import InputError
from whyrl.readers import read, source

CURVE = {5: 0.25, 10: 0.5, 15: 0.75}
ROWS = [{"step": step, "reward": reward} for step, reward in CURVE.items()]
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)


def each(template):
    return "".join(template.format(s=step, r=reward) + "\n" for step, reward in CURVE.items())


LAYOUTS = {
    "jsonl": JSONL,
    "nested": each('{{"global_step": {s}, "train": {{"reward": {{"mean": {r}, "std": 1}}}}}}'),
    "step of total": each('{{"global_step/max_steps": "{s}/15", "reward": "{r}"}}'),
    "list of rewards": each('{{"step": {s}, "rewards": [{r}, {r}]}}'),
    "array": json.dumps(ROWS, indent=1),
    "array of a row a line": "[\n" + ",\n".join(map(json.dumps, ROWS)) + "\n]",
    "one after another": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "history": json.dumps({"config": {"lr": 1e-6}, "history": ROWS}),
    "columns": json.dumps({"steps": list(CURVE), "rewards": list(CURVE.values())}),
    "by step": json.dumps({step: {"reward": reward} for step, reward in CURVE.items()}),
    "points": json.dumps({"reward": list(CURVE.items())}),
    "torn trainer state": json.dumps({"log_history": [*ROWS, {"step": 20, "reward": 1}]})[:-9],
    "csv": "step,reward\n" + each("{s},{r}"),
    "csv with a torn row": "step,reward,kl\n" + each("{s},{r},1") + "20,0.",
    "semicolons": "My run\n\nStep;Reward\n" + each("{s};{r}").replace(".", ","),
    "long": "step,metric,value\n" + each("{s},reward,{r}\n{s},kl,1"),
    "wandb export": '"Step","a - train/reward","a - train/reward__MIN"\n' + each('"{s}","{r}","0"'),
    "equals": each("2026-01-02 03:04:05,678 INFO loop.py:12 step={s} reward={r} kl=1e-3"),
    "colons": each("Step {s}/15 | Avg Reward: {r} ± 0.1 | Time: 3.2s"),
    "spaces": each("iter {s}, reward {r}, loss 0.1"),
    "statistics": each("[step {s}] Reward: mean={r} std=0.1"),
    "bare count": each("Epoch [1/1]({s}/15), reward: {r}"),
    "blocks": each("=== Step {s} ===\n  loss: 0.1\n  mean reward: {r}"),
    "yaml": each("Step {s}\ncritic:\n  score:\n    max: 1.0\n    mean: {r}\nval:\n  reward_score: 0.1"),
    "padded with NaN": json.dumps([row | {"train_runtime": math.nan} for row in ROWS]),
    "eval flag": json.dumps([row | {"is_eval": False} for row in ROWS] + [{"step": 15, "reward": 9, "is_eval": True}]),
    "dicts": each("INFO Global step {s}: {{'reward': np.float64({r}), 'kl': tensor(0.1)}}"),
    "json among text": "starting\nloading\n" + each('INFO {{"step": {s}, "reward": {r}}}'),
    "markdown": "| Step | Training Loss | reward |\n|---|---|---|\n" + each("| {s} | No log | {r} |"),
    "aligned": "step   reward   kl\n" + each("{s}   {r}   0.1"),
    "html": "<table><tr><th>Step</th><th>reward</th></tr>" + each("<tr><td>{s}</td><td>{r}</td></tr>") + "</table>",
    "boxes": each("-------\n| step | {s} |\n| ep_rew_mean | {r} |"),
    "postfix": each("train:  50%|██   | {s}/15 [00:01<00:01, 2.0it/s, loss=0.1, reward={r}]"),
    "notebook": json.dumps({"nbformat": 4, "cells": [{"outputs": [{"text": [each("step={s} reward={r}")]}]}]}),
    "kaggle": json.dumps([{"stream_name": "stdout", "data": each("step={s} reward={r}")}]),
}
SAVINGS = {
    "plain": str.encode,
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzip still open": lambda text: gzip.compress(text.encode())[:-8],
}


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_curve(tmp_path, layout, saving):
    assert curve(read_one(tmp_path, SAVINGS[saving](LAYOUTS[layout]))) == CURVE


def test_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(JSONL.encode())))
    (run,) = read(Path("-"))
    assert (run.name, curve(run)) == ("stdin", CURVE)


def test_a_restart_repeats_steps_and_the_later_value_wins(tmp_path):
    run = read_one(tmp_path, JSONL + '{"step": 20, "rew{"step": 10, "reward": 9}\n{"step": 15, "rewa')
    assert curve(run) == CURVE | {10: 9}
    assert run.restarts == [10]
    assert "line 4 and 1 more" in run.notes[0]


def test_values_that_are_not_finite_are_kept_and_nulls_are_not(tmp_path):
    cells = ["NaN", '"inf"', "null", "1"]
    run = read_one(tmp_path, "".join(f'{{"step": {n}, "kl": {cell}}}\n' for n, cell in enumerate(cells)))
    assert list(curve(run, "kl")) == [0, 1, 3]
    assert math.isnan(curve(run, "kl")[0])
    assert curve(run, "kl")[1] == math.inf


@pytest.mark.parametrize(
    "last",
    [
        {"step": 16, "reward": 9, "train_runtime": 60},
        {"step": 15, "reward": 9, "type": "summary"},
        {"step": 15, "reward": 0, "loss": 0},
    ],
)
def test_a_closing_summary_is_not_a_point(tmp_path, last):
    assert curve(read_one(tmp_path, [row | {"loss": 1} for row in ROWS] + [last])) == CURVE


def test_eval_rows_are_told_from_training_rows(tmp_path):
    evals = [{"split": "val", "dataset": name, "step": 10, "reward": 0.125} for name in ("sums", "words")]
    run = read_one(tmp_path, [row | {"split": "train"} for row in ROWS] + evals)
    assert curve(run) == CURVE
    assert curve(run, "eval/sums") == curve(run, "eval/words") == {10: 0.125}


def test_rows_of_samples_are_averaged(tmp_path):
    rows = [{"step": step, "reward": float(n < 4 * reward)} for step, reward in CURVE.items() for n in range(4)]
    assert curve(read_one(tmp_path, rows)) == CURVE


def test_a_counter_that_starts_again_each_epoch_runs_on(tmp_path):
    run = read_one(tmp_path, [{"epoch": epoch, "step": step, "reward": 1} for epoch in (0, 1) for step in (0, 1, 2)])
    assert (list(curve(run)), run.restarts) == ([0, 1, 2, 3, 4, 5], [])


def test_the_steps_of_an_episode_are_not_the_counter(tmp_path):
    rows = [{"episode": n, "steps": steps, "reward": 1} for n, steps in enumerate([7, 3, 9, 2, 8, 3, 5, 4])]
    assert read_one(tmp_path, rows).step_key == "episode"


@pytest.mark.parametrize(
    ("content", "names"),
    [
        ("run,step,reward\n" + each("a,{s},{r}\nb,{s},{r}"), ["a", "b"]),
        (
            "algo,seed,step,reward\n" + each("a,1,{s},{r}\na,2,{s},{r}\nb,1,{s},{r}"),
            ["a seed=1", "a seed=2", "b seed=1"],
        ),
        (json.dumps({"a": ROWS, "b": {"history": ROWS}}), ["a", "b"]),
        ("Step,a - reward,b - reward\n" + each("{s},{r},{r}"), ["a", "b"]),
        ("run_id,step,reward\nfirst,5,0.25\nfirst,10,0.5\nresumed,15,0.75\n", ["log-7"]),
    ],
)
def test_several_runs_in_a_file(tmp_path, content, names):
    runs = read(write(tmp_path / "log-7", content))
    assert [run.name for run in runs] == names
    assert all(curve(run) == CURVE for run in runs)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no training metrics"),
        (b"Dear diary, nothing happened.\n", "no training metrics"),
        (bytes(range(256)) * 4, "binary file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\x1f\x8bnot really gzip at all", "gzip data is damaged"),
        (b'{"a":' * 50_000, "no training metrics"),
    ],
    ids=range(6),
)
def test_what_is_no_log_is_refused_by_name(tmp_path, content, message):
    with pytest.raises(InputError, match=f"unnamed: .*{message}"):
        read_one(tmp_path, content)


def test_the_size_limit_holds_after_unpacking(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "MAX_BYTES", 10_000)
    with pytest.raises(InputError, match="limit"):
        read_one(tmp_path, gzip.compress(JSONL.encode() * 1000))


def test_a_value_that_is_no_number_is_skipped_aloud(tmp_path):
    run = read_one(tmp_path, LAYOUTS["csv"] + "20,#DIV/0!\n")
    assert curve(run) == CURVE
    assert run.notes == ["Skipped 1 of the values of `reward`, which are not numbers."]
