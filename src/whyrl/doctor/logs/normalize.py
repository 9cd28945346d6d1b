"""Turn a `RawLog` into `Run`s: split it into runs, map its keys to signals, and reduce its rows to one per step."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from whyrl.doctor.logs.fixups import STEP_FIXUPS, MutableSignals, apply_framework_fixups
from whyrl.doctor.logs.keys import KeyChoice, KeyIndex, detect_framework, is_eval, map_keys, split_words, step_rank
from whyrl.doctor.logs.omissions import Omissions
from whyrl.doctor.logs.raw_log import MAX_DEPTH, MAX_KEY_LENGTH, MAX_KEYS, MAX_RUNS, RawLog
from whyrl.doctor.logs.settings import to_recipe_settings
from whyrl.doctor.logs.steps import (
    assign_steps,
    find_restarts,
    find_row_order,
    find_step_key,
    is_averaged,
    reduce_by_step,
)
from whyrl.doctor.logs.values import Column, Columns, ResolvedColumns, is_counter, select_rows
from whyrl.formatting import counted
from whyrl.runs import Run, Signal

KeyMapping = Mapping[str, str]  # the user's `--map`: a key of the log to a signal, `step` or `ignore`
Method = Literal["rl", "distill", "sft", "dpo", "unknown"]

NOT_NUMBERS = "holds no plain numbers"
ALMOST_NUMBER = re.compile(r"[^\w]{0,3}\d[\d.,' ]{0,30}\D{0,8}")
RL_FRAMEWORKS = ("verl", "slime", "areal", "prime-rl", "openrlhf", "skyrl", "nemo-rl", "art")
RL_SIGNALS = frozenset({"reward_std", "zero_variance", "kl", "mismatch", "clip_fraction", "response_length"})
RL_WORDS = frozenset({"reward", "advantage", "advantages", "rollout", "grpo", "ppo", "pg", "policy", "actor"})
DPO_WORDS = frozenset({"chosen", "rejected", "dpo", "orpo", "kto", "simpo"})
ITEM_COUNTS = [{"num", "examples"}, {"n", "examples"}, {"num", "samples"}, {"n", "samples"}, {"n"}, {"count"}]


def normalize(log: RawLog, mapping: KeyMapping) -> list[Run]:
    """Return the runs in a log. A run's name is its label within the log, and is empty unless the log holds several."""
    resolved = log.resolve_columns()
    columns = dict(resolved.columns)
    labels = {key: columns.pop(key) for key in log.label_codes if key in columns}
    framework = detect_framework(KeyIndex(columns))
    if log.framework == "whyrl" or (log.framework and framework in ("custom", "trl")):
        framework = log.framework
    with np.errstate(all="ignore"):  # NaN and infinity are data here
        runs = _split_runs(log, columns, labels, framework, mapping)
        return [RunBuilder(log, resolved, part, framework, mapping).build(name) for name, part in runs.items()]


