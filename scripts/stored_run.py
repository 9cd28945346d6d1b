"""Store two tiny real runs in the current format: `python scripts/stored_run.py`.

Run it once for each format version. Every later release is tested against its output, so it overwrites nothing.
"""

import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parent.parent
sys.path.append(str(ROOT / "tests/support"))

import tiny  # noqa: E402
from runs_on_disk import run, scripted_doctor  # noqa: E402

from whyrl.runs.folder import FORMAT_VERSION  # noqa: E402
from whyrl.trainer.trainer import Trainer  # noqa: E402

PLACEHOLDER_PATH = "/elsewhere"  # This replaces the path of the folder that the runs were made in.
SHAPE = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
REWARD = """\
def digits(completions, **kwargs):
    return [sum(map(str.isdigit, text)) / 8 for text in completions]
"""
RUNS = {
    # Every weight is trained, after a warm start. It is killed in step 4, so its log is ahead of its checkpoint.
    "killed": {
        "algorithm__kl_coef": 0.1,
        "train__steps": 5,
        "warm_start__data": "train.jsonl",
        "warm_start__steps": 2,
        "eval__every": 2,
        "drift__every": 1,
        "drift__tokens": 16,
    },
    # An adapter is trained on two ranks. The guard rolls it back twice, and it finishes.
    "finished": {
        "model__lora_rank": 2,
        "parallel__devices": 2,
        "train__steps": 4,
        "train__keep_checkpoints": 1,
        "guard__mode": "recover",
    },
}


class Killed(BaseException):
    """This simulates a kill: the trainer does not catch it, so nothing is saved."""


def kill_in_step_4(trainer: Trainer) -> None:
    step = trainer.learner.step

    def step_or_die(lr: float) -> float:
        if trainer.state.step == 3:
            raise Killed
        return step(lr)

    trainer.learner.step = step_or_die


def write_runs(folder: Path) -> None:
    tiny.save_model(folder / "base", **SHAPE)
    for name, settings in RUNS.items():
        common = {"rollout__prompts": 2, "train__checkpoint_every": 2, "train__lr": 1e-2}
        tiny.write_recipe(folder, "base", **common, **settings).rename(folder / f"{name}.toml")
    (folder / "reward.py").write_text(REWARD)
    with suppress(Killed):
        run(folder / "killed.toml", folder / "killed", fault=kill_in_step_4)
    run(folder / "finished.toml", folder / "finished", fault=scripted_doctor)

    for page in ("report.html", "postmortem.md"):  # Neither is part of the format, and the report is megabytes.
        (folder / "finished" / page).unlink()
    for file in (path for path in folder.rglob("*") if path.is_file()):
        if file.suffix not in (".safetensors", ".state"):
            file.write_bytes(file.read_bytes().replace(bytes(folder), PLACEHOLDER_PATH.encode()))


if __name__ == "__main__":
    target = ROOT / f"tests/fixtures/runs/v{FORMAT_VERSION}"
    if target.exists():
        sys.exit(f"{target} exists. A stored run is never made again: a new format gets a new version.")
    with tempfile.TemporaryDirectory() as scratch:
        write_runs(Path(scratch))
        shutil.copytree(scratch, target)
