"""From a `Log`'s rows to `Run`s: split the runs, find the steps, and give each key its meaning."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from whyrl.doctor.logs import fixups, steps
from whyrl.doctor.logs.key_heuristics import counts_steps_of_samples, is_eval, step_rank, words
from whyrl.doctor.logs.keys import KeyChoice, Keys, choose, framework_of
from whyrl.doctor.logs.notation import Settled, is_counter
from whyrl.doctor.logs.omissions import Omissions, counted
from whyrl.doctor.logs.order import order_of
from whyrl.doctor.logs.raw_log import MAX_DEPTH, MAX_KEY_LENGTH, MAX_KEYS, MAX_RUNS, Column, RawLog
from whyrl.doctor.logs.settings import recipe_keys
from whyrl.runs import Run, Signal

Columns = dict[str, Column]
Method = Literal["rl", "distill", "sft", "dpo", "unknown"]

NOT_NUMBERS = "holds no plain numbers"
ALMOST_A_NUMBER = re.compile(r"[^\w]{0,3}\d[\d.,' ]{0,30}\D{0,8}")
RL_FRAMEWORKS = ("verl", "slime", "areal", "prime-rl", "openrlhf")
RL_SIGNALS = frozenset({"reward_std", "zero_variance", "kl", "mismatch", "clip_fraction", "response_length"})
RL_WORDS = frozenset({"reward", "advantage", "advantages", "rollout", "grpo", "ppo", "pg", "policy", "actor"})
DPO_WORDS = frozenset({"chosen", "rejected", "dpo", "orpo", "kto", "simpo"})
ITEM_COUNTS = [{"num", "examples"}, {"n", "examples"}, {"num", "samples"}, {"n", "samples"}, {"n"}, {"count"}]


def normalize(log: RawLog, mapping: Mapping[str, str]) -> list[Run]:
    """A run's name is its label within the log: empty, unless the log holds several."""
    settled = log.settled()
    columns = dict(settled.columns)
    labels = {key: columns.pop(key) for key in log.codes if key in columns}
    framework = framework_of(Keys(columns))
    if log.framework == "whyrl" or (log.framework and framework in ("custom", "trl")):
        framework = log.framework
    with np.errstate(all="ignore"):  # NaN and infinity are data here
        parts = _split(log, columns, labels, framework, mapping)
        return [_run(log, settled, name, part, framework, mapping) for name, part in parts.items()]


def _split(
    log: RawLog, columns: Columns, labels: Columns, framework: str, mapping: Mapping[str, str]
) -> dict[str, Columns]:
    """A label tells runs apart only if it explains why steps repeat: a resumed run may change its id."""
    varying = {key: column for key, column in labels.items() if 1 < len(log.codes[key]) <= MAX_RUNS}
    if log.sample_rows == log.size:  # beside a completion, `label`, `name` and `seed` are the sample's
        varying = {key: column for key, column in varying.items() if words(key)[0] in ("run", "experiment")}
    if not varying or not columns:
        return {log.label: columns}
    anchor = _anchor(columns, choose(columns, framework, mapping))
    counter = _counter(columns, anchor, mapping)
    at = steps.steps_of_rows(columns, counter, anchor, log.size)[anchor.rows]
    group = np.zeros(log.size, dtype=np.int64)
    names = [""]
    for key, column in varying.items():
        code = np.zeros(log.size, dtype=np.int64)
        code[column.rows] = column.values + 1
        pairs, finer = np.unique(np.stack([group, code], axis=1), axis=0, return_inverse=True)
        before, after = (len(np.unique(np.stack([by[anchor.rows], at]), axis=1).T) for by in (group, finer))
        if after > 1.1 * before and len(pairs) <= min(MAX_RUNS, after / 2):
            spelt = ["", *log.codes[key]]
            group, names = finer, [f"{names[old]} {spelt[new]}".strip() for old, new in pairs]
    parts = {}
    for index, name in enumerate(names):
        if np.any(group[anchor.rows] == index) or name:
            part = {key: column.where(group[column.rows] == index) for key, column in columns.items()}
            parts[f"{log.label} {name}".strip()] = {key: column for key, column in part.items() if len(column.rows)}
    return parts


