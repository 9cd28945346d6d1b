"""Findings and their causes on a terminal."""

from collections.abc import Sequence
from dataclasses import replace

from rich.console import Group, RenderableType
from rich.text import Text

from whyrl.doctor.diagnosis import NO_EVIDENCE, Cause, Finding
from whyrl.report import words
from whyrl.report.text import COLOURS, Trimmed, hanging, indented, line, with_code


def render_findings(findings: Sequence[Finding], *, causes: int | None = None) -> RenderableType:
    """Each finding with its evidence, its examples and its likeliest `causes` (by default, all).

    One fault makes many findings, so a cause's check and fix are given only where it first comes up.
    """
    blocks: list[RenderableType] = []
    advised: set[tuple[str, str]] = set()
    for finding in findings:
        likeliest = finding.causes[:causes]
        shown = [replace(each, check="", fix="") if (each.id, each.fix) in advised else each for each in likeliest]
        advised.update((each.id, each.fix) for each in likeliest)
        body = Group(line(finding.evidence), render_examples(finding.examples), render_causes(shown))
        blocks += [Text(), _headline(finding), indented(body)]
    return Trimmed(Group(*blocks[1:]))


def render_examples(examples: Sequence[str], limit: int = 300) -> RenderableType:
    return hanging((Text(">", "dim"), line(words.abridge(text, limit), "italic")) for text in examples)


def render_causes(causes: Sequence[Cause]) -> RenderableType:
    """In the order given, each with its check and its fix."""
    rows = []
    for rank, cause in enumerate(causes, start=1):
        why = Text.assemble(line(cause.id, "bold"), ": " if cause.why else "", line(cause.why))
        kind = "Guess" if cause.why == NO_EVIDENCE else "Cause"
        rows.append((Text(f"{kind} {rank}" if len(causes) > 1 else kind, "bold"), why))
        for label, text in (("check", cause.check), ("fix", cause.fix)):
            if text:
                rows.append((Text(label, "dim"), with_code(line(text))))
    return hanging(rows)


def _headline(finding: Finding) -> Text:
    parts = [line(finding.severity, f"bold {COLOURS[finding.severity]}"), line(finding.id, "bold")]
    if finding.onset_step is not None:
        parts.append(line(f"from {words.when(finding)}"))
    return Text(" ").join(parts)
