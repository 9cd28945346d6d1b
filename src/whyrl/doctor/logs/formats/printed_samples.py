"""Completions printed to the console: TRL's table, verl's tagged lines, and notebooks' question and response."""

import re
from dataclasses import dataclass, field

from whyrl.doctor.logs.samples import Samples

PANEL_TOP = re.compile(r"╭─+ Step (\d{1,12}) ─")
OPENING = re.compile(r"(?:\[prompt\]|-{10,40} Question:)")
FIELD = re.compile(
    r"\[(prompt|response|ground_truth|score|acc)\] ?|(?:-{10,40} )?(Question|Answer|Response|Extracted):$"
)
# Not every script prints the closing field.
METRIC_ROW = re.compile(r"\{'loss'|^step:\d{1,12} - |[Rr]eward\w{0,20}'?(?:: |=)-?\d{1,9}\.\d")
MAX_LINES = 2000


@dataclass
class PrintedSamples:
    """Takes these lines away from the other readers: a model may well write `reward: 1` or a traceback."""

    samples: Samples = field(default_factory=Samples)
    _panel_step: int | None = None
    _names: list[str] = field(default_factory=list)
    _cells: dict[str, list[str]] = field(default_factory=dict)
    _field: str = ""

    def see(self, line: str, step: int | None) -> bool:
        """Whether the line is part of a printed completion."""
        if "╭" in line and (top := PANEL_TOP.search(line)):
            self._close()
            self._panel_step, self._names = int(top[1]), []
            return True
        if self._panel_step is not None and line.startswith(("│", "╰")):
            return self._panel_line(line)
        if ("[prompt]" in line or "Question:" in line) and (opening := OPENING.search(line)):
            self._close()
            self.samples.step, self._panel_step = step, None
            line = line[opening.start() :]
        elif not self._field:
            return False
        return self._tagged_line(line)

    def unclosed(self) -> list[str]:
        """The end of a log that stopped within a completion: it may be the crash."""
        return self._cells.get(self._field, [])

    def finish(self) -> Samples:
        self._close()
        return self.samples

    def _panel_line(self, line: str) -> bool:
        inner = line.strip("│").strip()
        if inner.startswith("┃"):
            self._names = self._names or [name.strip().lower() for name in inner.strip("┃").split("┃")]
        elif inner.startswith("│"):
            for name, cell in zip(self._names, inner[1:-1].split("│"), strict=False):
                self._cells.setdefault(name, []).append(cell.strip())
        else:
            self.samples.step = self._panel_step
            self._close()
        if line.startswith("╰"):
            self._panel_step = None
        return "completion" in self._names or not self._names

    def _tagged_line(self, line: str) -> bool:
        if tag := FIELD.match(line):
            self._field, line = (tag[1] or tag[2]).lower(), line[tag.end() :]
        lines = self._cells.setdefault(self._field, [])
        is_log_again = (not tag and bool(METRIC_ROW.search(line))) or len(lines) > MAX_LINES
        if not is_log_again:
            lines.append(line)
        if is_log_again or self._field in ("score", "extracted"):
            self._close()
        return not is_log_again

    def _close(self) -> None:
        if self._cells:
            self.samples.add_record({name: "\n".join(lines).strip() for name, lines in self._cells.items()}, {})
        self._cells, self._field = {}, ""
