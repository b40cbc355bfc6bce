import pytest
import torch

from convolt.core.devices import Device
from convolt.deform import select
from convolt.deform import select as planning


@pytest.fixture
def without_kernels(monkeypatch):
    """Make every device one on which our kernels cannot run."""
    monkeypatch.setattr(planning, "describe", lambda device: Device(device, device.type))
    monkeypatch.setattr(select, "has_numba", lambda: False)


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
