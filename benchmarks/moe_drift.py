"""Measure the lab case `routing-drift`, and compare GSPO, routing replay and frozen routers with plain GRPO.

    python benchmarks/moe_drift.py --out FOLDER [--first-seed 100] [--seeds 8] [--lab-seeds 5] [--layers 4]

`whyrl lab` runs the case, and the doctor judges its runs. From the first seed's SFT model, `whyrl ablate` then compares
the remedies at the case's learning rate, and at each one's best settings. The same command resumes after an interrupt.
With `--layers 4`, a deeper model takes the place of the case's own, and one sweep compares all its arms.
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
from whyrl.formatting import interval
from whyrl.lab.case import Settings
from whyrl.lab.experiment import FIRST_STAGE, lab_recipe, write_inputs
from whyrl.lab.lookup import CASE
from whyrl.lab.results import judge_arm
from whyrl.recipe.load import dump_recipe
from whyrl.runs.folder import RunFolder, read_lines
from whyrl.stats.paired import Scores, compare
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
# With four layers, GRPO and GSPO each had eight settings on seeds 0 and 1. The first two arms are the best of each.
DEEP_LAYERS = 4
DEEP_ARMS = [
    "train.lr=2e-4 algorithm.clip_low=0.05 algorithm.clip_high=0.05",
    "algorithm.name=gspo algorithm.clip_low=0.1 algorithm.clip_high=0.1",
    "algorithm.name=gspo",
    "moe.replay=true",
    "moe.freeze_router=true",
    "algorithm.clip_low=0.05 algorithm.clip_high=0.05",
]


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


def run_sweep(recipe: Path, tries: list[str], seeds: int, out: Path, *shared: str) -> None:
    arguments = (word for change in tries for word in ("--try", change))
    whyrl("ablate", recipe, "--out", out, "--seeds", seeds, *shared, *arguments)
    report_routing(out)


def compare_deep(first_seed: int, seeds: int, out: Path) -> None:
    """Sweep the broken recipe on the deeper model, and compare each arm with the tuned GRPO as well."""
    write_inputs(CASE, out)
    untrained = base_model(replace(CASE.model, layers=DEEP_LAYERS))
    for name, settings in ((FIRST_STAGE, CASE.first_stage), ("trained-routers", TRAINED_ROUTERS)):
        train_once(untrained, settings, out, first_seed, out / name)
    recipe = lab_recipe(CASE, out / FIRST_STAGE / "model", CASE.settings("broken"), out, first_seed)
    (out / "recipe.toml").write_text(dump_recipe(recipe), encoding="utf-8")
    tries = [*DEEP_ARMS, f"model.name={out / 'trained-routers/model'}"]
    run_sweep(out / "recipe.toml", tries, seeds, out / "sweep")

    arms = (out / f"sweep/arms/arm-{number}" for number in range(1, len(tries) + 1))
    tuned, *others = (final_scores(RunFolder(file.parent) for file in sorted(arm.rglob("recipe.toml"))) for arm in arms)
    for label, scores in zip(tries[1:], others, strict=True):
        change = compare(tuned, scores, comparisons=len(tries))
        print(f"{label}, against the tuned GRPO: {change.delta:+.3f} ({interval(*change.ci, '+.3f')})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--first-seed", type=int, default=100, help="the case was tuned on seeds 0 and 1")
    parser.add_argument("--seeds", type=int, default=8, help="for each arm of the comparisons")
    parser.add_argument("--lab-seeds", type=int, default=5, help="for `whyrl lab`, each with its own SFT")
    parser.add_argument("--layers", type=int, choices=(CASE.model.layers, DEEP_LAYERS), default=CASE.model.layers)
    options = parser.parse_args()
    out, first = options.out.resolve(), options.first_seed
    if options.layers == DEEP_LAYERS:
        compare_deep(first, options.seeds, out)
        return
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
        run_sweep(lab / "broken/recipe.toml", tries, options.seeds, out / name, *shared)

    seeds, model = range(options.seeds), lab / FIRST_STAGE / "model"
    broken, tuned = (
        [RunFolder(out / name / f"arms/control/seed-{seed}") for seed in seeds] for name in ("same-rate", "tuned")
    )
    on_policy = [train_once(model, ON_POLICY, lab, first + seed, out / f"on-policy/seed-{seed}") for seed in seeds]
    print_change(f"GRPO, from the case to {TUNED_RATE}", final_scores(broken), final_scores(tuned))
    print_change("GRPO, from the case to on-policy updates", final_scores(broken), final_scores(on_policy))


if __name__ == "__main__":
    main()
