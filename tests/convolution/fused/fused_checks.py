"""Fused calls under one algorithm, and their float64 definition."""

import math
from dataclasses import dataclass

import torch

import convolt
from convolt.convolution import reference
from convolution.api.checks import Layer, channels_last, run_with

FP8 = torch.float8_e4m3fn

DEFINITIONS = {
    None: lambda x: x,
    "relu": lambda x: x.clamp(min=0),
    "relu6": lambda x: x.clamp(0, 6),
    "leaky_relu": lambda x: torch.where(x < 0, 0.01 * x, x),
    "gelu": lambda x: x * (1 + torch.erf(x / math.sqrt(2))) / 2,
    "silu": lambda x: x / (1 + torch.exp(-x)),
    "hardswish": lambda x: x * (x + 3).clamp(0, 6) / 6,
    "gelu_tanh": lambda x: x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "elu": lambda x: torch.where(x > 0, x, x.clamp(max=0).expm1()),
    "mish": lambda x: x * torch.logaddexp(x, x.new_zeros(())).tanh(),
    ("leaky_relu", 0.2): lambda x: torch.where(x < 0, 0.2 * x, x),
    ("leaky_relu", -0.7): lambda x: torch.where(x < 0, -0.7 * x, x),
}


@dataclass(frozen=True)
class FusedCase:
    """A layer that reaches one of an algorithm's ways to store its results."""

    algorithm: str
    layer: Layer
    transposed: bool = False

    @property
    def shape(self):
        return self.layer.input if self.transposed else self.layer.output

    def operands(self, device, dtype, order):
        shapes = (self.layer.output if self.transposed else self.layer.input, self.layer.weight)
        return [arranged(random(shape, device, dtype), order) for shape in shapes]

    def exact(self, x, w):
        """The bare convolution, in float64."""
        geometry = (x.double(), w.double(), self.layer.window, self.layer.groups)
        if self.transposed:
            return reference.input_grad(*geometry, self.layer.input)
        return reference.forward(*geometry)

    def run(self, x, w, bias=None, **keywords):
        function, settings = self._call()
        return run_with(self.algorithm, function, x, w, bias, **keywords, **settings)

    def plan(self, x, w, bias=None, **keywords):
        function, settings = self._call()
        return convolt.plan(function, x, w, bias, **keywords, **settings)

    def _call(self):
        if not self.transposed:
            return convolt.conv, self.layer.settings
        window = self.layer.window
        axes = zip(self.shape[2:], window.before, window.after, window.span, strict=True)
        reach = [size + before + after - span for size, before, after, span in axes]
        unread = [pixels % stride for pixels, stride in zip(reach, window.stride, strict=True)]
        return convolt.conv_transpose, self.layer.settings | {"output_padding": unread}


_DENSE = Layer((2, 32, 6, 8), (48, 32, 3, 3), padding=1)
_UP = Layer((1, 32, 8, 16), (32, 32, 3, 3), stride=2, padding=1)
_FOLDED = Layer((2, 12, 7), (16, 6, 3), padding=2, groups=2, padding_mode="reflect")
_DEPTHWISE = Layer((2, 16, 5, 16), (16, 1, 3, 3), padding=1, groups=16)
_DEPTHWISE_UP = Layer((1, 8, 6, 10), (8, 1, 3, 3), stride=2, padding=1, groups=8)
_THIN = Layer((1, 3, 5, 16), (16, 3, 3, 3), padding=1)
_THIN_UP = Layer((1, 4, 6, 12), (16, 4, 4, 4), stride=2, padding=1)
CASES = {
    "gemm": FusedCase("implicit_gemm", _DENSE),
    "gemm-few-channels": FusedCase("implicit_gemm", _THIN),
    "gemm-groups-3d": FusedCase(
        "implicit_gemm", Layer((1, 48, 3, 3, 4), (40, 24, 2, 2, 2), groups=2)
    ),
    "gemm-stride": FusedCase("implicit_gemm", _UP),
    "gemm-phases": FusedCase("implicit_gemm", _UP, True),
    "gemm-merged": FusedCase("implicit_gemm", Layer((1, 24, 32), (32, 24, 4), 2, 1), True),
    "gemm-folded": FusedCase("implicit_gemm", _FOLDED, True),
    "pointwise": FusedCase("pointwise", Layer((2, 32, 4, 8), (40, 32, 1, 1))),
    "pointwise-up": FusedCase("pointwise", Layer((1, 16, 4, 8), (32, 16, 2, 2), stride=2), True),
    "depthwise": FusedCase("depthwise", _DEPTHWISE),
    "depthwise-multiplier": FusedCase("depthwise", Layer((2, 3, 21), (6, 1, 4), groups=3)),
    "depthwise-up": FusedCase("depthwise", _DEPTHWISE_UP, True),
    "strips": FusedCase("strip_gemm", _THIN),
    "strips-depthwise": FusedCase("strip_gemm", Layer((1, 2, 9, 16), (2, 1, 3, 3), groups=2)),
    "strips-up": FusedCase("strip_gemm", _THIN_UP, True),
    "banded": FusedCase("banded", _THIN),
    "banded-ragged": FusedCase("banded", Layer((1, 2, 3, 37), (2, 1, 2, 5), groups=2)),
    "banded-up": FusedCase("banded", Layer((1, 4, 33), (16, 4, 5), stride=3), True),
    "block-diagonal": FusedCase("block_diagonal", Layer((1, 32, 5, 6), (32, 4, 3, 3), groups=8)),
    "split-k": FusedCase("split_k", Layer((1, 128, 3, 4), (24, 128, 2, 2))),
    "split-k-up": FusedCase("split_k", Layer((1, 16, 8), (128, 16, 2), stride=2), True),
    "im2col": FusedCase("im2col", _DEPTHWISE_UP),
    "col2im": FusedCase("col2im", _FOLDED, True),
    "direct": FusedCase("direct", _THIN),
    "direct-up": FusedCase("direct", _FOLDED, True),
    "vendor": FusedCase("vendor", _DENSE),
    "vendor-up": FusedCase("vendor", _FOLDED, True),
}


def random(shape, device, dtype):
    if not dtype.is_floating_point:
        return torch.randint(-128, 128, shape, device=device, dtype=dtype)
    values = torch.randn(shape, device=device)
    if dtype is FP8:  # the interpreter misreads subnormal values
        values = values.masked_fill(values.abs() < 2**-6, 0)
    return values.to(dtype)


def arranged(tensor, order):
    return channels_last(tensor) if order == "last" else tensor


def defined(acc, bias=None, scale=None, residual=None, activation=None):
    def by_channel(values):
        return torch.as_tensor(values).to(acc).view(-1, *[1] * (acc.dim() - 2))

    acc = acc if scale is None else acc * by_channel(scale)
    acc = acc if bias is None else acc + by_channel(bias)
    return DEFINITIONS[activation](acc if residual is None else acc + residual.double())
