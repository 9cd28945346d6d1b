"""Measure over many seeds whether each lab case breaks, is diagnosed and is fixed, and whether the guard acts on it.

    python benchmarks/lab_seeds.py --out lab-seeds [--seeds 10] [--guarded-seeds 5] [CASE ...]

A run that is already in the folder is not trained again, so the script can be stopped and resumed, and a changed doctor
is measured in a minute. It prints the lab tables of docs/results.md.
"""

import argparse
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import fmean

from lab_runs import (
    TARGET_CASES,
    interventions_of,
    is_mendable,
    measure,
    metrics_only,
    metrics_path,
    resolved,
    seeds_of,
)

from whyrl.doctor.diagnose import diagnose_run
from whyrl.doctor.report import summary
from whyrl.doctor.verdict import reason_to_stop
from whyrl.lab.case import Arm, Case
from whyrl.lab.cases import CASES
from whyrl.lab.results import ArmResult, judge_blind
from whyrl.runs import Run
from whyrl.runs.folder import read_lines

MARGIN = 0.10 - 1e-9  # This is ten points, less a rounding error.
Row = dict[str, str]


def load_results(case: Case, arms: list[Arm], seeds: int, out: Path) -> dict[int, list[ArmResult]]:
    """Return the diagnosed runs by seed, for the seeds that have a stored run of every arm."""
    paths = {seed: [metrics_path(case, arm, seed, out) for arm in arms] for seed in seeds_of(case, seeds)}
    complete = {seed: files for seed, files in paths.items() if all(file.exists() for file in files)}
    return {seed: [judge_blind(file, file.stem) for file in files] for seed, files in complete.items()}


def format_count(successes: Iterable[bool]) -> str:
    counts = Counter(successes)
    return f"{counts[True]}/{counts.total()}"


def case_row(case: Case, trials: dict[int, list[ArmResult]]) -> Row:
    broken, fixed = zip(*trials.values(), strict=True)
    gaps = [fixed_run.after - run.after for run, fixed_run in trials.values()]
    symptoms = [[finding.id for finding in summary.serious(run.diagnosis.findings)] for run in broken]
    suspects = [[cause.id for cause in run.diagnosis.causes] for run in broken]
    return {
        "case": f"[{case.name}](#{case.name})",
        "start": f"{fmean(run.before for run in broken):.0%}",
        "broken": f"{fmean(run.after for run in broken):.0%}",
        "fixed": f"{fmean(run.after for run in fixed):.0%}",
        "fix gains 10 points": format_count(gap >= MARGIN for gap in gaps),
        "symptom named": format_count(case.symptom in found for found in symptoms),
        "cause first": format_count(case.cause in found[:1] for found in suspects),
        "cause in first three": format_count(case.cause in found[:3] for found in suspects),
    }


def recovery_row(case: Case, trials: dict[int, list[ArmResult]], out: Path) -> Row:
    broken, guarded = zip(*trials.values(), strict=True)
    rollbacks = [len(interventions_of(metrics_path(case, "guarded", seed, out))) for seed in trials]
    return {
        "case": case.name,
        "start": f"{fmean(run.before for run in guarded):.0%}",
        "unguarded": f"{fmean(run.after for run in broken):.0%}",
        "guarded": f"{fmean(run.after for run in guarded):.0%}",
        "least gain on the start": f"{100 * min(run.after - run.before for run in guarded):+.0f}",
        "interventions": " ".join(map(str, rollbacks)),
        "rescued": format_count(is_rescued(case, *trial) for trial in trials.values()),
    }


def is_rescued(case: Case, broken: ArmResult, guarded: ArmResult) -> bool:
    finished = summary.last_step(guarded.run) == case.steps
    return finished and guarded.after > guarded.before and guarded.after - broken.after >= MARGIN


def would_intervene(case: Case, metrics: Path) -> bool:
    """Replay the guard's review after every step. Until the guard acts, a guarded run equals the unguarded one."""
    rows, settings = read_lines(metrics), resolved({**case.settings("fixed"), "guard.mode": "recover"})
    sizes = {"eval/heldout": len(case.rows(case.question)[1])}
    for end in range(1, len(rows) + 1):
        run = Run.of_rows(metrics.stem, "whyrl", rows[:end])
        run.signals.pop("time/step", None)
        if reason_to_stop(diagnose_run(replace(run, settings=settings, eval_items=sizes))):
            return True
    return False


def false_alarms(cases: list[Case], seeds: int, out: Path) -> str:
    runs = {metrics_path(case, "fixed", seed, out): (case, seed) for case in cases for seed in seeds_of(case, seeds)}
    found = {path: case_and_seed for path, case_and_seed in runs.items() if path.exists()}
    alarms = [f"{case.name} (seed {seed})" for path, (case, seed) in found.items() if would_intervene(case, path)]
    distinct = len({seed for _, seed in found.values()})
    return f"The guard would act in {len(alarms)} of {len(found)} fixed runs, on {distinct} seeds. {', '.join(alarms)}"


def fixed_run_verdicts(cases: list[Case], seeds: int, out: Path) -> str:
    runs = [(case, run) for case in cases for [run] in load_results(case, ["fixed"], seeds, out).values()]
    verdicts = Counter((case.name, run.diagnosis.verdict) for case, run in runs)
    return "Verdicts on the fixed runs: " + ", ".join(
        f"{name} {n} {verdict}" for (name, verdict), n in verdicts.items()
    )


def markdown(rows: list[Row]) -> str:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(list(each.values()) for each in rows)] if rows else []
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help="default: every case that damages its target set")
    parser.add_argument("--out", type=Path, required=True, help="where the metrics files are kept")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--guarded-seeds", type=int, default=5, help="for the cases whose cause the guard can fix")
    parser.add_argument("--no-train", action="store_true", help="report on the runs that are there")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}. `whyrl lab` lists them")
    cases, out = [CASES[name] for name in options.cases or TARGET_CASES], options.out
    fixable = [case for case in cases if is_mendable(case)]
    plan: list[tuple[Arm, list[Case], int]] = [
        ("broken", cases, options.seeds),
        ("fixed", cases, options.seeds),
        ("guarded", fixable, options.guarded_seeds),
    ]

    out.mkdir(parents=True, exist_ok=True)
    with metrics_only():
        for arm, chosen, seeds in [] if options.no_train else plan:
            for index, case in product(range(seeds), chosen):
                measure(case, arm, seeds_of(case, seeds)[index], out)

    pairs = [(case, load_results(case, ["broken", "fixed"], options.seeds, out)) for case in cases]
    print(markdown([case_row(case, trials) for case, trials in pairs if trials]))
    pairs = [(case, load_results(case, ["broken", "guarded"], options.guarded_seeds, out)) for case in fixable]
    print(markdown([recovery_row(case, trials, out) for case, trials in pairs if trials]), flush=True)
    print(fixed_run_verdicts(cases, options.seeds, out))
    print(false_alarms(cases, options.seeds, out))


if __name__ == "__main__":
    main()
