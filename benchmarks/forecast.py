"""How well `whyrl doctor --forecast` predicts the end of real runs that are cut at a quarter and at a half.

    python benchmarks/forecast.py FOLDER [--more FOLDER] [--sealed | --reused]

forecast_runs.jsonl lists the runs. FOLDER holds each one's file, as it is at the listed commit, under SOURCE/PATH.
`--more` adds development logs, in a folder of the shape that doctor_labelled.py takes.

Every method is fitted to the development runs in the same way, and is cross-validated by the repositories' owners.
`--sealed` scores the sealed runs instead, with the weights that whyrl ships and the baselines as fitted.
`--reused` does the same for the runs that are held out from the fit, but have been scored more than once.
"""

import argparse
import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass, replace
from pathlib import Path

import numpy as np
from scipy.optimize import brentq, minimize

from whyrl.doctor.forecast import outlook_of
from whyrl.doctor.forecast.curve import FITTED, TARGET_SHARE, CurveSummary, Weights, predict, summarize
from whyrl.doctor.forecast.trend import Trend
from whyrl.doctor.logs import read
from whyrl.runs import Run

CUTS = (0.25, 0.5)
OTHER_CUTS = (0.125, 0.75, 0.875)  # these are reported apart, and count less in the fit
FEWEST_REWARDS = 20
COVERAGE = 0.8
FOLDS = 8


@dataclass(frozen=True)
class Case:
    owner: str
    cut: float
    curve: CurveSummary | None  # None where the doctor abstains
    recent_mean: float  # of the last fifth of the rewards before the cut
    recent_points: int
    truth: float
    scale: float  # the standard deviation of the whole run's rewards. Only the score uses it


@dataclass(frozen=True)
class Method:
    interval: Callable[[Case, np.ndarray], np.ndarray]
    start: tuple[float, ...]
    widths: tuple[int, ...]  # the parameters that widen the interval in proportion


def forecast(case: Case, weights: np.ndarray) -> np.ndarray:
    return predict(case.curve, Weights(*weights))


def stays(case: Case, weights: np.ndarray) -> np.ndarray:
    """The reward stays at its recent mean, in an interval that grows with the noise, the spread and the distance."""
    curve, (of_error, of_spread, power, *skew) = case.curve, weights
    error = curve.noise * np.sqrt(1 / case.recent_points + 1 / curve.points_ahead)
    width = np.hypot(of_error * error, of_spread * curve.spread * np.log(curve.reach) ** power)
    return curve.complete(case.recent_mean + np.outer([-abs(skew[0]) if skew else -1, 0, 1], width))


METHODS = {
    "The forecast": Method(forecast, (0.2, 1.4, 0.6, 0.4), (1, 2, 3)),
    "It stays where it is": Method(stays, (1.3, 1.0, 0.5), (0, 1)),
    "The same, with more room above than below": Method(stays, (1.3, 1.0, 0.5, 0.6), (0, 1)),
}


def listed_runs(folder: Path, split: str) -> Iterator[tuple[str, Run]]:
    for entry in map(json.loads, Path(__file__).with_name("forecast_runs.jsonl").read_text().splitlines()):
        if entry["split"] == split:
            yield entry["source"], read(folder / entry["source"] / entry["path"])[entry["run"]]


def further_runs(folder: Path) -> Iterator[tuple[str, Run]]:
    for entry in map(json.loads, (folder / "manifest.jsonl").read_text().splitlines()):
        for run in read(folder / entry["id"] / entry["input"]):
            if "reward" in run.signals and np.isfinite(run.signals["reward"].values).sum() >= FEWEST_REWARDS:
                yield entry["source"], run


def finite_rewards(run: Run) -> tuple[np.ndarray, np.ndarray]:
    reward = run.signals["reward"]
    finite = np.isfinite(reward.values)
    return reward.steps[finite].astype(float), reward.values[finite]


def cases_of(runs: list[tuple[str, Run]]) -> Iterator[Case]:
    for source, run in runs:
        steps, values = finite_rewards(run)
        last, truth = int(steps[-1]), values[steps > (1 - TARGET_SHARE) * steps[-1]].mean()
        for cut in (*CUTS, *OTHER_CUTS):
            seen = run.until(int(steps[0] + cut * (last - steps[0])))
            curve, recent = None, values[:1]
            if outlook_of(seen, last).forecast:
                known_steps, known = finite_rewards(seen)
                curve, recent = summarize(known_steps, known, last), known[-max(3, round(len(known) / 5)) :]
            yield Case(source.partition("/")[0], cut, curve, recent.mean(), len(recent), truth, values.std())


def stacked(cases: list[Case]) -> Case:
    """Return one case whose numbers are arrays, so that a method predicts all the cases at once."""
    owner, cut, curves, *rest = zip(*map(astuple, cases), strict=True)
    curve = CurveSummary(*(np.array(column).T for column in zip(*curves, strict=True)))
    return Case(owner, cut, replace(curve, trend=Trend(*curve.trend)), *map(np.array, rest))


