"""What a checkpoint says of itself, for whoever opens it as a model."""

import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any

from whyrl.errors import InputError
from whyrl.runs.checksums import sha256
from whyrl.runs.folder import RunFolder, read_document


def require_intact_weights(folder: Path) -> None:
    """Refuse weights that differ from their checksums. The optimizer's state may have been deleted."""
    for name, checksum in _progress(folder).get("sha256", {}).items():
        is_weights = name.startswith(("model", "adapter_model")) and name.endswith(".safetensors")
        if is_weights and (folder / name).is_file() and sha256(folder / name) != checksum:
            raise InputError(f"{folder} is damaged: {name} does not match its checksum. Use another checkpoint.")


def quantized_from(adapter: Path) -> str | None:
    """Return the dtype from which QLoRA rounded this adapter's base to NF4, or None if it was not rounded."""
    if "nf4_from" in (progress := _progress(adapter)) or not progress:
        return progress.get("nf4_from")
    run = RunFolder(adapter.resolve().parent.parent)  # format 1 may say so only in the run's own files
    with suppress(OSError, ValueError, KeyError):
        if tomllib.loads(run.recipe.read_text(encoding="utf-8"))["learner"]["quantization"] == "nf4":
            return run.read_manifest()["hardware"]["precision"]
    return None


def _progress(folder: Path) -> dict[str, Any]:
    try:
        return read_document(folder / "progress.json")
    except InputError:  # it is no checkpoint of whyrl's
        return {}
