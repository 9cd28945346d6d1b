"""Progress bars, which are all that tells the step of the Hugging Face Trainer's printed rows."""

import re
from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise

BAR = re.compile(r"%\|[^|]{0,300}\| *(\d{1,12})/(\d{1,12}) \[[^\]]{0,2000}\]?")
TRAINING = re.compile(r"train|step|grpo|ppo|epoch|episode", re.IGNORECASE)


@dataclass
class ProgressBars:
    """Bars are told apart by their totals: evaluation and downloads draw their own."""

    positions: dict[int, int] = field(default_factory=dict)  # the latest of each bar, by total
    redraws: dict[int, list[int]] = field(default_factory=dict)  # where a bar was drawn again, around a printed row
    at_rows: list[dict[int, int]] = field(default_factory=list)
    _awaits_redraw: bool = False

    def see(self, label: str, position: int, total: int) -> bool:
        """Whether this is the training bar, taken to be the longest, and has moved."""
        if (label and not TRAINING.search(label)) or (total not in self.positions and len(self.positions) > 20):
            return False
        before = self.positions.get(total)
        self.positions[total] = position
        if self._awaits_redraw and position >= (before or 0):
            self.at_rows[-1][total] = position
        self._awaits_redraw = False
        if position == before:
            self.redraws.setdefault(total, []).append(position)
        return position != before and position > 0 and total == max(self.positions)

    def mark_row(self, *, after_erasing: bool) -> None:
        """A bar that was erased for the row is drawn again after it, and only then is sure to be up to date."""
        self.at_rows.append(dict(self.positions))
        self._awaits_redraw = after_erasing

    def steps(self) -> list[int] | None:
        """The step of each marked row, if the bars tell."""
        count = len(self.at_rows)
        totals = [total for total in self.positions if total >= count]
        if not count or not totals:
            return None
        seen = {total: [row.get(total, 0) for row in self.at_rows] for total in totals}
        total = max(totals, key=lambda total: (len(set(seen[total])), total))
        if all(a != b for a, b in pairwise([0, *seen[total]])):
            return seen[total]
        # Standard output was buffered, so rows came late and in bursts. They are evenly spaced all the same.
        redrawn = sorted(set(self.redraws.get(total, ())) - {0})
        gaps = Counter(b - a for a, b in pairwise(redrawn))
        interval = gaps.most_common(1)[0][0] if gaps else max(self.positions[total] // count, 1)
        if interval * count > max(self.positions[total], 1):
            interval = max(self.positions[total] // count, 1)
        first = redrawn[0] if len(redrawn) >= count and redrawn[0] >= interval else interval
        return [first + interval * index for index in range(count)]
