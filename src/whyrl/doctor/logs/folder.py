"""Every log under a folder, and the configuration beside a log."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from whyrl.doctor.logs import run_folder
from whyrl.doctor.logs.formats import detect
from whyrl.doctor.logs.normalize import normalize
from whyrl.doctor.logs.settings import CONFIG_NAME, saved_config
from whyrl.doctor.logs.source import STDIN, load
from whyrl.errors import InputError
from whyrl.runs import Run

MAX_FILES = 20_000
SKIPPED_FOLDERS = frozenset({"__pycache__", "node_modules", "site-packages", "venv"})
# Weights, code, pictures, a tokenizer's files and our own report are not worth opening.
NOT_A_LOG = re.compile(
    r".*\.(?:safetensors|bin|pt|pth|ckpt|distcp|gguf|onnx|npy|npz|pkl|arrow|model|png|jpe?g|gif|svg|pdf|mp4|zip|tar|"
    r"py|pyc|sh|so|js|css|md|rst|tex|jinja|ya?ml|toml|lock|index\.json)|"
    r"(?:tokenizer|vocab|merges|special_tokens_map|added_tokens|requirements|wandb-summary|debug(?:-\w+)?|"
    r"(?:all|train|eval)_results)\.(?:json|txt|log)|report\.html",
    re.IGNORECASE,
)
CHECKPOINT = re.compile(r"(?:checkpoint|global_step|ckpt)[-_](\d{1,12})")
# Folders that a run makes inside its own.
INNER_FOLDER = re.compile(
    r"(?:checkpoint|ckpt|(?:\w*_)?step|iter\w*)[-_]?\d+|(?:offline-)?run-\d{8}_\d{6}-\w+|[A-Z][a-z]{2}\d\d_\d\d-\d\d-\d\d.*|"
    r"latest-run|last-checkpoint|checkpoints?|runs|logs?|wandb|files|media|table|tb|tb_logs|tensorboard\w*|completions|"
    r"rollouts?|rollout_data|samples|generations|final|final_model"
)


@dataclass(frozen=True)
class FileRun:
    """What one file says of one run. The run's name is still only its label within that file."""

    path: Path
    run: Run


def read_file(path: Path, mapping: Mapping[str, str]) -> list[FileRun]:
    logs = detect.parse(load(path))
    has_metrics = any(log.size > log.sample_rows or log.crash for log in logs)
    beside = _config_beside(path) if has_metrics and path != STDIN else {}
    return [FileRun(path, run) for log in logs for run in normalize(replace(log, config=beside | log.config), mapping)]


def read_tree(top: Path, mapping: Mapping[str, str]) -> tuple[list[Run], list[FileRun], list[str]]:
    """whyrl's own runs, what each other file holds, and why any file could not be read."""
    own, found, problems = [], [], []
    for path in _latest_checkpoints(list(_walk(top))):
        try:
            if path.is_dir():
                own.append(replace(run_folder.read(path, mapping), name=path.relative_to(top).as_posix()))
            else:
                found += read_file(path, mapping)
        except InputError as error:
            problems.append(str(error))
    return own, found, problems


def run_root(path: Path) -> Path:
    """The folder of the run that wrote this file."""
    folder = path.absolute().parent
    while INNER_FOLDER.fullmatch(folder.name):
        folder = folder.parent
    return folder


def natural_order(path: Path) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", path.as_posix())]


def _walk(top: Path) -> Iterator[Path]:
    count = 0
    for parent, folders, files in os.walk(top):
        if run_folder.is_run_folder(Path(parent)):
            folders.clear()
            yield Path(parent)
            continue
        folders[:] = [name for name in folders if not name.startswith(".") and name not in SKIPPED_FOLDERS]
        count += len(files) + 1
        if count > MAX_FILES:
            raise InputError(f"{top}: holds more than the limit of {MAX_FILES:,} files. Give one run's folder.")
        for name in files:
            path = Path(parent, name)
            is_skipped = name.startswith(".") or NOT_A_LOG.fullmatch(name) or CONFIG_NAME.fullmatch(name)
            if not is_skipped and path.is_file():
                yield path


def _latest_checkpoints(paths: list[Path]) -> list[Path]:
    """In order. Each checkpoint holds the whole history so far, so only the last need be read."""
    kept = {}
    for path in sorted(paths, key=natural_order):
        is_copy = path.name == "trainer_state.json" and CHECKPOINT.fullmatch(path.parent.name)
        kept[(path.parent.parent, "checkpoints") if is_copy else (path, "")] = path
    return list(kept.values())


def _config_beside(path: Path) -> dict[str, object]:
    """Nearer files win. W&B keeps its own under files/, and the Trainer in each checkpoint."""
    folder, root = path.absolute().parent, run_root(path)
    inner = [parent for parent in folder.parents if parent.is_relative_to(root)]
    checkpoints = sorted(root.glob("checkpoint-*"), key=natural_order)[-1:]
    config: dict[str, object] = {}
    for place in dict.fromkeys([folder, folder / "files", *inner, root / ".hydra", *checkpoints]):
        config = saved_config(place) | config
    return config
