"""`whyrl compare`: is B better than A, beyond the noise of items and seeds?"""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

from whyrl.cli.output import JsonFlag, console, plain, print_json
from whyrl.files.text import printable

if TYPE_CHECKING:
    from whyrl.stats.paired import Comparison

STYLES = {"better": "bold green", "worse": "bold red", "unresolved": "bold yellow"}


def compare(
    a: Annotated[str, typer.Argument(metavar="A", help="The baseline; alone, a run folder.")],
    b: Annotated[str | None, typer.Argument(metavar="B", help="The candidate.")] = None,
    comparisons: Annotated[
        int | None, typer.Option(min=1, max=10**6, metavar="N", help="How many checkpoints or ideas B was picked from.")
    ] = None,
    id_column: Annotated[str, typer.Option("--id", metavar="COLUMN", help="The column that names an item.")] = "",
    score_column: Annotated[str, typer.Option("--score", metavar="COLUMN", help="The column to compare.")] = "",
    lm_filter: Annotated[str, typer.Option("--filter", metavar="NAME", help="lm-evaluation-harness's filter.")] = "",
    files: Annotated[Literal["auto", "seeds", "sets"], typer.Option(help="What an arm's several files are.")] = "auto",
    intersect: Annotated[bool, typer.Option("--intersect", help="Compare only the items that both arms have.")] = False,
    allow: Annotated[
        list[str] | None, typer.Option(metavar="SETTING", help="Let the arms differ in this. May be repeated.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Say whether B beats A on the same items, or what it would take to know.

    An arm is a file of ids and scores, a run folder, or several of them: a folder, a quoted pattern or a comma list.

    \b
    Examples:
      whyrl compare runs/first
      whyrl compare base.jsonl tuned.jsonl
      whyrl compare 'runs/grpo-*' 'runs/dapo-*'
    """
    from whyrl.evaluation.compare import pair
    from whyrl.runs.find_scores import checkpoints_beside, find_files, read_arms
    from whyrl.runs.gains import compare_arms
    from whyrl.runs.scores import ScoreSelection

    files_a, files_b = (find_files(a, "before"), find_files(a)) if b is None else (find_files(a), find_files(b))
    notes: list[str] = []
    arms = read_arms(files_a, files_b, ScoreSelection(id_column, score_column, lm_filter), files, notes)
    paired = pair(*arms, notes, intersect=intersect, allow=allow or [])
    checkpoints = checkpoints_beside(files_b)
    if comparisons is None and checkpoints > 1:
        notes.append(f"Corrected for picking B from {checkpoints} checkpoints; --comparisons changes that.")
    overall, sets = compare_arms(*paired, comparisons or checkpoints)
    if fixed := [label for label, seeds in zip("AB", overall.seeds, strict=True) if seeds == 1]:
        notes.append(f"One seed in {' and '.join(fixed)}: another training run may well score otherwise.")
    notes = list(dict.fromkeys(notes))
    if as_json:
        print_json({**plain(overall), "sets": sets, "notes": notes})
    else:
        _show(overall, sets, notes)


def _show(overall: "Comparison", sets: dict[str, "Comparison"], notes: list[str]) -> None:
    from rich.table import Table
    from rich.text import Text

    rows = [*sets.items(), ("all items", overall)] if len(sets) > 1 else list(sets.items())
    table = Table(box=None, pad_edge=False)
    table.add_column("set", overflow="fold")
    for heading in ("items", "A", "B", "B - A", f"{100 * overall.confidence:.4g}% interval", "verdict"):
        table.add_column(heading, justify="left" if heading == "verdict" else "right", no_wrap=True)
    for name, result in rows:
        means = (f"{mean:.3f}" for mean in result.means)
        interval = f"{result.ci[0]:+.3f} to {result.ci[1]:+.3f}"
        verdict = Text(result.verdict, STYLES[result.verdict])
        table.add_row(printable(name), str(result.n), *means, f"{result.delta:+.3f}", interval, verdict)
    out = console()
    out.print(table, "")
    if overall.seeds != (1, 1):
        out.print(f"Seeds: {overall.seeds[0]} in A, {overall.seeds[1]} in B.")
    for name, result in rows:
        if result.verdict == "unresolved" and not (len(rows) > 1 and result is overall and result.confounds):
            out.print(printable((f"{name}: " if len(rows) > 1 else "") + _advice(result)))
    for note in notes:
        out.print(printable(note), style="dim")


def _advice(result: "Comparison") -> str:
    if result.confounds:
        return "No verdict can be given. " + " ".join(result.confounds)
    if (plan := result.to_settle) is None and any(result.unscored):
        return "The scored samples show no gap. Make the grader score the others."
    if plan is None:
        return "Any gap is under 1% of the scale: more items or seeds would find nothing worth having."
    seeds = f" and {plan.seeds} seeds per arm" if plan.seeds > 1 else ""
    return f"If the true gap is {plan.delta:.3f}, about {plan.items:,} items{seeds} would settle it."
