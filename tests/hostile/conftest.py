import pytest

from convolt.core.devices import describe


@pytest.fixture
def without_interpreter(monkeypatch, fresh_plans):
    """Leaves out the interpreter, which is slow and cannot serve several threads."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    describe.cache_clear()
    yield
    describe.cache_clear()