class RunBuilder:
    """Builds one `Run` from its columns of a log. `build` lists the stages, which each refine `columns`."""

    def __init__(
        self, log: RawLog, resolved: ResolvedColumns, columns: Columns, framework: str, mapping: KeyMapping
    ) -> None:
        self.log, self.resolved, self.columns, self.framework, self.mapping = log, resolved, columns, framework, mapping
        self.chosen = map_keys(columns, framework, mapping)  # the key behind each signal
        self.config = _constant_columns(columns) | log.config
        self.settings = to_recipe_settings(self.config)
        self.notes = log.notes + self._unparsed_column_notes() + _skipped_data_notes(log)
        self.omissions = Omissions(log)

    def build(self, name: str) -> Run:
        log, method = self.log, _infer_method(self.columns, self.chosen, self.framework, self.mapping)
        if method in ("sft", "dpo"):
            self.chosen = {signal: choice for signal, choice in self.chosen.items() if not signal.startswith("reward")}
        run = Run(name, self.framework, {}, method, self.settings, samples=log.samples.kept(), crash=log.crash)
        run = replace(run, config=_constant_texts(log, self.columns) | self.config)
        if not (self.chosen and self._choose_step_key()):
            return replace(run, notes=self.notes, unmapped=list(self.columns))
        self._drop_rows_without_step()
        self._sort_rows()
        self._drop_placeholder_row()
        self._assign_steps()
        signals = self._build_signals()
        self._count_omissions(signals)

        training_steps = self.steps[self.main_column.rows]
        last_step = int(training_steps[-1])  # some loops number the evaluation before training -1
        if last_step > 2 * self.settings.get("train.steps", np.inf):  # `max_steps` may also mean an agent's turns
            del self.settings["train.steps"]
        used = {self.step_key, *(signal.key for signal in signals.values())}
        return replace(
            run,
            signals=signals,
            notes=self.omissions.notes + self.notes,
            unread=self.omissions.unread,
            crash=log.crash and replace(log.crash, step=last_step if last_step >= 0 else None),
            step_key=self.step_key or "",
            eval_items=_eval_set_sizes(self.columns, signals),
            restarts=find_restarts(training_steps),
            unmapped=[key for key in self.columns if key not in used],
        )

    @property
    def main_column(self) -> Column:
        return self.columns[_main_key(self.columns, self.chosen)]

    def _choose_step_key(self) -> bool:
        """Choose the key that counts steps. Return False for completions of one unknown step, which are no curve."""
        self.is_dump = self.log.sample_rows >= len(self.main_column.rows)  # each row is one completion
        self.step_key = find_step_key(self.columns, self.main_column, self.mapping, self.is_dump)
        if self.step_key is None and not self.is_dump:
            key = next((key for key in (*self.log.text_examples, *self.columns) if is_counter(key)), None)
            reason = f"`{key}` does not give each row a whole step" if key else "No key counts steps"
            self.notes.append(f"{reason}, so rows are numbered from 1. To name one, use --map KEY=step.")
        elif self.step_key in self.resolved.assumptions:
            self.notes.append(self.resolved.assumptions[self.step_key])
        return self.step_key is not None or not self.is_dump

    def _drop_rows_without_step(self) -> None:
        if self.step_key is not None:
            self.columns = self.omissions.drop_rows_without_step(self.columns, self.step_key, self.main_column)
            self.chosen = {signal: choice for signal, choice in self.chosen.items() if choice.key in self.columns}

    def _sort_rows(self) -> None:
        """Put the rows in the order in which they were logged. `positions` maps a row of the file to its new place."""
        log = self.log
        order = find_row_order(log, self.columns, self.step_key if log.has_own_steps else None, self.main_column)
        self.positions = np.arange(log.size) if order.positions is None else order.positions
        self.notes += [order.note] if order.note else []
        if order.positions is not None:
            self.columns = {key: column.reordered(self.positions) for key, column in self.columns.items()}
            if self.step_key and not log.has_own_steps:  # it only numbered the rows in their old order
                del self.columns[self.step_key]
                self.step_key = None

    def _drop_placeholder_row(self) -> None:
        """Drop a last row of zeros, which a callback that writes `logs.get(key, 0)` makes of the Trainer's summary."""
        columns = {signal: self.columns[choice.key] for signal, choice in self.chosen.items()}
        last = max(column.rows[-1] for column in columns.values())
        in_last_row = [column for column in columns.values() if column.rows[-1] == last]
        is_zeros = len(in_last_row) > 1 and all(len(each.rows) > 1 and not each.values[-1] for each in in_last_row)
        counters = [column for key, column in self.columns.items() if "step" in split_words(key) and step_rank(key)]
        repeats_step = any(len(column.rows) > 1 and column.values[-1] == column.values[-2] for column in counters)
        has_no_tokens = "response_length" in columns and columns["response_length"].values[-1] == 0
        if is_zeros and (repeats_step or has_no_tokens):
            self.notes.append("The last row is all zeros, and is taken for a placeholder.")
            self.columns = select_rows(self.columns, np.arange(self.log.size) != last)

    def _assign_steps(self) -> None:
        self.steps = assign_steps(self.columns, self.step_key, self.main_column, self.log.size)
        if fix_steps := STEP_FIXUPS.get(self.framework):
            fix_steps(self.columns, self.main_column, self.steps)

    def _build_signals(self) -> dict[str, Signal]:
        signals = {signal: self._series(choice.key, signal, choice.unit) for signal, choice in self.chosen.items()}
        mapped_by_user = {name: signal for name, signal in signals.items() if signal.key in self.mapping}
        keys = KeyIndex(self.columns.keys() - self.mapping.keys())
        mutable = MutableSignals(signals, keys, self._series, self.config, self.settings, self.notes)
        apply_framework_fixups(mutable, self.framework)
        return signals | mapped_by_user

    def _series(self, key: str, signal: str = "", unit: str = "") -> Signal:
        """Reduce a column to one value per step."""
        column = self.columns[key]
        if self.is_dump and np.isfinite(column.values).any():  # one unscored completion must not make the mean NaN
            column = column.where(np.isfinite(column.values))
        steps = self.steps[column.rows]
        average = self.is_dump or is_averaged(steps)
        return Signal(key, *reduce_by_step(steps, column.values, average=average, largest=signal == "ratio_max"), unit)

    def _count_omissions(self, signals: Mapping[str, Signal]) -> None:
        main_key, steps = _main_key(self.columns, self.chosen), self.steps[self.main_column.rows]
        self.omissions.count_skipped_cells(signals, main_key, self.steps[self.positions])
        self.omissions.count_repeats(main_key, steps, is_averaged=self.is_dump or is_averaged(steps))
        if "reward" in signals and self.step_key in self.columns and self.framework != "whyrl":
            self.omissions.check_reward_reaches_end(signals["reward"], self.steps[self.columns[self.step_key].rows])
        is_reversed = bool(self.positions[0] > self.positions[-1])
        self.omissions.check_unread_fraction(self.resolved.columns[main_key].rows, is_reversed=is_reversed)

    def _unparsed_column_notes(self) -> list[str]:
        """Report each signal whose values are all written like `(0.5)`, or like `1,234` with an ambiguous comma."""
        texts, ambiguous = self.log.text_examples, self.resolved.ambiguous
        cells = {key: cell for key, cell in texts.items() if key not in self.columns and ALMOST_NUMBER.fullmatch(cell)}
        cells |= ambiguous
        choices = map_keys([*self.columns, *cells], self.framework, self.mapping) if cells else {}
        doubt = ", whose comma may be a decimal mark or group thousands"
        return [
            f"`{key}` {NOT_NUMBERS}, but values such as {cells[key]!r}{doubt * (key in ambiguous)}. "
            "Write them as -1234.5, with no unit or grouping."
            for choice in choices.values()
            if (key := choice.key) in cells
        ]


