"""Every format is parsed into a `RawLog`: rows of numbers under the log's own keys, before any key has a meaning."""

import math
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date, time
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from whyrl.doctor.logs.keys import reward_rank, split_words, step_rank
from whyrl.doctor.logs.rollout_records import Record, completion_key, to_records, trainer_of
from whyrl.doctor.logs.samples import SampleBuffer, to_sample
from whyrl.doctor.logs.values import (
    Column,
    FormattedNumber,
    NotationTracker,
    ResolvedColumns,
    is_counter,
    looks_like_time,
    parse_number,
)
from whyrl.errors import InputError
from whyrl.files.numbers import MISSING, to_number
from whyrl.files.tables import find_column
from whyrl.runs import Crash

MAX_KEYS = 5000
MAX_KEY_LENGTH = 200
MAX_DEPTH = 8
MAX_RUNS = 200

KIND_KEYS = ("type", "phase", "split", "mode", "event", "kind", "stage", "record_type", "event_type", "log_type")
RUN_KEYS = (
    *("run_name", "run", "run_id", "experiment", "experiment_name", "exp", "exp_name", "name", "label", "variant"),
    *("method", "algorithm", "algo", "condition", "arm", "config", "setting", "model", "model_name", "seed"),
)
SET_KEYS = ("dataset", "benchmark", "eval_set", "data_source")
NAME_KEYS = ("metric", "metric_name", "tag", "key", "variable", "series", "name")
VALUE_KEYS = ("value", "metric_value", "scalar")
WRAPPERS = frozenset({"data", "metrics", "logs", "log", "stats", "scalars", "values", "payload"})
CONFIG_KEYS = frozenset({"config", "args", "cfg", "hparams", "hyperparameters", "settings"})
SUMMARY_KINDS = frozenset({("summary",), ("final",), ("final", "summary"), ("train", "end"), ("run", "summary")})
PLACEHOLDERS = MISSING | {"no log", "--"}  # texts which say that nothing was measured
MAX_EXAMPLE = 60
# The rows of these trainers are episodes, whose many nested numbers are not metrics.
NESTED_ROLLOUTS = frozenset({"nemo-gym", "verifiers", "nemo-rl", "art"})

Cell = TypeVar("Cell")
RowsByKey = dict[str, "array[float]"]  # a position between two rows is the number halfway between them
_rows_by_key: Callable[[], RowsByKey] = partial(defaultdict, partial(array, "d"))


@dataclass(frozen=True)
class KeyRoles:
    """The keys of a row that say what kind of row it is, rather than hold a measurement."""

    is_summary: bool
    kinds: tuple[str, ...]
    eval_flags: tuple[str, ...]
    runs: tuple[str, ...]
    eval_set: str | None
    long_form: tuple[str, str] | None


