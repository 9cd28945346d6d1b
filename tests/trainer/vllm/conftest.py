import pytest


@pytest.fixture(autouse=True)
def run_quickly(monkeypatch):
    monkeypatch.setattr("whyrl.trainer.preflight.logprob_parity.PROMPTS", 4)
    monkeypatch.setattr("whyrl.retry.PAUSES", (0.0, 0.0))
    monkeypatch.setattr("whyrl.trainer.launch.write_reports", lambda *_: None)


@pytest.fixture(scope="module")
def quick_to_start():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        patch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")  # a process fewer to start
        patch.setenv("TORCHDYNAMO_DISABLE", "1")  # it would compile its sampler, for longer than the tests take
        yield


@pytest.fixture
def short_probe(monkeypatch):
    """For tests that are not about how a sync is verified."""
    monkeypatch.setattr("whyrl.trainer.build.PROBE_TEXTS", 1)
    monkeypatch.setattr("whyrl.trainer.build.PROBE_TOKENS", 32)


@pytest.fixture
def serve(tiny_model):
    """`serve()` starts a stand-in, of the tiny model unless it is given another folder."""
    from vllm_stand_in import StandIn

    servers = []

    def start(folder=None, **settings):
        servers.append(StandIn(folder or tiny_model(), **settings))
        return servers[-1]

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()
