"""Train the benchmark's runs. A run that is already in the folder is skipped, so the command can be run again."""

import json
import logging
import multiprocessing
import shutil
import time
import warnings
from functools import partial
from pathlib import Path
from statistics import fmean

import torch
import transformers

from faults import rewards, trl_runs, whyrl_runs
from faults.scenarios import Scenario, draw

TRAIN_ROWS, EVAL_ROWS = 400, 100
RUNS_PER_PROCESS = 50


def generate(folder: Path, runs: int, processes: int) -> None:
    missing = [number for number in range(runs) if not (folder / draw(number).id / "truth.json").exists()]
    with multiprocessing.get_context("spawn").Pool(processes, quieten, maxtasksperchild=RUNS_PER_PROCESS) as pool:
        for line in pool.imap_unordered(partial(train, folder), missing):
            print(line, flush=True)


def quieten() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()


def train(folder: Path, number: int) -> str:
    """Train one run, and store its log three times: metrics alone, with settings, and with rollouts."""
    scenario, started = draw(number), time.perf_counter()
    out, trainer = folder / scenario.id, whyrl_runs if scenario.trainer == "whyrl" else trl_runs
    shutil.rmtree(out, ignore_errors=True)
    state, error = rewards.start(scenario), None
    try:
        trainer.train(state, scenario.task.model("mastered" in scenario.bugs), data(scenario), out / "rollouts")
        store_views(out / "rollouts", out, trainer.METRICS, trainer.SETTINGS)
    except Exception as raised:  # A trainer may refuse a faulty run, or die of it. Such a run is counted, not scored.
        error = f"{type(raised).__name__}: {raised}"
    shutil.rmtree(out / "data", ignore_errors=True)
    accuracy = [fmean(right) for step, right in sorted(state.truth.items()) if step] or [0.0]
    out.mkdir(exist_ok=True)
    (out / "truth.json").write_text(json.dumps({"accuracy": accuracy, "error": error}))
    what = f"{scenario.id} {scenario.task.name} {scenario.trainer} {'+'.join(scenario.faults) or 'healthy'}"
    return f"{what}: {time.perf_counter() - started:.0f} s {error or ''}"


def store_views(run: Path, out: Path, metrics: list[str], settings: list[str]) -> None:
    """Copy the run's files into the folders `metrics` and `settings` under `out`."""
    for view, names in (("metrics", metrics), ("settings", settings)):
        (out / view).mkdir(parents=True)
        for name in names:
            shutil.copy(run / name, out / view)


def data(scenario: Scenario) -> dict[str, list[dict[str, str]]]:
    """Return the rows by split. `truth` is the right answer, even where `answer` belongs to the row before."""
    hard, polite = "hard" in scenario.bugs, "polite" in scenario.bugs
    sizes = {"train": TRAIN_ROWS, "eval": EVAL_ROWS}
    rows = {split: scenario.task.rows(split, count, hard, polite) for split, count in sizes.items()}
    for split, each in rows.items():
        answers = [row["answer"] for row in each]
        shift = int("shifted" in scenario.bugs and split == "train")
        for index, row in enumerate(each):
            row |= {"truth": answers[index], "answer": answers[index - shift]}
    return rows
