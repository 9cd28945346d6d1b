"""Add to the diagnosis of a log what the run's files show: its start-up findings, its state and its checkpoints.

A run that is read from inside its trainer has none of these, so the guard and the TRL callback never act on them.
"""

from dataclasses import replace

from whyrl.doctor import preflight
from whyrl.doctor.diagnosis import Action, Checkpoint, Diagnosis
from whyrl.doctor.stopping import last_good_weights
from whyrl.doctor.unfinished import unfinished
from whyrl.runs import Run
from whyrl.runs.folder import RunFolder


def with_records(diagnosis: Diagnosis, run: Run) -> Diagnosis:
    failed = preflight.critical_findings(run)
    cut_short = unfinished(run) if diagnosis.verdict != "not-rl" or run.folder else []
    verdict, summary = preflight.amend(diagnosis.verdict, diagnosis.summary, failed)
    action: Action = "change-settings" if failed and verdict == "at-risk" else diagnosis.action
    story = diagnosis.story
    if cut_short and verdict not in ("broken", "stalled"):
        verdict, summary = "not-rl" if verdict == "not-rl" else "at-risk", cut_short[0].evidence
        action = action if failed else "resume"
    elif cut_short and run.activity.status != "crashed":
        story = [*story, cut_short[0].evidence]
    checkpoint = _checkpoint(run, diagnosis) if verdict == "broken" or cut_short else None
    if action == "rollback" and run.checkpoints is not None and checkpoint is None:
        action = "stop"
    return replace(
        diagnosis,
        verdict=verdict,
        action=action,
        summary=summary,
        story=story,
        findings=[*diagnosis.findings, *failed, *cut_short],
        notes=list(run.notes),
        status=run.activity.status,
        planned_steps=run.activity.planned_steps,
        checkpoint=checkpoint,
        checkpoint_steps=None if run.checkpoints is None else sorted(run.checkpoints),
        preflight=list(run.preflight),
        result=run.result,
    )


def _checkpoint(run: Run, diagnosis: Diagnosis) -> Checkpoint | None:
    """Return the latest checkpoint that exists, and that is from before the trouble if the run is broken."""
    saved = run.checkpoints or {}
    if diagnosis.verdict == "broken":
        if diagnosis.action == "rollback" and run.folder and run.result:  # its weights will do for a new run
            saved = {run.result.model_step: RunFolder(run.folder).model} | saved
        good = last_good_weights(diagnosis)
        saved = {step: path for step, path in saved.items() if good is not None and step <= good}
    return Checkpoint(max(saved), saved[max(saved)]) if saved else None
