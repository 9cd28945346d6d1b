"""The same numbers read the same, however they were laid out or saved."""

import gzip
import io
import json
import math
import random
import sys
from functools import partial
from pathlib import Path

import pytest
from log_files import curve, read_one, write

from whyrl.doctor.logs import read, source
from whyrl.doctor.logs.formats import json_logs
from whyrl.errors import InputError
from whyrl.files import header
from whyrl.files import text as text_files

CURVE = {5: 0.25, 10: 0.5, 15: 0.75}


def rows_of(points):
    return [{"step": step, "reward": reward} for step, reward in points.items()]


def each(template, points=CURVE):
    return "".join(template.format(s=step, r=reward) + "\n" for step, reward in points.items())


ROWS = rows_of(CURVE)
JSONL = each('{{"step": {s}, "reward": {r}}}')


def layouts(points):
    rows, lines = rows_of(points), partial(each, points=points)
    return {
        "jsonl": lines('{{"step": {s}, "reward": {r}}}'),
        "nested": lines('{{"global_step": {s}, "train": {{"reward": {{"mean": {r}, "std": 1}}}}}}'),
        "step of total": lines('{{"global_step/max_steps": "{s}/3000", "reward": "{r}"}}'),
        "list of rewards": lines('{{"step": {s}, "rewards": [{r}, {r}]}}'),
        "array": json.dumps(rows, indent=1),
        "array of a row a line": "[\n" + ",\n".join(map(json.dumps, rows)) + "\n]",
        "one after another": "\n".join(json.dumps(row, indent=1) for row in rows),
        "history": json.dumps({"config": {"lr": 1e-6}, "history": rows}),
        "columns": json.dumps({"steps": list(points), "rewards": list(points.values())}),
        "by step": json.dumps({step: {"reward": reward} for step, reward in points.items()}),
        "points": json.dumps({"reward": list(points.items())}),
        "torn trainer state": json.dumps({"log_history": [*rows, {"step": 9000, "reward": 1}]})[:-9],
        "csv": "step,reward\n" + lines("{s},{r}"),
        "csv with a torn row": "step,reward,kl\n" + lines("{s},{r},1") + "9000,0.",
        "semicolons": "My run\n\nStep;Reward\n" + lines("{s};{r}").replace(".", ","),
        "long": "step,metric,value\n" + lines("{s},reward,{r}\n{s},kl,1"),
        "wandb export": '"Step","a - train/reward","a - train/reward__MIN"\n' + lines('"{s}","{r}","0"'),
        "equals": lines("2026-01-02 03:04:05,678 INFO loop.py:12 step={s} reward={r} kl=1e-3"),
        "colons": lines("Step {s}/3000 | Avg Reward: {r} ± 0.1 | Time: 3.2s"),
        "spaces": lines("iter {s}, reward {r}, loss 0.1"),
        "statistics": lines("[step {s}] Reward: mean={r} std=0.1"),
        "bare count": lines("Epoch [1/1]({s}/3000), reward: {r}"),
        "blocks": lines("=== Step {s} ===\n  loss: 0.1\n  mean reward: {r}"),
        "yaml": lines("Step {s}\ncritic:\n  score:\n    max: 1.0\n    mean: {r}\nval:\n  reward_score: 0.1"),
        "padded with NaN": json.dumps([row | {"train_runtime": math.nan} for row in rows]),
        "eval flag": json.dumps(
            [row | {"is_eval": False} for row in rows] + [{"step": 9000, "reward": 9, "is_eval": True}]
        ),
        "dicts": lines("INFO Global step {s}: {{'reward': np.float64({r}), 'kl': tensor(0.1)}}"),
        "json among text": "starting\nloading\n" + lines('INFO {{"step": {s}, "reward": {r}}}'),
        "markdown": "| Step | Training Loss | reward |\n|---|---|---|\n" + lines("| {s} | No log | {r} |"),
        "aligned": "step   reward   kl\n" + lines("{s}   {r}   0.1"),
        "html": "<table><tr><th>Step</th><th>reward</th></tr>"
        + lines("<tr><td>{s}</td><td>{r}</td></tr>")
        + "</table>",
        "boxes": lines("-------\n| step | {s} |\n| ep_rew_mean | {r} |"),
        "postfix": lines("train:  50%|██   | {s}/3000 [00:01<00:01, 2.0it/s, loss=0.1, reward={r}]"),
        "notebook": json.dumps({"nbformat": 4, "cells": [{"outputs": [{"text": [lines("step={s} reward={r}")]}]}]}),
        "kaggle": json.dumps([{"stream_name": "stdout", "data": lines("step={s} reward={r}")}]),
        "fenced": f"```json\n// from a chat\n{json.dumps({'log_history': rows}, indent=1)}\n```\n",
        "totals": "step,reward\n" + lines("{s},{r}") + "Total,9\nAverage,3\n",
        "grouped digits": lines("Step {s:,} | reward: {r}"),
        "decimal commas": lines("Step {s} | reward: {r}").replace(".", ","),
        "from a web page": lines("[32mstep[0m\u00a0{s} |\u00a0reward:\u00a0[1;36m{r}[0m").replace("-", "\u2212"),
        "colours and links": lines(
            "\x1b]8;;file:a\x1b\\a.py\x1b]8;;\x1b\\ step=\x1b[1m{s}\x1b(B reward=\x1b[38:5:1m{r}"
        ),
        "coloured csv": "step,reward\n" + lines("{s},\x1b[32m{r}\x1b[0m"),
        "verl": lines("(Task pid=7) step:{s} - critic/score/mean:{r} - actor/entropy:0.5"),
    }


