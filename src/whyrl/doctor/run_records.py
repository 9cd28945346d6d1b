"""Add to a diagnosis what the run's files show: its start-up findings, whether it finished, and its checkpoints.

A run that is read from inside its trainer has none of these, so the guard and the TRL callback never act on them.
"""

from dataclasses import replace

from whyrl.doctor.causes.ranking import describe_guess
from whyrl.doctor.diagnosis import Action, Checkpoint, Diagnosis, Finding, StartupFinding
from whyrl.formatting import duration
from whyrl.runs import Run
from whyrl.runs.folder import RunFolder
from whyrl.runs.records import PreflightFinding

# The usual cause where the log names none. An interruption needs no cause, and a crash has a finding of its own.
USUAL_CAUSES = {"killed": ["job-killed"], "hung": ["reward-hang", "collective-hang"], "quiet": ["job-killed"]}


def revise_with_run_status(diagnosis: Diagnosis, run: Run) -> Diagnosis:
    """Return the final verdict and action, given failed start-up checks, an early end, and the saved checkpoints."""
    failed = _failed_startup_checks(run)
    cut_short = _detect_unfinished(run) if diagnosis.verdict != "not-rl" or run.folder else []
    verdict, summary = diagnosis.verdict, diagnosis.summary
    # A failed start-up check cannot make a run broken, because there is no better step to go back to.
    if failed and verdict in ("healthy", "inconclusive"):
        ids = ", ".join(dict.fromkeys(finding.id for finding in failed))
        summary = f"The run failed a check before step 1 ({ids}), so its results cannot be taken at face value."
        verdict = "at-risk"
    action: Action = "change-settings" if failed and verdict == "at-risk" else diagnosis.action
    story = diagnosis.story
    if cut_short and verdict not in ("broken", "stalled"):
        verdict, summary = "not-rl" if verdict == "not-rl" else "at-risk", cut_short[0].evidence
        action = action if failed else "resume"
    elif cut_short and run.activity.status != "crashed":
        story = [*story, cut_short[0].evidence]
    checkpoint = _choose_checkpoint(run, diagnosis) if verdict == "broken" or cut_short else None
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
        last_step=run.last_step,
        lineage=list(run.lineage),
    )


def _failed_startup_checks(run: Run) -> list[StartupFinding]:
    return [
        StartupFinding(each.id, each.severity, None, evidence(each), examples=each.examples)
        for each in run.preflight
        if each.severity == "critical"
    ]


def evidence(finding: PreflightFinding) -> str:
    """Return the finding's evidence, with what follows from it for the held-out scores."""
    if not finding.invalid_sets:
        return finding.evidence
    sets = ", ".join(f"`{name}`" for name in finding.invalid_sets)
    return f"{finding.evidence} A higher score on {sets} therefore shows no gain."


def _detect_unfinished(run: Run) -> list[Finding]:
    """Report a run that ended early or hangs. The finding has no onset, because the steps so far are sound."""
    activity = run.activity
    if not activity.is_unfinished:
        return []
    causes = [describe_guess(cause, run.framework) for cause in USUAL_CAUSES.get(activity.status, [])]
    stack = [" > ".join(activity.stack)] if activity.stack else []
    return [Finding("unfinished", "warning", None, _describe_unfinished(run), causes, examples=stack)]


def _describe_unfinished(run: Run) -> str:
    activity, last = run.activity, run.last_step
    planned = f" of {activity.planned_steps}" if activity.planned_steps else ""
    where = "before its first step" if last is None else f"after step {last}{planned}"
    if last and activity.planned_steps and last >= activity.planned_steps:
        where += ", before its model was exported"
    silence = duration(activity.silence)
    pace = f", where its longest pause was {duration(activity.longest_pause)}" if activity.longest_pause else ""
    if activity.status == "hung":
        return f"The run hangs {where}: its process is alive, but has logged no step for {silence}{pace}."
    if activity.status == "quiet":
        doubt = "" if planned else " It does not state its planned steps, so the run may have ended."
        return f"The log has gone quiet {where}: it has had no new step for {silence}{pace}.{doubt}"
    if activity.status == "killed":
        return f"The run stopped {where}: no process is training in this folder, and none left an error."
    return f"The run {'crashed' if activity.status == 'crashed' else 'was interrupted'} {where}."


def _choose_checkpoint(run: Run, diagnosis: Diagnosis) -> Checkpoint | None:
    """Return the latest checkpoint that exists, and that is from before the trouble if the run is broken."""
    saved = run.checkpoints or {}
    if diagnosis.verdict == "broken":
        if diagnosis.action == "rollback" and run.folder and run.result:  # its weights will do for a new run
            saved = {run.result.model_step: RunFolder(run.folder).model} | saved
        good = diagnosis.last_good_step
        if good and run.result and 0 < run.result.model_step < good and run.result.reason:
            good = run.result.model_step  # The export has compared it with the later checkpoints.
        saved = {step: path for step, path in saved.items() if good is not None and step <= good}
    return Checkpoint(max(saved), saved[max(saved)]) if saved else None
