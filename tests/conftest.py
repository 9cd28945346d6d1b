import functools
import os
import re
from pathlib import Path

import pytest

# The suite runs on two workers, and tiny models gain nothing from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports its use otherwise
# The fork server ignores sys.path, and silently skips the modules to preload that it cannot find.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.getenv("PYTHONPATH"), str(Path(__file__).with_name("support"))])
)


def pytest_configure(config):
    """Hide any GPU unless its tests are asked for. The others expect the same results as in CI, to the last bit."""
    if not re.search(r"(?<!not )\b(gpu|vllm)\b", config.option.markexpr):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_finish():
    from quick_process import speed_up

    speed_up()


@pytest.fixture(scope="session", autouse=True)
def own_state_folder(tmp_path_factory):
    """whyrl notes which runs this user made. Those of the tests stay out of the real home folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True)
def forget_secrets():
    """A made-up password of one test must not be masked in the next."""
    from whyrl.files import masking

    masking.remembered.clear()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """`tiny_model("qwen3")` is the folder of a tiny model of that architecture. Do not change it."""
    import tiny

    return functools.cache(lambda name="llama": tiny.save_model(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def byte_model(tmp_path_factory):
    """The folder of a tiny model that can spell anything, with a ChatML template. Do not change it."""
    import scripted

    return scripted.save_byte_model(tmp_path_factory.mktemp("bytes"))
