import pytest

from convolt.core.devices import describe


@pytest.fixture
def without_interpreter(monkeypatch, fresh_plans):
    """A CPU then runs torch's operators, as it does for users."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    describe.cache_clear()
    yield
    describe.cache_clear()
