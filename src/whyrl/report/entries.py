"""The catalogue's entries on a terminal."""

from collections.abc import Iterator

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from whyrl.doctor.catalogue import BOOK, EVIDENCE, FRAMEWORKS, Entry
from whyrl.report.text import Trimmed, with_code

MAX_WIDTH = 110
COLOURS = {"symptom": "yellow", "cause": "red", "normal": "green"}
NO_MATCH = (
    "Nothing in the catalogue matches. Name a signal and what it does, as in "
    '"entropy rises and reward falls", paste the error line, or give the log to `whyrl doctor`.'
)


def show_entries(console: Console, entries: list[Entry], framework: str) -> None:
    """The first in full, and the others in brief. With a `framework`, only its settings."""
    console.print(Trimmed(Group(*_view(entries, framework))), width=min(console.width, MAX_WIDTH))


def _view(entries: list[Entry], framework: str) -> Iterator[RenderableType]:
    if not entries:
        yield Text(NO_MATCH)
        return
    best, *others = entries
    yield Text.assemble((best.kind.upper(), f"bold {COLOURS[best.kind]}"), "  ", (best.title, "bold"), f"  ({best.id})")
    yield with_code(Text(best.summary + "\n"))
    yield _grid([(Text(label, "bold"), with_code(Text(text))) for label, text in _details(best, framework) if text])
    if others:
        yield Text("\nAlso possible", "bold")
        yield _grid([(Text(e.id, "bold"), Text(e.kind, COLOURS[e.kind]), with_code(Text(e.summary))) for e in others])
        yield Text(f"\nFor one of these in full: whyrl explain {others[0].id}", "dim")


def _details(entry: Entry, framework: str) -> Iterator[tuple[str, str]]:
    yield "Why", entry.mechanism
    yield "Check", entry.check
    yield "Worry if", entry.abnormal
    yield "Causes", ", ".join(entry.causes)
    yield "Fix", entry.fix
    for name, settings in entry.settings.items():
        if framework in ("", name):
            yield f"  in {FRAMEWORKS[name]}", settings
    yield "Try it", entry.lab and f"`whyrl lab {entry.lab} --out runs/{entry.lab}`"
    yield "Evidence", EVIDENCE[entry.evidence]
    yield "Sources", "\n".join(filter(None, [entry.chapters and f"{BOOK}, {entry.chapters}", *entry.links]))


def _grid(rows: list[tuple[Text, ...]]) -> Table:
    grid = Table.grid(padding=(0, 2))
    for _ in rows[0][:-1]:
        grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")  # a long setting or address must not lose its end
    for row in rows:
        grid.add_row(*row)
    return grid
