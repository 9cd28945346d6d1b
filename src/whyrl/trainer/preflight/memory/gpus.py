"""A memory estimate is made either for GPUs that the user names, or for those of this machine."""

import os
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path

from whyrl.errors import InputError, did_you_mean

IGNORED_IN_NAMES = r"nvidia|geforce|tesla|quadro|generation|sxm\d?|pcie|hbm\d?e?|rtx|[^a-z0-9]"
DEFAULT_VARIANTS = {"a100": "a100-80gb", "v100": "v100-32gb"}


@dataclass(frozen=True)
class Gpu:
    name: str
    memory: int  # bytes
    capability: float | None = None  # unknown for a bare size, which is taken to have every format

    @property
    def has_bf16(self) -> bool:
        return self.capability is None or self.capability >= 8.0

    @property
    def has_fp8(self) -> bool:
        return self.capability is None or self.capability >= 8.9


@dataclass(frozen=True)
class Machine:
    gpu: Gpu
    gpus: int
    host: int | None = None  # bytes of main memory, if known


def known_gpus() -> dict[str, Gpu]:
    table = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    return {name: Gpu(name, mib * 2**20, capability) for name, (mib, capability) in table.items()}


def find_gpu(name: str) -> Gpu:
    """Return the GPU for a name in gpus.toml, also as nvidia-smi spells it, or for a size in GB of 2**30 bytes."""
    gpus, key = known_gpus(), _normalize_name(name)
    spellings = {_normalize_name(known): gpu for known, gpu in gpus.items()}
    spellings |= {short: gpus[variant] for short, variant in DEFAULT_VARIANTS.items()}
    spellings |= {f"{_normalize_name(gpu.name)}{size}gb": gpu for gpu in gpus.values() for size in _nominal_memory(gpu)}
    if key in spellings:
        return spellings[key]
    size = re.fullmatch(r"(\d{1,3}(?:\.\d{1,3})?)\s*(?:gi?b?)?", name.strip().lower())
    if size and float(size[1]):
        return Gpu(f"{float(size[1]):g} GB", int(float(size[1]) * 2**30))
    raise InputError(
        f"--gpu {name}: no such GPU.{did_you_mean(name, gpus)} Give a size such as 24GB, or one of: {', '.join(gpus)}."
    )


def _normalize_name(name: str) -> str:
    return re.sub(IGNORED_IN_NAMES, "", name.lower())


def _nominal_memory(gpu: Gpu) -> range:
    """Return the sizes in GB that the GPU may be sold with. Error correction and the driver take up to a sixteenth."""
    return range(gpu.memory // 2**30, int(gpu.memory / 2**30 * 16 / 15) + 2)


def this_machine() -> Machine | None:
    """Return this machine, with its smallest GPU standing for all, or None if it has no CUDA."""
    import torch

    if not torch.cuda.is_available():
        return None
    devices = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    smallest = min(devices, key=lambda each: each.total_memory)
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return Machine(Gpu(smallest.name, smallest.total_memory, smallest.major + smallest.minor / 10), len(devices), host)
