"""A postmortem records a broken run in Markdown. What the log cannot show is left blank for its owner to fill in."""

import json
import re
from typing import Any

from whyrl.doctor import run_records
from whyrl.doctor.diagnosis import Diagnosis, Finding
from whyrl.doctor.experiment.result import AblationResult, format_changes
from whyrl.doctor.report import interventions, summary
from whyrl.doctor.report.interventions import InterventionSummary
from whyrl.files.text import printable
from whyrl.formatting import abridge, sort_by_severity
from whyrl.runs import Run
from whyrl.runs.records import PreflightFinding

BLANK = "_To fill in: {}_"
# This matches whatever could open a tag, a link, an image, an emphasis, a table or a mention. `_` inside a word is
# inert, and so is a plain code span, which is how advice names a setting.
MARKDOWN = re.compile(r"(?P<code>`[^`<>\[\]]+`)|[\\`*<>\[\]|~&$@]|(?<![^\W_])_|_(?![^\W_])|^[#+=-]")


def render_postmortem(
    run: Run, diagnosis: Diagnosis, manifest: dict[str, Any] | None = None, ablation: AblationResult | None = None
) -> str:
    verdict = f"**{diagnosis.verdict}** ({_escape(diagnosis.framework)}, {summary.describe_progress(run, diagnosis)})."
    events = interventions.summarize_interventions(run, diagnosis)
    rollbacks = [event for event in events if event.changed]
    # The postmortem of a rescued run is about the failure that it was rescued from.
    failed = diagnosis
    if diagnosis.verdict != "broken":
        failed = next((event.diagnosis for event in events if event.diagnosis), diagnosis)
    sections = {
        "Found before step 1": "\n\n".join(map(_render_startup_finding, diagnosis.preflight)),
        "What the guard did": "\n\n".join(_render_intervention(n, each) for n, each in enumerate(events, start=1)),
        "What changed": "\n".join(f"{n}. {_escape(fork.describe())}" for n, fork in enumerate(run.lineage, start=1))
        or BLANK.format("the one thing that differs from the last run that worked."),
        "Symptom": _render_symptoms(failed),
        "First signal to move": _describe_first_onset(failed),
        "Hypotheses, ranked": _render_hypotheses(failed),
        "Confirmed cause": BLANK.format("the hypothesis that its check, or `whyrl ablate`, confirmed."),
        "Fix applied": _render_fixes(rollbacks) or BLANK.format("what you changed."),
        "Outcome": _escape(rollbacks[-1].outcome) if rollbacks else BLANK.format("how the next run went."),
        "Guard added": BLANK.format("the check that will catch this next time."),
        "Status": interventions.describe_status(run, diagnosis),
        "Not checked": "\n".join(f"- `{each.id}` needs {_escape(each.needs)}" for each in diagnosis.unchecked),
        "Manifest": _render_manifest(run, manifest),
    }
    sections |= _render_ablation(ablation) if ablation else {}
    advice = (
        summary.describe_next_step(diagnosis) if failed is diagnosis else "What follows describes the earlier failure."
    )
    if ablation and ablation.verdict == "proved":
        advice = "An ablation has since proved the cause."
    blocks = [
        f"# Postmortem: {_escape(diagnosis.name)}",
        f"{verdict} {_escape(summary.describe_verdict(diagnosis, diagnosis.story))} {_escape(advice)}".strip(),
        *filter(None, [_escape(summary.describe_export(diagnosis))]),
        *(f"## {heading}\n\n{body}" for heading, body in sections.items() if body),
    ]
    return "\n\n".join(blocks) + "\n"


def mark_closed(postmortem: str, run: Run, diagnosis: Diagnosis) -> str:
    """Return an earlier postmortem marked as closed, now that the run has trained past the failure."""
    status = f"Closed. Training has since reached step {summary.last_step(run)}, and the run is {diagnosis.verdict}."
    title, _, body = postmortem.partition("\n\n")
    body = re.sub(r"\A> Closed\..*\n\n", "", body)
    body = re.sub(r"(?<=\n## Status\n\n).*", status, body)
    return f"{title}\n\n> {status} What follows was written when it broke.\n\n{body}"


def _render_ablation(result: AblationResult) -> dict[str, str]:
    """Return the sections that an experiment fills in."""
    faults = [
        "\n\n".join([_escape(check.evidence), *(_code_block(example, "text") for example in check.examples)])
        for check in result.checks
        if check.cause
    ]
    if result.verdict != "proved":
        return {"Confirmed cause": "\n\n".join([f"None was proved. {_escape(result.summary)}", *faults])}
    name = f"**{summary.find_title(result.cause)}** (`{result.cause}`)" if result.cause else "The change below"
    proof = f"{name}, proved by an ablation of {result.steps_spent} steps from step {result.fork_step}."
    go_on = ["To go on:", _code_block(result.command, "sh")] if result.command else []
    return {
        "Confirmed cause": "\n\n".join([proof, *faults]),
        "Fix applied": "\n\n".join([_code_block(format_changes(result.changes), "text"), *go_on]),
        "Outcome": _escape(result.summary),
        "Status": "Open. The fix is proved, and the run has yet to go on with it.",
    }


