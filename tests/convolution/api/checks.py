"""Running public functions under one algorithm, and comparing them with the reference."""

import contextlib
from dataclasses import dataclass
from functools import partial

import pytest
import torch

import convolt
from convolt.convolution import reference
from convolt.convolution.select import ALGORITHMS, TRANSFORMS
from convolt.core.geometry import Window

# `col2im` is `im2col` by another name, and `split_k` is `implicit_gemm` on all but wide layers.
# The transforms round more. Those three have tests of their own.
DISTINCT = [name for name in ALGORITHMS if name not in ("col2im", "split_k", *TRANSFORMS)]

# The largest error, as a share of the largest expected value.
TOLERANCE = {
    torch.float64: 1e-12,
    torch.float32: 1e-4,
    torch.float16: 3e-3,
    torch.bfloat16: 2e-2,
    torch.complex64: 1e-4,
}


def assert_matches(result, expected, label="", typical=0.0):
    """`typical` is the size that sums usually have, for results so few that all may cancel."""
    assert result.shape == expected.shape, f"{label}: {result.shape} is not {expected.shape}"
    error = (result.detach().to(expected.dtype) - expected).abs().max().item()
    limit = TOLERANCE[result.dtype] * max(expected.abs().max().item(), typical)
    assert error <= limit, f"{label}: error {error:.3g} is over {limit:.3g}"


def assert_same_step(traced, network, x):
    results = []
    for function in (traced, network):
        y = function(x.requires_grad_())
        results.append((y, torch.autograd.grad(y.square().mean(), (x, *network.parameters()))))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert results[0][0].stride() == results[1][0].stride()


def applies(algorithm, function, *args, **kwargs):
    with convolt.options(algorithm=None, vendor=True):
        problem = convolt.plan(function, *args, **kwargs).plan.problem
    return ALGORITHMS[algorithm].why_not(problem) is None


def run_with(algorithm, function, *args, **kwargs):
    """Force the algorithm, or skip the test if it does not apply."""
    if not applies(algorithm, function, *args, **kwargs):
        pytest.skip(f"{algorithm} does not apply")
    with convolt.options(algorithm=algorithm):
        return function(*args, **kwargs)


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def per_axis(value, rank):
    return value if isinstance(value, tuple) else (value,) * rank


def float64_bias(bias, rank):
    return bias.double().view(-1, *[1] * rank)


@contextlib.contextmanager
def raises(kind, *words):
    """The error must be of this kind and hold all these words."""
    with pytest.raises(kind) as caught:
        yield
    for word in words:
        assert word in str(caught.value), f"{word!r} is not in: {caught.value}"


@dataclass(frozen=True)
class Layer:
    """A convolution with explicit padding, from which its window follows without the library."""

    input: tuple
    weight: tuple
    stride: int | tuple = 1
    padding: int | tuple = 0  # an int, or a (before, after) pair per axis
    dilation: int | tuple = 1
    groups: int = 1
    padding_mode: str | tuple = "zeros"
    flip: bool = False

    @property
    def settings(self):
        names = ("stride", "padding", "dilation", "groups", "padding_mode", "flip")
        return {name: getattr(self, name) for name in names}

    @property
    def window(self):
        rank = len(self.weight) - 2
        pairs = [per_axis(pair, 2) for pair in per_axis(self.padding, rank)]
        before, after = zip(*pairs, strict=True)
        stride, dilation = per_axis(self.stride, rank), per_axis(self.dilation, rank)
        mode = per_axis(self.padding_mode, rank)
        return Window(self.weight[2:], stride, dilation, before, after, mode, self.flip)

    @property
    def output(self):
        return (self.input[0], self.weight[0], *self.window.output_size(self.input[2:]))

    def tensors(self, device, dtype=torch.float32):
        """Random input, weight, bias and output gradient."""
        shapes = (self.input, self.weight, self.weight[:1], self.output)
        return [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]

    def passes(self, x, w, bias, grad):
        """Each pass's name, call and expected result."""
        window, groups = self.window, self.groups
        y = reference.forward(x, w, window, groups)
        y += bias.to(y.dtype).view(-1, *[1] * window.rank)
        yield "forward", partial(convolt.conv, x, w, bias, **self.settings), y
        yield (
            "input gradient",
            partial(convolt.grad.conv_input, x.shape, w, grad, **self.settings),
            reference.input_grad(grad, w, window, groups, x.shape),
        )
        yield (
            "weight gradient",
            partial(convolt.grad.conv_weight, x, w.shape, grad, **self.settings),
            reference.weight_grad(x, grad, window, groups, w.shape),
        )

    def check(self, algorithms, tensors, make_out=None):
        """Run every pass with each algorithm that applies to it; say whether any did."""
        ran = False
        x, *_, grad = tensors
        lone_sum = x.abs().mean().item() * grad[:, 0].double().norm().item()
        for name, call, expected in self.passes(*tensors):
            for algorithm in algorithms:
                out = make_out and make_out(expected.shape)
                if applies(algorithm, call.func, *call.args, **call.keywords, out=out):
                    with convolt.options(algorithm=algorithm):
                        result = call(out=out)
                    assert out is None or result is out
                    assert result.dtype == tensors[0].dtype
                    typical = lone_sum if expected.numel() == 1 and "weight" in name else 0.0
                    assert_matches(result, expected, f"{algorithm}, {name}", typical)
                    ran = True
        return ran

    def check_or_skip(self, algorithm, tensors, make_out=None):
        if not self.check([algorithm], tensors, make_out):
            pytest.skip(f"{algorithm} does not apply")
