"""Read a file, a folder of logs or the address of a W&B run into `Run`s.

1. `discovery` finds the files under a folder. whyrl's own run folders go to `run_folder`.
2. `rotation` joins a log's parts, and `formats.parse` turns them into a `RawLog`: rows under the log's own keys.
3. `normalize` turns a `RawLog` into `Run`s: signals by step, under whyrl's names.
4. `merge` joins the files that describe one run, and `activity` adds whether it is still going.

`rollout_runs` makes curves of saved rollouts. A trackio store and a W&B run hold whole runs, so `trackers` takes
them from their rows to `Run`s.
"""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any

from whyrl.doctor.logs import formats
from whyrl.doctor.logs.activity import add_activity
from whyrl.doctor.logs.discovery import MAX_FILES, find_logs, is_run_folder, read_config_beside, run_root
from whyrl.doctor.logs.keys import split_words
from whyrl.doctor.logs.merge import FileRun, merge_runs
from whyrl.doctor.logs.normalize import NOT_NUMBERS, normalize
from whyrl.doctor.logs.raw_log import RawLog, flatten_config
from whyrl.doctor.logs.rollout_curves import curves_of_samples, read_curves
from whyrl.doctor.logs.rollout_runs import (
    FEW_FILES,
    extend_reward,
    has_root,
    is_step_files,
    read_step_files,
    with_curves,
    with_file_curves,
    without_characters,
)
from whyrl.doctor.logs.rollouts import RolloutFile, find_rollout_files, find_rollouts_by_run
from whyrl.doctor.logs.rollouts.finding import TABLE_NAME
from whyrl.doctor.logs.rotation import group_parts, is_rotated, load_parts
from whyrl.doctor.logs.run_folder import read_run_folder
from whyrl.doctor.logs.saved_rollouts import add_saved_samples, parse_saved_rollouts
from whyrl.doctor.logs.source import STDIN
from whyrl.doctor.logs.trackers.history import to_runs
from whyrl.doctor.logs.trackers.trackio_store import JOURNALS, SHARED_MEMORY, is_sqlite, read_store
from whyrl.doctor.logs.trackers.wandb_address import is_address, parse_address
from whyrl.doctor.logs.trackers.wandb_client import fetch_run
from whyrl.errors import InputError, did_you_mean
from whyrl.files.masking import mask, masked, remember
from whyrl.runs import Run
from whyrl.runs.signals import FAMILIES, SIGNALS, is_signal

# A file name made of only these words says what the file holds, not which run it is from.
GENERIC_WORDS = set(split_words("metrics trainer state log logging logs train output history progress rollouts stdout"))
MAX_KEYS_SHOWN = 12


def read(path: Path, mapping: Mapping[str, str] | None = None) -> list[Run]:
    """Return every run in a file, a folder, standard input (`-`), or the W&B run that `path` is the address of.

    `mapping` assigns keys of the log to a signal, to `step` or to `ignore`, as `--map` does.
    """
    mapping = dict(mapping or {})
    check_mapping(mapping)
    whole_runs: list[Run] = []  # these need no other file
    useful: list[FileRun] = []
    file_runs: list[FileRun] = []
    problems: list[str] = []
    if path.name == "metrics.jsonl" and is_run_folder(path.parent):
        path = path.parent
    if is_address(path):
        whole_runs = to_runs(fetch_run(parse_address(path)), path, mapping)
    elif path != STDIN and is_sqlite(path):
        whole_runs = _read_store(path, mapping)
    elif path == STDIN or not os.path.isdir(path):  # noqa: PTH112 (it never raises, and reading reports what is wrong)
        file_runs = _read_file(path, mapping)
        if files := _find_rollouts_in(path):
            file_runs = with_file_curves(file_runs, files, mapping)
        useful = [entry for entry in file_runs if entry.has_content]
    elif is_run_folder(path):
        whole_runs = [read_run_folder(path, mapping)]
    else:
        whole_runs, file_runs, useful = _read_runs_under(path, mapping, problems)
    useful = add_saved_samples([replace(entry, run=without_characters(entry.run)) for entry in useful])
    found = whole_runs + [entry.run for entry in file_runs]
    source = str(parse_address(path) if is_address(path) else path)
    _check_mapped_keys(mapping, found, source)
    runs = [run for run in whole_runs if run.signals or run.folder]
    runs += add_activity(_name_runs(useful, path), useful, file_runs)
    if not runs:
        raise InputError(problems[0] if problems else _explain_no_runs(source, found))
    skipped = [f"Skipped {problem}" for problem in problems[:5]]
    return [_mask_secrets(replace(run, notes=[*run.notes, *skipped])) for run in number_namesakes(runs)]