def _split_runs(
    log: RawLog, columns: Columns, labels: Columns, framework: str, mapping: KeyMapping
) -> dict[str, Columns]:
    """Split the columns by run. A label counts only if it explains repeated steps: a resumed run may change its id."""
    varying = {key: column for key, column in labels.items() if 1 < len(log.label_codes[key]) <= MAX_RUNS}
    if log.sample_rows == log.size:  # beside a completion, `label`, `name` and `seed` are the sample's
        varying = {key: column for key, column in varying.items() if split_words(key)[0] in ("run", "experiment")}
    if not varying or not columns:
        return {log.label: columns}
    main_column = columns[_main_key(columns, map_keys(columns, framework, mapping))]
    step_key = find_step_key(columns, main_column, mapping, is_dump=False)
    steps = assign_steps(columns, step_key, main_column, log.size)[main_column.rows]
    group = np.zeros(log.size, dtype=np.int64)
    names = [""]
    for key, column in varying.items():
        code = np.zeros(log.size, dtype=np.int64)
        code[column.rows] = column.values + 1
        pairs, finer = np.unique(np.stack([group, code], axis=1), axis=0, return_inverse=True)
        before, after = (len(np.unique(np.stack([by[main_column.rows], steps]), axis=1).T) for by in (group, finer))
        if after > 1.1 * before and len(pairs) <= min(MAX_RUNS, after / 2):
            label_texts = ["", *log.label_codes[key]]
            group, names = finer, [f"{names[old]} {label_texts[new]}".strip() for old, new in pairs]
    parts = {}
    for index, name in enumerate(names):
        if np.any(group[main_column.rows] == index) or name:
            parts[f"{log.label} {name}".strip()] = select_rows(columns, group == index)
    return parts


