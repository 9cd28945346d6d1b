"""Importing bitsandbytes, which peft also does wherever it is installed, without a request to the hub."""

import logging
import sys
from importlib import import_module
from importlib.util import find_spec


def import_offline() -> None:
    """On a CPU with bf16 its import fetches and loads a kernel through `kernels`. whyrl never uses that kernel."""
    if "bitsandbytes" in sys.modules or not find_spec("bitsandbytes"):
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # it would say to install `kernels`
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]  # Python's way to make an import fail
    try:
        import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels
