"""Read a path, check the user's mapping against it, and name the runs."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from whyrl.doctor.logs import run_folder
from whyrl.doctor.logs.activity import with_activity
from whyrl.doctor.logs.folder import FileRun, read_file, read_tree, run_root
from whyrl.doctor.logs.key_heuristics import words
from whyrl.doctor.logs.merge import merged
from whyrl.doctor.logs.normalize import NOT_NUMBERS, normalize
from whyrl.doctor.logs.raw_log import RawLog, dotted
from whyrl.doctor.logs.source import STDIN
from whyrl.errors import InputError, did_you_mean
from whyrl.files.masking import mask, masked, remember
from whyrl.runs import Run
from whyrl.runs.signals import FAMILIES, SIGNALS, is_signal

# A file whose name has only these words is named for its content, not for its run.
GENERIC_WORDS = frozenset(words("metrics trainer state log logs logging train output history progress rollouts stdout"))
MAX_KEYS_SHOWN = 12


def read(path: Path, mapping: Mapping[str, str] | None = None) -> list[Run]:
    """Every run in a file, a folder, or standard input (`-`). `mapping` sends keys to signals, `step` or `ignore`."""
    mapping = dict(mapping or {})
    check_mapping(mapping)
    own: list[Run] = []
    found: list[FileRun] = []
    problems: list[str] = []
    if path.name == "metrics.jsonl" and run_folder.is_run_folder(path.parent):
        path = path.parent
    if path == STDIN or not _is_folder(path):
        found = read_file(path, mapping)
        useful = [entry for entry in found if entry.run.signals or entry.run.samples or entry.run.crash]
    elif run_folder.is_run_folder(path):
        own, useful = [run_folder.read(path, mapping)], []
    else:
        own, found, problems = read_tree(path, mapping)
        useful = sorted(merged(found), key=lambda entry: "reward" not in entry.run.signals)
    _check_keys(mapping, own + [entry.run for entry in found], path)
    runs = own + with_activity(_named(useful, path), useful, found)
    if not runs:
        raise InputError(problems[0] if problems else _nothing_found(path, found))
    skipped = [f"Skipped {problem}" for problem in problems[:5]]
    return [_without_secrets(replace(run, notes=[*run.notes, *skipped])) for run in runs]


def _without_secrets(run: Run) -> Run:
    """Mask now, before any view shortens or escapes a secret into something that is no longer recognised."""
    remember([run.settings, run.crash.traceback if run.crash else ""])
    return replace(
        run,
        settings=masked(run.settings),
        crash=run.crash and replace(run.crash, error=mask(run.crash.error), traceback=mask(run.crash.traceback)),
        notes=masked(run.notes),
        abandoned={number: _without_secrets(each) for number, each in run.abandoned.items()},
    )


def read_history(rows: Iterable[Mapping[str, Any]], framework: str, config: Mapping[str, Any]) -> Run:
    """An unnamed run from the rows that a live trainer holds, and its settings in its own words."""
    log = RawLog(Path(), framework=framework, config=dict(dotted(config)))
    for row in rows:
        log.add(row)
    return _without_secrets(normalize(log, {})[0])


def _is_folder(path: Path) -> bool:
    try:
        return path.is_dir()
    except OSError:  # reading it will say what is wrong
        return False


def check_mapping(mapping: Mapping[str, str]) -> None:
    """Refuse a mapping that no log could satisfy."""
    targets = [*SIGNALS, *(f"{family}/NAME" for family in FAMILIES), "step", "ignore"]
    for key, target in mapping.items():
        if not is_signal(target) and target not in ("step", "ignore"):
            hint = did_you_mean(target, targets) or f" Choose from: {', '.join(targets)}."
            raise InputError(f"--map {key}={target}: `{target}` is not a signal.{hint}")
    for target, count in Counter(mapping.values()).items():
        if count > 1 and target != "ignore":
            raise InputError(f"--map: {count} keys are sent to `{target}`. Keep one.")


def _check_keys(mapping: Mapping[str, str], runs: list[Run], path: Path) -> None:
    known = _keys(runs)
    for key, target in mapping.items():
        if key not in known:
            hint = did_you_mean(key, known) or (f" It has: {_listed(known)}." if known else "")
            raise InputError(f"--map {key}={target}: {path} has no numbers under `{key}`.{hint}")


def _keys(runs: list[Run]) -> list[str]:
    signals = [signal.key for run in runs for signal in run.signals.values()]
    others = [key for run in runs for key in (*run.unmapped, run.step_key) if key]
    return list(dict.fromkeys(signals + others))


def _listed(keys: list[str]) -> str:
    more = f" and {len(keys) - MAX_KEYS_SHOWN} more" if len(keys) > MAX_KEYS_SHOWN else ""
    return ", ".join(keys[:MAX_KEYS_SHOWN]) + more


def _nothing_found(path: Path, found: list[FileRun]) -> str:
    if unread := [note for entry in found for note in entry.run.notes if NOT_NUMBERS in note]:
        return f"{path}: {unread[0]}"
    if keys := _keys([entry.run for entry in found]):
        return f"{path}: no key is a known signal ({_listed(keys)}). Say which is the reward: --map KEY=reward"
    return (
        f"{path}: found no training metrics. Give a run folder, trainer_state.json, console output, "
        "a TensorBoard or W&B file, or JSONL or CSV with a row a step under named columns."
    )


def _named(found: list[FileRun], top: Path) -> list[Run]:
    """A short name where that tells the runs apart, else the file's path."""
    names = [_short_name(entry, with_label=len(found) > 1) for entry in found]
    counts = Counter(names)
    runs = []
    for entry, name in zip(found, names, strict=True):
        if counts[name] > 1 and entry.path != top:
            path = entry.path.absolute()
            place = path.relative_to(top.absolute()) if path.is_relative_to(top.absolute()) else path
            name = f"{place.as_posix()}: {entry.run.name}".removesuffix(": ")
        runs.append(replace(entry.run, name=name))
    return runs


def _short_name(entry: FileRun, *, with_label: bool) -> str:
    if entry.run.name and (with_label or entry.path.suffix == ".csv"):
        return entry.run.name
    if entry.path == STDIN:
        return "stdin"
    stem = Path(entry.path.name.removesuffix(".gz")).stem
    is_generic = set(words(stem)) <= GENERIC_WORDS or "tfevents" in stem
    return (run_root(entry.path).resolve().name if is_generic else stem) or stem
