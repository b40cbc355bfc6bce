"""Fixtures that force an algorithm of pooling and patches, even where torch's own would run."""

import pytest
import torch

from convolt.patches import algorithms as patches
from convolt.pooling import algorithms as pooling
from convolt.pooling import call
from convolt.sliding.op import FAMILIES

__all__ = ["force", "numba", "quick_route", "route", "route_device"]


@pytest.fixture
def force(monkeypatch, fresh_plans):
    """Leaves only the algorithms of these names."""

    def force(*names):
        monkeypatch.setattr(call, "_leaves_to_torch", lambda *_: False)
        monkeypatch.setattr(patches, "beats_torch", lambda _: True)
        monkeypatch.setattr(pooling, "FEWEST_CPU_VISITS", 0)
        for kind, family in FAMILIES.items():
            kept = [each for each in family.algorithms if each.name in names]
            monkeypatch.setitem(FAMILIES, kind, family._replace(algorithms=kept))
        return names[0]

    return force


@pytest.fixture(params=["triton", "torch"])
def route(request, force):
    return force(request.param, "torch")


@pytest.fixture
def quick_route(device, force):
    """The kernels on a GPU, and else torch's operators, which are quicker than the interpreter."""
    return force("triton" if device.type == "cuda" else "torch", "torch")


@pytest.fixture
def numba(force):
    """A call that Numba's kernels refuse fails."""
    pytest.importorskip("numba")
    return force("numba")


@pytest.fixture(params=["triton", "numba", "torch"])
def route_device(request, device, force):
    """Forces each algorithm, and gives its device."""
    return device if force(request.param, "torch") == "triton" else torch.device("cpu")
