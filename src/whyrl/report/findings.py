"""Findings and their causes on a terminal. Text from a log enters only through `line`, which disarms it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from whyrl.doctor.diagnosis import Cause, Finding
from whyrl.files.text import printable
from whyrl.report import words

COLOURS = {
    "healthy": "green",
    "at-risk": "yellow",
    "stalled": "magenta",
    "broken": "red",
    "inconclusive": "blue",
    "not-rl": "blue",
    "info": "blue",
    "warning": "yellow",
    "critical": "red",
}
EXAMPLE_CHARACTERS = 300


@dataclass(frozen=True)
class Trimmed:
    """Rich pads tables with spaces, which would litter a saved or pasted report."""

    content: RenderableType

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        for segments in console.render_lines(self.content, options, pad=False):
            row = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
            row.rstrip()
            yield row


def line(text: str, style: str = "") -> Text:
    """`text` as one paragraph, with no markup, escape code or line break of its own."""
    return Text(printable(" ".join(text.split())), style=style, overflow="fold")


def badge(verdict: str) -> Text:
    return Text(verdict.upper(), style=f"bold {COLOURS[verdict]}")


def hanging(rows: Iterable[tuple[Text, RenderableType]]) -> Table:
    """Labels on the left; what they label wraps beside them."""
    table = Table.grid(padding=(0, 1))
    table.add_column(no_wrap=True, overflow="crop")
    table.add_column(overflow="fold")
    for label, content in rows:
        table.add_row(label, content)
    return table


def indented(content: RenderableType) -> Padding:
    return Padding(content, (0, 0, 0, 2), expand=False)


def headline(finding: Finding) -> Text:
    parts = [line(finding.severity, f"bold {COLOURS[finding.severity]}"), line(finding.id, "bold")]
    if finding.onset_step is not None:
        parts.append(line(f"from {words.when(finding)}"))
    return Text(" ").join(parts)


def render_causes(causes: Sequence[Cause]) -> RenderableType:
    """Numbered in the order given, each with its check and its fix."""
    rows: list[tuple[Text, RenderableType]] = []
    for rank, cause in enumerate(causes, start=1):
        advice = [
            (Text(label, "cyan"), line(text)) for label, text in (("check", cause.check), ("fix", cause.fix)) if text
        ]
        why = Text.assemble(line(cause.id, "bold"), ": " if cause.why else "", line(cause.why))
        rows.append((Text(f"{rank}."), Group(why, hanging(advice))))
    return hanging(rows)


def render_findings(findings: Sequence[Finding], *, causes: int | None = None) -> RenderableType:
    """Each finding with its evidence, its examples and its likeliest `causes` (by default, all)."""
    blocks: list[RenderableType] = []
    for finding in findings:
        quotes = [(Text(">", "dim"), line(words.abridge(text, EXAMPLE_CHARACTERS))) for text in finding.examples]
        body = Group(line(finding.evidence), hanging(quotes), render_causes(finding.causes[:causes]))
        blocks += [Text(), headline(finding), indented(body)]
    return Trimmed(Group(*blocks[1:]))
