"""`whyrl budget` estimates how many seeds and items a claim needs, before any compute is spent."""

from typing import Annotated, Any

from typer import Option

from whyrl.cli.options import JsonFlag
from whyrl.cli.output import print_json
from whyrl.errors import InputError

DEFAULT_SIGMA = 0.05
DELTAS = (0.05, 0.04, 0.03, 0.02)
SET_USES = {
    36: "a sanity check; never pick a checkpoint by it",
    100: "a rough comparison",
    500: "picking a checkpoint",
    1000: "small gains",
}


def budget(
    delta: Annotated[float | None, Option(metavar="D", help="The gain to detect. Two points is 0.02.")] = None,
    sigma: Annotated[
        float | None, Option(metavar="S", help="The score's standard deviation across seeds. Default: 0.05.")
    ] = None,
    items: Annotated[int | None, Option(min=1, max=10**12, metavar="N", help="The size of an eval set.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Estimate how many seeds a gain needs, and how precise an eval set is. With no flags, print both tables.

    \b
    Examples:
      whyrl budget --delta 0.03 --sigma 0.05
      whyrl budget --items 500
    """
    for flag, value in (("--delta", delta), ("--sigma", sigma)):
        if value is not None and not 1e-9 <= value < 1:
            raise InputError(f"{flag} is {value:g}. Give a fraction above 0 and under 1: two points is 0.02.")
    deltas = [delta] if delta else DELTAS if sigma or not items else []
    sizes = [items] if items else [] if delta or sigma else list(SET_USES)

    from whyrl.stats.paired import half_width, seeds_needed

    sigma = sigma or DEFAULT_SIGMA
    seed_rows = [{"delta": gain, "sigma": sigma, "seeds": seeds_needed(gain, sigma)} for gain in deltas]
    item_rows = [{"items": size, "half_width": half_width(size)} for size in sizes]
    if as_json:
        print_json(_table_to_json("seed_table", seed_rows) | _table_to_json("item_table", item_rows))
    else:
        tables = ((_format_seed_table, seed_rows), (_format_item_table, item_rows))
        print("\n\n".join(format_table(rows) for format_table, rows in tables if rows))


def _table_to_json(name: str, rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the JSON of a table. The keys of a single row go at the top level."""
    return {name: rows} if len(rows) > 1 else rows[0] if rows else {}


def _format_seed_table(rows: list[dict[str, Any]]) -> str:
    title = f"Seeds per arm to detect a gain, at 80% power, if seeds vary by {100 * rows[0]['sigma']:g} points"
    return "\n".join([title, *(f"{100 * row['delta']:>8g} points  {row['seeds']:>5} seeds" for row in rows)])


def _format_item_table(rows: list[dict[str, Any]]) -> str:
    lines = (
        f"{row['items']:>8} items  ±{100 * row['half_width']:4.1f} points  {SET_USES.get(row['items'], '')}".rstrip()
        for row in rows
    )
    return "\n".join(["Half the width of the 95% interval around an accuracy of 50%", *lines])
