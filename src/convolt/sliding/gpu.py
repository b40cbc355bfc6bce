"""What the GPU kernels of patches and pooling share: arguments, tiles and index arithmetic.

A CTA takes a [BLOCK_M, BLOCK_N] tile whose rows are channels, and whose columns are numbered
through all the other axes. No lane then idles at the end of a short axis, and the rows share each
column's index arithmetic. Tensors may have any strides.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from convolt.core.geometry import Slide, ceil_div, next_power_of_2
from convolt.core.views import LINE_BYTES, LONGEST_AXIS, View
from convolt.device.gpu import indexing
from convolt.device.gpu.indexing import UNPADDED, Digit, Divisor, digit, digits, divide
from convolt.runtime.arguments import Const, Int, Scalar, pitches
from convolt.runtime.compiler import Resources
from convolt.runtime.recorder import Recorder, views_of
from convolt.sliding.problem import Kind, SlidingProblem

THREADS = 128  # of a CTA with four warps
WIDE_STRIDE = 8  # from here on, a row of taps is the better run of an image to coalesce
_MOST_UNROLLED_TAPS = _MOST_UNROLLED_STEPS = 64


class Pitches(NamedTuple):
    """Of one axis, in each tensor."""

    image: Scalar
    position: Scalar
    tap: Scalar
    argmax: Scalar


class WindowAxis(NamedTuple):
    """A spatial axis, or one such as the batch, which has a single tap."""

    columns: Divisor  # that it adds to the tiles
    size: Scalar
    positions: Scalar
    taps: Scalar
    stride: Scalar
    dilation: Scalar
    before: Scalar
    mode: Const
    counted: tuple[Scalar, Scalar]  # the pixels, from and up to, that an average counts
    pitches: Pitches


class Tiling(NamedTuple):
    """Which tile each CTA takes."""

    row: Digit  # of the CTA's index
    column: Digit
    rows: Scalar
    columns: Scalar  # its width is that of all indices
    has_whole_rows: Const  # in every tile, so that they share their masks
    pitches: Pitches  # of the channels


class Tile(NamedTuple):
    block_m: int
    block_n: int
    warps: int = 4


@triton.constexpr_function
def sum_type(element: tl.dtype) -> tl.dtype:
    """A window of any integers sums exactly."""
    return tl.int64 if element.is_int() else tl.float64 if element == tl.float64 else tl.float32


@triton.jit
def divide_any(index: tl.tensor, divisor: Divisor) -> tuple[tl.tensor, tl.tensor]:
    """`divide`, whose multiplication only covers 32 bits, for an index of either width."""
    if index.dtype == tl.int64:
        quotient, remainder = index // divisor.value, index % divisor.value
    else:
        quotient, remainder = divide(index, divisor)
    return quotient, remainder


@triton.jit
def cta_tile(
    tiling: Tiling, axes: "tuple[WindowAxis, ...]", BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tuple, tl.tensor]:
    """The rows, each column's place on every axis, and where both exist."""
    rows = digit(tl.program_id(0), tiling.row).to(tiling.columns.dtype) * BLOCK_M
    rows += tl.arange(0, BLOCK_M)[:, None]
    index = digit(tl.program_id(0), tiling.column).to(tiling.columns.dtype) * BLOCK_N
    index += tl.arange(0, BLOCK_N)[None, :]
    live = tl.broadcast_to(index < tiling.columns, (BLOCK_M, BLOCK_N))
    if not tiling.has_whole_rows:
        live &= rows < tiling.rows
    places = ()
    for i in tl.static_range(len(axes) - 1, 0, -1):
        index, place = divide_any(index, axes[i].columns)
        places = (place,) + places
    return rows, (index,) + places, live


@triton.jit
def unravel_tap(tap: tl.tensor, axes: "tuple[WindowAxis, ...]") -> tuple[tl.tuple, tl.tensor]:
    """The tap on each axis, and what is left of its number."""
    taps = ()
    for i in tl.static_range(len(axes) - 1, -1, -1):
        taps = (tap % axes[i].taps,) + taps
        tap //= axes[i].taps
    return taps, tap


