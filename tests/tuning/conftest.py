import pytest

from convolt.planning import cache, shortage
from convolt.planning.tuning import store


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """An empty cache of the test's own."""
    monkeypatch.setenv("CONVOLT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(autouse=True)
def restart():
    """Forgets what a new process would not know."""

    def restart():
        cache._choose.cache_clear()
        shortage._within.cache_clear()
        store._store.cache_clear()

    restart()
    yield restart
    restart()
