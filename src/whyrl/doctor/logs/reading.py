"""Read a file, a folder of logs or the address of a W&B run into `Run`s.

1. `discovery` finds the files under a folder. whyrl's own run folders go to `run_folder`.
2. `formats.parse` turns each file's bytes into a `RawLog`: rows of numbers under the log's own keys.
3. `normalize` turns a `RawLog` into `Run`s: signals by step, under whyrl's names.
4. `merge` joins the files that describe one run, and `activity` adds whether it is still going.

A trackio store and a W&B run hold whole runs, so `trackers` takes them from their rows to `Run`s.
"""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from whyrl.doctor.logs import formats
from whyrl.doctor.logs.activity import add_activity
from whyrl.doctor.logs.discovery import MAX_FILES, find_logs, is_run_folder, read_config_beside, run_root
from whyrl.doctor.logs.keys import split_words
from whyrl.doctor.logs.merge import FileRun, is_dump, merge_dumps, merge_runs
from whyrl.doctor.logs.normalize import NOT_NUMBERS, normalize
from whyrl.doctor.logs.raw_log import RawLog, flatten_config
from whyrl.doctor.logs.rollouts import RolloutFile, find_rollouts_by_run
from whyrl.doctor.logs.run_folder import read_run_folder
from whyrl.doctor.logs.saved_rollouts import add_saved_samples, parse_saved_rollouts, read_samples
from whyrl.doctor.logs.source import STDIN, load_source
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
FEW_FILES = 4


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
        useful = [entry for entry in file_runs if entry.has_content]
    elif is_run_folder(path):
        whole_runs = [read_run_folder(path, mapping)]
    else:
        by_step = _find_step_files(path)
        whole_runs, file_runs, problems = _read_folder(path, mapping, {file.path for each in by_step for file in each})
        logs, parts = merge_runs(file_runs), [*file_runs]
        for files in by_step:
            steps = _read_step_files(files, logs, mapping, problems)
            parts += [_join_step_files(steps, files)] if steps else []
            file_runs += steps
        useful = sorted(merge_runs(parts) if by_step else logs, key=lambda entry: "reward" not in entry.run.signals)
        if not (useful or whole_runs):
            useful = [FileRun(log.path, run) for log in parse_saved_rollouts(path) for run in normalize(log, mapping)]
    useful = add_saved_samples(useful)
    found = whole_runs + [entry.run for entry in file_runs]
    source = str(parse_address(path) if is_address(path) else path)
    _check_mapped_keys(mapping, found, source)
    runs = [run for run in whole_runs if run.signals or run.folder]
    runs += add_activity(_name_runs(useful, path), useful, file_runs)
    if not runs:
        raise InputError(problems[0] if problems else _explain_no_runs(source, found))
    skipped = [f"Skipped {problem}" for problem in problems[:5]]
    return [_mask_secrets(replace(run, notes=[*run.notes, *skipped])) for run in runs]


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
    for target, count in Counter(mapping.values()).items():
        if count > 1 and target != "ignore":
            raise InputError(f"--map: {count} keys are mapped to `{target}`. Keep one.")


def _read_file(path: Path, mapping: Mapping[str, str]) -> list[FileRun]:
    logs = (parse_saved_rollouts(path) if path.suffix == ".pt" else []) or formats.parse(load_source(path))
    has_metrics = any(log.size > log.sample_rows or log.crash for log in logs)
    config = read_config_beside(path) if has_metrics and path != STDIN else {}
    return [FileRun(path, run) for log in logs for run in normalize(replace(log, config=config | log.config), mapping)]


def _read_store(path: Path, mapping: Mapping[str, str]) -> list[Run]:
    return [run for history in read_store(path) for run in to_runs(history, path, mapping)]


def _read_folder(
    top: Path, mapping: Mapping[str, str], skipped: set[Path]
) -> tuple[list[Run], list[FileRun], list[str]]:
    """Return whyrl's and trackio's runs, the runs in every other file, and the errors of the unreadable files."""
    whole_runs, file_runs, problems = [], [], []
    for path in find_logs(top):
        try:
            if path.is_dir():
                whole_runs.append(replace(read_run_folder(path, mapping), name=path.relative_to(top).as_posix()))
            elif is_sqlite(path):
                project = path.relative_to(top).with_suffix("").as_posix()
                whole_runs += [replace(run, name=f"{project}/{run.name}") for run in _read_store(path, mapping)]
            elif path not in skipped and not path.name.endswith((*JOURNALS, SHARED_MEMORY)):
                file_runs += _read_file(path, mapping)
        except InputError as error:
            problems.append(str(error))
    return whole_runs, file_runs, problems


def _find_step_files(top: Path) -> list[list[RolloutFile]]:
    """Return the rollouts of each run that has too many files, one for each step, to hold all their samples."""
    found = find_rollouts_by_run(top).values()
    return [
        files
        for files in found
        if len(files) > FEW_FILES
        and all(each.step is not None and each.trainer not in ("whyrl", "slime") for each in files)
    ]


def _read_step_files(
    files: list[RolloutFile], logs: list[FileRun], mapping: Mapping[str, str], problems: list[str]
) -> list[FileRun]:
    """Return the means in each file. Beside a log of the reward, read only the last, which show signs of life."""
    own = [entry.run for entry in logs if run_root(entry.path) == run_root(files[0].path)]
    has_log = len(own) == 1 and "reward" in own[0].signals and not is_dump(own[0])
    entries = []
    for file in files[-FEW_FILES:] if has_log else files:
        try:
            status = file.path.stat()
            entries += _read_means(file.path, tuple(mapping.items()), status.st_size, status.st_mtime_ns)
        except (InputError, OSError) as error:
            problems.append(str(error))
    return entries


@lru_cache(maxsize=MAX_FILES)
def _read_means(path: Path, mapping: tuple[tuple[str, str], ...], _size: int, _modified: int) -> list[FileRun]:
    """Read a file without keeping its samples. A live page reads a folder again and again, so this is remembered."""
    return [replace(entry, run=replace(entry.run, samples=[])) for entry in _read_file(path, dict(mapping))]


def _join_step_files(steps: list[FileRun], files: list[RolloutFile]) -> FileRun:
    joined = merge_dumps(steps)
    notes = list(joined.run.notes)
    return replace(joined, run=replace(joined.run, samples=read_samples(files, notes), notes=notes))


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
    stem = Path(entry.path.name.removesuffix(".gz")).stem
    is_generic = set(split_words(stem)) <= GENERIC_WORDS or "tfevents" in stem
    return (run_root(entry.path).resolve().name if is_generic else stem) or stem
