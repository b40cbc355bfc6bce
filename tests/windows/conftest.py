import pytest

from convolt.algorithms.windows import triton_route
from convolt.functional import window_calls
from convolt.planning import windows as planning


@pytest.fixture(params=["triton", "torch"])
def route(request, monkeypatch):
    """Force one of our two routes, also where torch's own pooling would be called."""
    yield from _forced(request.param, monkeypatch)


@pytest.fixture
def quick_route(device, monkeypatch):
    """The kernels on a GPU, and else the torch route, which is quicker than the interpreter."""
    yield from _forced("triton" if device.type == "cuda" else "torch", monkeypatch)


def _forced(name, monkeypatch):
    monkeypatch.setattr(window_calls, "_leaves_to_torch", lambda *_: False)
    if name == "torch":
        monkeypatch.setattr(triton_route, "applies", lambda _: False)
    planning._choose.cache_clear()
    yield name
    planning._choose.cache_clear()
