"""Among several paths, one may be a run's log, and others its rollouts or its rotated parts."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from whyrl.doctor.logs.discovery import find_logs, is_run_folder
from whyrl.doctor.logs.reading import read_columns
from whyrl.doctor.logs.rollout_runs import contradicts, is_only_rollouts, join_rollouts
from whyrl.doctor.logs.rollouts import RolloutFile, find_rollout_files, find_rollouts_beside
from whyrl.doctor.logs.rollouts.finding import list_whyrl_rollouts
from whyrl.doctor.logs.rotation import group_parts
from whyrl.errors import InputError
from whyrl.files.masking import mask, masked
from whyrl.runs import Run


def without_rotated_parts(paths: list[Path]) -> list[Path]:
    """Return the paths without the parts of a log that is among them, as `metrics.jsonl*` gives."""
    parts = {part for live, chain in group_parts(paths).items() if live in paths for part in chain if part != live}
    return [path for path in paths if path not in parts]


def find_bare_rollouts(path: Path, mapping: Mapping[str, str]) -> list[RolloutFile]:
    """Return one run's rollouts if the path holds nothing else of a run. This reads little of them."""
    with suppress(InputError, OSError):
        if is_run_folder(path) or not (files := find_rollout_files(path)):
            return []
        others = set(find_logs(path) if path.is_dir() else ()) - {file.path for file in files}
        if not any(_holds_a_run(other, mapping) for other in others):
            return files if is_only_rollouts(files, lambda file: read_columns(file, mapping)) else []
    return []


def link_rollouts(run: Run, rollouts: dict[Path, list[RolloutFile]]) -> tuple[Run, list[Path]]:
    """Return the run with those of the rollouts that may be its own, and their paths."""
    if not run.signals:
        return run, []
    own = list_whyrl_rollouts(run.folder) if run.folder else find_rollouts_beside(run.log) if run.log else []
    together = defaultdict(list)  # Files that are named one by one are judged together.
    for path in rollouts:
        together[path if path.is_dir() else path.parent].append(path)
    linked, notes = [], list(run.notes)
    for paths in together.values():
        files = [file for path in paths for file in rollouts[path]]
        if own and not any(_is_same_file(files[0].path, file.path) for file in own):
            notes.append(f"The rollouts in {_name(paths)} are shown as another run, since this one has its own.")
        elif not own and contradicts(run, files):
            notes.append(
                f"The rollouts in {_name(paths)} are shown as another run, since their steps or rewards differ."
            )
        else:
            linked += paths
    run = replace(run, notes=masked(notes))
    if not linked:
        return run, []
    files = sorted({file for path in linked for file in rollouts[path]}, key=lambda file: (file.step or 0, file.path))
    run = run if run.folder else join_rollouts(run, files)
    note = mask(f"The rollouts in {_name(linked)} are taken for this run's. To diagnose them alone, give only them.")
    return replace(run, notes=list(dict.fromkeys([*run.notes, note]))), linked


def _name(paths: list[Path]) -> str:
    return f"{paths[0]} and {len(paths) - 1:,} more" if paths[1:] else str(paths[0])


def _is_same_file(a: Path, b: Path) -> bool:
    return a.name == b.name and a.resolve() == b.resolve()


def _holds_a_run(path: Path, mapping: Mapping[str, str]) -> bool:
    with suppress(InputError):
        return path.is_dir() or any(entry.has_content for entry in read_columns(path, mapping))
    return False
