"""`whyrl promote`: did the run pass the gates that were set before it?"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from whyrl.cli.output import JsonFlag, console, print_json

if TYPE_CHECKING:
    from whyrl.promotion import Decision

STYLES = {"passed": "green", "failed": "bold red", "unmeasured": "bold red", "off": "yellow"}


def promote(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")], as_json: JsonFlag = False
) -> None:
    """Apply the gates that the recipe's [promote] table held when the run began. Exits 1 unless all pass.

    \b
    Examples:
      whyrl promote runs/first
      whyrl promote runs/first && cp -r runs/first/model release
    """
    from whyrl.promotion import decide

    decision = decide(run)
    if as_json:
        print_json(decision)
    else:
        _show(decision, run)
    if not decision.promoted:
        raise typer.Exit(1)


def _show(decision: "Decision", run: Path) -> None:
    from rich.text import Text

    from whyrl.report.text import Trimmed, hanging, line

    if decision.promoted:
        headline = Text.assemble(("PROMOTED ", "bold green"), line(str(run / "model")))
    else:
        headline = Text.assemble(("NOT PROMOTED ", "bold red"), line(f"{run}: {', '.join(decision.failed)}"))
    rows = [
        (Text.assemble((f"{ruling.status:<11}", STYLES[ruling.status]), (name, "bold")), line(ruling.evidence))
        for name, ruling in decision.gates.items()
    ]
    console().print(headline, Text(), Trimmed(hanging(rows)), sep="\n")
