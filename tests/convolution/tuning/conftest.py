import pytest

from convolt.core import tuning_cache
from convolt.core.plans import forget_plans


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """An empty cache of the test's own."""
    monkeypatch.setenv("CONVOLT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(autouse=True)
def restart():
    """Forgets what a new process would not know."""

    def restart():
        forget_plans()
        tuning_cache._store.cache_clear()

    restart()
    yield restart
    restart()
