"""The record of a run that broke, in Markdown. What a log cannot know is left blank for its owner, never guessed."""

import json
import re
from typing import Any

from whyrl.doctor import run_records
from whyrl.doctor.diagnosis import Diagnosis, Finding
from whyrl.doctor.report import interventions, summary
from whyrl.doctor.report.interventions import InterventionSummary
from whyrl.files.text import printable
from whyrl.runs import Run
from whyrl.runs.records import PreflightFinding

BLANK = "_To fill in: {}_"
# Whatever could open a tag, a link, an image, an emphasis, a table or a mention. `_` inside a word is inert,
# and so is a plain code span, which is how advice names a setting.
MARKDOWN = re.compile(r"(?P<code>`[^`<>\[\]]+`)|[\\`*<>\[\]|~&$@]|(?<![^\W_])_|_(?![^\W_])|^[#+=-]")


def render_postmortem(run: Run, diagnosis: Diagnosis, manifest: dict[str, Any] | None = None) -> str:
    verdict = f"**{diagnosis.verdict}** ({_text(diagnosis.framework)}, {summary.state(run, diagnosis)})."
    told = interventions.accounts(run, diagnosis)
    rollbacks = [account for account in told if account.changed]
    # The postmortem of a rescued run is about the trouble that it was rescued from.
    ill = diagnosis
    if diagnosis.verdict != "broken":
        ill = next((account.diagnosis for account in told if account.diagnosis), diagnosis)
    sections = {
        "Found before step 1": "\n\n".join(map(_startup_finding, diagnosis.preflight)),
        "What the guard did": "\n\n".join(_account(number, each) for number, each in enumerate(told, start=1)),
        "What changed": BLANK.format("the one thing that differs from the last run that worked."),
        "Symptom": _symptoms(ill),
        "First signal to move": _first_to_move(ill),
        "Hypotheses, ranked": _hypotheses(ill),
        "Root cause": BLANK.format("the hypothesis that its check confirmed."),
        "Fix applied": _fixes(rollbacks) or BLANK.format("what you changed."),
        "Outcome": _text(rollbacks[-1].outcome) if rollbacks else BLANK.format("how the next run went."),
        "Guard added": BLANK.format("the check that will catch this next time."),
        "Status": interventions.status(run, diagnosis),
        "Not checked": "\n".join(f"- `{each.id}` needs {_text(each.needs)}" for each in diagnosis.unchecked),
        "Manifest": _manifest(run, manifest),
    }
    advice = summary.advice(diagnosis) if ill is diagnosis else "What follows is the trouble that came before."
    blocks = [
        f"# Postmortem: {_text(diagnosis.name)}",
        f"{verdict} {_text(summary.summary(diagnosis, diagnosis.story))} {_text(advice)}".strip(),
        *filter(None, [_text(summary.exported(diagnosis))]),
        *(f"## {heading}\n\n{body}" for heading, body in sections.items() if body),
    ]
    return "\n\n".join(blocks) + "\n"


def closed(postmortem: str, run: Run, diagnosis: Diagnosis) -> str:
    """An earlier postmortem, brought up to date now that the run has got past its trouble."""
    status = f"Closed. Training has since reached step {summary.last_step(run)}, and the run is {diagnosis.verdict}."
    title, _, body = postmortem.partition("\n\n")
    body = re.sub(r"\A> Closed\..*\n\n", "", body)
    body = re.sub(r"(?<=\n## Status\n\n).*", status, body)
    return f"{title}\n\n> {status} What follows was written when it broke.\n\n{body}"


def _account(number: int, account: InterventionSummary) -> str:
    is_rollback = bool(account.changed)
    story = account.diagnosis.story if account.diagnosis and is_rollback else []
    rows = {
        "What happened": "".join(f"\n    - {_text(sentence)}" for sentence in story) or f" {_text(account.happened)}",
        "Changed": f" {_text(account.changed)}",
        "Suspected cause": f" {_text(account.why)}",
        "Outcome" if is_rollback else "Why it stopped": f" {_text(account.outcome)}",
        "Its log and samples": f" `whyrl doctor abandoned/{number}`" if is_rollback and account.diagnosis else "",
    }
    items = "\n".join(f"- **{label}:**{text}" for label, text in rows.items() if text.strip())
    return f"### {number}. {account.heading} ({_text(account.intervention.symptom)})\n\n{items}"


def _fixes(rollbacks: list[InterventionSummary]) -> str:
    changes = "\n".join(f"- {_text(account.changed)}" for account in rollbacks)
    return changes and f"By the guard. `recipe.toml` is as you wrote it, so carry these over yourself:\n\n{changes}"


def _symptoms(diagnosis: Diagnosis) -> str:
    findings = summary.sort_by_severity(summary.serious(summary.from_the_log(diagnosis.findings)))
    return "\n\n".join(map(_symptom, findings)) or "The doctor found none."


def _symptom(finding: Finding) -> str:
    about = ", ".join(filter(None, [f"`{finding.id}`", finding.severity, summary.when(finding)]))
    quotes = [_fenced(summary.abridge(example, 1200), "text") for example in finding.examples]
    return "\n\n".join([f"**{summary.title(finding.id)}** ({about}). {_text(finding.evidence)}", *quotes])


def _startup_finding(finding: PreflightFinding) -> str:
    about = f"**{_text(summary.title(finding.id))}** ({_text(finding.id)}, {finding.severity})."
    quotes = [_fenced(summary.abridge(example, 1200), "text") for example in finding.examples]
    fix = [f"Fix: {_text(finding.fix)}"] if finding.fix else []
    return "\n\n".join([f"{about} {_text(run_records.evidence(finding))}", *quotes, *fix])


def _first_to_move(diagnosis: Diagnosis) -> str:
    first = summary.first_onset(diagnosis)
    if first is None:
        return "The log shows no onset."
    signal = first.signals[0] if first.signals else first.id
    others = [each for each in summary.serious(diagnosis.findings) if each is not first and each.onset_step is not None]
    followers = ", ".join(f"`{each.id}` at {summary.when(each)}" for each in others)
    return f"{_text(signal)}, at {summary.when(first)}." + (f" Then {followers}." if followers else "")


def _hypotheses(diagnosis: Diagnosis) -> str:
    items = [
        f"{rank}. **{summary.title(each.cause.id)}** (`{each.cause.id}`; suspected of {', '.join(each.explains)}). "
        f"{_text(each.cause.why)}\n    - Check: {_text(each.cause.check)}\n    - Fix: {_text(each.cause.fix)}"
        for rank, each in enumerate(summary.suspects(diagnosis.findings), start=1)
    ]
    return "\n".join(items) or "The log suggests none."


def _manifest(run: Run, manifest: dict[str, Any] | None) -> str:
    if manifest:
        return _as_json(manifest)
    blank = BLANK.format("model revision, library versions, seeds, and hashes of the tokenizer, template and data.")
    return f"{blank}\n\nThe settings that the log holds:\n\n{_as_json(run.settings)}" if run.settings else blank


def _as_json(document: dict[str, Any]) -> str:
    return _fenced(json.dumps(document, indent=2, ensure_ascii=False, default=str), "json")


def _fenced(text: str, language: str) -> str:
    """The fence is longer than any run of backticks inside it, so the text cannot close it."""
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}{language}\n{printable(text)}\n{fence}"


def _text(text: str) -> str:
    """One line that renders as it reads."""
    return MARKDOWN.sub(lambda match: match["code"] or f"\\{match[0]}", printable(" ".join(text.split())))