def number_namesakes(runs: list[Run]) -> list[Run]:
    """Return the runs, with a number added to each name that an earlier run has."""
    taken, named = {run.name for run in runs}, dict[str, Run]()
    for run in runs:
        name = run.name
        if name in named:
            name = next(each for number in count(2) if (each := f"{name} ({number})") not in taken)
            taken.add(name)
        named[name] = replace(run, name=name)
    return list(named.values())


def read_history(rows: Iterable[Mapping[str, Any]], framework: str, config: Mapping[str, Any]) -> Run:
    """Return an unnamed run from the rows that a live trainer holds, and its settings under its own names."""
    log = RawLog(Path(), framework=framework, config=dict(flatten_config(config)))
    for row in rows:
        log.add(row)
    return _mask_secrets(normalize(log, {})[0])


def check_mapping(mapping: Mapping[str, str]) -> None:
    """Raise an InputError for a mapping that no log could satisfy."""
    targets = [*SIGNALS, *(f"{family}/NAME" for family in FAMILIES), "step", "ignore"]
    for key, target in mapping.items():
        if not is_signal(target) and target not in ("step", "ignore"):
            hint = did_you_mean(target, targets) or f" Choose from: {', '.join(targets)}."
            raise InputError(f"--map {key}={target}: `{target}` is not a signal.{hint}")
    for target, uses in Counter(mapping.values()).items():
        if uses > 1 and target != "ignore":
            raise InputError(f"--map: {uses} keys are mapped to `{target}`. Keep one.")


def read_columns(path: Path, mapping: Mapping[str, str]) -> list[FileRun]:
    """Read a file without keeping its samples. A live page reads a folder again and again, so this is remembered."""
    status = path.stat()
    return _read_without_samples(path, tuple(mapping.items()), status.st_size, status.st_mtime_ns)


@lru_cache(maxsize=MAX_FILES)
def _read_without_samples(path: Path, mapping: tuple[tuple[str, str], ...], *_version: int) -> list[FileRun]:
    entries = _read_file(path, dict(mapping), [path])
    return [replace(entry, run=replace(entry.run, samples=[])) for entry in entries]


def _read_file(path: Path, mapping: Mapping[str, str], parts: list[Path] | None = None) -> list[FileRun]:
    """Read a log with its rotated `parts`, which are looked for if they are not given."""
    if not (logs := parse_saved_rollouts(path) if path.suffix == ".pt" else []):
        source, notes = load_parts(path, parts)
        logs = [replace(log, notes=notes + log.notes) for log in formats.parse(source)]
    has_metrics = any(log.size > log.sample_rows or log.crash for log in logs)
    config = read_config_beside(path) if has_metrics and path != STDIN else {}
    entries = []
    for log in logs:
        for run in normalize(replace(log, config=config | log.config), mapping):
            is_whole_table = log.size == log.sample_rows and 0 < log.samples.seen == len(run.samples) == log.size
            if is_whole_table and not (run.name or _find_rollouts_in(path)):
                run = with_curves(run, curves_of_samples(run.samples), mapping, is_sum=False)
            entries.append(FileRun(path, run))
    return entries


def _find_rollouts_in(file: Path) -> list[RolloutFile]:
    return find_rollout_files(file) if TABLE_NAME.fullmatch(file.name) else []


def _read_store(path: Path, mapping: Mapping[str, str]) -> list[Run]:
    return [run for history in read_store(path) for run in to_runs(history, path, mapping)]


def _read_runs_under(
    top: Path, mapping: Mapping[str, str], problems: list[str]
) -> tuple[list[Run], list[FileRun], list[FileRun]]:
    """Return whyrl's and trackio's runs, the runs in each other file, and the runs that those files make together."""
    rollouts = find_rollouts_by_run(top)
    by_step = {root: files for root, files in rollouts.items() if is_step_files(files)}
    skipped = {file.path for files in by_step.values() for file in files}
    whole_runs, file_runs = _read_folder(top, mapping, skipped, problems)
    for root in rollouts.keys() - by_step.keys():
        file_runs = with_file_curves(file_runs, rollouts[root], mapping)
    logs, parts = merge_runs(file_runs), [*file_runs]
    for root, files in by_step.items():
        if files[0].trainer == "slime" and logs and not any(has_root(entry, root) for entry in logs):
            continue  # slime logs to the console, which may be saved anywhere.
        parts.append(read_step_files(root, files, logs, mapping, lambda file: read_columns(file, mapping)))
        file_runs += [replace(parts[-1], path=file.path) for file in files[-FEW_FILES:]]  # These show signs of life.
    useful = sorted(merge_runs(parts) if by_step else logs, key=lambda entry: "reward" not in entry.run.signals)
    for root, files in by_step.items():
        if len(own := [index for index, entry in enumerate(useful) if has_root(entry, root)]) == 1:
            useful[own[0]] = replace(useful[own[0]], run=extend_reward(useful[own[0]].run, files))
    if not (useful or whole_runs):
        useful = [FileRun(log.path, run) for log in parse_saved_rollouts(top) for run in normalize(log, mapping)]
        problems += [problem for files in by_step.values() for problem in read_curves(files).problems]
    return whole_runs, file_runs, useful


