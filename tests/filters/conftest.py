import pytest
import torch

from convolt.algorithms.filters import registry
from convolt.algorithms.filters.registry import ROUTES
from convolt.runtime.devices import describe


@pytest.fixture
def force_route(monkeypatch, device):
    """Force a route by name, and return a device on which it runs."""

    def force(name):
        (route,) = [route for route in ROUTES if route.name == name]
        where = torch.device("cpu") if name == "numba" else device
        if objection := route.why_not(describe(where)):
            pytest.skip(objection)
        monkeypatch.setattr(registry, "ROUTES", (route,))
        return where

    return force


@pytest.fixture(params=[route.name for route in ROUTES])
def on_each_route(request, force_route):
    """The device, with each route forced in turn."""
    return force_route(request.param)


@pytest.fixture
def on_a_quick_route(monkeypatch, device):
    """The device, with its default route unless that is Triton's interpreter."""
    if device.type == "cpu":
        monkeypatch.setattr(registry, "ROUTES", [r for r in ROUTES if r.name == "torch"])
    return device
