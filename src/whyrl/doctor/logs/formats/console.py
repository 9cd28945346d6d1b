"""Parse console output. Each layout of printed metrics is read into a log of its own, and the most informative wins."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from whyrl.doctor.logs.formats.console_context import BAR, CrashTracker, PrintedSampleParser, ProgressBarTracker
from whyrl.doctor.logs.formats.console_metrics import (
    VERL_ROW,
    TextTableParser,
    YamlNesting,
    html_tables_to_lines,
    parse_boxed_pairs,
    parse_dict,
    parse_free_text,
    parse_verl_line,
)
from whyrl.doctor.logs.formats.console_reports import StepReportParser
from whyrl.doctor.logs.keys import KeyIndex, counts_updates, detect_framework, map_keys, split_words, step_rank
from whyrl.doctor.logs.omissions import MIN_UNREAD_ROWS
from whyrl.doctor.logs.raw_log import RawLog
from whyrl.doctor.logs.settings import parse_printed_config
from whyrl.doctor.logs.source import Source, drop_truncated_line, strip_escapes
from whyrl.doctor.logs.values import parse_number
from whyrl.formatting import counted

LineFilter = Callable[[Callable[[int, str], bool]], Iterator[tuple[int, str]]]  # yields the lines that pass a test

PRINTED_STEP = re.compile(r"(?:step|iter[a-z]{0,5}|update|episode|batch|rollout)\W{0,3}(\d[\w.,]{0,20})", re.IGNORECASE)
PLAIN_WORD = re.compile(r"(?<![\w.,])[A-Za-z][A-Za-z_/]*(?!\w)")
MAX_SIGNATURES = 200

# What Docker, Ray and torchrun put before a line.
PREFIX = re.compile(
    r"(?:\d{4}-\d\d-\d\dT[\d:.]{8,20}Z ?|\(\w{1,60} pid=\d{1,12}[^)]{0,60}\) ?|\[(?:rank|default)\d{1,6}\]: ?){1,4}"
)
WIDE_SPACE = re.compile("[\u00a0\u2009\u202f]")
GROUPING_SPACE = re.compile(rf"(?<=\d)(?<![\d.,]{{4}})(?<![.,]\d)(?<![.,]\d\d){WIDE_SPACE.pattern}(?=\d{{3}}(?!\d))")
LEADING_TIME = re.compile(r"\W{0,2}((?:[\w,./-]{1,12}[ T]){0,4}?\d{1,2}:\d\d:\d\d(?:[.,]\d{1,9})?(?: [AP]M)?)")
SIGNAL_WORD = re.compile(r"rew|loss|acc|score|entropy|kl|return|success|correct|grad|len|pass@|(?<![a-z])r(?![a-z])")
STEP_WORD = re.compile(r"step|it|ep|upd|batch|round|rollout|/ ?\d[\d.,kKM]{0,12}[\])]")
EVAL_WORD = re.compile(r"(?<![a-z_/])(?:eval|evaluation|val|validation|test|held-?out)(?![a-z_/])")
COUNTED_DICT = re.compile(
    r"(?:step|rollout|perf|eval|iter|iteration)[ :=]{1,2}(\d{1,12}(?:[.,]\d{1,9}){0,3}(?-i:[kKM])?)\b.{0,20}$",
    re.IGNORECASE,
)
ASSIGNMENT = re.compile(r"[:=] {0,20}-?\d")
AREAL_STEP = re.compile(r"Train step (\d{1,12})/(\d{1,12}) done")
NOTEBOOK_BAR = re.compile(r"<progress value='(\d{1,12})' max='(\d{1,12})'")
FINISHED = re.compile(r"Final validation metrics|[Tt]raining (?:[Cc]omplete|[Ff]inished)")
METRIC_WORDS = frozenset({"loss", "reward", "accuracy", "score", "rollout", "perf", "eval", "entropy"})
BANNERS = {
    "unsloth": "Unsloth",
    "verl": "verl/trainer",
    "areal": "areal/",
    "slime": "slime/",
    "openrlhf": "openrlhf",
    "prime-rl": "prime_rl",
    "trl": "trl/trainer",
}
FILTERED_REWARD = "prime-rl prints the reward of only the episodes that it trains on. metrics.jsonl has that of all."
ERASED_BAR = " " * 20  # a progress bar is wiped with spaces
MAX_PREAMBLE = 5000
MAX_LINE = 200_000
MAX_FREE_LINE = 2000

# On a tie the earlier wins. The Trainer's dicts give no step, other "dicts" and "lines" give their own, and "blocks"
# take theirs from a heading.
LAYOUTS = ("verl", "reports", "trainer", "dicts", "boxes", "grid", "lines", "blocks", "bar")
BY_LINE = ("blocks", "reports")  # These give one step over many lines.
REDUNDANT_LAYOUTS = ("blocks", "bar")  # blocks repeat what the lines hold, and a bar is drawn many times over


def parse_console(source: Source) -> list[RawLog]:
    if b"</table>" in source.data:
        source = Source(source.path, html_tables_to_lines(source.text()).encode())
    source, notes = drop_truncated_line(source)
    parser = ConsoleParser(source.path)
    for _, line in _clean_lines(source, lambda number, line: True):
        parser.feed(line)
    log = parser.finish(partial(_clean_lines, source))
    return [replace(log, notes=log.notes + notes)]


def _clean_lines(source: Source, is_wanted: Callable[[int, str], bool]) -> Iterator[tuple[int, str]]:
    """Yield the wanted lines with their numbers, without escape codes and the prefixes that launchers add."""
    for number, line in enumerate(source.lines(), 1):
        if not is_wanted(number, line):
            continue
        is_truncated = not line.endswith("\n")
        line = ERASED_BAR if line.startswith(ERASED_BAR) and line.isspace() else line[:MAX_LINE].rstrip()
        line = strip_escapes(line)
        if not line.isascii():
            line = WIDE_SPACE.sub(" ", GROUPING_SPACE.sub("", line)).lstrip("\ufeff")
        if prefix := PREFIX.match(line):
            line = line[prefix.end() :]
        if is_truncated and VERL_ROW.search(line):
            line = line.rpartition(" - ")[0]  # the last number may have lost digits
        yield number, line


class ConsoleParser:
    """Takes a console log one line at a time. Each `_parse_*` method returns whether it consumed the line."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.logs = {layout: RawLog(path) for layout in LAYOUTS}
        self.crashes = CrashTracker()
        self.progress = ProgressBarTracker()
        self.grid = TextTableParser()
        self.reports = StepReportParser()
        self.samples = PrintedSampleParser()
        self.preamble: list[str] = []
        self.yaml_nesting = YamlNesting()
        self.box: dict[str, float | str] = {}
        self.box_names: set[str] = set()
        self.heading: dict[str, float | str] = {}
        self.line = 0  # the number of the latest line
        self.long_lines = 0
        self.step: int | None = None  # the latest step that training is known to have reached
        self.is_framework = False  # once a framework's own row is seen, free text is not searched
        self.has_reward = False
        self.is_erased = False
        self.is_bar_full = False  # whether the bar above the Trainer's latest table in a notebook is full

    def feed(self, line: str) -> None:
        self.line += 1
        if line:
            self.long_lines += len(line) == MAX_LINE
            self._parse_line(line)
            self.is_erased = line == ERASED_BAR
        else:
            self.samples.feed(line, self.step)

    def _parse_line(self, line: str) -> None:
        if "%|" in line:
            line, self.is_erased = self._consume_bars(line), False
        if "<progress" in line and (bar := NOTEBOOK_BAR.search(line)):
            self.is_bar_full = bar[1] == bar[2]
        if self.samples.feed(line, self.step) or not line.strip():
            return
        if (
            self._parse_report(line)
            or self._parse_verl(line)
            or self._parse_boxed_table(line)
            or self._parse_printed_dict(line)
        ):
            return
        self.crashes.feed(line)
        if ("raining" in line or "Final" in line) and FINISHED.search(line):
            self.crashes.is_finished = True
        is_short = len(line) < MAX_FREE_LINE
        if self.is_framework or (is_short and (self._parse_table_row(line) or self._parse_prose(line))):
            return
        if len(self.preamble) < MAX_PREAMBLE:
            self.preamble.append(line)

    def finish(self, lines: LineFilter) -> RawLog:
        self._close_box()
        if steps := self.progress.steps():
            self.logs["trainer"].renumber("step", [0, *steps])
        else:
            self.logs["trainer"].has_own_steps = False
            self.logs["trainer"].notes.append("Neither the rows nor a progress bar give steps, so rows count from 1.")
        log = self._choose_layout()
        self._count_omissions(log, lines)
        for line in self.samples.unclosed_lines():
            self.crashes.feed(line)
        # A notebook's table grows in place, so what stands under it may have been printed at any step.
        if self.is_bar_full and any("reward" in key.lower() for key in self.logs["grid"].columns()):
            self.crashes.is_finished = True
        crash, notes = self.crashes.finish()
        text = "\n".join(self.preamble)
        framework = next((name for name, banner in BANNERS.items() if banner in text), "")
        if log is self.logs["reports"]:
            framework = self.reports.framework
            notes += [FILTERED_REWARD] if self.reports.is_filtered else []
        return replace(
            log,
            framework=framework,
            config=parse_printed_config(self.preamble),
            samples=self.samples.finish(),
            crash=crash,
            notes=log.notes + notes,
        )

    def _choose_layout(self) -> RawLog:
        """Return the best log. Between equal scores, a later layout wins only if it has far more rows."""
        scores = {layout: _score_log(log) for layout, log in self.logs.items()}
        best, *equals = (layout for layout in scores if scores[layout] == max(scores.values()))
        candidates = [self.logs[layout] for layout in equals if layout not in REDUNDANT_LAYOUTS]
        return next((log for log in candidates if log.size > 2 * self.logs[best].size), self.logs[best])

    def _count_omissions(self, log: RawLog, lines: LineFilter) -> None:
        if log is self.logs["grid"] and self.grid.mismatched_rows:
            rows = counted(self.grid.mismatched_rows, "row")
            log.notes.append(f"Skipped {rows} of numbers that do not fit the table's header.")
        if self.long_lines:
            log.notes.append(f"Cut {counted(self.long_lines, 'line')} short at the limit of {MAX_LINE:,} characters.")
        if (sft := self.logs.get("sft")) and sft is not log:
            log.notes.append(f"Skipped {counted(sft.size, 'row')} of an earlier training with no reward, such as SFT.")
        others = [other for name, other in self.logs.items() if other is not log and name not in REDUNDANT_LAYOUTS]
        if log is not self.logs["bar"]:
            count_missed_lines(log, others, lines)
        if log is self.logs["grid"] and self.is_bar_full:  # The training is over, so later rows are other results.
            log.lost_rows = [position for position in log.lost_rows if position < log.size - 1]

    def _consume_bars(self, line: str) -> str:
        """Record each progress bar in the line, and return what was printed after the last one."""
        end = 0
        for bar in BAR.finditer(line):
            label, position, total = line[end : bar.start()].strip(" 0123456789"), int(bar[1]), int(bar[2])
            end = bar.end()
            if self.progress.feed(label, position, total) and not self.logs["verl"].size:
                self._advance_to(position)
                self.crashes.is_finished = position == total and bool(self.progress.at_rows)
            if "=" in bar[0] and (row := parse_free_text(bar[0].partition(", ")[2])):
                self._store_row("bar", parse_free_text(label) | row | {"step": position})
        return line[end:].strip() if end else line

    def _parse_verl(self, line: str) -> bool:
        if "step:" in line and (row := parse_verl_line(line)) and any("/" in key for key in row):
            self.is_framework = True
            self._add_training_row("verl", row)
            return True
        if "validation metrics: {" in line and "Initial" in line:
            self._store_row("verl", {"step": 0} | parse_dict(line[line.index("{") :]))
            return True
        return False

    def _parse_report(self, line: str) -> bool:
        row = self.reports.parse(line)
        if any(key.startswith(("eval/", "validation/")) for key in row):
            self._store_row("reports", row)
        elif len(row) > 1:
            self.is_framework = True
            self._add_training_row("reports", row)
        return bool(row)

    def _parse_boxed_table(self, line: str) -> bool:
        """Parse names and values in a table drawn with box characters. AReaL gives the step on a line above it."""
        if "Train step" in line and (match := AREAL_STEP.search(line)):
            self._close_box()
            self.heading, self.is_framework = {"step": float(match[1])}, True
            self._advance_to(int(match[1]))
            self.crashes.is_finished = match[1] == match[2]
            return True
        may_be_box = line.lstrip()[:1] in "│|" and not self.grid.names
        if may_be_box and (boxed := parse_boxed_pairs(line, self.box_names)):
            if not self.box.keys().isdisjoint(boxed):
                self._close_box()
            self.box = self.box or dict(self.heading)
            self.box.update(boxed)
            self.box_names.update(boxed)
            return True
        return False

    def _parse_printed_dict(self, line: str) -> bool:
        before, brace, rest = line.partition("{")
        if not rest.startswith(("'", '"')) or "validation metrics" in before:
            return False
        row, count = parse_dict(brace + rest), COUNTED_DICT.search(before[-60:])
        is_metrics, has_step, has_reward = _classify_dict(tuple(row))
        if not is_metrics or (len(row) < 2 and not count):
            return False
        if EVAL_WORD.search(before.lower()):
            row = {"phase": "eval"} | row
        if "rollout/raw_reward" in row or {"learning_rate", "epoch"} <= row.keys():
            self.is_framework = self.is_framework or has_reward
        if "train_runtime" in row:
            self._end_trainer_stage()
        elif count or has_step:
            self._add_training_row("dicts", {"step": count[1]} | row if count else row)
        else:
            is_timed = "epoch" in row or self.progress.positions
            self._add_trainer_row(row if is_timed else row | _leading_time(before))
        self.has_reward |= has_reward
        return True

    def _add_trainer_row(self, row: dict[str, Any]) -> None:
        if "loss" in row or not (row.get("phase") == "eval" or any(key.startswith("eval") for key in row)):
            self.progress.mark_row(after_erasing=self.is_erased)
            # Where there is a bar, rows may be flushed after the traceback, and prove nothing.
            if not self.progress.positions:
                self._advance_to(len(self.progress.at_rows))
        self._store_row("trainer", row | {"step": len(self.progress.at_rows)})

    def _end_trainer_stage(self) -> None:
        self.crashes.is_finished = self.has_reward or self.crashes.is_finished
        if not self.has_reward and self.logs["trainer"].size:
            # SFT has ended. It is kept in case nothing follows it, and RL starts with fresh bars.
            if steps := self.progress.steps():
                self.logs["trainer"].renumber("step", [0, *steps])
            self.logs["sft"], self.logs["trainer"] = self.logs["trainer"], RawLog(self.path)
            self.progress = ProgressBarTracker()

    def _parse_table_row(self, line: str) -> bool:
        mismatched_rows = self.grid.mismatched_rows
        if row := self.grid.parse_row(line):
            self._add_training_row("grid", row)
        self.logs["grid"].mark_lost(self.grid.mismatched_rows - mismatched_rows)
        return bool(row)

    def _parse_prose(self, line: str) -> bool:
        line = self.yaml_nesting.qualify(line)
        lower = line.lower()
        if not (SIGNAL_WORD.search(lower) or STEP_WORD.search(lower)) or not (row := parse_free_text(line)):
            return False
        counters = {key: value for key, value in row.items() if step_rank(key)}
        others = [key for key in row if key not in counters]
        measured = next((key for key in others if SIGNAL_WORD.search(key.lower())), None)
        if counters and (measured or len(others) < 2):
            self.heading = counters
        if not measured:
            if counters and len(others) >= 2 and re.search("[=|]", line):
                self._store_row("lines", row)  # no name is known, but --map may name one
            return False
        if not self.heading and (not ASSIGNMENT.search(line) or "weight" in lower):
            return False  # prose, or the settings before the first step
        if EVAL_WORD.search(lower.partition(measured.lower())[0]):
            for layout in ("lines", "blocks"):
                self._store_row(layout, {"phase": "eval"} | self.heading | row)
        elif counters:
            self._add_training_row("lines", row)
            self._store_row("blocks", row)
        elif self.heading or (len(row) > 1 and ("rew" in lower or "loss" in lower)):
            self._add_training_row("blocks", self.heading | row if self.heading else row | _leading_time(line))
        return bool(counters)

    def _store_row(self, layout: str, row: dict[str, Any]) -> None:
        log = self.logs[layout]
        log.add(row)
        if log.size > len(log.lines):
            log.lines.append(self.line)

    def _add_training_row(self, layout: str, row: dict[str, Any]) -> None:
        self._store_row(layout, row)
        counter = row.get("step", next((value for key, value in row.items() if step_rank(key)), None))
        step = parse_number("step", counter) if isinstance(counter, str) else counter
        if isinstance(step, int | float) and 0 <= step < 1e15 and (int(step) != self.step or layout not in BY_LINE):
            self._advance_to(int(step))

    def _advance_to(self, step: int) -> None:
        self.crashes.advance(restarted=self.step is None or step <= self.step)
        self.step = step

    def _close_box(self) -> None:
        self._store_row("boxes", self.box)
        self.box = {}


