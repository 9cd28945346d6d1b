"""Checksums of a checkpoint's files, which show whether it is still what was written."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from whyrl.errors import InputError
from whyrl.runs.folder import read_document

TENSOR_FILES = (".safetensors", ".state")


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def checksums(folder: Path) -> dict[str, str]:
    """Return the SHA-256 of every file in `folder`, by its relative path."""
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    with ThreadPoolExecutor() as pool:
        return dict(zip((file.relative_to(folder).as_posix() for file in files), pool.map(sha256, files), strict=True))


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
