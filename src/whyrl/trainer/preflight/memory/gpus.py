"""The cards that a recipe is held against: named ones, or those of this machine."""

import os
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path

from whyrl.errors import InputError, did_you_mean

NOISE = r"nvidia|geforce|tesla|quadro|generation|sxm\d?|pcie|hbm\d?e?|rtx|[^a-z0-9]"
USUAL = {"a100": "a100-80gb", "v100": "v100-32gb"}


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
    """A name of the table, also as nvidia-smi spells it; or a size, in the GB of 2**30 bytes that cards are sold by."""
    gpus, key = known_gpus(), bare(name)
    spellings = {bare(known): gpu for known, gpu in gpus.items()} | {short: gpus[USUAL[short]] for short in USUAL}
    spellings |= {f"{bare(gpu.name)}{sold}gb": gpu for gpu in gpus.values() for sold in sold_as(gpu)}
    if key in spellings:
        return spellings[key]
    size = re.fullmatch(r"(\d{1,3}(?:\.\d{1,3})?)\s*(?:gi?b?)?", name.strip().lower())
    if size and float(size[1]):
        return Gpu(f"{float(size[1]):g} GB", int(float(size[1]) * 2**30))
    raise InputError(
        f"--gpu {name}: no such card.{did_you_mean(name, gpus)} Give a size such as 24GB, or one of: {', '.join(gpus)}."
    )


def bare(name: str) -> str:
    return re.sub(NOISE, "", name.lower())


def sold_as(gpu: Gpu) -> range:
    """Error correction and the driver take up to a sixteenth of what is on the box."""
    return range(gpu.memory // 2**30, int(gpu.memory / 2**30 * 16 / 15) + 2)


def this_machine() -> Machine | None:
    """Its smallest card stands for all."""
    import torch

    if not torch.cuda.is_available():
        return None
    cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    card = min(cards, key=lambda each: each.total_memory)
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return Machine(Gpu(card.name, card.total_memory, card.major + card.minor / 10), len(cards), host)
