"""Find a run's files of rollouts from their names, with one remembered look into each series of numbered files."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path

from whyrl.doctor.logs.discovery import INNER_FOLDER, SKIPPED_FOLDERS, is_run_folder, run_root
from whyrl.doctor.logs.keys import guess_signals, reward_rank, split_words
from whyrl.doctor.logs.rollout_records import step_in_path, to_records, trainer_of
from whyrl.doctor.logs.rollout_records.names import STEP_FOLDER
from whyrl.doctor.logs.rollouts.pickles import is_slime_file
from whyrl.doctor.logs.rollouts.reading import RolloutFile
from whyrl.doctor.logs.rollouts.rows import stream_rows
from whyrl.errors import InputError

MAX_DEPTH, MAX_ENTRIES = 6, 200_000
HEAD_ROWS = 8
NAMED_BY_STEP = ("trl", "verl", "slime", "art")
TABLE_NAME = re.compile(r"[^.].*\.(?:(?:jsonl|ndjson|csv|tsv|parquet)(?:\.gz)?|(?<=\d\.)pt)", re.IGNORECASE)
DIGITS = re.compile(r"\d+")
# Checkpoints and the like hold no rollouts of the run as it stands.
OTHER_FOLDER = re.compile(r"abandoned|ablations|checkpoints?|checkpoint-\d+|wandb|\..*")
# A name made of only these words says what a file or a folder holds, and not which run it is from.
PLAIN_WORDS = frozenset(
    split_words(
        "rollout completions generations samples traces trajectories episodes dump dumps dumped debug data dir train "
        "eval evals metrics trainer state log logs logging history progress stdout results all "
        "effective step details exports"
    )
)


@dataclass(frozen=True)
class _Head:
    """What the first rows of a file of rollouts show."""

    trainer: str
    step: int | None = None
    has_reward: bool = True
    has_metrics: bool = False  # whether it is a log of metrics that also shows completions


@dataclass(frozen=True)
class _Choice:
    rank: tuple[bool, ...]  # whether the files lack a reward, are logs of metrics, and are from evaluation
    files: list[RolloutFile]


class _EmptyError(Exception):
    """The file has no whole row yet. An exception keeps that answer out of the cache."""


def find_rollout_files(path: Path) -> list[RolloutFile]:
    """Return in step order the rollouts in a file or in one run's folder. A folder of several runs has none."""
    runs = find_rollouts_by_run(path)
    return runs.get(path) or (next(iter(runs.values())) if len(runs) == 1 else [])


def find_rollouts_by_run(path: Path) -> dict[Path, list[RolloutFile]]:
    """Return the rollouts at a path, under the folder of each run that has some."""
    if not os.path.isdir(path):  # noqa: PTH112 (it never raises)
        head = _head_of(path)
        return {path: [_file(path.parent, path.name, head.trainer, _is_named_by_step([path]))]} if head else {}
    if is_run_folder(path):
        return {path: files} if (files := list_whyrl_rollouts(path)) else {}
    by_run = defaultdict(list)
    for folder, names in _walk(path, lambda _: True):
        root = folder
        while root != path and _is_inner(root.name):
            root = root.parent
        by_run[root].append((folder, names))
    chosen = {root: _choose_files(path, folders) for root, folders in sorted(by_run.items())}
    # A folder with a name of the user's own may hold a run's validation or its data, and is then not another run.
    best = min((choice.rank for choice in chosen.values() if choice.files), default=None)
    return {root: choice.files for root, choice in chosen.items() if choice.files and choice.rank == best}


def find_rollouts_beside(path: Path) -> list[RolloutFile]:
    """Return the rollouts of the run that wrote a log of metrics, and never those of a run next to it."""
    root = run_root(path)
    if is_run_folder(root):
        return list_whyrl_rollouts(root)
    if any(folder.parent.name == "wandb" and _has_other_launches(folder) for folder in path.absolute().parents):
        return []
    stem = path.name.partition(".")[0]
    if _is_plain(stem) or "tfevents" in path.name or path.suffix == ".wandb" or not _has_siblings(path):
        return _choose_files(root, list(_walk(root, _is_inner)), needs_reward=True).files
    # Several runs log into this folder, so only rollouts that bear this log's name are its own.
    named = re.compile(rf"(?<![^\W_]){re.escape(path.stem)}(?![^\W_])")
    folders = [
        (folder, [name for name in names if _is_named_after(folder.relative_to(root) / name, named)])
        for folder, names in _walk(root, lambda name: _is_inner(named.sub("", name)))
    ]
    return _choose_files(root, folders, needs_reward=True).files


def _is_named_after(path: Path, run: re.Pattern[str]) -> bool:
    return any(run.search(part) and _is_plain(run.sub("", part).partition(".")[0]) for part in path.parts)


def _has_other_launches(launch: Path) -> bool:
    """Return whether W&B's folder has other runs. All that start from one directory share it."""
    with suppress(OSError):
        return len(list(islice(launch.parent.glob("*run-*"), 2))) > 1
    return True


def _has_siblings(log: Path) -> bool:
    """Return whether the folder has another log of this kind, or a folder that is named after this one."""
    with suppress(OSError):
        others = (path for path in log.parent.iterdir() if path.name != log.name)
        alike = (path for path in others if path.suffix == log.suffix or path.name == log.stem)
        return any(not _head_of(path) for path in islice(alike, 100))
    return True