def _leading_time(line: str) -> dict[str, str]:
    """Return the time that a logger put before a line, which orders rows that have no step."""
    return {"time of the line": time[1]} if (time := LEADING_TIME.match(line)) else {}


@lru_cache(maxsize=256)
def _classify_dict(keys: tuple[str, ...]) -> tuple[bool, bool, bool]:
    """Return whether a printed dict holds metrics rather than settings, has its own step, and has a reward."""
    words = {word for key in keys for word in split_words(key)}
    return bool(words & METRIC_WORDS), any(map(counts_updates, keys)), "reward" in words


def _score_log(log: RawLog) -> tuple[bool, bool, bool, bool, int, bool]:
    """Score a log for comparison. A known framework with a reward is best; then a reward, a framework, more signals."""
    columns = log.columns()
    framework = detect_framework(KeyIndex(columns))
    points = {signal: len(columns[choice.key].rows) for signal, choice in map_keys(columns, framework, {}).items()}
    is_known = framework != "custom" and bool(points)
    curves = sum(count > 1 for count in points.values())
    has_reward = "reward" in points
    return is_known and has_reward, points.get("reward", 0) > 4, is_known, has_reward, curves, log.size > 0


def count_missed_lines(log: RawLog, others: Iterable[RawLog], lines: LineFilter) -> None:
    """Add to `log`, which was chosen over the `others`, notes on the lines that give a reward but are not in it."""
    if not (key := _reward_key(log)):
        return
    parts = re.findall(r"[^\W_]+", key)
    name = re.compile(r"[\W_]{1,4}".join(parts), re.IGNORECASE)
    columns = log.columns()
    reward_lines = {log.lines[row] for row in columns[key].rows.tolist()}
    read = {log.lines[row] for other, column in columns.items() if name.search(other) for row in column.rows.tolist()}
    elsewhere = set()
    for other in others:
        if (other_key := _reward_key(other)) and len(rows := other.columns()[other_key].rows) >= MIN_UNREAD_ROWS:
            elsewhere |= {other.lines[row] for row in rows.tolist()} - read
    if elsewhere:
        log.notes.append(_skipped_note(elsewhere, log, "with a reward in another layout"))
    missed = _find_similar_lines(name, max(parts, key=len), reward_lines, read | elsewhere, lines)
    if missed:
        log.notes.append(_skipped_note(missed, log, f"whose `{key}` or step cannot be read"))
    # Between the rows that were read, another layout is a second print of the same steps.
    first, last = min(reward_lines), max(reward_lines)
    lost_rows = [*missed, *(number for number in elsewhere if not first <= number <= last)]
    log.lost_rows += (np.searchsorted(log.lines, lost_rows) - 0.5).tolist()