def _render_intervention(number: int, event: InterventionSummary) -> str:
    is_rollback = bool(event.changed)
    story = event.diagnosis.story if event.diagnosis and is_rollback else []
    rows = {
        "What happened": "".join(f"\n    - {_escape(sentence)}" for sentence in story) or f" {_escape(event.happened)}",
        "Changed": f" {_escape(event.changed)}",
        "Suspected cause": f" {_escape(event.why)}",
        "Outcome" if is_rollback else "Why it stopped": f" {_escape(event.outcome)}",
        "Its log and samples": f" `whyrl doctor abandoned/{number}`" if is_rollback and event.diagnosis else "",
    }
    items = "\n".join(f"- **{label}:**{text}" for label, text in rows.items() if text.strip())
    return f"### {number}. {event.heading} ({_escape(event.intervention.symptom)})\n\n{items}"


def _render_fixes(rollbacks: list[InterventionSummary]) -> str:
    changes = "\n".join(f"- {_escape(event.changed)}" for event in rollbacks)
    return changes and f"By the guard. `recipe.toml` is as you wrote it, so carry these over yourself:\n\n{changes}"


def _render_symptoms(diagnosis: Diagnosis) -> str:
    findings = sort_by_severity(summary.serious(summary.drop_startup_findings(diagnosis.findings)))
    return "\n\n".join(map(_render_symptom, findings)) or "The doctor found none."


def _render_symptom(finding: Finding) -> str:
    about = ", ".join(filter(None, [f"`{finding.id}`", finding.severity, summary.format_onset(finding)]))
    quotes = [_code_block(abridge(example, 1200), "text") for example in finding.examples]
    return "\n\n".join([f"**{summary.find_title(finding.id)}** ({about}). {_escape(finding.evidence)}", *quotes])


def _render_startup_finding(finding: PreflightFinding) -> str:
    about = f"**{_escape(summary.find_title(finding.id))}** ({_escape(finding.id)}, {finding.severity})."
    quotes = [_code_block(abridge(example, 1200), "text") for example in finding.examples]
    fix = [f"Fix: {_escape(finding.fix)}"] if finding.fix else []
    return "\n\n".join([f"{about} {_escape(run_records.evidence(finding))}", *quotes, *fix])


def _describe_first_onset(diagnosis: Diagnosis) -> str:
    first = summary.find_first_onset(diagnosis)
    if first is None:
        return "The log shows no onset."
    signal = first.signals[0] if first.signals else first.id
    others = [each for each in summary.serious(diagnosis.findings) if each is not first and each.onset_step is not None]
    followers = ", ".join(f"`{each.id}` at {summary.format_onset(each)}" for each in others)
    return f"{_escape(signal)}, at {summary.format_onset(first)}." + (f" Then {followers}." if followers else "")


def _render_hypotheses(diagnosis: Diagnosis) -> str:
    items = [
        f"{rank}. **{summary.find_title(cause.id)}**: {summary.name_cause(cause)}. {_escape(cause.why)}"
        f"\n    - Check: {_escape(cause.check)}\n    - Fix: {_escape(cause.fix)}"
        for rank, cause in enumerate(summary.causes_to_show(diagnosis), start=1)
    ]
    parts = [_escape(summary.describe_doubt(diagnosis)), "\n".join(items)]
    return "\n\n".join(filter(None, parts)) or "The log suggests none."


def _render_manifest(run: Run, manifest: dict[str, Any] | None) -> str:
    if manifest:
        return _json_block(manifest)
    blank = BLANK.format("model revision, library versions, seeds, and hashes of the tokenizer, template and data.")
    return f"{blank}\n\nThe settings that the log holds:\n\n{_json_block(run.settings)}" if run.settings else blank


def _json_block(document: dict[str, Any]) -> str:
    return _code_block(json.dumps(document, indent=2, ensure_ascii=False, default=str), "json")


def _code_block(text: str, language: str) -> str:
    """Return a code block. Its fence is longer than any run of backticks inside it, so the text cannot close it."""
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}{language}\n{printable(text)}\n{fence}"


def _escape(text: str) -> str:
    """Return the text on one line, with its Markdown escaped."""
    return MARKDOWN.sub(lambda match: match["code"] or f"\\{match[0]}", printable(" ".join(text.split())))