def _run(log: RawLog, settled: Settled, name: str, columns: Columns, framework: str, mapping: Mapping[str, str]) -> Run:
    chosen = choose(columns, framework, mapping)
    notes = log.notes + _unread_columns(log, settled, columns, framework, mapping) + _left_out(log)
    method = _method(columns, chosen, mapping)
    if method == "unknown" and framework in RL_FRAMEWORKS:
        method = "rl"
    if method in ("sft", "dpo"):
        chosen = {signal: choice for signal, choice in chosen.items() if not signal.startswith("reward")}
    config = _constants(columns) | log.config
    settings = recipe_keys(config)
    run = Run(name, framework, {}, method, settings, samples=log.samples.kept(), crash=log.crash, notes=notes)
    if log.samples.seen > len(run.samples):
        notes.append(f"Kept {len(run.samples):,} of {log.samples.seen:,} completions, spread over the run.")
    if not chosen:
        return replace(run, unmapped=list(columns))

    omissions = Omissions(log)
    anchor = _anchor(columns, chosen)
    is_dump = log.sample_rows >= len(anchor.rows)
    counter = _counter(columns, anchor, mapping, is_dump=is_dump)
    if counter is None and is_dump:
        return replace(run, unmapped=list(columns))  # completions of one unknown step are not a curve
    if counter is None:
        notes.append(_why_numbered(log, columns))
    else:
        columns = omissions.without_bad_steps(columns, counter, anchor)
        chosen = {signal: choice for signal, choice in chosen.items() if choice.key in columns}
        notes += [settled.assumed[counter]] if counter in settled.assumed else []
    order = order_of(log, columns, counter if log.has_own_steps else None, _anchor(columns, chosen))
    places = np.arange(log.size) if order.places is None else order.places
    if order.places is not None:
        columns = {key: column.moved(places) for key, column in columns.items()}
        if counter and not log.has_own_steps:
            del columns[counter]
            counter = None
    notes += [order.note] if order.note else []
    columns = _without_placeholder(columns, chosen, notes)
    anchor_key = _anchor_key(columns, chosen)
    anchor = columns[anchor_key]
    at = steps.steps_of_rows(columns, counter, anchor, log.size)
    if framework == "slime":
        _updates_to_rollouts(columns, anchor, at)

    def series(key: str, signal: str = "", unit: str = "") -> Signal:
        column = columns[key]
        if is_dump:  # one unscored completion does not make the step's mean NaN
            column = column.where(np.isfinite(column.values)) if np.isfinite(column.values).any() else column
        average = is_dump or steps.is_averaged(at[column.rows])
        return Signal(
            key, *steps.by_step(at[column.rows], column.values, average=average, largest=signal == "ratio_max"), unit
        )

    signals = {signal: series(choice.key, signal, choice.unit) for signal, choice in chosen.items()}
    forced = {signal: signals[signal] for signal, choice in chosen.items() if choice.key in mapping}
    fixups.apply_framework_fixups(
        fixups.MutableSignals(signals, Keys(columns.keys() - mapping.keys()), series, config, settings, notes),
        framework,
    )
    signals |= forced
    omissions.count_cells(signals, anchor_key, at[places])
    omissions.count_repeats(anchor_key, at[anchor.rows], is_averaged=is_dump or steps.is_averaged(at[anchor.rows]))
    if "reward" in signals and counter in columns and framework != "whyrl":
        omissions.check_end(signals["reward"], at[columns[counter].rows])
    omissions.check_count(settled.columns[anchor_key].rows, is_reversed=bool(places[0] > places[-1]))
    used = {counter, *(signal.key for signal in signals.values())}
    last = int(at[anchor.rows[-1]])  # some loops number the evaluation before training -1
    return replace(
        run,
        signals=signals,
        notes=omissions.notes + notes,
        unread=omissions.unread,
        crash=log.crash and replace(log.crash, step=last if last >= 0 else None),
        step_key=counter or "",
        eval_items=_eval_items(columns, signals),
        restarts=steps.restarts(at[anchor.rows]),
        unmapped=[key for key in columns if key not in used],
    )


def _unread_columns(
    log: RawLog, settled: Settled, columns: Columns, framework: str, mapping: Mapping[str, str]
) -> list[str]:
    """A signal whose every value is spelt like `(0.5)`, or `1,234` with nothing to tell what the comma means."""
    cells = {key: cell for key, cell in log.examples.items() if key not in columns and ALMOST_A_NUMBER.fullmatch(cell)}
    cells |= settled.ambiguous
    lost = [choice.key for choice in choose([*columns, *cells], framework, mapping).values()] if cells else []
    doubt = ", whose comma may be a decimal mark or group thousands"
    return [
        f"`{key}` {NOT_NUMBERS}, but values such as {cells[key]!r}{doubt * (key in settled.ambiguous)}. "
        "Write them as -1234.5, with no unit or grouping."
        for key in lost
        if key in cells
    ]


