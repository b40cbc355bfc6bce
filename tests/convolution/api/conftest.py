import pytest

import convolt
from convolution.api.checks import DISTINCT


@pytest.fixture(params=DISTINCT)
def algorithm(request):
    return request.param


@pytest.fixture(params=["default", "ours"])
def either_route(request):
    """Run the test with the default choice, and again on our kernels alone."""
    with convolt.options(vendor=request.param == "default"):
        yield
