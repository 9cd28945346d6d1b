"""An imported recipe is written as TOML, with its notes as comments. No text from the file can leave its comment."""

import json
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import tomli_w

from whyrl.errors import InputError
from whyrl.files.text import CONTROL, printable
from whyrl.recipe.importer import translation
from whyrl.recipe.importer.convert import Imported, Unmatched
from whyrl.recipe.load import MAX_BYTES, flatten

WIDTH = 120
MAX_SHOWN = 80  # characters of a value in a comment
FIRST_REASONS = (translation.NO_COUNTERPART, translation.NOT_KNOWN, translation.UNRESOLVED)
LAST_REASONS = (translation.HARDWARE, translation.RECORDS, translation.NOT_SET)
LINE_BREAKS = re.compile("[\n\u2028\u2029]")


def render(imported: Imported) -> str:
    """Return the recipe's text. If the values in its comments would make it too large to load, they are left out."""
    texts = ("\n".join([*_header(imported), *_keys(imported), *_footer(imported, each), ""]) for each in (True, False))
    if text := next((text for text in texts if len(text.encode()) <= MAX_BYTES), None):
        return text
    raise InputError(
        f"{imported.file}: with its notes, the recipe would pass its limit of {MAX_BYTES:,} bytes. Use --json."
    )


def _header(imported: Imported) -> Iterator[str]:
    trainer = imported.trainer
    yield from _comment(
        f"This recipe is translated from {imported.file}. What that leaves out has the default of {trainer} "
        f"{imported.version}. The settings that it has and the recipe lacks are listed at the end."
    )
    sections = {
        "Before you train": imported.to_do,
        f"Where the objective differs from {trainer}'s": imported.differences,
        "Assumptions": imported.assumptions,
    }
    for title, notes in sections.items():
        yield from ["#", f"# {title}:"] if notes else []
        for note in notes:
            yield from _comment(note[:2000], "# - ", "#   ")


def _keys(imported: Imported) -> Iterator[str]:
    section = None
    for key, value in flatten(imported.recipe).items():
        table, _, name = key.rpartition(".")
        yield from ["", *[f"[{table}]"] * bool(table)] if table != section else []
        section, names = table, [each.removeprefix("actor_rollout_ref.") for each in imported.origins[key]]
        yield f"{name} = {_toml(value)}  # {_one_line(', '.join(names)) or 'not in the file'}"


def _footer(imported: Imported, has_values: bool) -> Iterator[str]:
    by_reason: dict[str, list[Unmatched]] = {}
    for each in imported.unmatched:
        by_reason.setdefault(each.reason, []).append(each)
    yield from ["", "# These settings of the file are not in the recipe."] if by_reason else []
    for reason in sorted(by_reason, key=lambda reason: (reason in LAST_REASONS) - (reason in FIRST_REASONS)):
        yield "#"
        yield from _comment(f"{reason}:")
        for each in by_reason[reason]:
            value = json.dumps(each.value, ensure_ascii=False)
            shown = f" = {value[:MAX_SHOWN]}{'...' * (len(value) > MAX_SHOWN)}" * has_values
            yield f"#   {_one_line(each.setting + shown)}"


def _toml(value: Any) -> str:
    """Write a value on one line, with every control character as an escape."""
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, dict):
        keys = (key if re.fullmatch(r"[\w-]+", key, re.ASCII) else _toml(key) for key in value)
        return "{ " + ", ".join(f"{key} = {_toml(item)}" for key, item in zip(keys, value.values(), strict=True)) + " }"
    text = tomli_w.dumps({"v": value}).removeprefix("v = ").rstrip("\n")
    return re.sub(f"{CONTROL.pattern}|{LINE_BREAKS.pattern}", lambda found: f"\\u{ord(found[0]):04x}", text)


def _one_line(text: str) -> str:
    return LINE_BREAKS.sub(lambda found: found[0].encode("unicode_escape").decode(), printable(text))


def _comment(text: str, first: str = "# ", later: str = "# ") -> list[str]:
    options: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.wrap(_one_line(text), WIDTH, initial_indent=first, subsequent_indent=later, **options)
