"""Count the completions that the curriculum and uniform sampling each need to reach one held-out score.

    python benchmarks/curriculum.py OUT

The lab's model has seen sums of numbers from 10 to 49. In training they go up to 79, so some sums are within its
reach and most are far beyond it. Both arms get the same search over learning rates, on seeds that the comparison
does not use. The target is set by what uniform sampling reaches in that search.
Finished runs in OUT are reused.
"""

import random
import sys
from pathlib import Path

import numpy as np
from scipy import stats

from whyrl.lab import sums
from whyrl.lab.case import HEALTHY
from whyrl.recipe.load import build_recipe, nest
from whyrl.runs.folder import RunFolder, read_lines, write_lines
from whyrl.trainer.launch import train
from whyrl.trainer.models.tiny_models import base_model

ARMS, RATES = ("none", "pass-rate"), (3e-4, 6e-4, 1.2e-3)
TUNING_SEEDS, SEEDS = (100, 101), range(16)
ROWS, STEPS, EVERY = 96, 80, 8
COMPLETIONS = HEALTHY["rollout.prompts"] * HEALTHY["rollout.group_size"]  # per step


def write_data(folder: Path, seed: int) -> None:
    """Draw the seed's training set. The held-out sums are the lab's, which neither it nor the model's SFT has."""
    rng, pairs = random.Random(seed), [(a, b) for a in range(10, 80) for b in range(10, 80)]
    held_out = sums.split().heldout
    trained = rng.sample(sorted(set(pairs) - set(held_out)), ROWS)
    for name, chosen in (("train", trained), ("heldout", held_out)):
        rows = ({"prompt": sums.ASK.format(a, b), "answer": str(a + b)} for a, b in chosen)
        write_lines(folder / f"{name}-{seed}.jsonl", rows)


def run(out: Path, arm: str, lr: float, seed: int) -> tuple[np.ndarray, float]:
    """Return the held-out score at every evaluation, and the mean fraction of groups with zero variance."""
    folder = RunFolder(out / f"{arm}-{lr:g}-{seed}")
    if not folder.model.exists():
        write_data(out, seed)
        data = {"task.train": str(out / f"train-{seed}.jsonl"), "task.eval": str(out / f"heldout-{seed}.jsonl")}
        length = {"train.steps": STEPS, "train.checkpoint_every": STEPS, "eval.every": EVERY, "guard.mode": "off"}
        own = {"model.name": str(base_model(sums.BASE)), "seed": seed, "task.curriculum": arm, "train.lr": lr}
        settings = {**HEALTHY, **data, **length, **own}
        if train(build_recipe(nest(settings), "the benchmark"), folder.path, resume=True, quiet=True).interrupted_by:
            raise KeyboardInterrupt
    rows = read_lines(folder.metrics)
    scores = np.array([row["eval/heldout"] for row in rows if "eval/heldout" in row])
    return scores, float(np.mean([row["zero_variance"] for row in rows[1:]]))


def completions_to(scores: np.ndarray, target: float) -> int:
    """Count the completions until two evaluations in a row average `target`. A run that never does counts in full."""
    reached = np.flatnonzero((scores[1:] + scores[:-1]) / 2 >= target)
    return COMPLETIONS * (EVERY * (int(reached[0]) + 1) if len(reached) else STEPS)


def interval(values: np.ndarray) -> str:
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    return f"{values.mean():.4g} ({low:.4g} to {high:.4g})"


def main(out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    curves = {arm: {lr: np.mean([run(out, arm, lr, s)[0] for s in TUNING_SEEDS], 0) for lr in RATES} for arm in ARMS}
    uniform = max(curves["none"].values(), key=lambda curve: curve[-3:].mean())
    target = uniform[0] + 0.9 * (uniform[-3:].mean() - uniform[0])
    print(f"The target is {target:.3f}: nine tenths of the most that uniform sampling gained in the search.")
    tuned = {}
    for arm in ARMS:
        ranks = {lr: (completions_to(curve, target), -curve.mean()) for lr, curve in curves[arm].items()}
        tuned[arm] = min(ranks, key=ranks.get)
        print(f"{arm}: completions by learning rate: { {lr: rank[0] for lr, rank in ranks.items()} }", flush=True)

    results = [{arm: run(out, arm, tuned[arm], seed) for arm in ARMS} for seed in SEEDS]
    needed = {arm: np.array([completions_to(each[arm][0], target) for each in results]) for arm in ARMS}
    final = {arm: np.array([each[arm][0][-3:].mean() for each in results]) for arm in ARMS}
    for arm in ARMS:
        start, tied = np.mean([each[arm][0][0] for each in results]), np.mean([each[arm][1] for each in results])
        print(f"{arm}, lr {tuned[arm]:g}: {interval(needed[arm])} completions, {needed[arm].tolist()}")
        print(f"  from {start:.3f} to {interval(final[arm])}, with {tied:.0%} of groups at zero variance")
    print(f"Completions saved, paired by seed: {interval(needed['none'] - needed['pass-rate'])}")
    print(f"Gain in the final score, paired by seed: {interval(final['pass-rate'] - final['none'])}")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
