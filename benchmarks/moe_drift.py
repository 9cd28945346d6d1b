"""Measure the lab case `routing-drift`, and compare GSPO, routing replay and frozen routers with plain GRPO.

    python benchmarks/moe_drift.py --out FOLDER [--first-seed 100] [--seeds 8] [--lab-seeds 5]

`whyrl lab` runs the case, and the doctor judges its runs. From the first seed's SFT model, `whyrl ablate` then compares
the remedies at the case's learning rate, and at each one's best settings. The same command resumes after an interrupt.
"""

import argparse
import shutil
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median

from lab_regressions import ARMS, print_change, read_scores, whyrl

from whyrl.doctor.diagnose import diagnose_run
from whyrl.doctor.diagnosis import Diagnosis
from whyrl.lab.case import Settings
from whyrl.lab.experiment import FIRST_STAGE, lab_recipe
from whyrl.lab.lookup import CASE
from whyrl.lab.results import judge_arm
from whyrl.runs.folder import RunFolder, read_lines
from whyrl.stats.paired import Scores
from whyrl.trainer.launch import train
from whyrl.trainer.models.tiny_models import base_model

REMEDIES = ["algorithm.name=gspo", "moe.replay=true", "moe.freeze_router=true", "moe.balance_coef=0.01"]
# Each method had six settings on seeds 0 and 1, and these scored best. GRPO's is `TUNED_RATE`, with one more rate here.
TUNED_RATE = "train.lr=2e-4"
TUNED = [
    "train.lr=3e-4",
    "algorithm.name=gspo algorithm.clip_low=0.1 algorithm.clip_high=0.1",
    "moe.replay=true",
    "moe.freeze_router=true train.lr=5e-4 algorithm.clip_low=0.05 algorithm.clip_high=0.05",
]
# These models have the same SFT as the case's own, but their routes change seldom or never.
TRAINED_ROUTERS = {**CASE.first_stage, "moe.freeze_router": False}
CONTROL_MODELS = {"trained-routers": CASE.model, "dense": replace(CASE.model, name="untrained-dense", experts=0)}
# This run has as many updates as the broken one, and of the same size, but each has a rollout of its own.
ON_POLICY = {"algorithm.updates": 1, "algorithm.epochs": 1, "rollout.prompts": 2, "train.steps": 32 * CASE.steps}
ON_POLICY |= {"eval.every": 0, "train.checkpoint_every": 32 * CASE.steps}


def describe(diagnosis: Diagnosis) -> str:
    found = [each.id for each in diagnosis.findings if each.severity != "info"]
    causes = [f"{each.id} {each.probability:.0%}" for each in diagnosis.causes[:3]]
    return f"{diagnosis.verdict} {found}, causes {causes}"


def final_scores(runs: Iterable[RunFolder]) -> list[Scores]:
    return [read_scores(run, "after", "heldout") for run in runs]


def report_lab(folders: list[Path]) -> None:
    broken, fixed = (final_scores(RunFolder(each / arm) for each in folders) for arm in ARMS)
    print_change("the lab, from broken to fixed", broken, fixed)
    for arm in ARMS:
        for folder in folders:
            result = judge_arm(CASE, arm, folder)
            print(f"{folder.name} {arm}: {result.before:.3f} to {result.after:.3f}")
            print(f"  metrics alone: {describe(result.diagnosis)}")
            print(f"  whole folder: {describe(diagnose_run(result.run))}")


def train_once(model: Path, changes: Settings, inputs: Path, seed: int, out: Path) -> RunFolder:
    """Train the broken recipe with these changes, unless that run has finished already."""
    if not (out / "model").is_dir():
        shutil.rmtree(out, ignore_errors=True)
        recipe = lab_recipe(CASE, model, {**CASE.settings("broken"), **changes}, inputs, seed)
        if signal := train(recipe, out, quiet=True).interrupted_by:
            raise SystemExit(128 + signal)
    return RunFolder(out)


def report_routing(sweep: Path) -> None:
    """Print each arm's routing and ratios, over all steps and seeds."""
    for arm in sorted((sweep / "arms").iterdir()):
        rows = [row for file in arm.rglob("metrics.jsonl") for row in read_lines(file) if "ratio_max" in row]
        flips, clipped = (fmean(row.get(name, 0.0) for row in rows) for name in ("router/flips", "clip_fraction"))
        ratio = median(row["ratio_max"] for row in rows)
        print(f"{arm.name}: flips {flips:.1%}, clipped {clipped:.1%}, median of the largest ratio {ratio:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--first-seed", type=int, default=100, help="the case was tuned on seeds 0 and 1")
    parser.add_argument("--seeds", type=int, default=8, help="for each arm of the comparisons")
    parser.add_argument("--lab-seeds", type=int, default=5, help="for `whyrl lab`, each with its own SFT")
    options = parser.parse_args()
    out, first = options.out.resolve(), options.first_seed
    labs = {seed: out / f"seed-{seed}" for seed in range(first, first + options.lab_seeds)}
    for seed, folder in labs.items():
        if not (folder / "report.html").exists():
            shutil.rmtree(folder, ignore_errors=True)
            whyrl("lab", CASE.name, "--out", folder, "--seed", seed)
    report_lab(list(labs.values()))

    lab = labs[first]
    for name, spec in CONTROL_MODELS.items():
        train_once(base_model(spec), TRAINED_ROUTERS, lab, first, out / name)
    controls = [f"model.name={out / name / 'model'}" for name in CONTROL_MODELS]
    for name, shared, tries in (("same-rate", [], REMEDIES + controls), ("tuned", ["--set", TUNED_RATE], TUNED)):
        arguments = [*shared, *(word for change in tries for word in ("--try", change))]
        whyrl("ablate", lab / "broken/recipe.toml", "--out", out / name, "--seeds", options.seeds, *arguments)
        report_routing(out / name)

    seeds, model = range(options.seeds), lab / FIRST_STAGE / "model"
    broken, tuned = (
        [RunFolder(out / name / f"arms/control/seed-{seed}") for seed in seeds] for name in ("same-rate", "tuned")
    )
    on_policy = [train_once(model, ON_POLICY, lab, first + seed, out / f"on-policy/seed-{seed}") for seed in seeds]
    print_change(f"GRPO, from the case to {TUNED_RATE}", final_scores(broken), final_scores(tuned))
    print_change("GRPO, from the case to on-policy updates", final_scores(broken), final_scores(on_policy))


if __name__ == "__main__":
    main()
