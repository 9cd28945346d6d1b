"""How the doctor does on labelled logs: how soon it stops the broken ones, and whether damage changes its mind.

    python benchmarks/doctor_labelled.py FOLDER

FOLDER holds a folder for each run, and manifest.jsonl with a line for each: `id` (the folder), `input` (the log in
it), `label` (healthy, stalled or broken; others are skipped), `onset` ([first, last] step at which the trouble can be
said to begin, or null), `source` (whom to credit) and, where a log holds several runs, `run` (the end of its name).
"""

import argparse
import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from whyrl.doctor.diagnose import diagnose_run
from whyrl.doctor.logs import read
from whyrl.runs import Run

STOPS = ("broken", "stalled")


def only(*families: str) -> Callable[[Run], Run]:
    return lambda run: replace(
        run, settings={}, signals={name: s for name, s in run.signals.items() if name.startswith(families)}
    )


def thinned(run: Run, every: int = 3) -> Run:
    signals = {
        name: s if name.startswith("eval/") else replace(s, steps=s.steps[::every], values=s.values[::every])
        for name, s in run.signals.items()
    }
    return replace(run, signals=signals)


def rescaled(scale: float, offset: float) -> Callable[[Run], Run]:
    def damage(run: Run) -> Run:
        maps = {"reward": (scale, offset), "reward_std": (scale, 0)}
        changed = {
            name: replace(s, values=s.values * maps[name][0] + maps[name][1])
            for name, s in run.signals.items()
            if name in maps
        }
        return replace(run, signals=run.signals | changed)

    return damage


def steps_of(run: Run) -> list[int]:
    return sorted({int(step) for signal in run.signals.values() for step in signal.steps})


DAMAGE: dict[str, Callable[[Run], Run]] = {
    "as logged": lambda run: run,
    "every third step": thinned,
    "last quarter cut": lambda run: run.until(steps[3 * len(steps) // 4]) if (steps := steps_of(run)) else run,
    "reward × 100": rescaled(100, 0),
    "reward × 2 − 5": rescaled(2, -5),
    "no evals": lambda run: replace(run, signals={k: s for k, s in run.signals.items() if not k.startswith("eval/")}),
    "only reward and evals": only("reward", "eval/"),
}


def labelled_runs(folder: Path) -> list[tuple[dict, Run]]:
    cases = [json.loads(line) for line in (folder / "manifest.jsonl").read_text().splitlines()]
    return [
        (case, next(run for run in read(folder / case["id"] / case["input"]) if run.name.endswith(case.get("run", ""))))
        for case in cases
        if case["label"] in ("healthy", *STOPS)
    ]


def first_alarms(run: Run) -> tuple[int | None, int | None]:
    """Return the steps at which a watcher would first have been warned, and told to stop."""
    warned = None
    for step in steps_of(run):
        verdict = diagnose_run(run.until(step)).verdict
        if warned is None and verdict in ("at-risk", *STOPS):
            warned = step
        if verdict in STOPS:
            return warned, step
    return warned, None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    runs = labelled_runs(parser.parse_args().folder)

    print("| run | source | label | labelled onset | first warning | first stop | last step |\n" + "| --- " * 7 + "|")
    for case, run in sorted(runs, key=lambda pair: pair[0]["label"]):
        if run.crash is None:
            onset = "{} to {}".format(*case["onset"]) if case["onset"] else None
            cells = [case["id"], case["source"], case["label"], onset, *first_alarms(run), steps_of(run)[-1]]
            print("| " + " | ".join("" if cell is None else str(cell) for cell in cells) + " |")

    print("\n| logs | bad runs stopped | healthy runs stopped | healthy runs called healthy |\n" + "| --- " * 4 + "|")
    for name, damage in DAMAGE.items():
        verdicts = [(case["label"], diagnose_run(damage(run)).verdict) for case, run in runs]
        bad = [verdict in STOPS for label, verdict in verdicts if label != "healthy"]
        good = [verdict for label, verdict in verdicts if label == "healthy"]
        stopped, healthy = sum(verdict in STOPS for verdict in good), good.count("healthy")
        print(f"| {name} | {sum(bad)} of {len(bad)} | {stopped} of {len(good)} | {healthy} of {len(good)} |")


if __name__ == "__main__":
    main()
