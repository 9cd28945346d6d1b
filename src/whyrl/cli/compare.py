"""`whyrl compare` tests whether B is better than A, beyond the noise of items and seeds."""

from typing import Annotated, Literal

from typer import Argument, Option

from whyrl.cli.options import JsonFlag
from whyrl.cli.output import plain, print_json


def compare(
    a: Annotated[str, Argument(metavar="A", help="The baseline. A run alone is compared before and after training.")],
    others: Annotated[list[str] | None, Argument(metavar="B...", help="The candidate, or several to rank.")] = None,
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
      whyrl compare runs/grpo runs/dapo runs/gspo
    """
    from whyrl.cli.terminal import show_comparison, show_ranking
    from whyrl.evaluation.compare import compare_files
    from whyrl.runs.find_scores import find_files
    from whyrl.runs.scores import ScoreSelection

    baseline, candidates = find_files(a) if others else find_files(a, "before"), others or [a]
    selection, notes = ScoreSelection(id_column, score_column, lm_filter), list[str]()
    results = [
        compare_files(
            baseline, find_files(b), selection, files, notes, intersect, allow or [], comparisons, len(candidates)
        )
        for b in candidates
    ]
    notes = list(dict.fromkeys(notes))
    ranked = sorted(zip(candidates, results, strict=True), key=lambda each: -each[1][0].delta)
    if as_json and len(ranked) == 1:
        print_json({**plain(results[0][0]), "sets": results[0][1], "notes": notes})
    elif as_json:
        arms = [{"name": name, **plain(overall), "sets": sets} for name, (overall, sets) in ranked]
        print_json({"baseline": a, "arms": arms, "notes": notes})
    elif len(ranked) == 1:
        show_comparison(*results[0], notes)
    else:
        show_ranking(a, [(name, overall) for name, (overall, _) in ranked], notes)
