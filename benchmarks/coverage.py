"""Simulate evaluations whose truth is known, and print the statistics tables of docs/results.md.

python benchmarks/coverage.py [TRIALS]
"""

import sys
from dataclasses import dataclass

import numpy as np
from scipy import stats

from whyrl.stats.intervals import mean_interval
from whyrl.stats.paired import Scores, compare


@dataclass(frozen=True)
class Scenario:
    """Items differ in difficulty, B always solves a fraction of them, and a seed scales its model's chances."""

    items: int
    accuracy: float  # of arm A
    samples: int = 1
    gain: float = 0.0  # the true delta
    seeds: tuple[int, int] = (1, 1)
    seed_sd: float = 0.0  # the standard deviation of accuracy, in an arm with several seeds
    correlation: float = 0.5  # between two samples of an item

    def draw_chances(self, rng: np.random.Generator) -> np.ndarray:
        weight = 1 / self.correlation - 1
        return rng.beta(self.accuracy * weight, (1 - self.accuracy) * weight, self.items)

    def draw_arm(self, chances: np.ndarray, mean: float, seeds: int, rng: np.random.Generator) -> list[Scores]:
        arm: list[Scores] = []
        for shift in rng.normal(0, self.seed_sd if seeds > 1 else 0, seeds):
            # Towards 1 or towards 0, so that the expected accuracy moves by exactly `shift`.
            shifted = chances + shift * ((1 - chances) / (1 - mean) if shift > 0 else chances / mean)
            right = rng.random((self.items, self.samples)) < shifted[:, None]
            arm.append({str(item): scores for item, scores in enumerate(right.astype(float).tolist())})
        return arm

    def draw_arms(self, rng: np.random.Generator) -> tuple[list[Scores], list[Scores]]:
        before = self.draw_chances(rng)
        after = np.where(rng.random(self.items) < self.gain / (1 - self.accuracy), 1.0, before)
        a = self.draw_arm(before, self.accuracy, self.seeds[0], rng)
        return a, self.draw_arm(after, self.accuracy + self.gain, self.seeds[1], rng)


def mean_coverage(scenario: Scenario, trials: int) -> float:
    rng = np.random.default_rng(0)
    scores = (scenario.draw_arm(scenario.draw_chances(rng), scenario.accuracy, 1, rng)[0] for _ in range(trials))
    estimates = (mean_interval(list(seed.values())) for seed in scores)
    return float(np.mean([estimate.low <= scenario.accuracy <= estimate.high for estimate in estimates]))


def paired_rates(scenario: Scenario, trials: int) -> tuple[float, float, float]:
    """Return how often the interval covers, how often there is a verdict, and how often a paired t test gives one."""
    rng = np.random.default_rng(0)
    outcomes, differences = [], []
    for _ in range(trials):
        a, b = scenario.draw_arms(rng)
        result = compare(a, b)
        outcomes.append((result.ci[0] <= scenario.gain <= result.ci[1], result.verdict != "unresolved"))
        means_a, means_b = (np.mean([list(seed.values()) for seed in arm], axis=(0, 2)) for arm in (a, b))
        differences.append(means_b - means_a)
    covered, resolved = np.mean(outcomes, axis=0)
    return covered, resolved, float(np.mean(stats.ttest_1samp(differences, 0, axis=1).pvalue < 0.05))


PAIRED = [
    # items, accuracy, samples, gain, seeds, seed_sd
    (10, 0.5, 1, 0.4, (1, 1), 0),
    (36, 0.5, 1, 0.2, (1, 1), 0),
    (36, 0.02, 1, 0.15, (1, 1), 0),
    (100, 0.95, 1, 0.04, (1, 1), 0),
    (500, 0.5, 1, 0.06, (1, 1), 0),
    (30, 0.3, 16, 0.15, (1, 1), 0),
    (30, 0.02, 16, 0.05, (1, 1), 0),
    (200, 0.5, 4, 0.06, (1, 1), 0),
    (200, 0.4, 1, 0.2, (2, 2), 0.05),
    (200, 0.4, 1, 0.15, (3, 3), 0.05),
    (200, 0.4, 1, 0.1, (3, 3), 0),
    (200, 0.4, 1, 0.15, (1, 3), 0.05),
    (200, 0.4, 1, 0.1, (5, 5), 0.05),
]


def main(trials: int) -> None:
    accuracies = (0.01, 0.05, 0.2, 0.5, 0.95)
    print("| items | samples |", " | ".join(f"accuracy {accuracy}" for accuracy in accuracies), "|")
    print("| --- " * 7 + "|")
    for items, samples in ((10, 1), (36, 1), (200, 1), (10, 8), (30, 16), (200, 4)):
        rates = (mean_coverage(Scenario(items, accuracy, samples), trials) for accuracy in accuracies)
        print(f"| {items} | {samples} |", " | ".join(f"{rate:.1%}" for rate in rates), "|")

    print("\n| items | samples | A's accuracy | seeds | seed sd | false verdicts | true gain | coverage | power |")
    print("| --- " * 9 + "|")
    for items, accuracy, samples, gain, seeds, seed_sd in PAIRED:
        _, false, plain_false = paired_rates(Scenario(items, accuracy, samples, 0.0, seeds, seed_sd), trials)
        covered, power, plain_power = paired_rates(Scenario(items, accuracy, samples, gain, seeds, seed_sd), trials)
        print(
            f"| {items} | {samples} | {accuracy} | {seeds[0]}, {seeds[1]} | {seed_sd} "
            f"| {false:.1%} ({plain_false:.1%}) | {gain} | {covered:.1%} | {power:.0%} ({plain_power:.0%}) |"
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 2000)
