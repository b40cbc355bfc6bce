"""When a workspace cannot be allocated."""

import pytest
import torch
import torch.nn.functional as F

import convolt
from convolution.api.checks import assert_matches
from convolution.tuning.stand_ins import Config, install

HUNGRY = Config(flaw="memory", workspace=100)


@pytest.fixture
def tensors(device):
    return torch.randn(1, 2, 8, device=device), torch.randn(2, 2, 3, device=device)


def test_a_leaner_algorithm_takes_over(monkeypatch, tensors):
    hungrier, lean = Config(workspace=200), Config(workspace=10)
    log = install(monkeypatch, vendor=[HUNGRY], implicit_gemm=[hungrier], im2col=[lean])
    with pytest.warns(UserWarning, match="out of memory in vendor.*tries im2col"):
        assert_matches(convolt.conv(*tensors), F.conv1d(*tensors).double())
    assert log == [("vendor", HUNGRY), ("im2col", lean)]


@pytest.mark.filterwarnings("ignore:convolt ran out")
@pytest.mark.parametrize("algorithm", [None, "vendor"])
def test_the_error_stands_if_nothing_is_left(algorithm, monkeypatch, tensors):
    log = install(monkeypatch, vendor=[HUNGRY], direct=[Config(flaw="memory")])
    with convolt.options(algorithm=algorithm), pytest.raises(torch.OutOfMemoryError):
        convolt.conv(*tensors)
    assert len(log) == (1 if algorithm else 2)


@pytest.mark.filterwarnings("ignore:convolt")
def test_nothing_that_the_tuner_found_wrong_takes_over(monkeypatch, tensors):
    winner = Config(workspace=100)
    offers = {"vendor": [Config()], "implicit_gemm": [Config(flaw="cell"), winner]}
    log = install(monkeypatch, **offers, im2col=[Config(device_us=50)])
    with convolt.options(tune=True, vendor=False):
        convolt.conv(*tensors)
        object.__setattr__(winner, "flaw", "memory")
        assert_matches(convolt.conv(*tensors), F.conv1d(*tensors).double())
    assert log[-1][0] == "im2col"
