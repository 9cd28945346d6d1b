"""Find the files of a run: the logs under a folder, the run's root, and the settings and checkpoints beside a log."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from whyrl.doctor.logs.settings import CONFIG_NAME, read_saved_config
from whyrl.errors import InputError
from whyrl.files.text import read_text
from whyrl.runs.folder import RunFolder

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
# `saved_rollouts` samples from these large files of prime-rl, ART and NeMo-RL. NeMo Gym's by-products are no logs.
SAVED_ROLLOUTS = re.compile(
    r"/(?:step_\d+/(?:train|eval)/\w+/traces\.jsonl|trajectories/\w+/\d{4,}\.parquet|(?:train|val)_data_step\d+\.jsonl|"
    r"[^/]*_(?:materialized_inputs\.jsonl|reward_profiling\.jsonl|(?:aggregate|agent)_metrics\.json))$"
)
PRIME_RL_CONFIG = re.compile(r"rl\.json")
STATE_FILE = "trainer_state.json"
CHECKPOINT_WITH_HISTORY = re.compile(r"(?:checkpoint|global_step|ckpt)[-_]\d{1,12}")
CHECKPOINT = re.compile(r"(?:checkpoint|global_step|ckpt|step|iter|_last_good_step)[-_]?(\d{1,12})")
WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".distcp")
NOT_WEIGHTS = ("training_args", "rng_state", "scheduler", "optim", "data.", "extra_state")
# Folders that a run makes inside its own.
INNER_FOLDER = re.compile(
    r"(?:checkpoint|ckpt|(?:\w*_)?step|iter\w*)[-_]?\d+|(?:offline-)?run-\d{8}_\d{6}-\w+|[A-Z][a-z]{2}\d\d_\d\d-\d\d-\d\d.*|"
    r"latest-run|last-checkpoint|checkpoints?|runs|logs?|wandb|files|media|table|tb|tb_logs|tensorboard\w*|completions|"
    r"rollouts?|rollout_data|attempt_\d+|latest|samples|generations|final|final_model"
)


def find_logs(top: Path) -> list[Path]:
    """Return, in natural order, whyrl's run folders under `top` and every other file that may be a log."""
    kept = {}
    for path in sorted(_walk(top), key=_natural_order):
        # Each checkpoint holds the whole history so far, so only the last one needs to be read.
        is_copy = path.name == STATE_FILE and CHECKPOINT_WITH_HISTORY.fullmatch(path.parent.name)
        kept[(path.parent.parent, "checkpoints") if is_copy else (path, "")] = path
    return list(kept.values())


def is_run_folder(folder: Path) -> bool:
    """Return whether whyrl's own trainer wrote this folder."""
    path = RunFolder(folder).manifest
    try:
        manifest = json.loads(read_text(path)) if path.is_file() else None
    except (OSError, ValueError, RecursionError):
        return False
    return isinstance(manifest, dict) and manifest.get("framework") == "whyrl"


def run_root(path: Path) -> Path:
    """Return the folder of the run that wrote this file."""
    folder = path.absolute().parent
    while INNER_FOLDER.fullmatch(folder.name):
        folder = folder.parent
    return folder


def read_config_beside(path: Path) -> dict[str, object]:
    """Return the settings saved near a log. Nearer files win. W&B saves under files/, the Trainer in checkpoints."""
    folder, root = path.absolute().parent, run_root(path)
    inner = [parent for parent in folder.parents if parent.is_relative_to(root)]
    checkpoints = sorted(root.glob("checkpoint-*"), key=_natural_order)[-1:]
    config: dict[str, object] = {}
    for candidate in dict.fromkeys([folder, folder / "files", *inner, root / ".hydra", *checkpoints]):
        config = read_saved_config(candidate) | config
    return read_saved_config(root / "configs", PRIME_RL_CONFIG) | config


def find_checkpoints(folder: Path) -> dict[int, Path]:
    """Return by step the checkpoints in a trainer's output folder that still hold weights."""
    paths = sorted([*folder.glob("*"), *folder.glob("checkpoints/*")], reverse=True)
    return {int(match[1]): path for path in paths if (match := CHECKPOINT.fullmatch(path.name)) and holds_weights(path)}


def holds_weights(checkpoint: Path) -> bool:
    """Return whether a checkpoint has weights. People delete them to make room, or copy only its log."""
    with suppress(OSError):  # a trainer deletes old checkpoints while we look
        return any(path.suffix in WEIGHTS and not path.name.startswith(NOT_WEIGHTS) for path in checkpoint.rglob("*"))
    return False


def _natural_order(path: Path) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", path.as_posix())]


def _walk(top: Path) -> Iterator[Path]:
    count = 0
    for parent, folders, files in os.walk(top):
        if is_run_folder(Path(parent)):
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
            if not is_skipped and not SAVED_ROLLOUTS.search(path.absolute().as_posix()) and path.is_file():
                yield path
