"""Compare a frozen router, jitter, the balance loss, routing replay and GSPO with plain GRPO on `builtin:moe`.

    python benchmarks/moe_study.py --out moe-study [--seeds 6] [--rates 3e-4 1e-3]

A run that is already in the folder is not trained again. It prints the mixture-of-experts tables of docs/results.md.
"""

import argparse
import json
import tempfile
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from lab_runs import metrics_only
from lab_seeds import markdown

from whyrl.files.atomic import write_atomically
from whyrl.recipe.load import load_recipe
from whyrl.runs.folder import RunFolder, read_lines
from whyrl.stats.intervals import t_quantile, variance_of_mean
from whyrl.stats.paired import compare
from whyrl.trainer.launch import train
from whyrl.trainer.result import read_evaluation

GRPO = ["algorithm.name=grpo", "algorithm.updates=4"]  # GSPO's preset takes as many updates.
ARMS = {
    "GRPO": GRPO,
    "GRPO, freeze": [*GRPO, "moe.freeze_router=true"],
    "GRPO, jitter": [*GRPO, "moe.jitter=0.2"],
    "GRPO, balance": [*GRPO, "moe.balance_coef=0.01"],
    "GRPO, replay": [*GRPO, "moe.replay=true"],
    "GSPO": [],
    "GSPO, jitter": ["moe.jitter=0.2"],
}
COMMON = ["moe.replay=false", "rollout.prompts=8", "train.steps=25", "train.checkpoint_every=25", "guard.mode=off"]
COMMON += ["eval.every=0", "eval.samples=2"]
Result = dict[str, Any]


def measure(arm: str, rate: float, seed: int, out: Path) -> Result:
    path = out / f"{arm.lower().replace(', ', '-')}-{rate:g}-{seed}.json"
    if not path.exists():
        recipe = load_recipe("moe", [*COMMON, *ARMS[arm], f"train.lr={rate}", f"seed={seed}"])
        with tempfile.TemporaryDirectory(dir=out) as scratch:
            train(recipe, Path(scratch), quiet=True)
            folder = RunFolder(Path(scratch))
            scores = {stage: read_evaluation(folder, stage, "heldout").scores for stage in ("before", "after")}
            write_atomically(path, json.dumps(scores | {"metrics": read_lines(folder.metrics)[1:]}))
    return json.loads(path.read_text())


def mean(results: list[Result], name: str, steps: slice = slice(None)) -> float:
    return fmean(row[name] for result in results for row in result["metrics"][steps] if name in row)


def format_mean(results: list[Result], name: str, steps: slice = slice(None)) -> str:
    """Format a metric's mean over seeds, with the half-width of its 95% interval."""
    means = np.array([mean([result], name, steps) for result in results])
    half_width = t_quantile(len(means) - 1) * variance_of_mean(means) ** 0.5 if len(means) > 1 else np.inf
    return f"{means.mean():.2f} ± {half_width:.2f}"


def table_row(arm: str, results: list[Result], baseline: list[Result]) -> dict[str, str]:
    finals = [result["metrics"][-1]["eval/heldout"] for result in results]
    gap = compare([each["after"] for each in baseline], [each["after"] for each in results], comparisons=len(ARMS) - 1)
    interval = f"{100 * gap.delta:+.1f} ({100 * gap.ci[0]:+.1f} to {100 * gap.ci[1]:+.1f}), {gap.verdict}"
    return {
        "arm": arm,
        "held-out": f"{fmean(finals):.1%}",
        "worst seed": f"{min(finals):.1%}",
        "points against GRPO": "" if results is baseline else interval,
        "flips": f"{mean(results, 'router/flips'):.1%}",
        "clipped": f"{mean(results, 'clip_fraction'):.1%}",
        "largest ratio": format_mean(results, "ratio_max"),
        "final load": format_mean(results, "router/load", slice(-5, None)),
        "final entropy": f"{mean(results, 'router/entropy', slice(-5, None)):.2f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="where each run's scores and metrics are kept")
    parser.add_argument("--seeds", type=int, default=6)
    parser.add_argument("--rates", type=float, nargs="+", default=[3e-4, 1e-3], help="learning rates")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    results: dict[float, dict[str, list[Result]]] = {rate: {arm: [] for arm in ARMS} for rate in options.rates}
    with metrics_only():
        for seed, rate, arm in product(range(1, options.seeds + 1), options.rates, ARMS):  # Seed 0 was used for tuning.
            results[rate][arm].append(measure(arm, rate, seed, options.out))

    for rate, arms in results.items():
        baseline = arms["GRPO"]
        start = fmean(fmean(scores) for result in baseline for scores in result["before"].values())
        load, entropy = (mean(baseline, f"router/{name}", slice(1)) for name in ("load", "entropy"))
        print(f"lr {rate:g}. At the start: held-out {start:.1%}, load {load:.2f}, entropy {entropy:.2f}.\n")
        print(markdown([table_row(arm, each, baseline) for arm, each in arms.items()]))


if __name__ == "__main__":
    main()
