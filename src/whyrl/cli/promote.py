"""`whyrl promote` tests whether a run passes the gates that were set before it began."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit

from whyrl.cli.options import JsonFlag
from whyrl.cli.output import print_json


def promote(run: Annotated[Path, Argument(metavar="RUN", help="A run folder.")], as_json: JsonFlag = False) -> None:
    """Apply the gates that the recipe's [promote] table held when the run began. Exits 1 unless all pass.

    \b
    Examples:
      whyrl promote runs/first
      whyrl promote runs/first && cp -r runs/first/model release
    """
    from whyrl.cli.terminal import show_gates
    from whyrl.evaluation.promote import decide_promotion

    decision = decide_promotion(run)
    if as_json:
        print_json(decision)
    else:
        subject = f"{run}: {', '.join(decision.failed)}" if decision.failed else str(run / "model")
        show_gates(decision.verdict, subject, decision.gates)
    if decision.verdict != "promote":
        raise Exit(1)
