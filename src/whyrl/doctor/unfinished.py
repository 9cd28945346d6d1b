"""The finding for a run that ended, or hangs, before its last step."""

from whyrl.doctor import catalogue
from whyrl.doctor.diagnosis import NO_EVIDENCE, Cause, Finding
from whyrl.doctor.wording import duration
from whyrl.runs import Run

ID = "unfinished"
# The usual cause where the log names none. An interruption needs no cause, and a crash has a finding of its own.
USUAL_CAUSES = {"killed": ["job-killed"], "hung": ["reward-hang", "collective-hang"], "quiet": ["job-killed"]}


def unfinished(run: Run) -> list[Finding]:
    """It has no onset, because the training up to the last logged step is none the worse for it."""
    activity = run.activity
    if not activity.is_unfinished:
        return []
    entries = map(catalogue.entry, USUAL_CAUSES.get(activity.status, []))
    causes = [Cause(entry.id, NO_EVIDENCE, entry.check, entry.fix_for(run.framework)) for entry in entries]
    stack = [" > ".join(activity.stack)] if activity.stack else []
    return [Finding(ID, "warning", None, _evidence(run), causes, examples=stack)]


def _evidence(run: Run) -> str:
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
