"""Measure the time that asynchronous rollouts save, with a delay standing in for rollouts on another machine.

    python benchmarks/overlap.py

The `moe` recipe's model trains for real. Each rollout takes a random time, whose mean is a multiple of an update's.
It prints the staleness table of docs/results.md.
"""

import random
import tempfile
import time
from pathlib import Path
from statistics import fmean

import torch

from whyrl.recipe.load import load_recipe
from whyrl.runs.folder import RunFolder, read_lines
from whyrl.trainer.launch import train
from whyrl.trainer.trainer import Trainer

STEPS = 24
# Many epochs over a small rollout make an update outweigh the real sampling, which shares the CPU with it.
SETTINGS = [
    "rollout.prompts=4",
    "algorithm.updates=1",
    "algorithm.epochs=8",
    "algorithm.entropy_coef=1e-6",
    "train.lr=1e-5",
]


def run(staleness: int, delay: float, steps: int) -> list[dict[str, float]]:
    def slow_down(trainer: Trainer) -> None:
        sample, rng = trainer.rollouts.sampler.sample, random.Random(0)

        def delayed(*request: object) -> object:
            done = time.perf_counter() + delay * rng.uniform(0.25, 1.75)
            completions = sample(*request)
            time.sleep(max(0.0, done - time.perf_counter()))
            return completions

        trainer.rollouts.sampler.sample = delayed

    length = [
        f"train.steps={steps}",
        f"train.checkpoint_every={steps}",
        "task.eval={}",
        "eval.every=0",
        "guard.mode=off",
    ]
    recipe = load_recipe("moe", [*SETTINGS, *length, f"sampler.max_staleness={staleness}"])
    with tempfile.TemporaryDirectory() as folder:
        train(recipe, Path(folder), quiet=True, fault=slow_down)
        return read_lines(RunFolder(Path(folder)).metrics)[1:]


def main() -> None:
    torch.set_num_threads(1)
    update = fmean(row["time/step"] - row["time/sample"] for row in run(0, 0, 6)[1:])
    print(f"An update takes {update:.2f} s.\n")
    print("| rollout, in updates | in turn, s/step | staleness 1 | staleness 3 | at best |")
    print("| --- | --- | --- | --- | --- |")
    for ratio in (0.5, 1, 2):
        synchronous, *overlapped = (
            fmean(row["time/step"] for row in run(max_staleness, ratio * update, STEPS)) for max_staleness in (0, 1, 3)
        )
        speedups = " | ".join(f"{synchronous / seconds:.2f}×" for seconds in overlapped)
        print(f"| {ratio} | {synchronous:.2f} | {speedups} | {(1 + ratio) / max(1, ratio):.2f}× |", flush=True)


if __name__ == "__main__":
    main()