@dataclass
class RawLog:
    """The rows of one log. A parser calls `add` for each row, and `normalize` reads the result as columns."""

    path: Path
    label: str = ""  # which run this is, where the file holds several
    framework: str = ""  # set if the format or a banner identifies it, since the keys may not
    config: dict[str, Any] = field(default_factory=dict)  # under dotted keys, as the framework spells them
    samples: SampleBuffer = field(default_factory=SampleBuffer)
    crash: Crash | None = None
    notes: list[str] = field(default_factory=list)
    size: int = 0
    sample_rows: int = 0
    lines: "array[int]" = field(default_factory=lambda: array("q"))  # the line number of each row, in console output
    lost_rows: list[float] = field(default_factory=list)  # the position of each unreadable row among the others
    summary_rows: int = 0  # rows with a reward that were left out as closing summaries
    has_own_steps: bool = True  # false if `step` only numbers the rows in file order
    has_excess_keys: bool = False  # whether a key was left out because of a limit
    texts: RowsByKey = field(default_factory=_rows_by_key)  # the cells that hold text
    placeholders: RowsByKey = field(default_factory=_rows_by_key)  # such as `n/a`
    empty_cells: RowsByKey = field(default_factory=_rows_by_key)  # null or empty
    text_examples: dict[str, str] = field(default_factory=dict)  # the first text under each key
    # By key, each row at which the text changes, and the new text. One that keeps changing is not followed further.
    text_changes: dict[str, list[tuple[float, str]]] = field(default_factory=lambda: defaultdict(list))
    times: dict[str, dict[int, str]] = field(default_factory=dict)  # by key and row, texts that give a date or a time
    notation: NotationTracker = field(default_factory=NotationTracker)
    # A run's name is stored as a number, so that it is a column like any other.
    label_codes: dict[str, dict[str, int]] = field(default_factory=lambda: defaultdict(dict))
    # Rows with the same keys share two flat arrays: 8 bytes per value, where one dict per row would take 100.
    _blocks: dict[tuple[str, ...], tuple["array[int]", "array[float]"]] = field(default_factory=dict)
    _fast_keys: tuple[str, ...] = ()  # the keys of the latest row that held only numbers
    _fast_counters: tuple[str, ...] = ()  # those among them that count steps
    _spellings: dict[str, str] = field(default_factory=dict)  # a long table's metric names, by their lower case

    def add(self, record: Mapping[str, Any]) -> None:
        """Add one logged row. It may be nested or flat, wide or long, with numbers as numbers or as text."""
        if self._add_fast(record):
            return
        if trainer_of(tuple(record)) in NESTED_ROLLOUTS and (episodes := to_records(record)):
            for episode in episodes:
                self.add_episode(episode)
        else:
            self._add_general(record)

    def add_episode(self, record: Record) -> None:
        """Add a record of `read_rollouts` as a sample, and as a row of the numbers that steps are averaged from."""
        sample = to_sample(record if self.samples.step is None else record | {"step": self.samples.step})
        self.samples.add(sample)
        numbers = {"step": sample.step, "reward": sample.reward, "truncated": sample.truncated}
        numbers |= {"response_length": record.get("length")}
        numbers |= {f"reward/{name}": value for name, value in sample.components.items()}
        known = {key: number for key, value in numbers.items() if (number := to_number(value)) is not None}
        self._append(known)
        self.sample_rows += bool(known)

    def mark_lost(self, count: int = 1) -> None:
        """Record that `count` unreadable rows follow the latest row."""
        self.lost_rows += [self.size - 0.5] * count

    def mark_damaged_bytes(self, damaged_spans: list[tuple[int, int]], total: int) -> None:
        """Record the damaged spans of a binary file, each as the number of rows before it and its size in bytes."""
        if not (damaged := sum(size for _, size in damaged_spans)):
            return
        self.notes.append(f"Skipped {damaged:,} of the {total:,} bytes of {self.path.name}, which are damaged.")
        rows_per_byte = self.size / max(total - damaged, total / 10)
        for before, size in damaged_spans:
            self.lost_rows += [before - 0.5] * round(size * rows_per_byte)

    def _add_general(self, record: Mapping[str, Any]) -> None:
        numbers: dict[str, float] = {}
        texts: dict[str, str] = {}
        self._flatten(record, "", numbers, texts, MAX_DEPTH)
        empty_cells = [key for key, text in texts.items() if not text]
        texts = {key: text for key, text in texts.items() if text}
        if math.isnan(numbers.get("train_runtime", 0)):  # pandas has padded the Trainer's history with NaN
            numbers = {key: value for key, value in numbers.items() if not math.isnan(value)}
        roles = _find_roles((*numbers, *texts))
        kinds = [split_words(texts[key][:MAX_KEY_LENGTH]) for key in roles.kinds if key in texts]
        if roles.is_summary or SUMMARY_KINDS.intersection(kinds):
            self.summary_rows += any(map(reward_rank, numbers))
            return
        is_flagged = any(numbers.pop(key) for key in roles.eval_flags if numbers.get(key) in (0, 1))
        is_eval = is_flagged or any("eval" in kind or kind == ("held", "out") for kind in kinds)
        if completion_key(tuple(record)) and not is_eval:
            seen = self.samples.seen
            self.samples.add_record(record, numbers)
            self.sample_rows += self.samples.seen > seen
            if self.samples.step is not None and self.samples.seen > seen:
                numbers.setdefault("step", self.samples.step)
        if roles.long_form:
            self._long_to_wide(*roles.long_form, numbers, texts)
        if is_eval:
            eval_set = texts.get(roles.eval_set or "", "")[:MAX_KEY_LENGTH]
            numbers, empty_cells = _prefix_eval_keys(numbers, eval_set), []
            texts = {key: texts[key] for key in roles.runs if key in texts} | _prefix_eval_keys(texts, eval_set)
        for key in roles.runs:
            if name := texts.get(key) or (key in numbers and f"{key}={numbers.pop(key):g}"):
                numbers[key] = self.label_codes[key].setdefault(name, len(self.label_codes[key]))
        self._record_texts(texts, empty_cells if numbers else [], self.size if numbers else self.size - 0.5)
        self._append(numbers)
        is_all_numbers = not (texts or roles.runs or roles.long_form) and list(record) == list(numbers)
        if is_all_numbers and not completion_key(tuple(record)) and self._fast_keys != tuple(numbers):
            self._fast_keys, self._fast_counters = tuple(numbers), tuple(filter(is_counter, numbers))

    def _record_texts(self, texts: Mapping[str, str], empty_cells: list[str], row: float) -> None:
        for key in empty_cells:
            if key in self.empty_cells or len(self.empty_cells) < MAX_KEYS:
                self.empty_cells[key].append(row)
        for key, text in texts.items():
            if key not in self.text_examples:
                if len(self.text_examples) == MAX_KEYS:
                    continue
                self.text_examples[key] = text[:MAX_EXAMPLE]
                if looks_like_time(text) and completion_key((key,)) is None:
                    self.times[key] = {}
            self.texts[key].append(row)
            changes, brief = self.text_changes[key], text if len(text) <= MAX_KEY_LENGTH else "(a long text)"
            if len(changes) <= MAX_RUNS and not (changes and changes[-1][1] == brief):
                changes.append((row, brief))
            if len(text) < 10 and text.lower() in PLACEHOLDERS:
                self.placeholders[key].append(row)
            elif key in self.times and row == self.size:
                self.times[key][self.size] = text[:MAX_EXAMPLE]

    def columns(self) -> dict[str, Column]:
        return self.resolve_columns().columns

    def resolve_columns(self) -> ResolvedColumns:
        """Return the columns, with the assumptions that were needed to read their numbers."""
        pieces: dict[str, list[Column]] = defaultdict(list)
        for keys, (rows, values) in self._blocks.items():
            numbers = np.frombuffer(rows, dtype=np.int64)
            table = np.frombuffer(values).reshape(len(rows), len(keys))
            for index, key in enumerate(keys):
                if len(key) <= MAX_KEY_LENGTH and (key in pieces or len(pieces) < MAX_KEYS):
                    pieces[key].append(Column(numbers, table[:, index]))
                else:
                    self.has_excess_keys = True
        with np.errstate(all="ignore"):  # NaN and infinity are data here
            return self.notation.resolve({key: _concatenate(columns) for key, columns in pieces.items()})

    def renumber(self, key: str, numbers: list[int]) -> None:
        """Replace each value of `key`, an index, with that entry of `numbers`."""
        for keys, (_, values) in self._blocks.items():
            if key in keys:
                column = np.frombuffer(values)[keys.index(key) :: len(keys)]
                column[:] = np.asarray(numbers)[column.astype(np.int64)]

    def _long_to_wide(self, name_key: str, value_key: str, numbers: dict[str, float], texts: dict[str, str]) -> None:
        """Turn {"metric": "reward", "value": 1} into {"reward": 1}, in place."""
        if name_key in texts and (value_key in numbers or value_key in texts):
            name = texts.pop(name_key)[: MAX_KEY_LENGTH + 1]
            name = self._spellings.setdefault(name.lower(), name)
            if value_key in numbers:
                numbers[name] = numbers.pop(value_key)
            else:
                texts[name] = texts.pop(value_key)

    def _add_fast(self, record: Mapping[str, Any]) -> bool:
        """Add a row of plain numbers whose keys are known to need no special handling. Return False for any other."""
        if not record or tuple(record) != self._fast_keys:
            return False
        for key in self._fast_counters:  # 1.000 may be a thousand
            if isinstance(record[key], str) and record[key].rstrip()[-4:-3] == ".":
                return False
        rows, values = self._blocks[self._fast_keys]
        try:
            values.fromlist(list(map(float, record.values())))
        except (TypeError, ValueError, OverflowError):
            return False
        rows.append(self.size)
        self.size += 1
        return True

    def _append(self, numbers: Mapping[str, float]) -> None:
        if not numbers:
            return
        keys = tuple(numbers)
        rows, values = self._blocks.get(keys) or self._blocks.setdefault(keys, (array("q"), array("d")))
        for key, number in numbers.items():
            if type(number) is FormattedNumber:
                self.notation.record(key, self.size, number)
        rows.append(self.size)
        values.fromlist(list(numbers.values()))
        self.size += 1

    def _flatten(
        self, record: Mapping[str, Any], prefix: str, numbers: dict[str, float], texts: dict[str, str], depth_left: int
    ) -> None:
        for key, value in record.items():
            name = prefix + key
            if len(name) > MAX_KEY_LENGTH:
                self.has_excess_keys = True
            elif type(value) is float:
                numbers[name] = value
            elif isinstance(value, dict):
                if key in CONFIG_KEYS:
                    self.config.update(flatten_config(value))
                elif depth_left:
                    self._flatten(value, prefix if key in WRAPPERS else f"{name}/", numbers, texts, depth_left - 1)
                else:
                    self.has_excess_keys = True
            elif (number := _to_scalar(name, value)) is not None:
                numbers[name] = number
            elif isinstance(value, str | date | time):
                texts[name] = str(value).strip()
            elif value is None:
                texts[name] = ""
            elif reward_rank(name) and not completion_key(tuple(record)):  # such as a list with a null in it
                texts[name] = "[...]" if value else ""


