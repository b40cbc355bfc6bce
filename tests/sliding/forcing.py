"""Fixtures that force an algorithm of pooling and patches, or show which Numba kernels run."""

import pytest
import torch

from convolt.core import plans
from convolt.core.devices import Device
from convolt.patches import algorithms as patches
from convolt.pooling import algorithms as pooling
from convolt.pooling import api
from convolt.sliding.op import FAMILIES

__all__ = ["algorithm", "algorithm_device", "force", "kernels_run", "numba", "quick_algorithm"]


@pytest.fixture
def force(monkeypatch, fresh_plans):
    """Leaves only the algorithms of these names, even where torch's own function would run."""

    def force(*names):
        monkeypatch.setattr(api, "_leaves_to_torch", lambda *_: False)
        monkeypatch.setattr(patches, "beats_torch", lambda _: True)
        monkeypatch.setattr(pooling, "FEWEST_CPU_VISITS", 0)
        for kind, family in FAMILIES.items():
            kept = [each for each in family.algorithms if each.name in names]
            monkeypatch.setitem(FAMILIES, kind, family._replace(algorithms=kept))
        return names[0]

    return force


@pytest.fixture(params=["triton", "torch"])
def algorithm(request, force):
    return force(request.param, "torch")


@pytest.fixture
def quick_algorithm(device, force):
    """The kernels on a GPU, and else torch's operators, which are quicker than the interpreter."""
    return force("triton" if device.type == "cuda" else "torch", "torch")


@pytest.fixture
def numba(force):
    """A call that Numba's kernels refuse fails."""
    pytest.importorskip("numba")
    return force("numba")


@pytest.fixture(params=["triton", "numba", "torch"])
def algorithm_device(request, device, force):
    """Forces each algorithm, and gives its device."""
    return device if force(request.param, "torch") == "triton" else torch.device("cpu")


@pytest.fixture
def kernels_run(monkeypatch, fresh_plans):
    """The names of the kernels that the default rules launch, on a CPU that interprets nothing."""
    pytest.importorskip("numba")
    from convolt.sliding import cpu

    names, launch = [], cpu.launch
    for module in (plans, api):
        monkeypatch.setattr(module, "describe", lambda device: Device(device, device.type))
    monkeypatch.setattr(
        cpu, "launch", lambda f, *a, **k: names.append(f.__name__) or launch(f, *a, **k)
    )
    api._numba_beats_torch.cache_clear()
    yield names
    api._numba_beats_torch.cache_clear()