def judge(method: Method, weights: np.ndarray, cases: Case) -> np.ndarray:
    """Return each case's interval score, whether it is covered, its width, and its median's error."""
    low, median, high = method.interval(cases, weights)
    truth, scale = cases.truth, cases.scale
    miss = np.maximum(low - truth, 0) + np.maximum(truth - high, 0)
    score = high - low + 2 / (1 - COVERAGE) * miss
    return np.array([score / scale, miss <= 1e-9 * scale, (high - low) / scale, np.abs(median - truth) / scale])


def fit(method: Method, cases: list[Case]) -> np.ndarray:
    """Minimise the interval score and the median's error, and then scale the interval until it covers 80%."""
    counts, stack = Counter(case.owner for case in cases), stacked(cases)
    is_main = np.array([case.cut in CUTS for case in cases])
    # One owner's runs resemble each other, so each counts for less.
    importance = np.array([counts[case.owner] ** -0.5 for case in cases]) * np.where(is_main, 1, 0.4)

    def loss(weights: np.ndarray) -> float:
        score, _, _, error = judge(method, weights, stack)
        return np.average(score + error, weights=importance)

    best = np.abs(minimize(loss, method.start, method="Nelder-Mead", options={"xatol": 0.005, "fatol": 1e-4}).x)

    def widened(factor: float) -> np.ndarray:
        return best * np.where(np.isin(range(len(best)), method.widths), factor, 1)

    def excess(factor: float) -> float:
        return np.average(judge(method, widened(factor), stack)[1], weights=importance * is_main) - COVERAGE

    return widened(brentq(excess, 0.2, 5, xtol=1e-3))


def cross_validate(method: Method, cases: list[Case]) -> np.ndarray:
    folds = np.unique([case.owner for case in cases], return_inverse=True)[1] % FOLDS
    results = np.zeros((4, len(cases)))
    for fold in range(FOLDS):
        held, rest = ([cases[index] for index in np.flatnonzero(side)] for side in (folds == fold, folds != fold))
        results[:, folds == fold] = judge(method, fit(method, rest), stacked(held))
    return results


def with_interval(values: np.ndarray, owners: np.ndarray, spec: str) -> str:
    """Format a mean with its 95% interval, from a bootstrap over the repositories' owners."""
    groups = np.unique(owners, return_inverse=True)[1]
    sums, sizes = np.bincount(groups, values), np.bincount(groups)
    draws = np.random.default_rng(0).integers(len(sums), size=(10_000, len(sums)))
    low, high = np.percentile(sums[draws].sum(axis=1) / sizes[draws].sum(axis=1), [2.5, 97.5])
    return f"{values.mean():{spec}} ({low:{spec}} to {high:{spec}})"


def report(cases: list[Case], results: dict[str, np.ndarray]) -> None:
    answered = [case for case in cases if case.curve]
    owners, cuts = np.array([case.owner for case in answered]), np.array([case.cut for case in answered])
    main, ours = np.isin(cuts, CUTS), results["The forecast"]
    print(f"\nAnswered {main.sum()} of {sum(case.cut in CUTS for case in cases)} cases.\n")
    print("| Method | Coverage | Interval score | Above the forecast's | Width | Median's error |")
    print("| --- " * 6 + "|")
    for name, (score, covered, width, error) in results.items():
        columns = ((covered, ".0%"), (score, ".2f"), (score - ours[0], ".2f"))
        cells = [with_interval(values[main], owners[main], spec) for values, spec in columns]
        print(f"| {name} | {' | '.join(cells)} | {width[main].mean():.2f} | {error[main].mean():.2f} |")
    print("\n| Cut | Answered | Coverage | Interval score of each method |\n" + "| --- " * 4 + "|")
    for cut in sorted(set(cuts)):
        scores = ", ".join(f"{each[0][cuts == cut].mean():.2f}" for each in results.values())
        print(f"| {cut} | {np.sum(cuts == cut)} | {ours[1][cuts == cut].mean():.0%} | {scores} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--more", type=Path)
    for split in ("sealed", "reused"):
        parser.add_argument(f"--{split}", dest="split", action="store_const", const=split)
    arguments = parser.parse_args()

    runs = [*listed_runs(arguments.folder, "dev"), *(further_runs(arguments.more) if arguments.more else ())]
    cases = list(cases_of(runs))
    answered = [case for case in cases if case.curve]
    fitted = {name: fit(method, answered) for name, method in METHODS.items()}
    for name, weights in fitted.items():
        print(f"{name}: {weights.round(2).tolist()}")
    if arguments.split:
        runs = list(listed_runs(arguments.folder, arguments.split))
        cases, fitted["The forecast"] = list(cases_of(runs)), np.array(FITTED)
        answered = [case for case in cases if case.curve]
        results = {name: judge(method, fitted[name], stacked(answered)) for name, method in METHODS.items()}
    else:
        results = {name: cross_validate(method, answered) for name, method in METHODS.items()}
    print(f"\n{len(runs)} runs of {len({case.owner for case in cases})} owners.")
    report(cases, results)


if __name__ == "__main__":
    main()
