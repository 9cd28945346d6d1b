"""What the terminal, the page and the postmortem all say, so that they say it alike."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from whyrl.doctor import catalogue
from whyrl.doctor.diagnosis import NO_EVIDENCE, Cause, Diagnosis, Finding, StartupFinding
from whyrl.doctor.stopping import last_good_weights
from whyrl.formatting import number as number
from whyrl.runs import Run
from whyrl.runs.signals import FAMILIES, LAYER, SIGNALS

SEVERITY_RANK = {"info": 0, "warning": 1, "critical": 2}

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

# The order in which a reader wants signals: what the run is for, then what gives the earliest warning.
READING_ORDER = (
    *("reward", "eval", "teacher_kl", "entropy", "response_length", "turns", "kl", "router/flips", "router/entropy"),
    *("grad_norm", "zero_variance", "verifier/auc", "drift/kl"),
)


@dataclass(frozen=True)
class RankedCause:
    cause: Cause
    explains: list[str]  # the ids of the findings that list it

    @property
    def is_guess(self) -> bool:
        return self.cause.why == NO_EVIDENCE


def advice(diagnosis: Diagnosis) -> str:
    """What to do now. It names a checkpoint only if that exists."""
    action, good = ACTIONS[diagnosis.action], last_good_weights(diagnosis)
    if diagnosis.action == "resume":
        return _how_to_resume(diagnosis)
    if diagnosis.verdict == "healthy" and diagnosis.preflight:
        return "The training needs no change, but read the warnings from before step 1."
    if good is None or diagnosis.verdict == "healthy":
        return action
    if diagnosis.action == "change-settings":  # a crash
        return f"{action} Last good step: {good}. {_latest_checkpoint(diagnosis)}".strip()
    if saved := diagnosis.checkpoint:
        return f"Roll back to step {saved.step} ({_short_path(saved.path)}), and fix the cause."
    if diagnosis.checkpoint_steps is not None:
        return f"No checkpoint from before the trouble (step {good} or earlier) exists. Fix the cause, and start again."
    return f"Roll back to step {good} or earlier, if you have that checkpoint, and fix the cause."


def _how_to_resume(diagnosis: Diagnosis) -> str:
    first = {"hung": "Stop the process, and fix what holds it.", "quiet": "Check whether the job is still alive."}
    resume = "Resume it" + " with `whyrl train --resume`" * (diagnosis.framework == "whyrl")
    if saved := diagnosis.checkpoint:
        then = f"{resume} from step {saved.step} ({_short_path(saved.path)})."
    elif diagnosis.checkpoint_steps is None:
        then = "To finish the run, resume it from its last checkpoint, if it has one."
    else:
        then = "No checkpoint exists, so the run has to start again."
    return f"{first.get(diagnosis.status, '')} {then}".strip()


def _latest_checkpoint(diagnosis: Diagnosis) -> str:
    if saved := diagnosis.checkpoint:
        return f"Resume from step {saved.step} ({_short_path(saved.path)})."
    return "" if diagnosis.checkpoint_steps is None else "No checkpoint exists to resume from."


def _short_path(checkpoint: Path) -> str:
    """Return the path within the run's folder, which stays right when that is moved."""
    return f"checkpoints/{checkpoint.name}" if checkpoint.parent.name == "checkpoints" else f"{checkpoint.name}/"


def exported(diagnosis: Diagnosis) -> str:
    """Say which step's weights `model/` holds, if there is one."""
    if (result := diagnosis.result) is None:
        return ""
    earlier = f", not those of step {result.step}" if result.model_step != result.step else ""
    return f"`model/` holds the weights of step {result.model_step}{earlier}. {result.reason}".strip()


def state(run: Run, diagnosis: Diagnosis) -> str:
    """Return the logged steps, with the plan and the state of a run that has not completed it."""
    if diagnosis.status in ("finished", "unknown"):
        return extent(run)
    planned = f" of {diagnosis.planned_steps}" if diagnosis.planned_steps else ""
    return f"{extent(run)}{planned}, {diagnosis.status}"


def from_the_log(findings: list[Finding]) -> list[Finding]:
    """Leave out the start-up findings, which every view shows in a section of their own."""
    return [finding for finding in findings if not isinstance(finding, StartupFinding)]


def summary(diagnosis: Diagnosis, story: list[str]) -> str:
    """The summary, less any evidence that the `story` shown beside it repeats."""
    text = diagnosis.summary
    for finding in diagnosis.findings:
        if any(finding.evidence in sentence for sentence in story):
            text = text.removesuffix(finding.evidence)
    return text.strip() or diagnosis.summary


