"""What the guard did to a run, in words: what happened, what it changed and why, and whether that worked."""

from dataclasses import dataclass

from whyrl.doctor.diagnose import diagnose_run
from whyrl.doctor.diagnosis import Diagnosis
from whyrl.doctor.report import summary
from whyrl.doctor.report.curves import ends
from whyrl.runs import Run
from whyrl.runs.records import Intervention


@dataclass(frozen=True)
class InterventionSummary:
    """Of one intervention."""

    intervention: Intervention
    diagnosis: Diagnosis | None  # of the run as it then stood; None if the abandoned folder is gone
    heading: str
    happened: str
    changed: str  # empty for a stop
    why: str
    outcome: str
    tone: str  # the verdict whose colour suits the outcome


def accounts(run: Run, diagnosis: Diagnosis) -> list[InterventionSummary]:
    told = []
    for number, acted in enumerate(run.interventions, start=1):
        happened = f"{summary.title(acted.symptom)}. {acted.evidence}".strip()
        if acted.action == "stop":
            heading, why = f"Stopped at step {acted.step}", _why(acted, diagnosis)
            told.append(
                InterventionSummary(acted, diagnosis, heading, happened, "", why, _stopped(acted, run), "broken")
            )
            continue
        then = diagnose_run(run.abandoned[number]) if number in run.abandoned else None
        heading = f"Rolled back from step {acted.step} to {acted.back_to}"
        outcome, tone = _outcome(acted, run.interventions[number:], run, diagnosis)
        told.append(
            InterventionSummary(acted, then, heading, happened, f"{acted.change}.", _why(acted, then), outcome, tone)
        )
    return told


def status(run: Run, diagnosis: Diagnosis) -> str:
    if not run.interventions or diagnosis.verdict == "broken":
        return "Open."
    if run.interventions[-1].action == "stop":
        return "Open. The run was stopped."
    if _is_finished(run) and diagnosis.verdict == "healthy":
        return "Recovered."
    return f"Open. The trouble has not returned, but the run is {diagnosis.verdict} at step {summary.last_step(run)}."


def _why(acted: Intervention, then: Diagnosis | None) -> str:
    if acted.cause is None:
        return ""
    causes = [each.cause for each in summary.suspects(then.findings)] if then else []
    evidence = next((cause.why for cause in causes if cause.id == acted.cause), "")
    return f"{summary.title(acted.cause)} (`{acted.cause}`). {evidence}".strip()


def _stopped(stop: Intervention, run: Run) -> str:
    good = "" if stop.back_to is None else f"The last good checkpoint is that of step {stop.back_to}."
    if good and run.checkpoints is not None and stop.back_to not in run.checkpoints:
        good = f"The last good checkpoint, of step {stop.back_to}, no longer exists."
    return f"{stop.reason} {good}".strip()


def _outcome(rollback: Intervention, later: list[Intervention], run: Run, diagnosis: Diagnosis) -> tuple[str, str]:
    if not rollback.done:
        return "The rollback was cut short. `--resume` completes it.", "inconclusive"
    if later:
        return f"It did not work: trouble returned at step {later[0].step} (`{later[0].symptom}`).", "broken"
    verdict, last = diagnosis.verdict, summary.last_step(run)
    if verdict == "broken":
        finding = summary.sort_by_severity(diagnosis.findings)[0]
        if finding.id == "crash":
            return f"Unknown: the run crashed after step {last}.", verdict
        step = last if finding.onset_step is None else finding.onset_step
        return f"It did not work: trouble returned at step {step} (`{finding.id}`). {_scores(run)}".strip(), verdict
    if not _is_finished(run):
        return f"Too soon to say: the run has reached step {last}, and is {verdict} so far.", "inconclusive"
    worked = "It worked: the run" if verdict == "healthy" else "The trouble did not return, but the run"
    return f"{worked} ended {verdict} at step {last}. {_scores(run)}".strip(), verdict


def _is_finished(run: Run) -> bool:
    planned = run.settings.get("train.steps")
    return isinstance(planned, int) and summary.last_step(run) >= planned


def _scores(run: Run) -> str:
    """Each held-out set's first and last score, or failing those the reward's."""
    moves = [
        f"{name} went from {summary.number(scores.values[0])} at step {scores.steps[0]} "
        f"to {summary.number(scores.values[-1])} at step {scores.steps[-1]}"
        + (f" ({run.eval_items[name]} items)" if name in run.eval_items else "")
        for name, scores in run.family("eval").items()
        if len(scores.steps) > 1
    ]
    if moves:
        return f"Held out, {'; '.join(moves)}."
    if reward := run.signals.get("reward"):
        first, last = map(summary.number, ends("reward", reward))
        return f"No held-out score confirms it; the reward went from {first} to {last}."
    return ""
