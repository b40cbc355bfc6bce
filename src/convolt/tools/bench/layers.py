"""What a benchmark runs: layers, described by their shapes."""

import math
import random
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import torch

from convolt.core.geometry import Window
from convolt.filters import problem as filters


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


CONV_DTYPES = {name: getattr(torch, name) for name in ("bfloat16", "float16", "float32", "float64")}
LAYOUT_DTYPES = CONV_DTYPES | {
    name: getattr(torch, name) for name in ("uint8", "int8", "int16", "int32", "int64")
}
BLUR_DTYPES = {dtype_name(dtype): dtype for dtype in filters.DTYPES}
DTYPES = LAYOUT_DTYPES | BLUR_DTYPES

CONV_PASSES = ("forward", "input_grad", "weight_grad")
BLUR_PASSES = ("random", "photos")  # named for what the images hold
PATCH_PASSES = ("unfold", "fold")
POOL_PASSES = ("inference", "training", "backward")  # the second also keeps what the third needs
DEFORM_PASSES = ("forward", "backward")
MODEL_PASSES = ("eager", "compiled")
ORDERS = ("first", "last")  # where the channels lie in memory

# The unit of `shrunk`. A layer of this size takes a laptop's CPU some milliseconds.
_SMALL_FLOPS = 5e8
_SMALL_ELEMENTS = 2**20


@dataclass(frozen=True, kw_only=True)
class Layer(ABC):
    """What the layers of all operators share. Shapes have torch's axes."""

    name: str
    family: str
    op: str
    input: tuple[int, ...]
    dtype: str | None = None  # None leaves it to the run
    model: str = ""

    @property
    @abstractmethod
    def cases(self) -> list[tuple[str, str]]:
        """Each (pass, memory order of the operands) that is measured."""

    @property
    def output(self) -> tuple[int, ...]:
        return self.input

    @property
    def flops(self) -> int:
        return 0

    def shrunk(self, units: int) -> Self:
        """This layer with its batch, and then its longest axes, halved until it is that small."""
        layer = self
        while (
            layer.flops > units * _SMALL_FLOPS
            or max(math.prod(layer.input), math.prod(layer.output)) > units * _SMALL_ELEMENTS
        ):
            shape = list(layer.input)
            longest = max(range(2, len(shape)), key=shape.__getitem__)
            axis = 0 if shape[0] > 1 else longest
            shape[axis] //= 2
            smaller = replace(layer, input=tuple(shape))
            if min(smaller.input + smaller.output) < 1:
                break
            layer = smaller
        return layer


@dataclass(frozen=True, kw_only=True)
class LayoutLayer(Layer):
    """A tensor that is copied from each memory order to the other."""

    @property
    def cases(self) -> list[tuple[str, str]]:
        return [("to_channels_last", "first"), ("to_channels_first", "last")]


@dataclass(frozen=True, kw_only=True)
class BlurLayer(Layer):
    """A Gaussian blur of every spatial axis, with reflected borders."""

    sigma: float
    order: str = "last"
    kernel_size: int | None = None
    # Where these are set, each sample draws its own value, up to `sigma` or to `input`'s size.
    min_sigma: float | None = None
    min_size: int | None = None

    @property
    def cases(self) -> list[tuple[str, str]]:
        return [(name, self.order) for name in BLUR_PASSES]

    @property
    def rank(self) -> int:
        return len(self.input) - 2

    @property
    def sigmas(self) -> list[float]:
        draw = random.Random(0)
        return [
            draw.uniform(self.min_sigma or self.sigma, self.sigma) for _ in range(self.input[0])
        ]

    @property
    def sizes(self) -> list[tuple[int, ...]]:
        draw = random.Random(1)
        ranges = [(min(self.min_size or most, most), most) for most in self.input[2:]]
        return [tuple(draw.randint(*each) for each in ranges) for _ in range(self.input[0])]

    def uniform(self) -> Self:
        """As many samples and pixels in one tensor, whose rows are aligned as a usual batch's."""
        pixels = sum(map(math.prod, self.sizes)) / self.input[0]
        shrinkage = (pixels / math.prod(self.input[2:])) ** (1 / self.rank)
        inner = [max(16, 16 * round(side * shrinkage / 16)) for side in self.input[3:]]
        outer = max(1, round(pixels / math.prod(inner)))
        return replace(self, input=(*self.input[:2], outer, *inner), min_size=None)


@dataclass(frozen=True, kw_only=True)
class ConvLayer(Layer):
    """A convolution or a transposed one. Its passes are named as its user would name them."""

    weight: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    output_padding: tuple[int, ...]
    groups: int
    bias: bool

    @property
    def cases(self) -> list[tuple[str, str]]:
        return [(name, order) for name in CONV_PASSES for order in ORDERS]

    @property
    def transposed(self) -> bool:
        return self.op == "conv_transpose"

    @property
    def output(self) -> tuple[int, ...]:
        batch, size = self.input[0], self.input[2:]
        before, after = zip(*self.padding, strict=True)
        modes = ("zeros",) * len(size)
        window = Window(self.weight[2:], self.stride, self.dilation, before, after, modes)
        if not self.transposed:
            return (batch, self.weight[0], *window.output_size(size))
        axes = zip(size, self.stride, window.span, self.padding, self.output_padding, strict=True)
        grown = [(n - 1) * stride + span - sum(pad) + extra for n, stride, span, pad, extra in axes]
        return (batch, self.weight[1] * self.groups, *grown)

    @property
    def flops(self) -> int:
        """Arithmetic in any one pass, padding cells included."""
        windows = self.input if self.transposed else self.output
        return 2 * math.prod(windows) * math.prod(self.weight[1:])

    @property
    def elements(self) -> int:
        """Elements that any one pass reads or writes."""
        return sum(map(math.prod, (self.input, self.weight, self.output)))


@dataclass(frozen=True, kw_only=True)
class DeformLayer(ConvLayer):
    """A deformable convolution. Its backward pass computes every gradient."""

    offset_groups: int = 1
    mask: bool = True

    @property
    def cases(self) -> list[tuple[str, str]]:
        return [(name, order) for name in DEFORM_PASSES for order in ORDERS]


@dataclass(frozen=True, kw_only=True)
class WindowLayer(Layer):
    """Patches or pooling."""

    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]

    @property
    def cases(self) -> list[tuple[str, str]]:
        names = PATCH_PASSES if self.op == "unfold" else POOL_PASSES
        return [(name, order) for name in names for order in ORDERS]

    @property
    def window(self) -> Window:
        rank, padding = len(self.stride), self.padding
        return Window(
            self.kernel_size, self.stride, (1,) * rank, padding, padding, ("zeros",) * rank
        )

    @property
    def output(self) -> tuple[int, ...]:
        batch, channels, *size = self.input
        taps = math.prod(self.kernel_size) if self.op == "unfold" else 1
        return (batch, channels * taps, *self.window.output_size(tuple(size)))