DRESSES = [
    lambda text: text.replace("\n", "\r\n"),
    lambda text: text.replace("\n", "\r"),
    lambda text: text.replace("\n", "\n\n"),
    lambda text: f"\n \n{text}\n\n",
    lambda text: text.replace("reward", "Reward"),
]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-32"]
PACKINGS = [bytes, gzip.compress, lambda data: gzip.compress(data)[:-8]]  # the last is still being written


def test_any_curve_reads_back_from_any_layout_however_it_was_saved(tmp_path):
    rng = random.Random(0)
    for encoding in ENCODINGS:
        steps = sorted(rng.sample(range(1, 3000), rng.randint(3, 12)))
        points = {step: round(rng.uniform(-1, 1) * 10 ** rng.randint(-2, 2), 6) for step in steps}
        for layout, text in layouts(points).items():
            saved = rng.choice(PACKINGS)(rng.choice(DRESSES)(text).encode(encoding))
            assert curve(read_one(tmp_path, saved)) == points, (layout, encoding)


@pytest.mark.parametrize("template", ["step={s} reward={r}e-05", "{s},1,{r}e-05", '"{s}","1","{r}e-05"'])
def test_a_last_line_that_is_cut_anywhere_gives_no_wrong_value(tmp_path, template):
    text = "step,kl,reward\n" + each(template, CURVE | {20: 3.25})
    whole = curve(read_one(tmp_path, text))
    assert curve(read_one(tmp_path, text.rstrip())) == whole
    for end in range(text.rindex("20"), len(text)):
        assert curve(read_one(tmp_path, text[:end])).items() <= whole.items(), text[:end]


def test_a_log_that_was_rotated_while_open_starts_with_zeros(tmp_path):
    assert curve(read_one(tmp_path, bytes(5000) + JSONL.encode())) == CURVE


def test_a_log_is_read_from_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(JSONL.encode())))
    (run,) = read(Path("-"))
    assert (run.name, curve(run)) == ("stdin", CURVE)


