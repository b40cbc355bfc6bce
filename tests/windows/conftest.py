import pytest
import torch

from convolt.algorithms.windows import numba_route, torch_route, triton_route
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


@pytest.fixture
def numba(monkeypatch):
    """Force the Numba route, and fail a test that strays from it."""
    pytest.importorskip("numba")
    monkeypatch.setattr(torch_route, "prepare", lambda problem: pytest.fail(f"left: {problem}"))
    yield from _forced("numba", monkeypatch)


@pytest.fixture(params=["triton", "numba", "torch"])
def route_device(request, device, monkeypatch):
    """Forces each route, and gives its device. Where Numba has no kernel, torch's route runs."""
    for name in _forced(request.param, monkeypatch):
        yield device if name == "triton" else torch.device("cpu")


def _forced(name, monkeypatch):
    monkeypatch.setattr(window_calls, "_leaves_to_torch", lambda *_: False)
    monkeypatch.setattr(numba_route, "gains", lambda *_: name == "numba")
    if name != "triton":
        monkeypatch.setattr(triton_route, "applies", lambda _: False)
    planning._choose.cache_clear()
    yield name
    planning._choose.cache_clear()
