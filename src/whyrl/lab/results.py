"""What became of each of a case's runs."""

import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from whyrl.doctor.diagnose import diagnose_run
from whyrl.doctor.diagnosis import Diagnosis
from whyrl.doctor.logs import read
from whyrl.lab.case import Arm, Case
from whyrl.runs import Run
from whyrl.runs.folder import RunFolder

HELDOUT = "eval/heldout"


@dataclass(frozen=True)
class ArmResult:
    run: Run
    diagnosis: Diagnosis

    @property
    def before(self) -> float:
        return float(self.run.signals[HELDOUT].values[0])

    @property
    def after(self) -> float:
        return float(self.run.signals[HELDOUT].values[-1])


def judge_blind(metrics: Path, name: str) -> ArmResult:
    """The doctor gets a copy of the metrics file alone: beside it, a recipe would give the cause away."""
    with tempfile.TemporaryDirectory() as folder:
        [run] = read(Path(shutil.copy(metrics, Path(folder) / "metrics.jsonl")))
    run = replace(run, name=name)
    return ArmResult(run, diagnose_run(run))


def judge_arm(case: Case, arm: Arm, folder: Path) -> ArmResult:
    """The run is shown whole, with its settings and samples. Only the guarded one is judged with them, as it was."""
    [run] = read(folder / arm)
    run = replace(run, name=f"{arm} (fault injected)" if case.is_faulty(arm) else arm)
    if arm == "guarded":
        return ArmResult(run, diagnose_run(run))
    return ArmResult(run, judge_blind(RunFolder(folder / arm).metrics, run.name).diagnosis)
