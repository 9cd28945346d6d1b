"""The terminal, the HTML page and the postmortem share this wording and ordering, so that they agree."""

from pathlib import Path

import numpy as np

from whyrl.doctor import catalogue
from whyrl.doctor.diagnosis import Cause, Diagnosis, Finding, RankedCause, StartupFinding
from whyrl.formatting import sort_by_severity, step_range
from whyrl.runs import Run
from whyrl.runs.signals import FAMILIES, LAYER, SIGNALS

ACTIONS = {
    "continue": "Nothing needs changing.",
    "watch": "This is worth a look, but not worth stopping for.",
    "change-settings": "Fix the cause before spending more on this run.",
    "rollback": "Roll back, and fix the cause before you resume.",
    "stop": "Stop, and fix the cause before you start again.",
    "resume": "",
    "log-more": "Log more steps or more signals, then ask again.",
    "none": "",
}

# The order in which a reader wants signals: the run's objective first, then the earliest warning signs.
READING_ORDER = (
    *("reward", "eval", "teacher_kl", "entropy", "response_length", "turns", "kl", "router/flips", "router/entropy"),
    *("grad_norm", "zero_variance", "verifier/auc", "drift/kl"),
)


def describe_next_step(diagnosis: Diagnosis) -> str:
    """Return what to do now. The advice names a checkpoint only if that checkpoint exists."""
    action, good = ACTIONS[diagnosis.action], diagnosis.last_good_step
    if diagnosis.action == "resume":
        return _advise_resume(diagnosis)
    if diagnosis.verdict == "healthy" and diagnosis.preflight:
        return "The training needs no change, but read the warnings from before step 1."
    if diagnosis.verdict == "healthy" and diagnosis.causes:
        return "The training needs no change, but it has little to learn from."
    if diagnosis.action == "watch" and any(finding.id == "rewarded-pattern" for finding in diagnosis.findings):
        return "If you do not want the model to learn this, stop and correct the reward."
    if diagnosis.action == "watch" and diagnosis.stated_cause:
        return "Nothing has broken yet, but the cause is worth fixing."
    if good is None or diagnosis.verdict == "healthy":
        return action
    if diagnosis.action == "change-settings":  # a crash
        return f"{action} Last good step: {good}. {_describe_latest_checkpoint(diagnosis)}".strip()
    if saved := diagnosis.checkpoint:
        return f"Roll back to step {saved.step} ({_short_path(saved.path)}), and fix the cause."
    if diagnosis.checkpoint_steps is not None:
        return f"No checkpoint from before the trouble (step {good} or earlier) exists. Fix the cause, and start again."
    return f"Roll back to step {good} or earlier, if you have that checkpoint, and fix the cause."


def _advise_resume(diagnosis: Diagnosis) -> str:
    first = {"hung": "Stop the process, and fix what blocks it.", "quiet": "Check whether the job is still alive."}
    resume = "Resume it" + " with `whyrl train --resume`" * (diagnosis.framework == "whyrl")
    if saved := diagnosis.checkpoint:
        then = f"{resume} from step {saved.step} ({_short_path(saved.path)})."
    elif diagnosis.checkpoint_steps is None:
        then = "To finish the run, resume it from its last checkpoint, if it has one."
    else:
        then = "No checkpoint exists, so the run has to start again."
    return f"{first.get(diagnosis.status, '')} {then}".strip()


def _describe_latest_checkpoint(diagnosis: Diagnosis) -> str:
    if saved := diagnosis.checkpoint:
        return f"Resume from step {saved.step} ({_short_path(saved.path)})."
    return "" if diagnosis.checkpoint_steps is None else "No checkpoint exists to resume from."


def _short_path(checkpoint: Path) -> str:
    """Return the checkpoint's path within the run folder, which stays correct when the folder is moved."""
    return f"checkpoints/{checkpoint.name}" if checkpoint.parent.name == "checkpoints" else f"{checkpoint.name}/"


def describe_export(diagnosis: Diagnosis) -> str:
    """Say which step's weights `model/` holds, or return "" if the run exported no model."""
    if (result := diagnosis.result) is None:
        return ""
    earlier = f", not those of step {result.step}" if result.model_step != result.step else ""
    return f"`model/` holds the weights of step {result.model_step}{earlier}. {result.reason}".strip()


def describe_progress(run: Run, diagnosis: Diagnosis) -> str:
    """Return the range of logged steps, with the planned steps and the status if the run has not finished."""
    steps = step_range(*logged) if (logged := step_span(run)) else "no steps"
    if diagnosis.status in ("finished", "unknown"):
        return steps
    planned = f" of {diagnosis.planned_steps}" if diagnosis.planned_steps else ""
    return f"{steps}{planned}, {diagnosis.status}"


def drop_startup_findings(findings: list[Finding]) -> list[Finding]:
    """Leave out the start-up findings, which every view shows in a section of their own."""
    return [finding for finding in findings if not isinstance(finding, StartupFinding)]