def list_whyrl_rollouts(run: Path) -> list[RolloutFile]:
    folder = run / "rollouts"
    names = next((names for _, names in _walk(folder, lambda _: False)), [])
    files = (_file(folder, name, "whyrl", True) for name in names if name.startswith("step-"))
    return sorted((file for file in files if file.step is not None), key=lambda file: file.step or 0)


def _walk(top: Path, enters: Callable[[str], bool]) -> Iterator[tuple[Path, list[str]]]:
    """Yield each folder that holds tables, with their names. Folders that vanish are passed over."""
    pending, count = [(top, 0)], 0
    while pending and count < MAX_ENTRIES:
        folder, depth = pending.pop()
        names: list[str] = []
        inner: list[tuple[Path, int]] = []
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in islice(entries, MAX_ENTRIES):
                count += 1
                if depth and entry.name == "manifest.json" and is_run_folder(folder):  # It is a run of its own.
                    names, inner = [], []
                    break
                if entry.is_symlink() and _is_alias(Path(entry.path), top):
                    continue
                if TABLE_NAME.fullmatch(entry.name) and entry.is_file():
                    names.append(entry.name)
                elif depth < MAX_DEPTH and entry.is_dir() and _may_hold_rollouts(entry.name) and enters(entry.name):
                    inner.append((folder / entry.name, depth + 1))
        pending += inner
        if names:
            yield folder, names


def _is_alias(link: Path, top: Path) -> bool:
    """Return whether a link such as `latest` leads to something that is found under its own name too."""
    return Path(os.path.realpath(link)).is_relative_to(os.path.realpath(top))


def _may_hold_rollouts(name: str) -> bool:
    return name not in SKIPPED_FOLDERS and not OTHER_FOLDER.fullmatch(name)


def _choose_files(root: Path, folders: list[tuple[Path, list[str]]], *, needs_reward: bool = False) -> _Choice:
    """Return one run's files of the best kind that it has. Without a reward, a table may be a data set."""
    series = defaultdict(list)
    for folder, names in folders:
        place = DIGITS.sub("0", str(folder)[len(str(root)) :])
        for name in names:
            series[f"{place}/{DIGITS.sub('0', name)}"].append((folder, name))
    ranked: dict[tuple[bool, ...], list[RolloutFile]] = defaultdict(list)
    for pattern, members in sorted(series.items()):
        members.sort(key=lambda member: (len(str(member[0])), str(member[0]), len(member[1]), member[1]))
        first = [folder / name for folder, name in members[:3]]
        if (head := next(filter(None, map(_head_of, first)), None)) and (head.has_reward or not needs_reward):
            words = set(split_words(pattern))
            # prime-rl saves the episodes that it trained on a second time, under effective/.
            rank = (
                not head.has_reward,
                head.has_metrics,
                bool(words & {"eval", "evals"}),
                head.trainer == "other",
                "effective" in words,
            )
            is_named = _is_named_by_step(first)
            ranked[rank] += [_file(folder, name, head.trainer, is_named) for folder, name in members]
    best = min(ranked, default=())
    return _Choice(best[:3], sorted(ranked[best], key=lambda file: (file.step is None, file.step)))


@lru_cache(maxsize=2**16)
def _file(folder: Path, name: str, trainer: str, is_named_by_step: bool) -> RolloutFile:
    return RolloutFile(
        folder / name, step_in_path(folder / name, is_numbered_by_step=True) if is_named_by_step else None, trainer
    )


def _is_named_by_step(paths: list[Path]) -> bool:
    """Return whether the number in these files' names is the step. It may be a rank's, or in AReaL a task's."""
    for path in paths:
        if (head := _head_of(path)) and head.trainer not in NAMED_BY_STEP:
            named = step_in_path(path, is_numbered_by_step=head.step is not None)
            if named is None or head.step not in (None, named):
                return False
    return True


def _is_inner(name: str) -> bool:
    """Return whether a folder with this name belongs to the run above it."""
    return bool(INNER_FOLDER.fullmatch(name) or STEP_FOLDER.fullmatch(name)) or _is_plain(name)


def _is_plain(name: str) -> bool:
    return set(split_words(name)) <= PLAIN_WORDS


def _head_of(path: Path) -> _Head | None:
    """Return what a file's first rows show, or None if it holds no rollouts, or none yet."""
    with suppress(OSError, InputError, _EmptyError):
        if path.is_file():
            status = path.stat()
            # A file that was replaced, or has doubled in size, gets another look.
            return _look_into(path.absolute(), status.st_ino, status.st_size.bit_length())
    return None


@lru_cache(maxsize=2**14)
def _look_into(path: Path, _inode: int, _magnitude: int) -> _Head | None:
    if path.suffix == ".pt":
        return _Head("slime") if is_slime_file(path) else None
    has_rows = False
    for _, row in islice(stream_rows(path), HEAD_ROWS):
        if row and (records := to_records(row)):
            if (trainer := trainer_of(tuple(row))) != "other":
                return _Head(trainer)
            has_metrics = bool(guess_signals(row).keys() & {"loss", "lr", "grad_norm"})
            return _Head(trainer, records[0]["step"], any(map(reward_rank, row)), has_metrics)
        has_rows |= row is not None
    if not has_rows:
        raise _EmptyError
    return None
