import pytest

from convolt.planning import copies, deform, filters, windows
from convolt.problems.device import Device


@pytest.fixture
def quick_routes(device, monkeypatch):
    """Leaves out the interpreter, which is slow and cannot serve several threads."""

    def forget():
        for cached in (copies._program, deform._record, windows._choose):
            cached.cache_clear()

    if device.type == "cpu":
        for module in (copies, deform, filters, windows):
            monkeypatch.setattr(module, "describe", lambda device: Device(device, device.type))
    forget()
    yield
    forget()