def title(id: str) -> str:
    try:
        return catalogue.entry(id).title
    except KeyError:
        return id.replace("-", " ").capitalize()


def when(finding: Finding) -> str:
    return "" if finding.onset_step is None else f"step {finding.onset_step}"


def serious(findings: list[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity != "info"]


def sort_by_severity(findings: list[Finding]) -> list[Finding]:
    """Equally grave findings stay in order of onset, as what moved first says most about the cause."""
    return sorted(findings, key=lambda finding: -SEVERITY_RANK[finding.severity])


def first_onset(diagnosis: Diagnosis) -> Finding | None:
    return next((finding for finding in serious(diagnosis.findings) if finding.onset_step is not None), None)


def suspects(findings: list[Finding]) -> list[RankedCause]:
    """Each cause once: every serious finding's likeliest, then their second likeliest, and so on. Guesses last."""
    ranked = [
        (rank, cause, finding.id)
        for finding in sort_by_severity(serious(findings))
        for rank, cause in enumerate(finding.causes)
    ]
    by_id: dict[str, RankedCause] = {}
    for _, cause, symptom in sorted(ranked, key=lambda row: (row[1].why == NO_EVIDENCE, row[0])):
        by_id.setdefault(cause.id, RankedCause(cause, [])).explains.append(symptom)
    return list(by_id.values())


def signals_to_show(runs: list[Run], findings: list[Finding]) -> list[str]:
    """Every signal of the runs: the reward, the first to move, those of the other serious findings, the rest.

    But a single layer's only if a finding rests on it: a model has hundreds, and they have the heat map.
    """
    troubles = serious(findings)
    telling = [name for finding in (*troubles[:1], *sort_by_severity(troubles)) for name in finding.signals[:1]]
    blamed = ["lr"] if _schedule_is_suspect(runs, findings) else []
    order = list(dict.fromkeys(["reward", *telling[:2], *blamed, *telling, *READING_ORDER, "reward/", *SIGNALS]))

    def place(name: str) -> int:
        if name not in (*telling, "reward") and all(_says_nothing_new(run, name) for run in runs):
            return len(order) + 1
        family = name.partition("/")[0]
        return next((order.index(key) for key in (name, f"{family}/", family) if key in order), len(order))

    names = dict.fromkeys(name for run in runs for name in run.signals)
    return sorted((name for name in names if name in telling or not is_per_layer(name)), key=place)


def _says_nothing_new(run: Run, name: str) -> bool:
    """It is missing, always 0, or the reward's only component."""
    signal, reward = run.signals.get(name), run.signals.get("reward")
    if signal is None or not signal.values.any():
        return True
    return reward is not None and np.array_equal(signal.values, reward.values)


def _schedule_is_suspect(runs: list[Run], findings: list[Finding]) -> bool:
    varies = any("lr" in run.signals and len(np.unique(run.signals["lr"].values)) > 1 for run in runs)
    return varies and any(each.cause.id == "learning-rate" for each in suspects(findings)[:1])


def is_per_layer(name: str) -> bool:
    return LAYER.fullmatch(name) is not None


def meaning(signal: str) -> str:
    if layer := LAYER.fullmatch(signal):
        signal = layer["signal"]
    return SIGNALS.get(signal) or FAMILIES.get(signal.partition("/")[0], "")


def source(run: Run, name: str) -> str:
    signal = run.signals[name]
    return f"{signal.key} ({signal.unit})" if signal.unit else signal.key


def span(run: Run) -> tuple[int, int] | None:
    """The first and the last step that the log shows."""
    known = [int(signal.steps[end]) for signal in run.signals.values() if len(signal.steps) for end in (0, -1)]
    if run.crash and run.crash.step is not None:
        known.append(run.crash.step)
    return (min(known), max(known)) if known else None


def last_step(run: Run) -> int:
    return logged[1] if (logged := span(run)) else 0


def steps(first: int, last: int) -> str:
    return f"step {first}" if first == last else f"steps {first}-{last}"


def extent(run: Run) -> str:
    logged = span(run)
    return steps(*logged) if logged else "no steps"


def abridge(text: str, limit: int) -> str:
    """Cut the middle: a completion's answer, like a traceback's error, comes last."""
    if len(text) <= limit:
        return text
    kept = limit // 2
    return f"{text[:kept]} [... {len(text) - 2 * kept:,} characters ...] {text[-kept:]}"