def _read_folder(
    top: Path, mapping: Mapping[str, str], skipped: set[Path], problems: list[str]
) -> tuple[list[Run], list[FileRun]]:
    """Return whyrl's and trackio's runs, and the runs in every other file. An unreadable file adds a problem."""
    whole_runs, file_runs = [], []
    paths = [path for path in find_logs(top) if path not in skipped]
    for path, parts in group_parts(paths).items():
        try:
            if path.is_dir():
                whole_runs.append(replace(read_run_folder(path, mapping), name=path.relative_to(top).as_posix()))
            elif is_sqlite(path):
                project = path.relative_to(top).with_suffix("").as_posix()
                whole_runs += [replace(run, name=f"{project}/{run.name}") for run in _read_store(path, mapping)]
            elif not path.name.endswith((*JOURNALS, SHARED_MEMORY)):
                file_runs += _read_file(path, mapping, parts)
        except InputError as error:
            problems.append(str(error))
    return whole_runs, file_runs


def _mask_secrets(run: Run) -> Run:
    """Mask secrets now, before a report shortens or escapes one into something that is no longer recognised."""
    remember([run.settings, run.config, run.crash.traceback if run.crash else ""])
    return replace(
        run,
        settings=masked(run.settings),
        config=masked(run.config),
        crash=run.crash and replace(run.crash, error=mask(run.crash.error), traceback=mask(run.crash.traceback)),
        notes=masked(run.notes),
        abandoned={number: _mask_secrets(each) for number, each in run.abandoned.items()},
    )


def _check_mapped_keys(mapping: Mapping[str, str], runs: list[Run], path: str) -> None:
    known = _log_keys(runs)
    for key, target in mapping.items():
        if key not in known:
            hint = did_you_mean(key, known) or (f" It has: {_format_keys(known)}." if known else "")
            raise InputError(f"--map {key}={target}: {path} has no numbers under `{key}`.{hint}")


def _log_keys(runs: list[Run]) -> list[str]:
    return list(dict.fromkeys(key for run in runs for key in (*run.columns, run.step_key) if key))


def _format_keys(keys: list[str]) -> str:
    more = f" and {len(keys) - MAX_KEYS_SHOWN} more" if len(keys) > MAX_KEYS_SHOWN else ""
    return ", ".join(keys[:MAX_KEYS_SHOWN]) + more


def _explain_no_runs(path: str, runs: list[Run]) -> str:
    if unread := [note for run in runs for note in run.notes if NOT_NUMBERS in note]:
        return f"{path}: {unread[0]}"
    if keys := _log_keys(runs):
        return f"{path}: no key is a known signal ({_format_keys(keys)}). Say which is the reward: --map KEY=reward"
    return (
        f"{path}: found no training metrics. Give a run folder, trainer_state.json, console output, "
        "a TensorBoard, W&B or trackio file, or JSONL or CSV with one row per step under named columns."
    )


def _name_runs(file_runs: list[FileRun], top: Path) -> list[Run]:
    """Give each run a short name if that tells it from the others, or else its file's path."""
    names = [_short_name(entry, with_label=len(file_runs) > 1) for entry in file_runs]
    counts = Counter(names)
    runs = []
    for entry, name in zip(file_runs, names, strict=True):
        if counts[name] > 1 and entry.path != top:
            path = entry.path.absolute()
            relative = path.relative_to(top.absolute()) if path.is_relative_to(top.absolute()) else path
            name = f"{relative.as_posix()}: {entry.run.name}".removesuffix(": ")
        runs.append(replace(entry.run, name=name, log=entry.path))
    return runs


def _short_name(entry: FileRun, *, with_label: bool) -> str:
    if entry.run.name and (with_label or entry.path.suffix == ".csv"):
        return entry.run.name
    if entry.path == STDIN:
        return "stdin"
    if is_rotated(entry.path):
        return entry.path.name
    stem = Path(entry.path.name.removesuffix(".gz")).stem
    is_generic = set(split_words(stem)) <= GENERIC_WORDS or "tfevents" in stem
    return (run_root(entry.path).resolve().name if is_generic else stem) or stem
