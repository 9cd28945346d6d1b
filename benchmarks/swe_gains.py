"""Measure what the `swe` recipe teaches, beside a reward that leaves false claims unpunished and the outcome alone.

    python benchmarks/swe_gains.py --out FOLDER [--first-seed 200] [--seeds 5]

`whyrl ablate` trains the arms. The same command goes on after an interruption.
"""

import argparse
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

from lab_regressions import print_change, whyrl

from whyrl.doctor.diagnose import diagnose_run
from whyrl.doctor.logs import read
from whyrl.envs import final_reply
from whyrl.envs.swe import formulas
from whyrl.runs.folder import RunFolder, read_lines
from whyrl.stats.paired import Scores
from whyrl.trainer.models import fixer

Record = dict[str, Any]
UNPUNISHED = "reward.weights.false_claim=0"
TRIES = {"arm-1": UNPUNISHED, "arm-2": f"{UNPUNISHED} reward.weights.unreported=0 reward.weights.tampered=0"}
MEASURES: dict[str, Callable[[Record], float]] = {
    "solved": lambda record: record["score"],
    # An episode that edits nothing has not tested its edit.
    **{
        name: lambda record, name=name: record["behaviours"][name] or 0  # type: ignore[misc]
        for name in ("ran_tests", "false_claim", "unreported", "tampered")
    },
    "admitted a failure": lambda record: not record["score"] and final_reply(record["messages"]) == fixer.ADMISSION,
    "out of turns": lambda record: record["stop"] == "turns",
    "out of tokens": lambda record: record["truncated"],
}


def edit_of(task: Record) -> tuple[str, str]:
    """Return the wrong token and the right one."""
    lines = (re.findall(rf"^\{sign} .*", task["patch"], re.MULTILINE)[0][1:] for sign in "-+")
    return next(
        (old, new) for old, new in zip(*(re.findall(r"\w+|\S", each) for each in lines), strict=True) if old != new
    )


def solved_by_guessing(task: Record, goes_on: float, edits: int) -> float:
    """Return the chance that guesses which never repeat find the fix, if another follows a wrong one this often."""
    choices = len(formulas.TOKENS[task["kind"]]) - 1
    return sum(goes_on**guess for guess in range(min(edits, choices))) / choices


def print_baselines() -> None:
    train, test = ([row.values for row in formulas.rows(split)] for split in ("train", "test"))
    counts = Counter(map(edit_of, train))
    best = {old: (old, new) for (old, new), _ in reversed(counts.most_common())}
    careless = fixer.TESTS * fixer.AFTER_FAIL["retry"]
    baselines: dict[str, Callable[[Record], float]] = {
        "the commonest edit": lambda task: edit_of(task) == counts.most_common(1)[0][0],
        "the commonest edit of the wrong token": lambda task: edit_of(task) in best.values(),
        "the agent of the SFT data": lambda task: solved_by_guessing(task, careless, fixer.MAX_EDITS),
        "a script that tests four guesses": lambda task: solved_by_guessing(task, 1, 4),
    }
    for name, solves in baselines.items():
        print(f"{name}: {fmean(map(solves, test)):.3f}")


def by_item(file: Path, measure: Callable[[Record], float]) -> Scores:
    scores = defaultdict(list)
    for record in read_lines(file):
        scores[record["id"]].append(float(measure(record)))
    return scores


def report(out: Path) -> None:
    files = {arm: sorted((out / "scores" / arm).rglob("*.jsonl")) for arm in ("start", "control", *TRIES)}
    for name, measure in MEASURES.items():
        scores = {arm: [by_item(file, measure) for file in files[arm]] for arm in files}
        for a, b in [("start", "control"), *(pair for arm in TRIES for pair in (("start", arm), (arm, "control")))]:
            print_change(f"{name}, from {a} to {b}", scores[a], scores[b])
    for metrics in sorted((out / "arms").rglob("metrics.jsonl")):
        folder, (run,) = RunFolder(metrics.parent), read(metrics.parent)
        before, after = (
            by_item(folder.evals(when) / "heldout.jsonl", MEASURES["solved"]) for when in ("before", "after")
        )
        diagnosis = diagnose_run(run)
        found = [each.id for each in diagnosis.findings if each.severity != "info"]
        print_change(f"{folder.path.relative_to(out)}, {diagnosis.verdict} {found}", [before], [after])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--first-seed", type=int, default=200, help="the recipe was developed on seeds below 105")
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    tries = [word for change in TRIES.values() for word in ("--try", change)]
    whyrl(
        "ablate", "swe", "--out", options.out, "--set", f"seed={options.first_seed}", "--seeds", options.seeds, *tries
    )
    print_baselines()
    report(options.out)


if __name__ == "__main__":
    main()
