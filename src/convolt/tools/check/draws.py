"""What a check is made of, and its random windows, sizes, strides and dtypes.

The draws are weighted towards the values at which kernels branch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from random import Random

import torch

from convolt.core.devices import Device
from convolt.core.geometry import PADDING_MODES, Shape, Window
from convolt.core.views import Operand, dense_strides
from convolt.runtime.compiler import KernelBuild

_ROW_VECTOR = 8  # pixels, beyond which kernels know nothing of a row's length


@dataclass(frozen=True)
class Probe:
    """One way to compute a case."""

    name: str  # of a convolution's algorithm, or of another operator
    config: str
    fault: Callable[[], str | None]  # runs it, and says what is wrong, if anything
    builds: tuple[KernelBuild, ...] = ()


@dataclass(frozen=True)
class CheckCase:
    """It holds no tensor until a probe runs, and lets go of them with the case."""

    title: str
    probes: Sequence[Probe]


class Dice(Random):
    """Draws a layer. The layer's later turns differ only in batch, size and values."""

    def __init__(self, layer: str, turn: int = 0) -> None:
        super().__init__(layer)
        self.turn, self.sizing = turn, Random(f"{layer} {turn}")


def float_dtype(random: Random, device: Device) -> torch.dtype:
    half = torch.float16 if device.interpreted else torch.bfloat16  # the interpreter has none
    return random.choice((torch.float16, half, half, torch.float32, torch.float32, torch.float64))


def window(random: Random, rank: int, *, modes: bool = True) -> Window:
    def per_axis(outer: Shape, last: Shape) -> Shape:
        return (*(random.choice(outer) for _ in range(rank - 1)), random.choice(last))

    kernel = per_axis((1, 2, 3, 3), (1, 2, 3, 3, 3, 4, 5, 7, 11))
    stride, dilation = per_axis((1, 1, 2), (1, 1, 1, 2, 2, 3)), per_axis((1, 1, 2), (1, 1, 1, 2, 3))
    before, after = (per_axis((0, 1), (0, 1, 1, 2, 5)) for _ in range(2))
    mode = ("zeros",) * rank
    if modes and random.random() < 0.3:
        mode = tuple(random.choice(PADDING_MODES) for _ in range(rank))
    return Window(kernel, stride, dilation, before, random.choice((before, after)), mode)


def size(random: Dice, window: Window, pixels: int) -> Shape:
    """Room for a window, and up to about `pixels` more in all. Half of the rows are aligned."""
    side = round(pixels ** (1 / window.rank))
    axes = zip(window.span, window.before, window.after, strict=True)
    least = [max(span - lo - hi, 1) for span, lo, hi in axes]
    *outer, row = (length + random.randint(0, side) for length in least)
    if random.random() < 0.5:
        row += -row % _ROW_VECTOR
    if random.turn:  # rows keep their alignment, and so most of their kernels
        *outer, other = (length + random.sizing.randint(0, side) for length in least)
        row = other + (row - other) % _ROW_VECTOR
    return (*outer, row)


def operand(
    random: Random, shape: Shape, dtype: torch.dtype, *, last: bool, written: bool = False
) -> Operand:
    """Mostly dense in the given order; or in the other, misaligned, sliced, permuted, expanded."""
    last &= len(shape) > 1
    dense = Operand.dense(shape, dtype, last)
    axis = random.randrange(len(shape))
    match random.randrange(16):
        case 0 if len(shape) > 1:
            return Operand.dense(shape, dtype, not last)
        case 1:
            return replace(dense, aligned=False)
        case 2:
            whole = (*shape[:axis], shape[axis] + random.choice((1, 8)), *shape[axis + 1 :])
            return replace(dense, strides=dense_strides(whole, last))
        case 3:
            return replace(dense, strides=tuple(2 * step for step in dense.strides))
        case 4:
            order = random.sample(range(len(shape)), len(shape))
            steps = dense_strides([shape[each] for each in order])
            return replace(dense, strides=tuple(steps[order.index(a)] for a in range(len(shape))))
        case 5 if not written:
            return replace(dense, strides=(*dense.strides[:axis], 0, *dense.strides[axis + 1 :]))
    return dense


def padding_of(window: Window) -> tuple[tuple[int, int], ...]:
    return tuple(zip(window.before, window.after, strict=True))
