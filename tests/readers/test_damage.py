"""Whatever has happened to a log, reading it gives sound runs or an InputError."""

import os
import random

import numpy as np
import pytest
from log_files import TRL_RUN, curve, read_one, write

from whyrl.errors import InputError
from whyrl.readers import read
from whyrl.runs.signals import is_signal

ROUNDS = int(os.environ.get("WHYRL_FUZZ_ROUNDS", "40"))
ORIGINALS = {
    "console": (TRL_RUN / "console.log").read_bytes(),
    "events": next((TRL_RUN / "runs").iterdir()).read_bytes(),
    "state": (TRL_RUN / "checkpoint-6" / "trainer_state.json").read_bytes(),
    "parquet": min((TRL_RUN / "completions").iterdir()).read_bytes(),
    "wandb": b":W&B\xe1\xbe\x00" + b"\x00\x00\x00\x00\x10\x00\x01\x12\x0e\x0a\x0c\x0a\x06reward\x82\x01\x011" * 5,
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


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ORIGINALS)
def test_damage_never_escapes_as_a_traceback(tmp_path, kind):
    rng, runs = random.Random(kind), []
    for _ in range(ROUNDS):
        try:
            runs += read(write(tmp_path / "log", damaged(ORIGINALS[kind], rng)))
        except InputError as error:
            assert "log" in str(error)
    assert runs or kind == "parquet"
    for name, signal in (item for run in runs for item in run.signals.items()):
        assert is_signal(name)
        assert len(signal.steps) == len(signal.values) > 0
        assert np.all(np.diff(signal.steps) > 0)


@pytest.mark.parametrize("kind", ["console", "events", "state", "verl"])
def test_a_growing_log_never_shows_a_value_that_it_will_not_hold(tmp_path, kind):
    data = ORIGINALS[kind]
    final = list(curve(read_one(tmp_path, data)).values())
    for end in random.Random(0).sample(range(2 * len(data) // 3, len(data)), 20):
        values = list(curve(read_one(tmp_path, data[:end])).values())
        assert values == final[: len(values)]


@pytest.mark.parametrize("unit", ["a", "1", " ", "a ", "'a", "{'", "%|", "a.", "reward=", "|", "<tr", "(", "─", "1/"])
def test_a_huge_repetitive_line_does_not_stall_the_patterns(tmp_path, unit):
    line = unit * (300_000 // len(unit))
    text = f"{line}\n{line[:1900]} reward step\nstep=1 reward=0.5\n{{'{line}\n</table>\nstep=2 reward=1\n"
    assert curve(read_one(tmp_path, text)) == {1: 0.5, 2: 1}
