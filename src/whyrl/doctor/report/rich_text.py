"""Every terminal view is built from these blocks. Text from a log enters only through `line`, which escapes it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from rich.cells import cell_len, set_cell_size
from rich.console import Console, ConsoleOptions, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from whyrl.files.text import printable

MAX_WIDTH = 132  # longer lines are hard to read
MIN_HEIGHT = 24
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
    """Renders its content without the trailing spaces that Rich pads tables with, which would litter a saved report."""

    content: RenderableType

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        for segments in console.render_lines(self.content, options, pad=False):
            row = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
            row.rstrip()
            yield row


def print_view(console: Console, *parts: RenderableType, max_width: int = MAX_WIDTH) -> None:
    console.print(Trimmed(Group(*parts)), width=min(console.width, max_width))


def fits_on_screen(console: Console, view: RenderableType, options: ConsoleOptions) -> bool:
    return len(console.render_lines(view, options)) < max(console.height, MIN_HEIGHT)  # leaves a line for the prompt


def line(text: str, style: str = "", *, is_content: bool = False) -> Text:
    """Return `text` as one paragraph, with no markup, escape code or line break of its own."""
    return Text(printable(" ".join(text.split()), is_content=is_content), style=style, overflow="fold")


def with_code(text: Text) -> Text:
    """Colour the text in backticks, which is how advice names a setting."""
    text.highlight_regex("`[^`]+`", "cyan")
    return text


def cut(text: str, width: int) -> Text:
    """Shorten a name to `width` cells by removing its middle, since names differ at either end."""
    shown = line(text).plain
    if cell_len(shown) > width:
        tail = max(0, width - 2) // 3
        shown = f"{set_cell_size(shown, max(0, width - 2) - tail)}..{set_cell_size(shown[::-1], tail)[::-1]}"
    return Text(shown)


def badge(verdict: str) -> Text:
    return Text(verdict.upper(), style=f"bold {COLOURS[verdict]}")


def hanging(rows: Iterable[tuple[Text, RenderableType]]) -> Table:
    """Return a grid with labels on the left, and their content wrapping beside them."""
    table = Table.grid(padding=(0, 1))
    table.add_column(no_wrap=True, overflow="crop")
    table.add_column(overflow="fold")
    for label, content in rows:
        table.add_row(label, content)
    return table


def labelled(rows: Iterable[tuple[str, str | Text]]) -> Table:
    """Return `hanging` rows with dim labels. A row whose text is empty is left out."""
    return hanging((Text(label, "dim"), line(text) if isinstance(text, str) else text) for label, text in rows if text)


def table(headings: list[str], rows: Iterable[Iterable[str | Text]], text_columns: tuple[int, ...] = (0,)) -> Table:
    """Return a borderless table. Columns are aligned to the right, as numbers are, except the `text_columns`."""
    grid = Table(box=None, header_style="dim", pad_edge=False)
    for index, heading in enumerate(headings):
        grid.add_column(heading, justify="left" if index in text_columns else "right", overflow="fold")
    for row in rows:
        grid.add_row(*row)
    return grid


def indented(content: RenderableType) -> Padding:
    return Padding(content, (0, 0, 0, 2), expand=False)
