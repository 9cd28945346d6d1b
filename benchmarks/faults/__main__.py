"""Generate the fault benchmark, fit the doctor's cause model, or score it or ablations. Run this from `benchmarks/`.

    python -m faults generate FOLDER [--runs N] [--processes 2]
    python -m faults fit FOLDER [--public FOLDER]...
    python -m faults score [FOLDER] [--public FOLDER]...
    python -m faults ablate FOLDER [--development] [--processes 2]
    python -m faults lab FOLDER

`generate` trains the runs that FOLDER lacks. `fit` rewrites the shipped weights from the three training tasks, and
`score` uses the two held-out ones. Give `score` other public runs than `fit`.
A folder of public runs has the format that `doctor_labelled.py` describes.
`ablate` trains runs of its own, on the held-out tasks or with --development on the others.
`lab` trains and scores the faults that are drawn from lab cases.
"""

import argparse
from pathlib import Path

from faults.ablation import score_ablations
from faults.cases import VIEWS, benchmark_cases, public_cases
from faults.fit import Hyperparameters, examples_of, fit, save, thread_examples
from faults.generate import generate
from faults.lab_faults import lab_cases
from faults.scenarios import RUNS
from faults.score import diagnose_all, report
from whyrl.doctor.causes.model import WEIGHTS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=("generate", "fit", "score", "ablate", "lab"))
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--public", type=Path, action="append", default=[])
    parser.add_argument("--runs", type=int, default=RUNS)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--development", action="store_true")
    args = parser.parse_args()
    if not (args.folder or (args.command == "score" and args.public)):
        parser.error("Give the benchmark's folder.")
    if args.command == "generate":
        generate(args.folder, args.runs, args.processes)
        return
    if args.command == "ablate":
        for line in score_ablations(args.folder.resolve(), not args.development, args.processes):
            print(line, flush=True)
        return
    if args.command == "lab":
        drawn = list(lab_cases(args.folder.resolve()))
        for name, view in dict.fromkeys((case.source, case.view) for case in drawn):
            chosen = [case for case in drawn if (case.source, case.view) == (name, view)]
            print(f"{name}, {VIEWS[view]}".upper(), *report(diagnose_all(chosen)), "", sep="\n")
        return
    cases = list(benchmark_cases(args.folder, held_out=args.command == "score")) if args.folder else []
    cases += [case for folder in args.public for case in public_cases(folder)]
    if args.command == "fit":
        save(fit([*examples_of(cases), *thread_examples()], Hyperparameters()), WEIGHTS)
        return
    for view, title in (VIEWS | {"public": "public runs"}).items():
        if chosen := [case for case in cases if case.view == view]:
            print(title.upper(), *report(diagnose_all(chosen)), "", sep="\n")


if __name__ == "__main__":
    main()
