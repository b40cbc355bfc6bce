import pytest
import torch

from convolt.deform import algorithms


@pytest.fixture
def only(monkeypatch, fresh_plans):
    """Gives a function that leaves only the named algorithm, and torch's behind it."""

    def keep(name):
        kept = [each for each in algorithms.ALGORITHMS if each.name in (name, "torch")]
        monkeypatch.setattr(algorithms, "ALGORITHMS", kept)

    return keep


@pytest.fixture
def without_kernels(only):
    only("torch")


@pytest.fixture(params=["triton", "torch"])
def algorithm(request, only):
    only(request.param)
    return request.param


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
