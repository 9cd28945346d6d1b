"""A local model is identified by the content of its weights."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from whyrl.runs.checkpoint import sha256
from whyrl.trainer.models.loading import ModelSource


def weights_hash(source: ModelSource) -> str:
    """Hash every local file of weights in full. A hub model has none, and goes by its commit."""
    folders, patterns = map(Path, (source.name, *source.adapters)), ("[!.]*.safetensors", "pytorch_model*.bin")
    files = [file for folder in folders for pattern in patterns for file in sorted(folder.glob(pattern))]
    with ThreadPoolExecutor() as pool:
        return hashlib.sha256(json.dumps(list(pool.map(sha256, files))).encode()).hexdigest()[:16]
