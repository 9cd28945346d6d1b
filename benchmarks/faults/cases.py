"""A case is a log with a known cause, from the fault benchmark or from a folder of public runs."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, quantiles
from typing import Any

from faults.scenarios import Scenario, draw
from whyrl.doctor.logs import read
from whyrl.errors import InputError
from whyrl.runs import Run

VIEWS = {"metrics": "metrics alone", "settings": "with settings", "rollouts": "with settings and rollouts"}
# These faults spoil the measurement or leave nothing to learn, so a high accuracy does not make them harmless.
ALWAYS_HARMFUL = {"eval-format", "too-easy", "cold"}


@dataclass(frozen=True)
class Case:
    id: str
    source: str  # This is the task, or the repository.
    view: str
    run: Run | None  # It is None if the doctor cannot read the log.
    causes: list[str]  # Any of these is right. A healthy run has none, and nor has a bad one whose cause is unknown.
    is_healthy: bool
    is_harmless: bool = False  # A fault was injected, but the model learned in spite of it.
    scenario: Scenario | None = None


def benchmark_cases(folder: Path, held_out: bool) -> Iterator[Case]:
    """Yield each finished run in its three views, for the tasks that are held out or for the others."""
    truths = {path.parent.name: json.loads(path.read_text()) for path in sorted(folder.glob("fault-*/truth.json"))}
    scenarios = [draw(int(id.partition("-")[2])) for id, truth in truths.items() if not truth["error"]]
    ends = {id: final_accuracy(truth) for id, truth in truths.items()}
    healthy_ends = defaultdict(list)
    for scenario in scenarios:
        healthy_ends[scenario.task.name] += [] if scenario.faults else [ends[scenario.id]]
    for scenario in (each for each in scenarios if each.task.held_out == held_out):
        task, faults = scenario.task.name, scenario.faults
        harmless = bool(faults) and is_harmless(scenario, ends[scenario.id], healthy_ends[task])
        for view in VIEWS:
            run = read_run(folder / scenario.id / view)
            yield Case(scenario.id, task, view, run, scenario.causes, not faults, harmless, scenario)


def final_accuracy(truth: dict[str, Any]) -> float:
    return fmean(truth["accuracy"][3 * len(truth["accuracy"]) // 4 :])


def is_harmless(scenario: Scenario, end: float, healthy_ends: list[float]) -> bool:
    """Return whether the true accuracy ends above the lower quartile of the task's runs that have no fault."""
    return end > quantiles(healthy_ends)[0] and ALWAYS_HARMFUL.isdisjoint(scenario.faults)


def public_cases(folder: Path) -> Iterator[Case]:
    """Yield the labelled runs of a folder in the format that `doctor_labelled.py` describes."""
    for line in (folder / "manifest.jsonl").read_text(encoding="utf-8").splitlines():
        label = json.loads(line)
        if label["label"] in ("healthy", "stalled", "broken"):
            run = read_run(folder / label["id"] / label["input"], label.get("run") or "")
            yield Case(
                label["id"], label["source"], "public", run, label.get("causes", []), label["label"] == "healthy"
            )


def read_run(path: Path, name: str = "") -> Run | None:
    try:
        runs = read(path)
    except InputError:
        return None
    return next((run for run in runs if run.name.endswith(name)), None) or next(
        (r for r in runs if name in r.name), None
    )
