"""The guard's interventions are described here: what happened, what it changed and why, and whether that worked."""

from dataclasses import dataclass

from whyrl.doctor.diagnose import diagnose_run
from whyrl.doctor.diagnosis import Diagnosis
from whyrl.doctor.report import summary
from whyrl.doctor.report.curves import ends
from whyrl.formatting import counted, number, sort_by_severity
from whyrl.runs import Run
from whyrl.runs.records import Intervention


@dataclass(frozen=True)
class InterventionSummary:
    intervention: Intervention
    diagnosis: Diagnosis | None  # of the run as it was at the time; None if the abandoned folder is gone
    heading: str
    happened: str
    changed: str  # empty for a stop
    why: str
    outcome: str
    tone: str  # the verdict whose colour suits the outcome


def summarize_interventions(run: Run, diagnosis: Diagnosis) -> list[InterventionSummary]:
    return [_summarize(index, run, diagnosis) for index in range(len(run.interventions))]


def _summarize(index: int, run: Run, diagnosis: Diagnosis) -> InterventionSummary:
    event, *later = run.interventions[index:]
    happened = f"{summary.find_title(event.symptom)}. {event.evidence}".strip()
    if event.action == "stop":
        heading, why = f"Stopped at step {event.step}", _describe_cause(event, diagnosis)
        return InterventionSummary(event, diagnosis, heading, happened, "", why, _describe_stop(event, run), "broken")
    diagnosis_then = diagnose_run(abandoned) if (abandoned := run.abandoned.get(index + 1)) else None
    heading, why = f"Rolled back from step {event.step} to {event.back_to}", _describe_cause(event, diagnosis_then)
    why = f"{why} {event.reason}".strip()
    outcome, tone = _judge_rollback(event, later, run, diagnosis)
    return InterventionSummary(event, diagnosis_then, heading, happened, f"{event.change}.", why, outcome, tone)


def describe_status(run: Run, diagnosis: Diagnosis) -> str:
    """Return the postmortem's status line: whether the run has recovered, or the incident is still open."""
    if not run.interventions or diagnosis.verdict == "broken":
        return "Open."
    if run.interventions[-1].action == "stop":
        return "Open. The run was stopped."
    if _is_finished(run) and diagnosis.verdict == "healthy":
        return "Recovered."
    return f"Open. The trouble has not returned, but the run is {diagnosis.verdict} at step {summary.last_step(run)}."


def _describe_cause(event: Intervention, diagnosis_then: Diagnosis | None) -> str:
    if event.cause is None:
        return ""
    causes = diagnosis_then.causes if diagnosis_then else []
    evidence = next((cause.why for cause in causes if cause.id == event.cause), "")
    return f"{summary.find_title(event.cause)} (`{event.cause}`). {evidence}".strip()


def _describe_stop(stop: Intervention, run: Run) -> str:
    good = "" if stop.back_to is None else f"The last good checkpoint is that of step {stop.back_to}."
    if good and run.checkpoints is not None and stop.back_to not in run.checkpoints:
        good = f"The last good checkpoint, of step {stop.back_to}, no longer exists."
    return f"{stop.reason} {good}".strip()


def _judge_rollback(
    rollback: Intervention, later: list[Intervention], run: Run, diagnosis: Diagnosis
) -> tuple[str, str]:
    """Return whether a rollback worked, as a sentence and as the verdict whose colour suits it."""
    if not rollback.done:
        return "The rollback was interrupted. `--resume` completes it.", "inconclusive"
    if later:
        return f"It did not work: trouble returned at step {later[0].step} (`{later[0].symptom}`).", "broken"
    verdict, last = diagnosis.verdict, summary.last_step(run)
    if verdict == "broken":
        finding = sort_by_severity(diagnosis.findings)[0]
        if finding.id == "crash":
            return f"Unknown: the run crashed after step {last}.", verdict
        step = last if finding.onset_step is None else finding.onset_step
        failure = f"It did not work: trouble returned at step {step} (`{finding.id}`)."
        return f"{failure} {_describe_scores(run)}".strip(), verdict
    if not _is_finished(run):
        return f"Too soon to say: the run has reached step {last}, and is {verdict} so far.", "inconclusive"
    worked = "It worked: the run" if verdict == "healthy" else "The trouble did not return, but the run"
    return f"{worked} ended {verdict} at step {last}. {_describe_scores(run)}".strip(), verdict


def _is_finished(run: Run) -> bool:
    planned = run.settings.get("train.steps")
    return isinstance(planned, int) and summary.last_step(run) >= planned


def _describe_scores(run: Run) -> str:
    """Describe each held-out set's first and last score, or the reward's if there is no such set."""
    changes = [
        f"{name} went from {number(scores.values[0])} at step {scores.steps[0]} "
        f"to {number(scores.values[-1])} at step {scores.steps[-1]}"
        + (f" ({counted(run.eval_items[name], 'item')})" if name in run.eval_items else "")
        for name, scores in run.family("eval").items()
        if len(scores.steps) > 1
    ]
    if changes:
        return f"Held out, {'; '.join(changes)}."
    if reward := run.signals.get("reward"):
        first, last = map(number, ends("reward", reward))
        return f"No held-out score confirms it; the reward went from {first} to {last}."
    return ""
