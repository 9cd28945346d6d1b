"""`whyrl compare` tests whether B is better than A, beyond the noise of items and seeds."""

from typing import Annotated, Literal

from typer import Argument, Option

from whyrl.cli.options import JsonFlag
from whyrl.cli.output import plain, print_json


def compare(
    a: Annotated[str, Argument(metavar="A", help="The baseline. A run alone is compared before and after training.")],
    b: Annotated[str | None, Argument(metavar="B", help="The candidate.")] = None,
    comparisons: Annotated[
        int | None, Option(min=1, max=10**6, metavar="N", help="How many checkpoints or ideas B was picked from.")
    ] = None,
    id_column: Annotated[str, Option("--id", metavar="COLUMN", help="The column that identifies an item.")] = "",
    score_column: Annotated[str, Option("--score", metavar="COLUMN", help="The column that holds the scores.")] = "",
    lm_filter: Annotated[str, Option("--filter", metavar="NAME", help="The lm-evaluation-harness filter to use.")] = "",
    files: Annotated[Literal["auto", "seeds", "sets"], Option(help="Read an arm's files as seeds or sets.")] = "auto",
    intersect: Annotated[bool, Option("--intersect", help="Compare only the items that both arms have.")] = False,
    allow: Annotated[
        list[str] | None, Option(metavar="SETTING", help="Let the arms differ in this setting. May be repeated.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Test whether B beats A on the same items, or estimate what it would take to know.

    An arm is a file of ids and scores, a run folder, or several of them: a folder, a quoted pattern or a comma list.

    \b
    Examples:
      whyrl compare runs/first
      whyrl compare base.jsonl tuned.jsonl
      whyrl compare 'runs/grpo-*' 'runs/dapo-*'
    """
    from whyrl.cli.views import show_comparison
    from whyrl.evaluation.compare import pair_arms
    from whyrl.runs.find_scores import checkpoints_beside, find_files, read_arms
    from whyrl.runs.gains import compare_arms
    from whyrl.runs.scores import ScoreSelection

    files_a, files_b = (find_files(a, "before"), find_files(a)) if b is None else (find_files(a), find_files(b))
    notes: list[str] = []
    arms = read_arms(files_a, files_b, ScoreSelection(id_column, score_column, lm_filter), files, notes)
    paired = pair_arms(*arms, notes, intersect=intersect, allow=allow or [])
    checkpoints = checkpoints_beside(files_b)
    if comparisons is None and checkpoints > 1:
        notes.append(f"Corrected for picking B from {checkpoints} checkpoints; --comparisons changes that.")
    overall, sets = compare_arms(*paired, comparisons or checkpoints)
    if single_seed := [label for label, seeds in zip("AB", overall.seeds, strict=True) if seeds == 1]:
        notes.append(f"One seed in {' and '.join(single_seed)}: another training run may score differently.")
    notes = list(dict.fromkeys(notes))
    if as_json:
        print_json({**plain(overall), "sets": sets, "notes": notes})
    else:
        show_comparison(overall, sets, notes)
