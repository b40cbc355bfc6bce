import pytest

from convolt.pooling import api


@pytest.fixture(autouse=True)
def _pooling_as_on_a_gpu(monkeypatch):
    """On a CPU, the usual pooling may go to torch before it reaches our operators."""
    monkeypatch.setattr(api, "_leaves_to_torch", lambda *_: False)