def test_a_restart_repeats_steps_and_the_later_value_wins(tmp_path):
    run = read_one(tmp_path, JSONL + '{"step": 20, "rew{"step": 10, "reward": 9}\n{"step": 15, "rewa')
    assert curve(run) == CURVE | {10: 9}
    assert run.restarts == [10]
    assert any("line 4 and 1 more" in note for note in run.notes)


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
        (
            "run,step,metric,value\n" + each("a,{s},reward,{r}\nb ,{s},reward,{r}").replace("b ,5,r", "b,5,R"),
            ["a", "b"],
        ),
        ("a - reward,b - reward,Step\n" + each("{r},{r},{s}"), ["a", "b"]),
        ("Step,a - reward,b - reward\n" + each("{s},{r},{r}"), ["a", "b"]),
        ("run_id,step,reward\nfirst,5,0.25\nfirst,10,0.5\nresumed,15,0.75\n", ["log-7"]),
    ],
)
def test_a_file_with_several_runs_is_split(tmp_path, content, names):
    runs = read(write(tmp_path / "log-7", content))
    assert [run.name for run in runs] == names
    assert all(curve(run) == CURVE for run in runs)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no training metrics"),
        (b"Dear diary, nothing happened.\n", "no training metrics"),
        (bytes(range(1, 256)) * 4, "binary file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"step;reward\n1;1,234\n2;2,345\n", "`reward` holds no plain numbers, but values such as '1,234'"),
        (b"step,reward,kl\n1,0.1,5\n2,0.2,5\nstep,kl,reward\n3,5,0.3\n", "line 4: a second header"),
        (b"a.log".ljust(257, b"\0") + b"ustar\x0000", "tar archive"),
        (json.dumps({f"a{n}": ROWS for n in range(201)}), "limit of 200 runs"),
        (b"\x1f\x8bnot really gzip at all", "gzip data is damaged"),
        (b'{"a":' * 50_000, "no training metrics"),
    ],
    ids=range(10),
)
def test_a_file_that_is_not_a_log_is_refused_by_name(tmp_path, content, message):
    with pytest.raises(InputError, match=f"unnamed.*{message}"):
        read_one(tmp_path, content)


@pytest.mark.parametrize(
    ("module", "limit", "text"),
    [
        (text_files, "MAX_BYTES", JSONL * 100),
        (source, "MAX_LINES", JSONL * 100),
        (json_logs, "MAX_CELLS", json.dumps(ROWS * 100)),
        (json_logs, "MAX_CELLS", JSONL + json.dumps({"reward": [1] * 300})),
        (header, "MAX_CELLS", "step,reward\n" + each("{s},{r}") * 100),
    ],
    ids=range(5),
)
def test_limits_hold_after_unpacking(tmp_path, monkeypatch, module, limit, text):
    monkeypatch.setattr(module, limit, 200)
    with pytest.raises(InputError, match="limit"):
        read_one(tmp_path, gzip.compress(text.encode()))


def test_a_small_gzip_that_holds_one_huge_line_is_refused(tmp_path):
    path = write(tmp_path / "log.gz", gzip.compress(b"a" * 2**20) * 1000)
    assert path.stat().st_size < 1.1 * 2**20
    with pytest.raises(InputError, match="line 1: longer than the limit of 128 MiB for one line"):
        read(path)


def test_windows_1252_is_read_whole(tmp_path):
    text = "step;prompt;completion;reward\n1;Combien coûte un café ?;3 × 2 €;0,5\n"
    (sample,) = read_one(tmp_path, text.encode("cp1252")).samples
    assert (sample.prompt, sample.completion) == ("Combien coûte un café ?", "3 × 2 €")


def test_an_unreadable_column_is_reported(tmp_path):
    run = read_one(tmp_path, "step,reward,accuracy\n" + each("{s},({r}),{r}"))
    assert run.signals["reward"].key == "accuracy"
    assert run.notes[0].startswith("`reward` holds no plain numbers, but values such as '(0.25)'")


def test_a_value_that_is_not_a_number_is_skipped_with_a_note(tmp_path):
    run = read_one(tmp_path, layouts(CURVE)["csv"] + "20,#DIV/0!\n")
    assert curve(run) == CURVE
    assert run.notes == ["Skipped 1 of the values of `reward`, which are not numbers."]