def _left_out(log: RawLog) -> list[str]:
    notes = [f"Skipped {counted(log.summaries, 'row')} of closing summary."] if log.summaries else []
    if log.has_excess_keys:
        limits = f"{MAX_KEYS:,} keys, {MAX_KEY_LENGTH} characters and {MAX_DEPTH} levels"
        notes.append(f"Skipped the keys that are past the limits of {limits}.")
    return notes


def _why_numbered(log: RawLog, columns: Columns) -> str:
    key = next((key for key in (*log.examples, *columns) if is_counter(key)), None)
    reason = f"`{key}` does not give each row a whole step" if key else "No key counts steps"
    return f"{reason}, so rows are numbered from 1. To name one, use --map KEY=step."


def _anchor(columns: Columns, chosen: Mapping[str, KeyChoice]) -> Column:
    return columns[_anchor_key(columns, chosen)]


def _anchor_key(columns: Columns, chosen: Mapping[str, KeyChoice]) -> str:
    """The key whose rows are the training rows: the reward, or else the one with the most rows."""
    if "reward" in chosen:
        return chosen["reward"].key
    keys = [choice.key for choice in chosen.values()] or list(columns)
    return max(keys, key=lambda key: len(columns[key].rows))


def _counter(columns: Columns, anchor: Column, mapping: Mapping[str, str], *, is_dump: bool = False) -> str | None:
    named = next((key for key, target in mapping.items() if target == "step" and key in columns), None)
    candidates = [key for key in columns if key not in mapping and (counts_steps_of_samples(key) or not is_dump)]
    return named or steps.counter_of({key: columns[key] for key in candidates}, anchor)


def _updates_to_rollouts(columns: Columns, anchor: Column, at: steps.Steps) -> None:
    """slime numbers its `train/` rows by optimizer update, and the others by rollout."""
    if updates := columns.get("train/grad_norm") or columns.get("train/loss"):
        rollouts = at[anchor.rows].max() + 1
        # The last rollout may not have been trained on yet.
        at[updates.rows] //= max(int(np.ceil((at[updates.rows].max() + 1) / max(rollouts, 1))), 1)


def _without_placeholder(columns: Columns, chosen: Mapping[str, KeyChoice], notes: list[str]) -> Columns:
    """A callback that writes `logs.get(key, 0)` turns the Trainer's closing summary into a row of zeros."""
    last = max(columns[choice.key].rows[-1] for choice in chosen.values())
    ending = [columns[choice.key] for choice in chosen.values() if columns[choice.key].rows[-1] == last]
    counters = [column for key, column in columns.items() if "step" in words(key) and step_rank(key)]
    repeats = any(len(column.rows) > 1 and column.values[-1] == column.values[-2] for column in counters)
    is_empty = "response_length" in chosen and columns[chosen["response_length"].key].values[-1] == 0
    if (
        len(ending) < 2
        or any(column.values[-1] or len(column.rows) < 2 for column in ending)
        or not (repeats or is_empty)
    ):
        return columns
    notes.append("The last row is all zeros, and is taken for a placeholder.")
    return {key: kept for key, column in columns.items() if len((kept := column.where(column.rows != last)).rows)}


def _method(columns: Columns, chosen: Mapping[str, KeyChoice], mapping: Mapping[str, str]) -> Method:
    said = {word for key in columns for word in words(key)}
    reward = set(words(chosen["reward"].key)) if "reward" in chosen else set()
    if "reward" in mapping.values():
        return "rl"
    if said & DPO_WORDS and not {"reward_std", "response_length"} & chosen.keys() and "reward" not in columns:
        return "dpo"
    if "teacher_kl" in chosen and ("reward" not in chosen or not columns[chosen["reward"].key].values.any()):
        return "distill"
    # A loss beside an accuracy is supervised learning too.
    if said & RL_WORDS or RL_SIGNALS & chosen.keys() or (reward and ("loss" not in chosen or "accuracy" not in reward)):
        return "rl"
    return "sft" if "loss" in chosen else "unknown"


def _constants(columns: Columns) -> dict[str, Any]:
    """Home-made loops often repeat their settings in every row."""
    steady = {key: column.values for key, column in columns.items() if len(column.rows) > 2 and not is_eval(key)}
    return {key: float(values[0]) for key, values in steady.items() if "/" not in key and np.all(values == values[0])}


def _eval_items(columns: Columns, signals: Mapping[str, Signal]) -> dict[str, int]:
    sets = [name for name in signals if name.startswith("eval/")]
    counts = [
        column.values[-1]
        for key, column in columns.items()
        if is_eval(key) and set(words(key)) - {"eval"} in ITEM_COUNTS
    ]
    return {sets[0]: int(counts[0])} if len(sets) == 1 and counts and 1 <= counts[0] < 1e9 else {}
