import pytest
import torch

from convolt.core.algorithm import Problem
from convolt.core.devices import describe
from convolt.filters import select

ALGORITHMS = {each.name: each for each in select.ALGORITHMS}


@pytest.fixture
def force_algorithm(monkeypatch, device, fresh_plans):
    """Force an algorithm by name, and return a device on which it runs."""

    def force(name):
        where = torch.device("cpu") if name == "numba" else device
        if objection := ALGORITHMS[name].why_not(Problem(device=describe(where))):
            pytest.skip(objection)
        monkeypatch.setattr(select, "ALGORITHMS", (ALGORITHMS[name],))
        return where

    return force


@pytest.fixture(params=ALGORITHMS)
def on_each_algorithm(request, force_algorithm):
    """The device, with each algorithm forced in turn."""
    return force_algorithm(request.param)


@pytest.fixture
def on_a_quick_algorithm(force_algorithm, device):
    """The device, with its default algorithm unless that needs Triton's interpreter."""
    return force_algorithm("torch") if device.type == "cpu" else device
