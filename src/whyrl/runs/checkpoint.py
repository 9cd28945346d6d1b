"""A checkpoint's `progress.json` shows whether its files are intact, and how its base model was quantised."""

import hashlib
import json
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from whyrl.errors import InputError
from whyrl.runs.folder import RunFolder, read_document

TENSOR_FILES = (".safetensors", ".state")


def find_damage(checkpoint: Path) -> str | None:
    """Describe what is wrong with a checkpoint's files, or return None if they are intact.

    A JSON file may differ from its checksum as long as it parses, because people edit the paths in configs. A
    checkpoint without checksums can only be checked for files that do not open.
    """
    from safetensors import SafetensorError, safe_open

    try:
        for file in sorted(checkpoint.rglob("[!.]*")):
            try:
                if file.suffix == ".json":
                    json.loads(file.read_bytes())
                elif file.suffix in TENSOR_FILES:
                    safe_open(file, "numpy")
            except (ValueError, SafetensorError):
                return f"{file.name} does not open"
        if not (checkpoint / "progress.json").exists():
            return "progress.json is missing"
        expected, found = read_document(checkpoint / "progress.json").get("sha256", {}), checksums(checkpoint)
    except OSError as error:
        raise InputError(f"Cannot read {checkpoint}: {error}") from None
    for name, checksum in expected.items():
        if name not in found:
            return f"{name} is missing"
        if found[name] != checksum and not name.endswith(".json"):
            return f"{name} does not match its checksum"
    return None


def require_intact_weights(folder: Path) -> None:
    """Refuse weights that differ from their checksums. The optimizer's state may have been deleted."""
    for name, checksum in _read_progress(folder).get("sha256", {}).items():
        is_weights = name.startswith(("model", "adapter_model")) and name.endswith(".safetensors")
        if is_weights and (folder / name).is_file() and sha256(folder / name) != checksum:
            raise InputError(f"{folder} is damaged: {name} does not match its checksum. Use another checkpoint.")


def quantized_from(adapter: Path) -> str | None:
    """Return the dtype from which QLoRA rounded this adapter's base to NF4, or None if it was not rounded."""
    if "nf4_from" in (progress := _read_progress(adapter)) or not progress:
        return progress.get("nf4_from")
    run = RunFolder(adapter.resolve().parent.parent)  # format 1 may say so only in the run's own files
    with suppress(OSError, ValueError, KeyError):
        if tomllib.loads(run.recipe.read_text(encoding="utf-8"))["learner"]["quantization"] == "nf4":
            return run.read_manifest()["hardware"]["precision"]
    return None


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def checksums(folder: Path) -> dict[str, str]:
    """Return the SHA-256 of every file in `folder`, by its relative path."""
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    with ThreadPoolExecutor() as pool:
        return dict(zip((file.relative_to(folder).as_posix() for file in files), pool.map(sha256, files), strict=True))


def _read_progress(folder: Path) -> dict[str, Any]:
    try:
        return read_document(folder / "progress.json")
    except InputError:  # the folder is not a whyrl checkpoint
        return {}
