"""Console output. Each way of printing metrics is read into a log of its own, and the most telling one is kept."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from whyrl.doctor.logs.formats import key_values, text_tables
from whyrl.doctor.logs.formats.crashes import Errors
from whyrl.doctor.logs.formats.missed_lines import Lines, count_missed
from whyrl.doctor.logs.formats.printed_samples import PrintedSamples
from whyrl.doctor.logs.formats.progress_bars import BAR, ProgressBars
from whyrl.doctor.logs.key_heuristics import counts_updates, step_rank, words
from whyrl.doctor.logs.keys import Keys, choose, framework_of
from whyrl.doctor.logs.notation import parse_number
from whyrl.doctor.logs.omissions import counted
from whyrl.doctor.logs.raw_log import RawLog
from whyrl.doctor.logs.settings import printed_config
from whyrl.doctor.logs.source import Source, plain, without_cut_line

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
ERASER = " " * 20  # a progress bar is wiped with spaces
MAX_PREAMBLE = 5000
MAX_LINE = 200_000
MAX_FREE_LINE = 2000

# On a tie the earlier wins. The Trainer's dicts give no step, other "dicts" and "lines" give their own, and "blocks"
# take theirs from a heading.
DIALECTS = ("verl", "trainer", "dicts", "boxes", "grid", "lines", "blocks", "bar")
REPEATING = ("blocks", "bar")  # blocks repeat what the lines hold, and a bar is drawn many times over


def read(source: Source) -> list[RawLog]:
    if b"</table>" in source.data:
        source = Source(source.path, text_tables.html_as_lines(source.text()).encode())
    source, notes = without_cut_line(source)
    screen = ConsoleParser(source.path)
    for _, line in _clean_lines(source, lambda number, line: True):
        screen.see(line)
    log = screen.log(partial(_clean_lines, source))
    return [replace(log, notes=log.notes + notes)]


def _clean_lines(source: Source, is_wanted: Callable[[int, str], bool]) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(source.lines(), 1):
        if not is_wanted(number, line):
            continue
        is_torn = not line.endswith("\n")
        line = ERASER if line.startswith(ERASER) and line.isspace() else line[:MAX_LINE].rstrip()
        line = plain(line)
        if not line.isascii():
            line = WIDE_SPACE.sub(" ", GROUPING_SPACE.sub("", line)).lstrip("\ufeff")
        if prefix := PREFIX.match(line):
            line = line[prefix.end() :]
        if is_torn and key_values.VERL_ROW.search(line):
            line = line.rpartition(" - ")[0]  # the last number may have lost digits
        yield number, line


class ConsoleParser:
    """Everything learnt from the lines so far."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.logs = {dialect: RawLog(path) for dialect in DIALECTS}
        self.errors, self.progress, self.grid, self.samples = (
            Errors(),
            ProgressBars(),
            text_tables.Grid(),
            PrintedSamples(),
        )
        self.preamble: list[str] = []
        self.outline = key_values.Outline()
        self.box: dict[str, float | str] = {}
        self.box_names: set[str] = set()
        self.heading: dict[str, float | str] = {}
        self.line = 0  # the number of the latest
        self.long_lines = 0
        self.step: int | None = None  # the latest that training is known to have reached
        self.is_framework = False  # once a framework's own row is seen, free text is not searched
        self.has_reward = False
        self.is_erased = False
        self.is_bar_full = False  # of the Trainer's latest table in a notebook

    def see(self, line: str) -> None:
        self.line += 1
        if line:
            self.long_lines += len(line) == MAX_LINE
            self._see(line)
            self.is_erased = line == ERASER
        else:
            self.samples.see(line, self.step)

    def _see(self, line: str) -> None:
        if "%|" in line:
            line, self.is_erased = self._bars(line), False
        if "<progress" in line and (bar := NOTEBOOK_BAR.search(line)):
            self.is_bar_full = bar[1] == bar[2]
        if self.samples.see(line, self.step) or not line.strip():
            return
        if self._verl(line) or self._boxes(line) or self._dict(line):
            return
        self.errors.see(line)
        if ("raining" in line or "Final" in line) and FINISHED.search(line):
            self.errors.is_finished = True
        if self.is_framework or (len(line) < MAX_FREE_LINE and (self._grid(line) or self._free_text(line))):
            return
        if len(self.preamble) < MAX_PREAMBLE:
            self.preamble.append(line)

    def log(self, lines: Lines) -> RawLog:
        self._close_box()
        if steps := self.progress.steps():
            self.logs["trainer"].renumber("step", [0, *steps])
        else:
            self.logs["trainer"].has_own_steps = False
            self.logs["trainer"].notes.append("Neither the rows nor a progress bar give steps, so rows count from 1.")
        log = self._most_telling()
        self._count_omissions(log, lines)
        for line in self.samples.unclosed():
            self.errors.see(line)
        # A notebook's table grows in place, so what stands under it may have been printed at any step.
        if self.is_bar_full and any("reward" in key.lower() for key in self.logs["grid"].columns()):
            self.errors.is_finished = True
        crash, notes = self.errors.outcome()
        text = "\n".join(self.preamble)
        return replace(
            log,
            framework=next((name for name, banner in BANNERS.items() if banner in text), ""),
            config=printed_config(self.preamble),
            samples=self.samples.finish(),
            crash=crash,
            notes=log.notes + notes,
        )

    def _most_telling(self) -> RawLog:
        """Of two logs that tell as much, the later dialect wins only if it has far more rows."""
        worth = {dialect: _worth(log) for dialect, log in self.logs.items()}
        best, *equals = (dialect for dialect in worth if worth[dialect] == max(worth.values()))
        rivals = [self.logs[dialect] for dialect in equals if dialect not in REPEATING]
        return next((log for log in rivals if log.size > 2 * self.logs[best].size), self.logs[best])

    def _count_omissions(self, log: RawLog, lines: Lines) -> None:
        if log is self.logs["grid"] and self.grid.misfits:
            log.notes.append(
                f"Skipped {counted(self.grid.misfits, 'row')} of numbers that do not fit the table's header."
            )
        if self.long_lines:
            log.notes.append(f"Cut {counted(self.long_lines, 'line')} short at the limit of {MAX_LINE:,} characters.")
        if (sft := self.logs.get("sft")) and sft is not log:
            log.notes.append(f"Skipped {counted(sft.size, 'row')} of an earlier training with no reward, such as SFT.")
        others = [other for name, other in self.logs.items() if other is not log and name not in REPEATING]
        if log is not self.logs["bar"]:
            count_missed(log, others, lines)

    def _bars(self, line: str) -> str:
        """Note each bar, and return what was printed after the last."""
        end = 0
        for bar in BAR.finditer(line):
            label, position, total = line[end : bar.start()].strip(" 0123456789"), int(bar[1]), int(bar[2])
            end = bar.end()
            if self.progress.see(label, position, total) and not self.logs["verl"].size:
                self._moved(position)
                self.errors.is_finished = position == total and bool(self.progress.at_rows)
            if "=" in bar[0] and (row := key_values.free_row(bar[0].partition(", ")[2])):
                self._keep("bar", key_values.free_row(label) | row | {"step": position})
        return line[end:].strip() if end else line

    def _verl(self, line: str) -> bool:
        if "step:" in line and (row := key_values.verl_row(line)) and any("/" in key for key in row):
            self.is_framework = True
            self._add("verl", row)
            return True
        if "validation metrics: {" in line and "Initial" in line:
            self._keep("verl", {"step": 0} | key_values.dict_row(line[line.index("{") :]))
            return True
        return False

    def _boxes(self, line: str) -> bool:
        """Names and values in a drawn table. AReaL gives the step on a line above it."""
        if "Train step" in line and (match := AREAL_STEP.search(line)):
            self._close_box()
            self.heading, self.is_framework = {"step": float(match[1])}, True
            self._moved(int(match[1]))
            self.errors.is_finished = match[1] == match[2]
            return True
        if (
            line.lstrip()[:1] in "│|"
            and not self.grid.names
            and (boxed := text_tables.boxed_pairs(line, self.box_names))
        ):
            if not self.box.keys().isdisjoint(boxed):
                self._close_box()
            self.box = self.box or dict(self.heading)
            self.box.update(boxed)
            self.box_names.update(boxed)
            return True
        return False

    def _dict(self, line: str) -> bool:
        before, brace, rest = line.partition("{")
        if not rest.startswith(("'", '"')) or "validation metrics" in before:
            return False
        row, count = key_values.dict_row(brace + rest), COUNTED_DICT.search(before[-60:])
        is_metrics, has_step, has_reward = _kind_of_dict(tuple(row))
        if not is_metrics or (len(row) < 2 and not count):
            return False
        if EVAL_WORD.search(before.lower()):
            row = {"phase": "eval"} | row
        if "rollout/raw_reward" in row or {"learning_rate", "epoch"} <= row.keys():
            self.is_framework = self.is_framework or has_reward
        if "train_runtime" in row:
            self._trainer_finished()
        elif count or has_step:
            self._add("dicts", {"step": count[1]} | row if count else row)
        else:
            is_timed = "epoch" in row or self.progress.positions
            self._trainer_row(row if is_timed else row | _leading_time(before))
        self.has_reward |= has_reward
        return True

    def _trainer_row(self, row: dict[str, Any]) -> None:
        if "loss" in row or not (row.get("phase") == "eval" or any(key.startswith("eval") for key in row)):
            self.progress.mark_row(after_erasing=self.is_erased)
            # Where there is a bar, rows may be flushed after the traceback, and prove nothing.
            if not self.progress.positions:
                self._moved(len(self.progress.at_rows))
        self._keep("trainer", row | {"step": len(self.progress.at_rows)})

    def _trainer_finished(self) -> None:
        self.errors.is_finished = self.has_reward or self.errors.is_finished
        if not self.has_reward and self.logs["trainer"].size:
            # SFT has ended. It is kept in case nothing follows it, and RL starts with fresh bars.
            if steps := self.progress.steps():
                self.logs["trainer"].renumber("step", [0, *steps])
            self.logs["sft"], self.logs["trainer"], self.progress = (
                self.logs["trainer"],
                RawLog(self.path),
                ProgressBars(),
            )

    def _grid(self, line: str) -> bool:
        misfits = self.grid.misfits
        if row := self.grid.row(line):
            self._add("grid", row)
        self.logs["grid"].lose(self.grid.misfits - misfits)
        return bool(row)

    def _free_text(self, line: str) -> bool:
        line = self.outline.spelt_out(line)
        lower = line.lower()
        if not (SIGNAL_WORD.search(lower) or STEP_WORD.search(lower)) or not (row := key_values.free_row(line)):
            return False
        counters = {key: value for key, value in row.items() if step_rank(key)}
        others = [key for key in row if key not in counters]
        measured = next((key for key in others if SIGNAL_WORD.search(key.lower())), None)
        if counters and (measured or len(others) < 2):
            self.heading = counters
        if not measured:
            if counters and len(others) >= 2 and re.search("[=|]", line):
                self._keep("lines", row)  # no name is known, but --map may name one
            return False
        if not self.heading and (not ASSIGNMENT.search(line) or "weight" in lower):
            return False  # prose, or the settings before the first step
        if EVAL_WORD.search(lower.partition(measured.lower())[0]):
            for dialect in ("lines", "blocks"):
                self._keep(dialect, {"phase": "eval"} | self.heading | row)
        elif counters:
            self._add("lines", row)
            self._keep("blocks", row)
        elif self.heading or (len(row) > 1 and ("rew" in lower or "loss" in lower)):
            self._add("blocks", self.heading | row if self.heading else row | _leading_time(line))
        return bool(counters)

    def _keep(self, dialect: str, row: dict[str, Any]) -> None:
        log = self.logs[dialect]
        log.add(row)
        if log.size > len(log.lines):
            log.lines.append(self.line)

    def _add(self, dialect: str, row: dict[str, Any]) -> None:
        self._keep(dialect, row)
        counter = row.get("step", next((value for key, value in row.items() if step_rank(key)), None))
        step = parse_number("step", counter) if isinstance(counter, str) else counter
        if isinstance(step, int | float) and 0 <= step < 1e15 and (int(step) != self.step or dialect != "blocks"):
            self._moved(int(step))

    def _moved(self, step: int) -> None:
        self.errors.moved(restarted=self.step is None or step <= self.step)
        self.step = step

    def _close_box(self) -> None:
        self._keep("boxes", self.box)
        self.box = {}


def _leading_time(line: str) -> dict[str, str]:
    """Return the time that a logger put before a line, which orders rows that have no step."""
    return {"time of the line": time[1]} if (time := LEADING_TIME.match(line)) else {}


@lru_cache(maxsize=256)
def _kind_of_dict(keys: tuple[str, ...]) -> tuple[bool, bool, bool]:
    """Whether a printed dict holds measurements rather than settings, its own step, and a reward."""
    said = {word for key in keys for word in words(key)}
    return bool(said & METRIC_WORDS), any(map(counts_updates, keys)), "reward" in said


def _worth(log: RawLog) -> tuple[bool, bool, bool, bool, int, bool]:
    """A framework's rows with a reward beat any others; then come a reward, a framework, more signals."""
    columns = log.columns()
    framework = framework_of(Keys(columns))
    points = {signal: len(columns[choice.key].rows) for signal, choice in choose(columns, framework, {}).items()}
    is_known = framework != "custom" and bool(points)
    curves = sum(count > 1 for count in points.values())
    return (
        is_known and "reward" in points,
        points.get("reward", 0) > 4,
        is_known,
        "reward" in points,
        curves,
        log.size > 0,
    )