def _skipped_data_notes(log: RawLog) -> list[str]:
    notes = [f"Skipped {counted(log.summary_rows, 'row')} of closing summary."] if log.summary_rows else []
    if log.has_excess_keys:
        limits = f"{MAX_KEYS:,} keys, {MAX_KEY_LENGTH} characters and {MAX_DEPTH} levels"
        notes.append(f"Skipped the keys that are past the limits of {limits}.")
    if log.samples.seen > (kept := len(log.samples.kept())):
        notes.append(f"Kept {kept:,} of {log.samples.seen:,} completions, spread over the run.")
    return notes


def _main_key(columns: Columns, chosen: Mapping[str, KeyChoice]) -> str:
    """Return the key whose rows are the training rows: the reward, or else the key with the most rows."""
    if "reward" in chosen:
        return chosen["reward"].key
    keys = [choice.key for choice in chosen.values()] or list(columns)
    return max(keys, key=lambda key: len(columns[key].rows))


def _infer_method(columns: Columns, chosen: Mapping[str, KeyChoice], framework: str, mapping: KeyMapping) -> Method:
    words = {word for key in columns for word in split_words(key)}
    reward = set(split_words(chosen["reward"].key)) if "reward" in chosen else set()
    if "reward" in mapping.values():
        return "rl"
    if words & DPO_WORDS and not {"reward_std", "response_length"} & chosen.keys() and "reward" not in columns:
        return "dpo"
    if "teacher_kl" in chosen and ("reward" not in chosen or not columns[chosen["reward"].key].values.any()):
        return "distill"
    is_supervised = "loss" in chosen and "accuracy" in reward  # a loss beside an accuracy is supervised learning too
    if words & RL_WORDS or RL_SIGNALS & chosen.keys() or (reward and not is_supervised):
        return "rl"
    if "loss" in chosen:
        return "sft"
    return "rl" if framework in RL_FRAMEWORKS else "unknown"


def _constant_columns(columns: Columns) -> dict[str, Any]:
    """Return the columns that never change, since custom training loops often repeat their settings in every row."""
    eligible = {key: column.values for key, column in columns.items() if len(column.rows) > 2 and not is_eval(key)}
    return {key: float(values[0]) for key, values in eligible.items() if "/" not in key and np.all(values == values[0])}


def _constant_texts(log: RawLog, columns: Columns) -> dict[str, str]:
    """Return the texts that never change over the rows of `columns`, which are one run of the log."""
    first = min((column.rows[0] for column in columns.values() if len(column.rows)), default=0)
    last = max((column.rows[-1] for column in columns.values() if len(column.rows)), default=0)
    constant: dict[str, str] = {}
    for key, changes in log.text_changes.items():
        rows = np.frombuffer(log.texts[key])
        rows = rows[(rows >= first) & (rows <= last)]
        if len(rows) > 2 and len(changes) <= MAX_RUNS and not is_eval(key):
            *_, (since, text) = (change for change in changes if change[0] <= rows[-1])
            constant |= {key: text} if since <= rows[0] else {}
    return constant


def _eval_set_sizes(columns: Columns, signals: Mapping[str, Signal]) -> dict[str, int]:
    sets = [name for name in signals if name.startswith("eval/")]
    keys = [key for key in columns if is_eval(key) and set(split_words(key)) - {"eval"} in ITEM_COUNTS]
    counts = [columns[key].values[-1] for key in keys]
    return {sets[0]: int(counts[0])} if len(sets) == 1 and counts and 1 <= counts[0] < 1e9 else {}
