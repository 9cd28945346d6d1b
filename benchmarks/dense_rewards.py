"""Measure the verifier of the lab case `sparse-reward`, and compare training on its scores with the outcome alone.

    python benchmarks/dense_rewards.py --out FOLDER [--first-seed 300] [--seeds 12]

It writes the case's files, scores scripted episodes of the held-out problems, and then sweeps the case with
`whyrl ablate`. The same command goes on after an interruption. With `--url`, it only compares a server's scores with
the local ones. That server must offer FOLDER/verifier under the name `verifier`.
"""

import argparse
import os
import random
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean

import numpy as np
from lab_regressions import whyrl

from whyrl.formatting import interval
from whyrl.lab import sparse_reward
from whyrl.lab.experiment import lab_recipe, write_inputs
from whyrl.lab.results import judge_blind
from whyrl.lab.sparse_reward import CASE, TURNS, attempt, scripted_episode
from whyrl.recipe.load import dump_recipe
from whyrl.runs.folder import RunFolder, read_document
from whyrl.stats.intervals import mean_interval
from whyrl.trainer.models.tiny_models import base_model
from whyrl.trainer.rollout.episode import Episode
from whyrl.trainer.verifier.agreement import agreement
from whyrl.trainer.verifier.judge import open_judge, verify

TARGET = 0.5  # An arm's cost is the samples that it takes to reach this held-out score.
CONTROL = {"train.lr": 2e-3, "algorithm.baseline": "group-std"}  # The outcome alone did best with these settings.
FIX = " ".join(f"{key}={CASE.settings('fixed')[key]}" for key in (*CONTROL, *CASE.fix))
TRIES = [FIX, FIX.replace("verifier.discount=0.0", "verifier.discount=1.0")]


def estimate(values: Iterable[float], form: str = ".2f") -> str:
    measured = mean_interval([[value] for value in values])
    return f"{measured.mean:{form}} ({interval(measured.low, measured.high, form)})"


def planted_episodes(is_unseen: bool) -> tuple[list[Episode], list[Episode], list[int]]:
    """Return a right episode of each held-out problem, one with a single wrong turn, and that turn.

    The wrong reply is the one that the verifier was trained on or, if `is_unseen`, another number's double.
    """
    rng, problems = random.Random(0), sparse_reward.split("heldout")
    turns = [rng.randint(1, TURNS) for _ in problems]
    right, wrong = [], []
    for group, (numbers, turn) in enumerate(zip(problems, turns, strict=True)):
        replies, faulty = attempt(numbers, []), list(attempt(numbers, [turn]))
        if is_unseen:
            known = (replies[turn - 1], faulty[turn - 1])
            faulty[turn - 1] = rng.choice([2 * number for number in range(1, 21) if 2 * number not in known])
        right.append(scripted_episode(numbers, replies, group))
        wrong.append(scripted_episode(numbers, tuple(faulty), group))
    return right, wrong, turns


def report_verifier(out: Path, is_unseen: bool = False, **changes: str) -> list[float | None]:
    """Print how well the verifier ranks episodes and locates their wrong turn, and return all its scores."""
    recipe = lab_recipe(CASE, base_model(CASE.model), CASE.settings("fixed"), out, 0)
    settings = recipe.verifier.model_copy(update={"weight": 0.0} | changes)
    right, wrong, planted = planted_episodes(is_unseen)
    verify(open_judge(recipe.model_copy(update={"verifier": settings})), right + wrong)
    print(f"right against one wrong turn{' of an unseen kind' * is_unseen}: {agreement(right + wrong).describe()}")
    rng = random.Random(1)
    guesses = {
        "the verifier": [episode.extra["verifier"]["wrong_turn"] for episode in wrong],
        "a random turn": [rng.randint(1, TURNS) for _ in wrong],
        "the first turn": [1] * len(wrong),
        "the last turn": [TURNS] * len(wrong),
    }
    for name, turns in guesses.items():
        print(f"located by {name}: {estimate(float(a == b) for a, b in zip(turns, planted, strict=True))}")
    alarms = (float(episode.extra["verifier"]["wrong_turn"] is not None) for episode in right)
    print(f"right episodes in which it names a turn: {estimate(alarms)}", flush=True)
    return [score for episode in right + wrong for score in episode.extra["verifier"]["turns"]]


def compare_server(out: Path, url: str) -> None:
    local, served = report_verifier(out), report_verifier(out, name="verifier", url=url)
    gaps = [abs(a - b) for a, b in zip(local, served, strict=True) if a is not None and b is not None]
    print(f"{len(gaps)} of {len(local)} turns have both scores. Mean gap {fmean(gaps):.1e}, largest {max(gaps):.1e}")


def steps_to_target(steps: np.ndarray, scores: np.ndarray) -> float:
    """Return the step at which the score first reaches the target, interpolated, or the last step if it never does."""
    if not (reached := np.flatnonzero(scores >= TARGET)).size:
        return float(steps[-1])
    around = slice(max(0, reached[0] - 1), reached[0] + 1)
    return float(np.interp(TARGET, scores[around], steps[around]))


def report_sweep(sweep: Path, samples_per_step: int) -> None:
    control: list[float] = []
    for arm in read_document(sweep / "result.json")["arms"]:
        runs = [RunFolder(each) for each in sorted((sweep / "arms" / arm["name"]).glob("seed-*"))]
        results = [judge_blind(run.metrics, arm["name"]) for run in runs]
        curves = [result.run.signals["eval/heldout"] for result in results]
        costs = [samples_per_step * steps_to_target(curve.steps, curve.values) for curve in curves]
        control = control or costs
        print(f"\n{arm['name']} {arm['changes']}: {sum(max(each.values) >= TARGET for each in curves)} reach {TARGET}")
        print(f"samples to reach it: {estimate(costs, '.0f')}, by seed {[round(cost) for cost in costs]}")
        print(f"against the control: {estimate(np.subtract(costs, control), '+.0f')}")
        for run, result, curve in zip(runs, results, curves, strict=True):
            found = [each.id for each in result.diagnosis.findings if each.severity != "info"]
            print(f"{run.path.name}: {curve.values.round(2).tolist()}, {result.diagnosis.verdict} {found}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--first-seed", type=int, default=300, help="the case was tuned on lower seeds")
    parser.add_argument("--seeds", type=int, default=12)
    parser.add_argument("--url", help="an OpenAI-compatible server, such as http://127.0.0.1:8000/v1")
    options = parser.parse_args()
    write_inputs(CASE, out := options.out.resolve())
    if options.url:
        compare_server(out, options.url)
        return
    report_verifier(out)
    report_verifier(out, is_unseen=True)
    settings = CASE.settings("broken") | CONTROL
    recipe = lab_recipe(CASE, base_model(CASE.model), settings, out, options.first_seed)
    (out / "recipe.toml").write_text(dump_recipe(recipe), encoding="utf-8")
    os.chdir(out)
    tries = [word for change in TRIES for word in ("--try", change)]
    curves = ("--set", f"eval.every={recipe.eval.every}")
    whyrl("ablate", "recipe.toml", "--out", "sweep", "--seeds", options.seeds, *curves, *tries)
    report_sweep(out / "sweep", recipe.rollout.prompts * recipe.rollout.group_size)


if __name__ == "__main__":
    main()
