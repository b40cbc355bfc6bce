import pytest

from distributed.rank_pool import RankPool


@pytest.fixture(scope="session")
def pool(tmp_path_factory):
    ranks = RankPool(tmp_path_factory)
    yield ranks
    ranks.close()
