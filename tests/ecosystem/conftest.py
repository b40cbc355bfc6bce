import pytest

from convolt.functional import window_calls


@pytest.fixture(autouse=True)
def _pooling_as_on_a_gpu(monkeypatch):
    """On a CPU, the usual pooling may go to torch before it reaches our operators."""
    monkeypatch.setattr(window_calls, "_leaves_to_torch", lambda *_: False)
