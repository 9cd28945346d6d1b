"""Find the lines of console output that give the reward, and that the rows which were kept leave out."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

import numpy as np

from whyrl.doctor.logs.formats.progress_bars import BAR
from whyrl.doctor.logs.keys import Keys, choose, framework_of
from whyrl.doctor.logs.omissions import FEWEST_UNREAD, counted
from whyrl.doctor.logs.raw_log import RawLog

Lines = Callable[[Callable[[int, str], bool]], Iterator[tuple[int, str]]]  # the numbered lines that pass a test

STEP = re.compile(r"(?:step|iter[a-z]{0,5}|update|episode|batch|rollout)\W{0,3}(\d[\w.,]{0,20})", re.IGNORECASE)
WORD = re.compile(r"(?<![\w.,])[A-Za-z][A-Za-z_/]*(?!\w)")
MAX_PATTERNS = 200


def count_missed(log: RawLog, others: Iterable[RawLog], lines: Lines) -> None:
    """Add to the notes and the lost rows of `log`, which was chosen over the `others`."""
    if not (key := _reward_key(log)):
        return
    parts = re.findall(r"[^\W_]+", key)
    name = re.compile(r"[\W_]{1,4}".join(parts), re.IGNORECASE)
    columns = log.columns()
    own = {log.lines[row] for row in columns[key].rows.tolist()}
    read = {log.lines[row] for other, column in columns.items() if name.search(other) for row in column.rows.tolist()}
    elsewhere = set()
    for other in others:
        if (its := _reward_key(other)) and len(rows := other.columns()[its].rows) >= FEWEST_UNREAD:
            elsewhere |= {other.lines[row] for row in rows.tolist()} - read
    if elsewhere:
        log.notes.append(_note(elsewhere, log, "with a reward in another layout"))
    missed = _like_those_read(name, max(parts, key=len), own, read | elsewhere, lines)
    if missed:
        log.notes.append(_note(missed, log, f"whose `{key}` or step cannot be read"))
    # Between the rows that were read, another layout is a second print of the same steps.
    first, last = min(own), max(own)
    lost = [*missed, *(number for number in elsewhere if not first <= number <= last)]
    log.lost += (np.searchsorted(log.lines, lost) - 0.5).tolist()


def _note(numbers: set[int], log: RawLog, reason: str) -> str:
    return f"Skipped {counted(len(numbers), 'line')} of {log.path.name} {reason}, from line {min(numbers)} on."


def _reward_key(log: RawLog) -> str | None:
    columns = log.columns()
    choice = choose(columns, framework_of(Keys(columns)), {}).get("reward")
    return choice.key if choice else None


def _like_those_read(name: re.Pattern[str], needle: str, own: set[int], read: set[int], lines: Lines) -> set[int]:
    """The lines that start as the reward's own lines do, and whose step is not among theirs."""
    valued = re.compile(rf"""(?<![\w/]){name.pattern}['"]?(?: ?[:=]| +\S?\d)""", re.IGNORECASE)
    unread = {
        number: (pattern, _step(line))
        for number, line in lines(lambda number, line: number not in read and needle in line)
        if (pattern := _pattern(line, valued))
    }
    if not unread:
        return set()
    patterns = {_pattern(line, valued) for _, line in islice(lines(lambda number, _: number in own), MAX_PATTERNS)}
    unread = {number: entry for number, entry in unread.items() if entry[0] in patterns}
    steps = {_step(line) for _, line in lines(lambda number, _: number in own)} if unread else set()
    first = min(own)  # above it, a line with no step is a setting
    return {number for number, (_, step) in unread.items() if (step not in steps if step else number > first)}


def _pattern(line: str, valued: re.Pattern[str]) -> tuple[str, str] | None:
    """The line's first word, and the word before the reward's name."""
    if "%|" in line:
        line = BAR.split(line)[-1]
    if not (match := valued.search(line)):
        return None
    before = WORD.findall(line[: match.start()]) or [""]
    return before[0], before[-1]


def _step(line: str) -> str:
    return match[1].rstrip(".,") if (match := STEP.search(line[:300])) else ""
