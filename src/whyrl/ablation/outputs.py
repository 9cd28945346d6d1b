"""An ablation leaves its result, a page that overlays the arms, and the run's postmortem with the cause filled in."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from whyrl.doctor.diagnosis import Diagnosis
from whyrl.doctor.experiment.result import AblationResult, ArmSummary
from whyrl.doctor.report.ablation import render_ablation_page
from whyrl.doctor.report.files import read_manifest, write_postmortem
from whyrl.doctor.report.postmortem import render_postmortem
from whyrl.files.atomic import write_atomically
from whyrl.files.masking import masked
from whyrl.runs import Run
from whyrl.runs.folder import write_document


def write_outputs(
    out: Path,
    result: AblationResult,
    subject: str,
    read_log: Callable[[ArmSummary], Run],
    failed: tuple[Run, Diagnosis] | None = None,
) -> None:
    write_document(out / "result.json", asdict(result))
    logs = [(arm, read_log(arm)) for arm in result.arms if len(arm.scores) > 1]
    write_atomically(out / "report.html", render_ablation_page(result, masked(subject), logs))
    if failed and logs and result.verdict != "did-not-reproduce":
        run, diagnosis = failed
        manifest = read_manifest(run.folder) if run.folder else None
        write_postmortem(out / "postmortem.md", render_postmortem(run, diagnosis, manifest, result))
