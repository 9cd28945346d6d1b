"""Made-up run folders and logs in the states that a job can be left in, written without PyTorch."""

import json
import os
import time

from view_fixtures import log_lines

from whyrl.runs.folder import RunFolder, write_lines
from whyrl.runs.records import RunResult, write_result

PLANNED = 100
SECONDS_A_STEP = 20


def save_weights(path):
    path.mkdir(parents=True, exist_ok=True)
    (path / "model.safetensors").touch()


def learning(steps, falls_at=None):
    """Return rows whose reward rises, and is 0 from step `falls_at` on."""
    rows = [json.loads(line) | {"time/step": SECONDS_A_STEP} for line in log_lines(steps)]
    return [row | {"reward": 0.0} if falls_at and row["step"] >= falls_at else row for row in rows]


def own_run(path, rows, checkpoints=(), planned=PLANNED):
    folder = RunFolder(path)
    path.mkdir(exist_ok=True)
    folder.manifest.write_text(json.dumps({"framework": "whyrl", "format_version": 1}))
    folder.recipe.write_text(f"[train]\nsteps = {planned}\n")
    write_lines(folder.metrics, rows)
    for step in checkpoints:
        save_weights(folder.checkpoint(step))
    return folder


def export(folder, step, model_step=None, reason=""):
    write_result(folder, RunResult(step, step if model_step is None else model_step, reason))
    save_weights(folder.model)
    return folder


def trl_console(steps, planned=PLANNED):
    """Return what TRL prints for `steps` steps, with its progress bar."""
    lines = []
    for row in learning(steps):
        step, logged = row["step"], {"loss": 0.01, "reward": row["reward"], "epoch": row["step"] / planned}
        elapsed = "{:02}:{:02}".format(*divmod(step * SECONDS_A_STEP, 60))
        lines.append(f"{step:3}%|██        | {step}/{planned} [{elapsed}<20:00, 20.00s/it]\n{logged}\n")
    return "".join(lines)


def aged(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)
    return path
