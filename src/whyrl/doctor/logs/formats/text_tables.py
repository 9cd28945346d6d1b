"""Metrics drawn as tables: box characters, Markdown, HTML, or columns lined up with spaces."""

import html
import re
from collections.abc import Container
from dataclasses import dataclass, field

from whyrl.doctor.logs.key_heuristics import guess, reward_rank, step_rank
from whyrl.doctor.logs.notation import parse_number

BORDER = re.compile(r"[│┃║|]")
HTML_ROW = re.compile(r"<tr\b[^<>]{0,200}>", re.IGNORECASE)
HTML_CELL = re.compile(r"<t[hd]\b[^<>]{0,200}>([^<]{0,200})", re.IGNORECASE)
NAME = re.compile(r"[A-Za-z][\w/@.()% -]{0,120}")


@dataclass
class Grid:
    """A header that names a step and a signal, and then rows with a number under each name."""

    names: list[str] = field(default_factory=list)
    has_borders: bool = False
    misfits: int = 0  # rows of numbers that do not fit the header

    def row(self, line: str) -> dict[str, str] | None:
        if not self.names and not re.search("step|iter|epoch|episode|update", line[:40], re.IGNORECASE):
            return None
        cells = _cells(line)
        if len(cells) < 2:
            return None
        if step_rank(cells[0]) and all(map(NAME.fullmatch, cells)) and (guess(cells) or any(map(reward_rank, cells))):
            # The Trainer's notebook table spells `rewards/x` as `rewards / x`.
            self.names = [cell.replace(" / ", "/") for cell in cells]
            self.has_borders = bool(BORDER.search(line))
        elif self.names and bool(BORDER.search(line)) == self.has_borders and cells[0][:1].isdecimal():
            if len(cells) == len(self.names) and parse_number("step", cells[0]) is not None:
                return dict(zip(self.names, cells, strict=True))
            self.misfits += sum(parse_number("", cell) is not None for cell in cells[1:]) >= len(cells[1:]) / 2
        return None


def boxed_pairs(line: str, known: Container[str]) -> dict[str, str]:
    """│ name │ value │ name │ value │. A value that is no number counts only under a name that is known."""
    cells = [cell.strip() for cell in BORDER.split(line)[1:-1]]
    return {
        name: cell
        for name, cell in zip(cells[::2], cells[1::2], strict=False)
        if name in known or (NAME.fullmatch(name) and parse_number(name, cell) is not None)
    }


def html_as_lines(text: str) -> str:
    """Each row of an HTML table as one line of cells between bars."""
    before, *rows = HTML_ROW.split(text)
    lines = [before]
    for row in rows:
        cells, _, after = row.partition("</tr>")
        lines += ["|" + "|".join(map(html.unescape, HTML_CELL.findall(cells))) + "|", after]
    return "\n".join(lines)


def _cells(line: str) -> list[str]:
    text = line.strip()
    if BORDER.search(text):
        return [cell.strip() for cell in BORDER.split(text.strip("│┃║|"))]
    return re.split(r"\t| {2,}", text) if "\t" in text or text.count("  ") >= len(text.split()) / 2 else text.split()
