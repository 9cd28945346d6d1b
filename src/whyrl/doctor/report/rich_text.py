"""Rich's building blocks for the terminal views. Text from a log enters only through `line`, which disarms it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from rich.cells import cell_len, set_cell_size
from rich.console import Console, ConsoleOptions, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from whyrl.files.text import printable

COLOURS = {
    "healthy": "green",
    "at-risk": "yellow",
    "stalled": "magenta",
    "broken": "red",
    "unfinished": "red",
    "inconclusive": "blue",
    "not-rl": "blue",
    "info": "blue",
    "warning": "yellow",
    "critical": "red",
}


@dataclass(frozen=True)
class Trimmed:
    """Rich pads tables with spaces, which would litter a saved or pasted report."""

    content: RenderableType

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        for segments in console.render_lines(self.content, options, pad=False):
            row = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
            row.rstrip()
            yield row


def line(text: str, style: str = "") -> Text:
    """`text` as one paragraph, with no markup, escape code or line break of its own."""
    return Text(printable(" ".join(text.split())), style=style, overflow="fold")


def with_code(text: Text) -> Text:
    """Colours what stands in backticks, which is how advice names a setting."""
    text.highlight_regex("`[^`]+`", "cyan")
    return text


def cut(text: str, width: int) -> Text:
    """Cuts the middle, as names differ at either end."""
    shown = line(text).plain
    if cell_len(shown) > width:
        tail = max(0, width - 2) // 3
        shown = f"{set_cell_size(shown, max(0, width - 2) - tail)}..{set_cell_size(shown[::-1], tail)[::-1]}"
    return Text(shown)


def badge(verdict: str) -> Text:
    return Text(verdict.upper(), style=f"bold {COLOURS[verdict]}")


def hanging(rows: Iterable[tuple[Text, RenderableType]]) -> Table:
    """Labels on the left; what they label wraps beside them."""
    table = Table.grid(padding=(0, 1))
    table.add_column(no_wrap=True, overflow="crop")
    table.add_column(overflow="fold")
    for label, content in rows:
        table.add_row(label, content)
    return table


def indented(content: RenderableType) -> Padding:
    return Padding(content, (0, 0, 0, 2), expand=False)