def describe_verdict(diagnosis: Diagnosis, story: list[str]) -> str:
    """Return the diagnosis's summary, without any evidence that the `story` shown beside it repeats."""
    text = diagnosis.summary
    for finding in diagnosis.findings:
        if any(finding.evidence in sentence for sentence in story):
            text = text.removesuffix(finding.evidence)
    return text.strip() or diagnosis.summary


def find_title(id: str) -> str:
    """Return the catalogue's title for a symptom or cause, or one made from the id if the catalogue has none."""
    try:
        return catalogue.entry(id).title
    except KeyError:
        return id.replace("-", " ").capitalize()


def format_onset(finding: Finding) -> str:
    return "" if finding.onset_step is None else f"step {finding.onset_step}"


def serious(findings: list[Finding]) -> list[Finding]:
    """Return the warnings and the critical findings."""
    return [finding for finding in findings if finding.severity != "info"]


def find_first_onset(diagnosis: Diagnosis) -> Finding | None:
    """Return the earliest serious finding that has an onset step."""
    return next((finding for finding in serious(diagnosis.findings) if finding.onset_step is not None), None)


def describe_doubt(diagnosis: Diagnosis) -> str:
    """Say that the log cannot tell the cause and what would, or return "" if a cause is stated or none is needed."""
    if not diagnosis.next_check:
        return ""
    return f"The log cannot tell the cause. {diagnosis.next_check}"


def causes_to_show(diagnosis: Diagnosis) -> list[Cause]:
    """Return the run's causes or, for a job that only slowed down or ended early, its finding's usual ones."""
    if diagnosis.causes or diagnosis.next_check:
        return list(diagnosis.causes)
    return next((finding.causes for finding in sort_by_severity(serious(diagnosis.findings)) if finding.causes), [])


def unranked_causes(diagnosis: Diagnosis, finding: Finding) -> list[Cause]:
    """Return the causes of a finding that the run's ranking does not explain, such as those of a later crash."""
    ranked = {cause.id for cause in diagnosis.causes}
    is_explained = any(cause.id in ranked for cause in finding.causes[:1])
    return [] if is_explained else [cause for cause in finding.causes if cause.id not in ranked]


def name_cause(cause: Cause) -> str:
    """Return a cause's id, with its probability if it has one."""
    return f"{cause.id} ({cause.probability:.0%})" if isinstance(cause, RankedCause) else cause.id


def signals_to_show(runs: list[Run], findings: list[Finding]) -> list[str]:
    """Order the runs' signals: the reward, the first to move, those of the other serious findings, and then the rest.

    A per-layer signal is included only if a finding rests on it, because a model has hundreds and the heat map shows
    them.
    """
    problems = serious(findings)
    main = [name for finding in (*problems[:1], *sort_by_severity(problems)) for name in finding.signals[:1]]
    schedule = ["lr"] if _is_schedule_suspected(runs, findings) else []
    order = list(dict.fromkeys(["reward", *main[:2], *schedule, *main, *READING_ORDER, "reward/", *SIGNALS]))

    def sort_key(name: str) -> int:
        if name not in (*main, "reward") and all(_is_redundant(run, name) for run in runs):
            return len(order) + 1
        family = name.partition("/")[0]
        return next((order.index(key) for key in (name, f"{family}/", family) if key in order), len(order))

    names = dict.fromkeys(name for run in runs for name in run.signals)
    return sorted((name for name in names if name in main or not is_per_layer(name)), key=sort_key)


def _is_redundant(run: Run, name: str) -> bool:
    """Return whether the signal is missing, always 0, or the reward's only component."""
    signal, reward = run.signals.get(name), run.signals.get("reward")
    if signal is None or not signal.values.any():
        return True
    return reward is not None and np.array_equal(signal.values, reward.values)


def _is_schedule_suspected(runs: list[Run], findings: list[Finding]) -> bool:
    varies = any("lr" in run.signals and len(np.unique(run.signals["lr"].values)) > 1 for run in runs)
    return varies and any(cause.id == "learning-rate" for finding in serious(findings) for cause in finding.causes[:1])


def is_per_layer(name: str) -> bool:
    return LAYER.fullmatch(name) is not None


def describe_signal(signal: str) -> str:
    if layer := LAYER.fullmatch(signal):
        signal = layer["signal"]
    return SIGNALS.get(signal) or FAMILIES.get(signal.partition("/")[0], "")


def describe_source(run: Run, name: str) -> str:
    signal = run.signals[name]
    return f"{signal.key} ({signal.unit})" if signal.unit else signal.key


def step_span(run: Run) -> tuple[int, int] | None:
    """Return the first and the last step in the log, or None if it has no steps."""
    known = [int(signal.steps[end]) for signal in run.signals.values() if len(signal.steps) for end in (0, -1)]
    if run.crash and run.crash.step is not None:
        known.append(run.crash.step)
    return (min(known), max(known)) if known else None


def last_step(run: Run) -> int:
    return logged[1] if (logged := step_span(run)) else 0
