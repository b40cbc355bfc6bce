"""The samples with which the installed torch tests its own operators, through our drop-ins."""

import functools
from unittest import mock

import pytest
import torch

import convolt
from sliding.forcing import force  # noqa: F401

NAMES = [
    f"{name}{rank}d"
    for name in ("conv", "conv_transpose", "max_pool", "avg_pool")
    for rank in (1, 2, 3)
] + ["unfold"]
MOST_SAMPLES, STEP = 200, 11  # max pooling has a large grid; a prime step meets every setting


@functools.cache
def operator(name):
    # The import takes seconds, and would lock torch's switches for all later tests.
    with mock.patch("torch.backends.disable_global_flags"):
        from torch.testing._internal.common_methods_invocations import op_db

    return next(each for each in op_db if each.name == f"nn.functional.{name}")


def outcome(function, sample):
    results = function(sample.input, *sample.args, **sample.kwargs)
    results = results if isinstance(results, tuple) else (results,)
    operands = (sample.input, *sample.args, *sample.kwargs.values())
    leaves = [each for each in operands if getattr(each, "requires_grad", False)]
    grad = torch.arange(results[0].numel()).to(results[0]).sin().view(results[0].shape)
    return *results, *torch.autograd.grad(results[0], leaves, grad)


@pytest.mark.usefixtures("without_interpreter")
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", NAMES)
def test_results_and_gradients_are_torchs(name, device, force):  # noqa: F811
    """Our own kernels run: Triton's on a GPU, and Numba's on a CPU wherever it has one."""
    if device.type == "cpu":
        pytest.importorskip("numba")
    force("triton", "numba", "torch")
    samples = list(operator(name).sample_inputs(device, torch.float64, requires_grad=True))
    assert samples
    for sample in samples[:: 1 if len(samples) <= MOST_SAMPLES else STEP]:
        with convolt.options(vendor=False):
            found = outcome(getattr(convolt, name), sample)
        expected = outcome(getattr(torch.nn.functional, name), sample)
        torch.testing.assert_close(found, expected, msg=lambda text, s=sample: f"{s}\n{text}")
