"""Findings and their causes on a terminal."""

from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from whyrl.doctor.diagnosis import NO_EVIDENCE, Cause, Finding
from whyrl.report import words
from whyrl.report.text import COLOURS, Trimmed, hanging, indented, line


def render_findings(findings: Sequence[Finding], *, causes: int | None = None) -> RenderableType:
    """Each finding with its evidence, its examples and its likeliest `causes` (by default, all)."""
    blocks: list[RenderableType] = []
    for finding in findings:
        body = Group(line(finding.evidence), render_examples(finding.examples), render_causes(finding.causes[:causes]))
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
            advice = line(text)
            advice.highlight_regex("`[^`]+`", "cyan")
            if advice:
                rows.append((Text(label, "dim"), advice))
    return hanging(rows)


def _headline(finding: Finding) -> Text:
    parts = [line(finding.severity, f"bold {COLOURS[finding.severity]}"), line(finding.id, "bold")]
    if finding.onset_step is not None:
        parts.append(line(f"from {words.when(finding)}"))
    return Text(" ").join(parts)
