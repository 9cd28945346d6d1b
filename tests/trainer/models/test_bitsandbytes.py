import sys
from types import ModuleType

from whyrl.trainer.models.bitsandbytes import import_offline

FETCHES = """
try:
    from kernels import get_kernel
except ImportError:
    get_kernel = None
"""


def test_importing_bitsandbytes_cannot_reach_the_hub_but_later_imports_can(tmp_path, monkeypatch):
    (tmp_path / "bitsandbytes.py").write_text(FETCHES)
    monkeypatch.syspath_prepend(tmp_path)
    kernels = ModuleType("kernels")
    kernels.get_kernel = print
    monkeypatch.setitem(sys.modules, "kernels", kernels)
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)  # so that whatever was there is put back
    del sys.modules["bitsandbytes"]
    import_offline()
    assert sys.modules["bitsandbytes"].get_kernel is None
    assert sys.modules["kernels"] is kernels
