"""Measure a lab case whose damage shows on a regression set, and compare its fix with other remedies.

    python benchmarks/lab_regressions.py CASE --out FOLDER [--first-seed 100] [--seeds 5]

First, `whyrl lab` runs the case on each seed, and the doctor and `whyrl promote` judge its runs. Then `whyrl ablate`
sweeps the first seed's broken recipe over as many seeds. The same command goes on after an interruption.
"""

import argparse
import gc
import os
import shutil
from pathlib import Path

from whyrl.cli import app
from whyrl.evaluation.promote import decide_promotion
from whyrl.formatting import interval
from whyrl.lab.case import Arm, Case
from whyrl.lab.cases import CASES
from whyrl.lab.experiment import FIRST_STAGE
from whyrl.lab.results import judge_arm
from whyrl.runs.folder import RunFolder, read_lines
from whyrl.runs.measurement import Measurement
from whyrl.stats.paired import Scores, compare

ARMS: tuple[Arm, ...] = ("broken", "fixed")
# The first change of each case is its fix. The others tune the broken run in its place.
TRIES = {
    "forgetting": [
        'task.train=[{data="train.jsonl",weight=3},{data="first_train.jsonl",weight=1}]',
        "train.lr=3e-4",
        "algorithm.kl_coef=0.01",
        "algorithm.kl_coef=0.1",
    ],
    "no-abstention": [
        "reward.correctness=answer_rewards.py:allows_abstention",
        "train.lr=3e-4",
        "algorithm.kl_coef=0.1",
        "algorithm.kl_coef=1",
    ],
}


def whyrl(*arguments: object) -> None:
    if status := app(list(map(str, arguments)), standalone_mode=False):
        raise SystemExit(status)
    gc.freeze()  # Otherwise each collection walks all of torch and transformers.


def read_scores(run: RunFolder, when: str, name: str) -> Scores:
    return Measurement.of_records(read_lines(run.evals(when) / f"{name}.jsonl")).scores


def print_change(label: str, a: list[Scores], b: list[Scores]) -> None:
    change = compare(a, b)
    print(
        f"{label}: {change.means[0]:.3f} to {change.means[1]:.3f}, {change.delta:+.3f} ({interval(*change.ci, '+.3f')})"
    )


def report_lab(case: Case, folders: list[Path]) -> None:
    if case.first_stage:
        stages = [RunFolder(each / FIRST_STAGE) for each in folders]
        before, after = ([read_scores(stage, when, "heldout") for stage in stages] for when in ("before", "after"))
        print_change(FIRST_STAGE, before, after)
    for name in ("heldout", case.regression_set):
        start, broken, fixed = (
            [read_scores(RunFolder(each / arm), when, name) for each in folders]
            for arm, when in (("broken", "before"), ("broken", "after"), ("fixed", "after"))
        )
        print_change(f"{name}, from the start to broken", start, broken)
        print_change(f"{name}, from the start to fixed", start, fixed)
        print_change(f"{name}, from broken to fixed", broken, fixed)
    for arm in ARMS:
        for folder in folders:
            result = judge_arm(case, arm, folder)
            found = [each.id for each in result.diagnosis.findings if each.severity != "info"]
            causes = [each.id for each in result.diagnosis.causes[:3]]
            decision, (start, end) = decide_promotion(folder / arm), result.ends(case.regression_set)
            print(
                f"{folder.name} {arm}: {case.regression_set} {start:.3f} to {end:.3f}, {decision.verdict} "
                f"{decision.failed}, {result.diagnosis.verdict} {found}, causes {causes}",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=TRIES)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--first-seed", type=int, default=100, help="the cases were tuned on seeds below 10")
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    case, out = CASES[options.case], options.out.resolve()
    folders = {seed: out / f"seed-{seed}" for seed in range(options.first_seed, options.first_seed + options.seeds)}
    for seed, folder in folders.items():
        if not (folder / "report.html").exists():
            shutil.rmtree(folder, ignore_errors=True)
            whyrl("lab", case.name, "--out", folder, "--seed", seed)
    report_lab(case, list(folders.values()))
    os.chdir(folders[options.first_seed])
    tries = [word for change in TRIES[case.name] for word in ("--try", change)]
    sweep = ("ablate", "broken/recipe.toml", "--seeds", options.seeds)
    whyrl(*sweep, "--out", out / "sweep", *tries)
    if case.first_stage:  # A lower rate may only postpone the loss, so it is also given twice the steps.
        slow = ("--set", "train.lr=3e-4", "--set", f"train.steps={2 * case.steps}")
        whyrl(*sweep, "--out", out / "slow-sweep", *slow, *tries[:2])


if __name__ == "__main__":
    main()
