"""These functions read a case's runs back and diagnose them."""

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
    """This holds one arm's run and its diagnosis. `before` and `after` are its first and last held-out scores."""

    run: Run
    diagnosis: Diagnosis

    def ends(self, eval_set: str) -> tuple[float, float]:
        """Return the first and the last score on an eval set."""
        scores = self.run.signals[f"eval/{eval_set}"].values
        return float(scores[0]), float(scores[-1])

    @property
    def before(self) -> float:
        return self.ends("heldout")[0]

    @property
    def after(self) -> float:
        return self.ends("heldout")[1]


def judge_blind(metrics: Path, name: str) -> ArmResult:
    """Diagnose a copy of the metrics file alone, since a recipe beside it would give the cause away."""
    with tempfile.TemporaryDirectory() as folder:
        [run] = read(Path(shutil.copy(metrics, Path(folder) / "metrics.jsonl")))
    run = replace(run, name=name)
    return ArmResult(run, diagnose_run(run))


def judge_arm(case: Case, arm: Arm, folder: Path) -> ArmResult:
    """Read a run with its settings and samples. Only the guarded run is diagnosed with them, as it was in training."""
    [run] = read(folder / arm)
    run = replace(run, name=f"{arm} (fault injected)" if case.is_faulty(arm) else arm)
    if arm == "guarded":
        return ArmResult(run, diagnose_run(run))
    return ArmResult(run, judge_blind(RunFolder(folder / arm).metrics, run.name).diagnosis)
