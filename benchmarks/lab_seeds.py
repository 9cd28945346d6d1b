"""Does each lab case break, get named, and get fixed, seed after seed?

    python benchmarks/lab_seeds.py --out lab-seeds [--seeds 10] [--guard] [CASE ...]

Each run's metrics file is kept, under a name that includes a hash of its settings and base model. A run that is there
is not trained again, so the script can be stopped and resumed, and a changed doctor is measured in seconds. Cases whose
fixed runs are the same run share it. Delete the folder after a change to the trainer, the guard or a fault.
"""

import argparse
import hashlib
import json
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean

from whyrl.files.atomic import write_atomically
from whyrl.lab.base import cache_path
from whyrl.lab.case import Arm, Case
from whyrl.lab.cases import CASES
from whyrl.lab.experiment import train_arm, write_inputs
from whyrl.lab.results import Result, judge_blind
from whyrl.report import words

MARGIN = 0.10 - 1e-9  # ten points, less a rounding error
Trial = dict[Arm, Result]  # one seed's runs


def metrics_path(case: Case, arm: Arm, seed: int, out: Path) -> Path:
    fault = case.fault if case.is_faulty(arm) else ""
    made_of = [cache_path().name, case.settings(arm), fault, case.question, case.largest]
    digest = hashlib.sha256(json.dumps(made_of, sort_keys=True).encode()).hexdigest()[:8]
    name = "fixed" if arm == "fixed" else f"{case.name}-{arm}"
    return out / f"{name}-{digest}-seed{seed}.jsonl"


def measure(case: Case, arm: Arm, seed: int, out: Path) -> None:
    path = metrics_path(case, arm, seed, out)
    if path.exists():
        return
    print(f"{case.name}, {arm}, seed {seed}", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory() as name:
        write_inputs(case, Path(name))
        outcome = train_arm(case, arm, Path(name), seed)
        if outcome.signal:
            sys.exit(128 + outcome.signal)
        for record in outcome.interventions:
            print(f"  step {record.step}: {record.action} for {record.cause} {record.change}", file=sys.stderr)
        write_atomically(path, (Path(name) / arm / "metrics.jsonl").read_text())


def stored_trials(case: Case, arms: list[Arm], seeds: int, out: Path) -> list[Trial]:
    paths = [{arm: metrics_path(case, arm, seed, out) for arm in arms} for seed in range(seeds)]
    complete = [trial for trial in paths if all(path.exists() for path in trial.values())]
    return [{arm: judge_blind(path, arm) for arm, path in trial.items()} for trial in complete]


def cause_rank(case: Case, broken: Result) -> str:
    """The true cause's place among the suspects, in the order in which the doctor shows them."""
    suspects = [suspect.cause.id for suspect in words.suspects(broken.diagnosis.findings)]
    return str(suspects.index(case.cause) + 1) if case.cause in suspects else "-"


def is_named(case: Case, broken: Result) -> bool:
    return any(finding.id == case.symptom for finding in words.serious(broken.diagnosis.findings))


def is_rescued(trial: Trial) -> bool:
    guarded = trial["guarded"]
    finished = words.span(guarded.run) == words.span(trial["broken"].run)
    return finished and guarded.after > guarded.before and guarded.after - trial["broken"].after >= MARGIN


def row(case: Case, trials: list[Trial]) -> dict[str, str]:
    def count(outcomes: Iterable[bool]) -> str:
        return f"{sum(outcomes)}/{len(trials)}"

    return {
        "case": case.name,
        "before": f"{fmean(trial['broken'].before for trial in trials):.0%}",
        **{arm: f"{fmean(trial[arm].after for trial in trials):.0%}" for arm in trials[0]},
        "fix gains 10 points": count(trial["fixed"].after - trial["broken"].after >= MARGIN for trial in trials),
        "symptom named": count(is_named(case, trial["broken"]) for trial in trials),
        "fixed not called broken": count(trial["fixed"].diagnosis.verdict != "broken" for trial in trials),
        "rank of the cause": " ".join(cause_rank(case, trial["broken"]) for trial in trials),
        **({"rescued": count(map(is_rescued, trials))} if "guarded" in trials[0] else {}),
    }


def markdown(rows: list[dict[str, str]]) -> str:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(list(each.values()) for each in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help="default: every case")
    parser.add_argument("--out", type=Path, required=True, help="where the metrics files are kept")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--guard", action="store_true", help="also train the broken run with the guard on")
    parser.add_argument("--no-train", action="store_true", help="report on the runs that are there")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}. `whyrl lab` lists them")
    cases = [CASES[name] for name in options.cases or CASES]
    arms: list[Arm] = ["broken", "fixed", "guarded"] if options.guard else ["broken", "fixed"]

    options.out.mkdir(parents=True, exist_ok=True)
    for seed in range(0 if options.no_train else options.seeds):
        for case in cases:
            for arm in arms:
                measure(case, arm, seed, options.out)
    trials = [(case, stored_trials(case, arms, options.seeds, options.out)) for case in cases]
    rows = [row(case, found) for case, found in trials if found]
    print(markdown(rows) if rows else f"{options.out} holds no complete set of runs.")


if __name__ == "__main__":
    main()
