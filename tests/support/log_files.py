"""These helpers write logs and read them back, for the tests of `whyrl.doctor.logs`."""

import json
from pathlib import Path

from whyrl.doctor.logs import read

TRL_RUN = Path(__file__).parents[1] / "fixtures" / "logs" / "trl"
WANDB_RUN = TRL_RUN.with_name("run.wandb.gz")


def write(path, content):
    """Write text, bytes, or rows as JSON Lines."""
    if isinstance(content, list):
        content = "".join(json.dumps(row) + "\n" for row in content)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def read_one(folder, content, mapping=None):
    """Return the only run in a file whose name does not reveal its format."""
    (run,) = read(write(folder / "unnamed", content), mapping)
    return run


def curve(run, name="reward"):
    signal = run.signals[name]
    return dict(zip(signal.steps.tolist(), signal.values.round(6).tolist(), strict=True))


def keys_of(run):
    return {name: signal.key for name, signal in run.signals.items()}
