"""The result for a terminal."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from whyrl.probes import summary
from whyrl.probes.summary import figure, interval, share
from whyrl.report.text import Trimmed, hanging, indented, line

if TYPE_CHECKING:
    from whyrl.probes.probe import Result


def render(result: "Result") -> RenderableType:
    return Trimmed(Group(*blocks(result)))


def blocks(result: "Result") -> Iterator[RenderableType]:
    yield hanging([(Text("base", "dim"), line(result.base)), (Text("trained", "dim"), line(result.trained))])
    if reach := result.pass_at_k:
        yield from section(f"pass@k: {reach.verdict}", summary.of_reach(reach))
        yield table(
            ["k", "base", "trained", "difference"],
            (
                [str(at.k), interval(at.base, ".2f"), interval(at.trained, ".2f"), interval(at.change, "+.2f")]
                for at in reach.curve
            ),
        )
    if result.forks:
        yield from section("Fork tokens", summary.of_forks(result.forks))
    if result.weights:
        yield from section("Weights", summary.of_weights(result.weights))
        yield table(
            ["group", "weights", "relative L2", "moved", "differ"],
            (
                [name, f"{of.parameters:,}", figure(of.relative_l2, ".2e"), share(of.moved), share(of.changed)]
                for name, of in result.weights.groups.items()
            ),
        )
    if result.drift:
        yield from section("Drift", summary.of_drift(result.drift))
    yield Text()
    yield from (line(f"Note: {note}", "yellow") for note in summary.caveats(result))
    if result.pass_at_k or result.forks or result.drift:
        yield Text("Ranges are 95% intervals, over problems or texts.", "dim")


def section(title: str, sentences: list[str]) -> Iterator[RenderableType]:
    yield Text(f"\n{title}", "bold")
    yield from (indented(line(sentence)) for sentence in sentences)


def table(headings: list[str], rows: Iterable[list[str]]) -> RenderableType:
    grid = Table(box=None, header_style="dim", pad_edge=False)
    for index, heading in enumerate(headings):
        grid.add_column(heading, justify="right" if index else "left", overflow="fold")
    for row in rows:
        grid.add_row(*row)
    return indented(grid)
