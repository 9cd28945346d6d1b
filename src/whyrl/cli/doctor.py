"""`whyrl doctor`: say what broke in a run, when and why."""

from pathlib import Path
from typing import Annotated

import typer

from whyrl.cli.output import JsonFlag, print_json

EXIT_STATUS = {"healthy": 0, "at-risk": 0, "stalled": 1, "broken": 1, "inconclusive": 3, "not-rl": 3}


def doctor(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...")],
    as_json: JsonFlag = False,
    until: Annotated[int | None, typer.Option(metavar="STEP")] = None,
    maps: Annotated[list[str] | None, typer.Option("--map", metavar="KEY=SIGNAL")] = None,
) -> None:
    """Say what broke in a run, when and why."""
    from whyrl.doctor import examine
    from whyrl.readers import read

    mapping = dict(pair.rsplit("=", 1) for pair in maps or [])
    runs = [run for path in paths for run in read(path, mapping)]
    diagnoses = [examine(run if until is None else run.until(until)) for run in runs]
    print_json({"format_version": 1, "runs": diagnoses})
    raise typer.Exit(min((EXIT_STATUS[d.verdict] for d in diagnoses), key=[1, 3, 0].index))
