"""`whyrl explain`: look up what you see in the failure catalogue."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from whyrl.cli.output import JsonFlag, console, print_json
from whyrl.errors import InputError, did_you_mean

if TYPE_CHECKING:
    from rich.table import Table
    from rich.text import Text

    from whyrl.doctor.catalogue import Entry
    from whyrl.doctor.explain import Match

MAX_WIDTH = 110
COLOURS = {"symptom": "yellow", "cause": "red", "normal": "green"}
NO_MATCH = (
    "Nothing in the catalogue matches. Name a signal and what it does, as in "
    '"entropy rises and reward falls", paste the error line, or give the log to `whyrl doctor`.'
)


def explain(
    words: Annotated[
        list[str], typer.Argument(metavar="TEXT", help="What you see, an error, or an id; - is standard input.")
    ],
    framework: Annotated[
        str | None, typer.Option(metavar="NAME", help="Give the fix for whyrl, trl, unsloth or verl only.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Look up a symptom, an error or an id in the failure catalogue.

    It needs no network and no model, and says so when what you see is normal.

    \b
    Examples:
      whyrl explain "reward rose, then fell to zero and the output is gibberish"
      whyrl explain stale-weights --framework trl
      tail -n 50 train.log | whyrl explain -
    """
    from whyrl.doctor import explain as search

    framework = _known(framework) if framework is not None else ""
    matches = search.explain(_standard_input(search.MAX_CHARACTERS) if words == ["-"] else " ".join(words))
    if as_json:
        print_json({"matches": [_document(match, framework) for match in matches]})
        return
    out = console()
    for block in _view([match.entry for match in matches], framework):
        out.print(block, width=min(out.width, MAX_WIDTH))


def _known(framework: str) -> str:
    from whyrl.doctor.catalogue import FRAMEWORKS, SAME_SETTINGS

    names = [*FRAMEWORKS, *SAME_SETTINGS]
    if framework.lower() not in names:
        raise InputError(
            f"--framework {framework}: there are settings for {', '.join(names)}.{did_you_mean(framework, names)} "
            "Leave it out to see the general fix with all of them."
        )
    return SAME_SETTINGS.get(framework.lower(), framework.lower())


def _standard_input(characters: int) -> str:
    from whyrl.files.text import to_text

    if sys.stdin is None:  # closed by the shell
        return ""
    # At four bytes a character, this is enough to find the text too long without reading an endless stream.
    return to_text(sys.stdin.buffer.read(4 * characters + 8))


def _document(match: "Match", framework: str) -> dict[str, Any]:
    entry = match.entry
    return {
        "id": entry.id,
        "score": round(match.score, 3),
        "kind": entry.kind,
        "title": entry.title,
        "summary": entry.summary,
        "mechanism": entry.mechanism,
        "check": entry.check,
        "abnormal": entry.abnormal or None,
        "fix": entry.fix_for(framework),
        "settings": entry.settings,
        "causes": entry.causes,
        "evidence": entry.evidence,
        "sources": entry.sources,
    }


def _view(entries: list["Entry"], framework: str) -> Iterator["Text | Table | str"]:
    """The best entry in full, and the others in brief."""
    from rich.text import Text

    if not entries:
        yield NO_MATCH
        return
    best, *others = entries
    yield Text.assemble((best.kind.upper(), f"bold {COLOURS[best.kind]}"), "  ", (best.title, "bold"), f"  ({best.id})")
    yield _prose(best.summary + "\n")
    yield _grid([(Text(label, "bold"), _prose(text)) for label, text in _details(best, framework) if text])
    if others:
        yield Text("\nAlso possible", "bold")
        yield _grid([(Text(e.id, "bold"), Text(e.kind, COLOURS[e.kind]), _prose(e.summary)) for e in others])
        yield Text(f"\nFor one of these in full: whyrl explain {others[0].id}", "dim")


def _details(entry: "Entry", framework: str) -> Iterator[tuple[str, str]]:
    from whyrl.doctor.catalogue import BOOK, EVIDENCE, FRAMEWORKS

    yield "Why", entry.mechanism
    yield "Check", entry.check
    yield "Worry if", entry.abnormal
    yield "Causes", ", ".join(entry.causes)
    yield "Fix", entry.fix
    for name, settings in entry.settings.items():
        if framework in ("", name):
            yield f"  in {FRAMEWORKS[name]}", settings
    yield "Try it", entry.lab and f"`whyrl lab {entry.lab} --out DIR`"
    yield "Evidence", EVIDENCE[entry.evidence]
    yield "Sources", "\n".join(filter(None, [entry.chapters and f"{BOOK}, {entry.chapters}", *entry.links]))


def _prose(text: str) -> "Text":
    """`text` with what stands in backticks coloured."""
    from rich.text import Text

    prose = Text(text)
    prose.highlight_regex(r"`[^`]+`", "cyan")
    return prose


def _grid(rows: list[tuple["Text", ...]]) -> "Table":
    from rich.table import Table

    grid = Table.grid(padding=(0, 2))
    for _ in rows[0][:-1]:
        grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")  # a long setting or address must not lose its end
    for row in rows:
        grid.add_row(*row)
    return grid
