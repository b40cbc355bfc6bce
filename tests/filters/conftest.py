import pytest
import torch

from convolt.core.devices import describe
from convolt.filters import select
from convolt.filters.problem import FilterProblem
from convolt.filters.select import ROUTES


@pytest.fixture
def force_route(monkeypatch, device):
    """Force a route by name, and return a device on which it runs."""

    def force(name):
        (route,) = [route for route in ROUTES if route.name == name]
        where = torch.device("cpu") if name == "numba" else device
        if objection := route.why_not(FilterProblem(None, device=describe(where))):
            pytest.skip(objection)
        monkeypatch.setattr(select, "ROUTES", (route,))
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
        monkeypatch.setattr(select, "ROUTES", [r for r in ROUTES if r.name == "torch"])
    return device
