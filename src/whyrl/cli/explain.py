"""`whyrl explain` looks up a symptom or an error in the failure catalogue."""

import sys
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from whyrl.cli.options import JsonFlag
from whyrl.cli.output import console, print_json
from whyrl.errors import InputError, did_you_mean

if TYPE_CHECKING:
    from whyrl.doctor.catalogue import Entry


def explain(
    words: Annotated[
        list[str], Argument(metavar="TEXT", help="A symptom, an error or an id. Use - for standard input.")
    ],
    framework: Annotated[
        str | None, Option(metavar="NAME", help="Show the fix for one framework: whyrl, trl, unsloth or verl.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Look up a symptom, an error or an id in the failure catalogue.

    It needs no network and no model. It also tells you when what you see is normal.

    \b
    Examples:
      whyrl explain "reward rose, then fell to zero and the output is gibberish"
      whyrl explain stale-weights --framework trl
      tail -n 50 train.log | whyrl explain -
    """
    from whyrl.doctor.catalogue import search
    from whyrl.doctor.report.findings import show_entries

    framework = _resolve_framework(framework) if framework is not None else ""
    entries = search.explain(_read_stdin(search.MAX_CHARACTERS) if words == ["-"] else " ".join(words))
    if as_json:
        print_json({"matches": [_entry_to_json(entry, framework) for entry in entries]})
    else:
        show_entries(console(), entries, framework)


def _resolve_framework(framework: str) -> str:
    """Return the catalogue's name for the framework whose settings apply."""
    from whyrl.doctor.catalogue import FRAMEWORKS, SAME_SETTINGS

    names = [*FRAMEWORKS, *SAME_SETTINGS]
    if framework.lower() not in names:
        raise InputError(
            f"--framework {framework}: there are settings for {', '.join(names)}.{did_you_mean(framework, names)} "
            "Leave it out to see the general fix with all of them."
        )
    return SAME_SETTINGS.get(framework.lower(), framework.lower())


def _read_stdin(characters: int) -> str:
    from whyrl.files.text import to_text

    if sys.stdin is None:  # closed by the shell
        return ""
    # At four bytes a character, this is enough to find the text too long without reading an endless stream.
    return to_text(sys.stdin.buffer.read(4 * characters + 8))


def _entry_to_json(entry: "Entry", framework: str) -> dict[str, Any]:
    return {
        "id": entry.id,
        "kind": entry.kind,
        "title": entry.title,
        "summary": entry.summary,
        "mechanism": entry.mechanism,
        "check": entry.check,
        "worry_if": entry.abnormal or None,
        "fix": entry.fix_for(framework),
        "settings": entry.settings,
        "causes": entry.causes,
        "basis": entry.evidence,
        "sources": entry.sources,
    }
