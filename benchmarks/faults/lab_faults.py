"""These faults need a model or a task that the five tasks lack, so they are drawn from lab cases.

They are scored apart from the other runs, and never fitted on. Each faulty run has its fixed run as a healthy twin.
"""

import random
import shutil
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path

from faults.cases import VIEWS, Case, read_run
from faults.generate import quieten, store_views
from faults.scenarios import log_uniform
from faults.whyrl_runs import METRICS, SETTINGS
from whyrl.lab import case as lab
from whyrl.lab.cases import CASES
from whyrl.lab.experiment import train_arm, write_inputs

# Each lab case is listed with its true cause.
LAB_FAULTS = {
    "forgetting": "forgetting",
    "no-abstention": "unrewarded-abstention",
    "local-optimum": "unchecked-sharpening",
    "sparse-reward": "task-too-hard",
    "routing-drift": "routing-flips",
    "false-claims": "unpunished-claims",
}
# The learning rate is drawn from the range, and the length from the list. Some cases need their own.
USUAL_RANGES = (5e-4, 1.5e-3), [60, 80]
RANGES = {
    "local-optimum": ((3e-4, 1e-3), [100, 120]),
    "routing-drift": ((4e-4, 7e-4), [20, 25]),
    "false-claims": ((7e-4, 1.3e-3), [50, 60]),
}
RUNS_PER_FAULT = 4
FIRST_SEED = 1000
ARMS: tuple[lab.Arm, ...] = ("broken", "fixed")


def draw(name: str, number: int) -> lab.Case:
    """Return the lab case with a random learning rate and length. It depends on nothing else."""
    case, rng = CASES[name], random.Random(f"{name} {number}")
    rates, lengths = RANGES.get(name, USUAL_RANGES)
    return replace(case, broken={**case.broken, "train.lr": log_uniform(rng, *rates)}, steps=rng.choice(lengths))


def lab_cases(folder: Path) -> Iterator[Case]:
    """Train the runs that the folder lacks, and yield each in its three views."""
    quieten()
    for name, number in product(LAB_FAULTS, range(RUNS_PER_FAULT)):
        case, out = draw(name, number), folder / f"lab-{name}-{number}"
        if not (done := out / "done").exists():
            shutil.rmtree(out, ignore_errors=True)
            write_inputs(case, out)
            for arm in ARMS:
                if signal := train_arm(case, arm, out, FIRST_SEED + number).interrupted_by:
                    raise SystemExit(128 + signal)
                store_views(out / arm, out / f"{arm}-views", METRICS, SETTINGS)
            done.touch()
        for arm, view in product(ARMS, VIEWS):
            run = read_run(out / arm if view == "rollouts" else out / f"{arm}-views" / view)
            causes = [LAB_FAULTS[name]] if arm == "broken" else []
            yield Case(f"{out.name}-{arm}", name, view, run, causes, is_healthy=not causes)
