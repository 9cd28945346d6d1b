"""`whyrl promote`: did the run pass the gates that were set before it?"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from whyrl.cli.output import JsonFlag, console, print_json

if TYPE_CHECKING:
    from whyrl.evaluation.promote import Decision

GOOD, BAD = ("promote", "adopt", "passed"), ("reject", "failed", "unmeasured")


def promote(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")], as_json: JsonFlag = False
) -> None:
    """Apply the gates that the recipe's [promote] table held when the run began. Exits 1 unless all pass.

    \b
    Examples:
      whyrl promote runs/first
      whyrl promote runs/first && cp -r runs/first/model release
    """
    from whyrl.evaluation.promote import decide

    decision = decide(run)
    if as_json:
        print_json(decision)
    else:
        _show(decision, run)
    if decision.verdict != "promote":
        raise typer.Exit(1)


def _show(decision: "Decision", run: Path) -> None:
    subject = f"{run}: {', '.join(decision.failed)}" if decision.failed else str(run / "model")
    show_gates(decision.verdict, subject, {name: (gate.status, gate.evidence) for name, gate in decision.gates.items()})


def show_gates(verdict: str, subject: str, gates: dict[str, tuple[str, str]]) -> None:
    """A headline, then each gate's status and evidence."""
    from rich.text import Text

    from whyrl.doctor.report.rich_text import Trimmed, hanging, line

    headline = Text.assemble((f"{verdict.upper()} ", _style(verdict)), line(subject))
    rows = [
        (Text.assemble((f"{status:<11}", _style(status)), (name, "bold")), line(evidence))
        for name, (status, evidence) in gates.items()
    ]
    console().print(headline, Text(), Trimmed(hanging(rows)), sep="\n")


def _style(word: str) -> str:
    return "bold green" if word in GOOD else "bold red" if word in BAD else "bold yellow"