def _concatenate(columns: list[Column]) -> Column:
    if len(columns) == 1:
        return columns[0]
    rows = np.concatenate([column.rows for column in columns])
    order = np.argsort(rows, kind="stable")
    return Column(rows[order], np.concatenate([column.values for column in columns])[order])


def _prefix_eval_keys(numbers: Mapping[str, Cell], name: str = "") -> dict[str, Cell]:
    """Put an eval row's keys under `eval/`, to keep them apart from the same keys in training rows."""
    prefix = f"eval/{name}/" if name else "eval/"
    keep = [step_rank(key) or key in RUN_KEYS or (not name and split_words(key)[:1] == ("eval",)) for key in numbers]
    return {key if kept else prefix + key: value for kept, (key, value) in zip(keep, numbers.items(), strict=True)}


def check_run_count(count: int, path: Path) -> None:
    if count > MAX_RUNS:
        raise InputError(f"{path}: holds more than the limit of {MAX_RUNS} runs. Export fewer at a time.")


def flatten_config(tree: Mapping[str, Any], prefix: str = "", depth_left: int = MAX_DEPTH) -> Iterator[tuple[str, Any]]:
    """Yield the leaves of nested settings under dotted keys."""
    for key, value in tree.items():
        if not isinstance(value, dict):
            yield f"{prefix}{key}", value
        elif depth_left and len(f"{prefix}{key}") <= MAX_KEY_LENGTH:
            yield from flatten_config(value, f"{prefix}{key}.", depth_left - 1)


def _to_scalar(key: str, value: Any) -> float | None:
    if isinstance(value, list):  # one value per sample of the step
        with suppress(TypeError, OverflowError, ZeroDivisionError):
            return sum(value) / len(value)
        return None
    return parse_number(key, value) if isinstance(value, str) else to_number(value)


@lru_cache(maxsize=256)
def _find_roles(keys: tuple[str, ...]) -> KeyRoles:
    def among(wanted: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(key for name in wanted for key in keys if key.lower().replace(" ", "_") == name)

    name, value = find_column(keys, NAME_KEYS), find_column(keys, VALUE_KEYS)
    return KeyRoles(
        # The Hugging Face Trainer's closing row can repeat `reward`.
        is_summary=any(key.endswith("train_runtime") for key in keys),
        kinds=among(KIND_KEYS),
        eval_flags=among(("eval", "is_eval", "is_val", "is_validation")),
        runs=among(RUN_KEYS),
        eval_set=find_column(keys, SET_KEYS),
        long_form=(name, value) if name and value else None,
    )
