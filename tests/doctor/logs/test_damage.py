"""Whatever has happened to a log, it gives a diagnosis or an InputError. WHYRL_FUZZ_ROUNDS sets the effort."""

import gzip
import json
import math
import os
import random

import numpy as np
import pytest
from log_files import TRL_RUN, WANDB_RUN, curve, read_one, write

from whyrl.doctor.diagnose import diagnose_run
from whyrl.doctor.logs import read
from whyrl.doctor.report.postmortem import render_postmortem
from whyrl.errors import InputError
from whyrl.runs.signals import is_signal

ROUNDS = int(os.environ.get("WHYRL_FUZZ_ROUNDS", "20"))
ORIGINALS = {
    "console": (TRL_RUN / "console.log").read_bytes(),
    "events": next((TRL_RUN / "runs").iterdir()).read_bytes(),
    "state": (TRL_RUN / "checkpoint-6" / "trainer_state.json").read_bytes(),
    "parquet": min((TRL_RUN / "completions").iterdir()).read_bytes(),
    "wandb": gzip.decompress(WANDB_RUN.read_bytes())[:6000],
    "verl": b"".join(b"step:%d - critic/score/mean:0.5 - response_length/max:8\n" % n for n in range(9)),
    "csv": b"run,epoch,step,reward,completion\n" + b"".join(b"r%d,0,%d,0.5,hi\n" % (n % 2, n) for n in range(9)),
    "jsonl": b"".join(b'{"step": %d, "type": "train", "seed": 1, "reward": [1, 0], "kl": 1}\n' % n for n in range(9)),
    "columns": b'{"step": [1, 2], "reward": [1, 0], "val_acc": [1], "kl": [[1, 2]], "a": {"history": [{"loss": 1}]}}',
    "text": b"".join(b"Epoch [1/2](%d/9) reward: 1/2 | lr=1e-6\n| step | loss |\n| 1 | 2 |\n" % n for n in range(9)),
}
SPLINTERS = [
    b"\n",
    b"\r",
    b"\0",
    b"{",
    b"]",
    b'"',
    b",",
    b"-",
    b"NaN",
    b"null",
    b"1e999",
    b"9" * 400,
    b"\xff",
    b"\xc2\xb2",
]


def damaged(data, rng):
    for _ in range(rng.randint(1, 4)):
        at, other = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
        piece = rng.choice([b"", rng.choice(SPLINTERS), rng.randbytes(1), data[other : other + 60]])
        data = data[:at] + piece + data[at + rng.choice([0, 1, 1, len(piece), 30, len(data)]) :]
    return data


KEYS = (
    *("step", "global_step", "epoch", "reward", "reward_std", "entropy", "kl", "loss", "grad_norm", "lr", "truncated"),
    *("response_length", "eval_reward", "rewards/a/mean", "frac_reward_zero_std", "critic/score/mean", "train/loss"),
    *("response_length/max", "response_length/clip_ratio", "rollout/raw_reward", "run", "seed", "phase", "metric"),
    *("value", "config", "log_history", "history", "columns", "data", "prompt", "completion", "completions", "rewards"),
    *("messages", "behaviours", "nbformat", "cells", "outputs", "text", "train_runtime", "max_tokens"),
)
ODD = [None, True, 0, -1, 1e308, -1e308, 1e-320, 2**53 - 1, 10**400, math.nan, math.inf, "", "eval", "reward", "\ud800"]


def value(rng, room):
    if not room or rng.random() < 0.7:
        return rng.choice(ODD)
    parts = [value(rng, room - 1) for _ in range(rng.randint(0, 3))]
    return parts if rng.random() < 0.5 else dict(zip(rng.sample(KEYS, 3), parts, strict=False))


def odd_log(rng):
    """Well-formed JSON that uses the readers' own words, with values of any type and size."""
    keys, oddness = rng.sample(KEYS[:20], 4) + rng.sample(KEYS, 2), rng.choice([0.02, 0.3, 1])
    rows = [{"step": step} | {key: rng.random() for key in keys} for step in range(rng.choice([1, 3, 40]))]
    rows = [{key: value(rng, 3) if rng.random() < oddness else cell for key, cell in row.items()} for row in rows]
    return rng.choice([rows, json.dumps({rng.choice(KEYS): rows} | {key: value(rng, 4) for key in keys})])


def sound_runs(path):
    try:
        runs = read(path)
    except InputError as error:
        assert path.name in str(error)
        return []
    for name, signal in (item for run in runs for item in run.signals.items()):
        assert is_signal(name)
        assert len(signal.steps) == len(signal.values) > 0
        assert np.all(np.diff(signal.steps) > 0)
    for run in runs:
        render_postmortem(run, diagnose_run(run))
    return runs


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [*ORIGINALS, "odd values"])
def test_damage_never_escapes_as_a_traceback(tmp_path, kind):
    rng, rounds = random.Random(kind), ROUNDS if kind in ORIGINALS else 8 * ROUNDS
    contents = (damaged(ORIGINALS[kind], rng) if kind in ORIGINALS else odd_log(rng) for _ in range(rounds))
    runs = [run for content in contents for run in sound_runs(write(tmp_path / "log", content))]
    assert runs or kind == "parquet"


def test_deep_nesting_and_long_keys_cost_neither_the_stack_nor_the_memory(tmp_path):
    for depth in range(800, 1000, 4):
        row = '{"step": 1, "completion": "a", "prompt": ' + "[" * depth + "]" * depth + "}\n"
        sound_runs(write(tmp_path / "log", row * 2))
    tree = {"a" * 10**6: {f"k{n}": 1 for n in range(5000)}}  # 5 GB, if each key were spelt out
    assert curve(read_one(tmp_path, [{"step": 1, "reward": 1, "config": tree} | tree] * 2)) == {1: 1}


@pytest.mark.parametrize("kind", ["console", "events", "state", "verl"])
def test_a_growing_log_never_shows_a_value_that_it_will_not_hold(tmp_path, kind):
    data = ORIGINALS[kind]
    final = list(curve(read_one(tmp_path, data)).values())
    for end in random.Random(0).sample(range(2 * len(data) // 3, len(data)), 10):
        values = list(curve(read_one(tmp_path, data[:end])).values())
        assert values == final[: len(values)]


@pytest.mark.parametrize("unit", ["a", "1", " ", "a ", "'a", "{'", "%|", "a.", "reward=", "|", "<tr", "(", "─", "1/"])
def test_a_huge_repetitive_line_does_not_stall_the_patterns(tmp_path, unit):
    line = unit * (300_000 // len(unit))
    text = f"{line}\n{line[:1900]} reward step\nstep=1 reward=0.5\n{{'{line}\n</table>\nstep=2 reward=1\n"
    assert curve(read_one(tmp_path, text)) == {1: 0.5, 2: 1}