def _skipped_note(numbers: set[int], log: RawLog, reason: str) -> str:
    return f"Skipped {counted(len(numbers), 'line')} of {log.path.name} {reason}, from line {min(numbers)} on."


def _reward_key(log: RawLog) -> str | None:
    columns = log.columns()
    choice = map_keys(columns, detect_framework(KeyIndex(columns)), {}).get("reward")
    return choice.key if choice else None


def _find_similar_lines(
    name: re.Pattern[str], needle: str, reward_lines: set[int], read: set[int], lines: LineFilter
) -> set[int]:
    """Return the unread lines that start like the reward's own lines, and whose step is not among theirs."""
    name_with_value = re.compile(rf"""(?<![\w/]){name.pattern}['"]?(?: ?[:=]| +\S?\d)""", re.IGNORECASE)
    unread = {
        number: (signature, _step_text(line))
        for number, line in lines(lambda number, line: number not in read and needle in line)
        if (signature := _line_signature(line, name_with_value))
    }
    if not unread:
        return set()
    read_lines = partial(lines, lambda number, _: number in reward_lines)
    signatures = {_line_signature(line, name_with_value) for _, line in islice(read_lines(), MAX_SIGNATURES)}
    unread = {number: entry for number, entry in unread.items() if entry[0] in signatures}
    steps = {_step_text(line) for _, line in read_lines()} if unread else set()
    first = min(reward_lines)  # above it, a line with no step is a setting
    return {number for number, (_, step) in unread.items() if (step not in steps if step else number > first)}


def _line_signature(line: str, name_with_value: re.Pattern[str]) -> tuple[str, str] | None:
    """Return the line's first word, and the word before the reward's name."""
    if "%|" in line:
        line = BAR.split(line)[-1]
    if not (match := name_with_value.search(line)):
        return None
    before = PLAIN_WORD.findall(line[: match.start()]) or [""]
    return before[0], before[-1]


def _step_text(line: str) -> str:
    return match[1].rstrip(".,") if (match := PRINTED_STEP.search(line[:300])) else ""
