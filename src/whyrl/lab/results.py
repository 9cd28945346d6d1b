"""What became of each of a case's runs."""

import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from whyrl.doctor import examine
from whyrl.doctor.diagnosis import Diagnosis
from whyrl.lab.case import Arm, Case
from whyrl.readers import read
from whyrl.runs import Run
from whyrl.runs.folder import RunFolder

HELDOUT = "eval/heldout"


@dataclass(frozen=True)
class Result:
    run: Run
    diagnosis: Diagnosis

    @property
    def before(self) -> float:
        return float(self.run.signals[HELDOUT].values[0])

    @property
    def after(self) -> float:
        return float(self.run.signals[HELDOUT].values[-1])


def judge_blind(metrics: Path, name: str) -> Result:
    """The doctor gets a copy of the metrics file alone: beside it, a recipe would give the cause away."""
    with tempfile.TemporaryDirectory() as folder:
        [run] = read(Path(shutil.copy(metrics, Path(folder) / "metrics.jsonl")))
    run = replace(run, name=name)
    return Result(run, examine(run))


def judge_arm(case: Case, arm: Arm, folder: Path) -> Result:
    """The run is shown whole, with its settings and samples. Only the guarded one is judged with them, as it was."""
    [run] = read(folder / arm)
    run = replace(run, name=f"{arm} (fault injected)" if case.is_faulty(arm) else arm)
    if arm == "guarded":
        return Result(run, examine(run))
    return Result(run, judge_blind(RunFolder(folder / arm).metrics, run.name).diagnosis)