@triton.jit
def count_pixels(
    positions: tl.tuple, axes: "tuple[WindowAxis, ...]", divisor: tl.tensor
) -> tl.tensor:
    """What the average of the windows at these positions divides by."""
    count = tl.full(positions[0].shape, 1, positions[0].dtype)
    for i in tl.static_range(len(axes)):
        if axes[i].mode == UNPADDED:
            count *= axes[i].taps
        else:
            start = positions[i] * axes[i].stride - axes[i].before
            stop = tl.minimum(start + axes[i].taps, axes[i].counted[1])
            count *= stop - tl.maximum(start, axes[i].counted[0])
    return tl.where(divisor == 0, count, divisor)


@triton.jit
def mean(acc: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Integers round to nearest, with ties to even."""
    if acc.dtype.is_int():
        quotient = tl.abs(acc) // tl.abs(count)
        twice_rest = 2 * (tl.abs(acc) - quotient * tl.abs(count))
        quotient += (twice_rest + quotient % 2 > tl.abs(count)).to(acc.dtype)
        quotient = tl.where((acc < 0) == (count < 0), quotient, -quotient)
    elif acc.dtype == tl.float32:
        quotient = tl.div_rn(acc, count.to(acc.dtype))  # so that equal pixels give their value
    else:
        quotient = acc / count
    return quotient


@dataclass(frozen=True)
class Windowed:
    """A launch's views. An axis that no window slides along, such as the batch, has one tap."""

    image: View  # (channel, *axes)
    windows: View  # (channel, *positions), and for patches (*taps) after those
    slides: tuple[Slide, ...]
    argmax: View | None = None  # as `windows`
    counted: tuple[tuple[int, int], ...] = ()  # see `Sliding`
    divisor: int | None = None  # None unless the windows are averages

    @classmethod
    def of(cls, problem: SlidingProblem) -> "Windowed":
        sliding, batch = problem.sliding, problem.sliding.image[0]
        views = {name: view.move(1, 0) for name, view in views_of(problem).items()}
        windows = views["windows"]
        if sliding.keeps_taps:
            windows = windows.split(0, sliding.taps).move(1, -1).unflatten(2, sliding.positions)
            windows = windows.unflatten(-1, (1, *sliding.window.kernel))
            taps = range(windows.rank - sliding.window.rank, windows.rank)
            windows = windows.flip(taps) if sliding.window.flip else windows
        slides = (Slide(batch, batch), *sliding.slides)
        if sliding.kind is not Kind.AVERAGE:
            return cls(views["image"], windows, slides, views.get("argmax"))
        counted = ((0, 0), *zip(sliding.counted[::2], sliding.counted[1::2], strict=True))
        return cls(views["image"], windows, slides, counted=counted, divisor=sliding.divisor)

    @property
    def taps(self) -> int:
        return math.prod(slide.taps for slide in self.slides)

    @property
    def is_large(self) -> bool:
        """Such windows are pooled by one kernel for all sizes, which often follow the image's."""
        return self.taps > _MOST_UNROLLED_TAPS

    @property
    def keeps_taps(self) -> bool:
        return self.windows.rank > self.image.rank

    @property
    def vector(self) -> int:
        """The channels that one access can take, in every tensor whose channels are contiguous."""
        views = (self.image, self.windows, self.argmax)
        return min((v.vector(0) for v in views if v and v.strides[0] == 1), default=1)

    def specialized(self, number: int) -> Scalar:
        """A fact about the window, compiled in unless that is a large pooling's."""
        is_fixed = self.keeps_taps or not self.is_large or number == 1
        return Const(number) if is_fixed else number

    def launch(
        self,
        recorder: Recorder,
        kernel: Any,
        tile: Tile,
        extent: Sequence[int],
        vector: int = 1,
        *,
        has_fixed_rows: bool = True,
        **own: Any,
    ) -> None:
        """Cover an `extent`: the rows, then the columns that each axis adds.

        Rows are fixed if their number does not follow the batch or the image. The kernel's `own`
        arguments add to those that all kernels take, or replace them.
        """
        rows, *columns = extent
        total = math.prod(columns)
        views = (self.image, self.windows, self.argmax)
        longest = max(rows, total, *(abs(s.before) + s.size + s.after for s in self.slides))
        wide = longest >= LONGEST_AXIS or any(view and view.is_wide for view in views)
        counts = ceil_div(rows, tile.block_m), ceil_div(total, tile.block_n)
        row, column = digits(counts, (1, 0) if is_channels_first(self.image) else (0, 1))
        channel_pitches, *axis_pitches = self._pitches(vector)
        counted = self.counted or [(0, 0)] * len(self.slides)
        axes = tuple(
            WindowAxis(
                Divisor.of(count),
                Int(slide.size, wide=wide),
                Int(slide.output_size, wide=wide),
                self.specialized(slide.taps),
                self.specialized(slide.stride),
                Const(slide.dilation),
                Int(slide.before, wide=wide),
                indexing.mode_argument(slide.mode if slide.is_padded else None),
                (-before, slide.size + after),
                pitch,
            )
            for count, slide, (before, after), pitch in zip(
                columns, self.slides, counted, axis_pitches, strict=True
            )
        )
        sizes = Int(rows, vector), Int(total, wide=wide)
        is_whole = Const(has_fixed_rows and rows % tile.block_m == 0)
        shared: dict[str, Any] = {
            "image": self.image,
            "windows": self.windows,
            "argmax": self.argmax,
            "divisor": self.divisor,
            "tiling": Tiling(row, column, *sizes, is_whole, channel_pitches),
            "axes": axes,
            "BLOCK_M": tile.block_m,
            "BLOCK_N": tile.block_n,
            "IMAGE_CHANNELS_FIRST": is_channels_first(self.image),
            "WINDOWS_CHANNELS_FIRST": is_channels_first(self.windows),
        }
        recorder.launch(kernel, math.prod(counts), Resources(tile.warps), **shared | own)

    def _pitches(self, vector: int) -> list[Pitches]:
        """Of the channels, and of each axis."""
        rank = self.image.rank

        def of(view: View | None) -> tuple[Scalar, ...]:
            if view is None:
                return (Const(0),) * rank
            if is_channels_first(view):
                return pitches(view, rank - 1)
            return pitches(view, 0, vector if view.strides[0] == 1 else 1)

        windows = of(self.windows)
        taps = (Const(0), *windows[rank:]) if self.keeps_taps else of(None)
        return list(map(Pitches, of(self.image), windows, taps, of(self.argmax)))


def is_channels_first(view: View) -> bool:
    """Whether some other axis lies closer than the channels."""
    axes = zip(view.shape, view.strides, strict=True)
    steps = [abs(step) or math.inf for size, step in axes if size > 1]
    return view.shape[0] == 1 or steps[0] > min(steps)


def tile_by_channels(work: Windowed, per_thread: int) -> Tile:
    """A thread takes that many channels of one column, or a vector if they are contiguous."""
    channels, vector = work.image.shape[0], work.vector
    orders = is_channels_first(work.image), is_channels_first(work.windows)
    if all(orders):
        return Tile(_dividing(channels, per_thread, 4), THREADS)
    rows = _dividing(channels, LINE_BYTES // work.image.dtype.itemsize, max(vector, 8))
    if any(orders):  # a warp must fit along the columns too
        rows = min(rows, 16)
        return Tile(rows, THREADS * max(vector, min(per_thread, 8)) // rows)
    return Tile(rows, THREADS * max(vector, 4) // rows)


def _dividing(channels: int, most: int, fewest: int) -> int:
    """Rows that leave little of the last tile empty."""
    rows = min(most, next_power_of_2(channels))
    while rows > fewest and -channels % rows > channels // 4:
        rows //= 2
    return rows


def unroll_factor(work: Windowed, steps: int, otherwise: int = 4) -> int:
    """All steps or a row of them, if their number is compiled in."""
    if not isinstance(work.specialized(steps), Const):
        return otherwise
    if steps <= _MOST_UNROLLED_STEPS:
        return steps
    return math.gcd(steps, work.slides[-1].taps, 840)  # the least multiple of 1 to 8
