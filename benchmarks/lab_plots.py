"""Draw the lab plots of docs/results.md, each from a case's first seed. Runs that the folder lacks are trained.

python benchmarks/lab_plots.py --out lab-seeds [CASE ...]
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
from lab_runs import TARGET_CASES, interventions_of, is_mendable, measure, metrics_only, metrics_path, seeds_of
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter
from PIL import Image

from whyrl.lab.case import Arm, Case
from whyrl.lab.cases import CASES
from whyrl.lab.results import HELDOUT
from whyrl.runs.folder import read_lines

IMAGES = Path(__file__).parents[1] / "docs" / "images" / "lab"
STYLES = {"broken": ("#d55e00", "-"), "fixed": ("#0072b2", "-"), "guarded": ("#009e73", "--")}
PLOTTED_SIGNAL = {
    "cold-start": "zero_variance",
    "pivot": "zero_variance",
    "length-cap": "truncated",
    "masked-truncation": "truncated",
    "strict-grader": "reward",
    "ungated-auxiliary": "response_length",
    "tool-spam": "behaviour/calls",
    "tool-tokens-in-loss": "mismatch",
    "router-collapse": "router/load",
    "identical-samples": "zero_variance",
    "stale-weights": "mismatch",
    "lossy-sampler": "mismatch",
    "non-finite": "grad_norm",
    "high-learning-rate": "reward",
    "off-policy-drift": "ratio_max",
    "entropy-collapse": "entropy",
    "entropy-explosion": "entropy",
    "local-optimum": "entropy",
    "routing-drift": "router/flips",
}
LOGARITHMIC = ("entropy", "ratio_max")


def draw(axes: Axes, metrics: Path, signal: str, arm: Arm) -> None:
    rows = [row for row in read_lines(metrics) if signal in row]
    steps, values = [row["step"] for row in rows], [float(row[signal]) for row in rows]
    colour, dashes = STYLES[arm]
    axes.plot(steps, values, dashes, color=colour, label=arm, marker="." if signal == HELDOUT else "")
    if rows and all(row[signal] == "nan" for row in rows):
        axes.text(1, 0.9, f"{arm}: NaN at every step", color=colour, ha="right", transform=axes.transAxes)
    for intervention in interventions_of(metrics):
        axes.axvline(intervention.step, color=colour, linestyle=":", linewidth=1, label="guard acts")


def plot(case: Case, out: Path) -> None:
    figure, (left, right) = plt.subplots(1, 2, figsize=(8, 2.3), layout="constrained")
    signal, [seed] = PLOTTED_SIGNAL[case.name], seeds_of(case, 1)
    arms: list[Arm] = ["broken", "fixed", "guarded"] if is_mendable(case) else ["broken", "fixed"]
    for arm in arms:
        measure(case, arm, seed, out)
        draw(left, metrics_path(case, arm, seed, out), signal, arm)
        draw(right, metrics_path(case, arm, seed, out), HELDOUT, arm)
    left.set(title=signal, xlabel="step", yscale="log" if signal in LOGARITHMIC else "linear")
    right.set(title="held-out score", xlabel="step", ylim=(-0.04, 1))
    right.yaxis.set_major_formatter(PercentFormatter(1))
    lines, labels = right.get_legend_handles_labels()
    by_label = dict(zip(labels, lines, strict=True))
    figure.legend(by_label.values(), by_label.keys(), loc="outside right center", frameon=False)
    path = IMAGES / f"{case.name}.png"
    figure.savefig(path, dpi=110)
    plt.close(figure)
    Image.open(path).convert("RGB").quantize(64, Image.Quantize.FASTOCTREE).save(path, optimize=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="the folder of lab_seeds.py")
    parser.add_argument("cases", nargs="*", metavar="CASE", help="default: every case that has no regression set")
    options = parser.parse_args()
    out = options.out
    for folder in (out, IMAGES):
        folder.mkdir(parents=True, exist_ok=True)
    plt.rcParams.update({"font.size": 9, "axes.spines.top": False, "axes.spines.right": False})
    with metrics_only():
        for name in options.cases or TARGET_CASES:
            plot(CASES[name], out)


if __name__ == "__main__":
    main()
