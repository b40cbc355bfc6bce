import pytest
import torch

from convolt.algorithms.deform import numba_route
from convolt.planning import deform as planning
from convolt.problems.device import Device


@pytest.fixture
def without_kernels(monkeypatch):
    """Make every device one on which our kernels cannot run."""
    monkeypatch.setattr(planning, "describe", lambda device: Device(device, device.type))
    monkeypatch.setattr(numba_route, "has_numba", lambda: False)


@pytest.fixture(params=["triton", "torch"])
def route(request):
    if request.param == "torch":
        request.getfixturevalue("without_kernels")
    return request.param


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
