"""`whyrl budget`: what a claim costs in seeds and items, before any is spent."""

from typing import Annotated, Any

import typer

from whyrl.cli.output import JsonFlag, print_json
from whyrl.errors import InputError

USUAL_SIGMA = 0.05
DELTAS = (0.05, 0.04, 0.03, 0.02)
SIZES = {
    36: "a sanity check; never pick a checkpoint by it",
    100: "a rough comparison",
    500: "picking a checkpoint",
    1000: "small gains",
}


def budget(
    delta: Annotated[float | None, typer.Option(metavar="D", help="The gain to detect: 0.02 is two points.")] = None,
    sigma: Annotated[
        float | None, typer.Option(metavar="S", help="The score's standard deviation across seeds. Default: 0.05.")
    ] = None,
    items: Annotated[int | None, typer.Option(min=1, max=10**12, metavar="N", help="The size of an eval set.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Say how many seeds a gain needs, and how precise an eval set can be. With no flags, print both tables.

    \b
    Examples:
      whyrl budget --delta 0.03 --sigma 0.05
      whyrl budget --items 500
    """
    for flag, value in (("--delta", delta), ("--sigma", sigma)):
        if value is not None and not 1e-9 <= value < 1:
            raise InputError(f"{flag} is {value:g}. Give a fraction above 0 and under 1: two points is 0.02.")
    deltas = [delta] if delta else DELTAS if sigma or not items else []
    sizes = [items] if items else [] if delta or sigma else list(SIZES)

    from whyrl.stats.paired import half_width, seeds_needed

    sigma = sigma or USUAL_SIGMA
    seed_rows = [{"delta": gain, "sigma": sigma, "seeds": seeds_needed(gain, sigma)} for gain in deltas]
    item_rows = [{"items": size, "half_width": half_width(size)} for size in sizes]
    if as_json:
        print_json(_entry("seed_table", seed_rows) | _entry("item_table", item_rows))
    else:
        print("\n\n".join(text for text in (_seed_table(seed_rows), _item_table(item_rows)) if text))


def _entry(name: str, rows: list[dict[str, Any]]) -> dict[str, Any]:
    """A lone row stands at the top level."""
    return {name: rows} if len(rows) > 1 else rows[0] if rows else {}


def _seed_table(rows: list[dict[str, Any]]) -> str:
    if not rows:
        return ""
    title = f"Seeds per arm to detect a gain, at 80% power, if seeds vary by {100 * rows[0]['sigma']:g} points"
    return "\n".join([title, *(f"{100 * row['delta']:>8g} points  {row['seeds']:>5} seeds" for row in rows)])


def _item_table(rows: list[dict[str, Any]]) -> str:
    if not rows:
        return ""
    lines = (
        f"{row['items']:>8} items  ±{100 * row['half_width']:4.1f} points  {SIZES.get(row['items'], '')}".rstrip()
        for row in rows
    )
    return "\n".join(["Half the width of the 95% interval around an accuracy of 50%", *lines])
