import pytest
from verifier_server import serving


@pytest.fixture
def server(monkeypatch):
    with serving(monkeypatch) as server:
        yield server
