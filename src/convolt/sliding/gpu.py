"""What the GPU kernels of patches and pooling share: arguments, tiles and index arithmetic.

A program takes a tile whose rows are channels, and whose columns are numbered through all the other
axes. No lane then idles at the end of a short axis, and the rows share each column's arithmetic.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import triton
import triton.language as tl

from convolt.core.geometry import Slide, ceil_div, next_power_of_2
from convolt.core.views import LINE_BYTES, LONGEST_AXIS, View
from convolt.device.gpu.indexing import (
    UNPADDED,
    Digit,
    Divisor,
    digit,
    digits,
    divide,
    mode_argument,
)
from convolt.runtime.arguments import Const, Int, Scalar, pitches
from convolt.sliding.problem import Kind, SlidingProblem

# Larger windows are pooled by one kernel for all their sizes, which often follow the image's.
MOST_UNROLLED_TAPS = 64


LANES = 128
WIDE_STRIDE = 8  # from here on, a row of taps is the better run of an image

_UNROLL_CAP = 64


class Pitches(NamedTuple):
    """Of one axis, in each tensor."""

    image: Scalar
    position: Scalar
    tap: Scalar
    winner: Scalar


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
    counted: tuple[Scalar, Scalar]  # the cells, from and up to, that an average counts
    pitches: Pitches


class Tiling(NamedTuple):
    row: Digit  # of the program's index
    column: Digit
    rows: Scalar
    columns: Scalar  # its width is that of all indices
    has_whole_rows: Const  # in every tile, so that they share their masks
    pitches: Pitches  # of the channels


@triton.constexpr_function
def total_type(element: tl.dtype) -> tl.dtype:
    return tl.int64 if element.is_int() else tl.float64 if element == tl.float64 else tl.float32


@triton.jit
def divide_any(index: tl.tensor, divisor: Divisor) -> tuple[tl.tensor, tl.tensor]:
    if index.dtype == tl.int64:
        quotient, remainder = index // divisor.value, index % divisor.value
    else:
        quotient, remainder = divide(index, divisor)
    return quotient, remainder


@triton.jit
def own_tile(
    tiling: Tiling, axes: "tuple[WindowAxis, ...]", ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tuple, tl.tensor]:
    """The rows, each column's place on every axis, and where both exist."""
    rows = digit(tl.program_id(0), tiling.row).to(tiling.columns.dtype) * ROWS
    rows += tl.arange(0, ROWS)[:, None]
    index = digit(tl.program_id(0), tiling.column).to(tiling.columns.dtype) * COLUMNS
    index += tl.arange(0, COLUMNS)[None, :]
    live = tl.broadcast_to(index < tiling.columns, (ROWS, COLUMNS))
    if not tiling.has_whole_rows:
        live &= rows < tiling.rows
    places = ()
    for i in tl.static_range(len(axes) - 1, 0, -1):
        index, place = divide_any(index, axes[i].columns)
        places = (place,) + places
    return rows, (index,) + places, live


@triton.jit
def split_tap(tap: tl.tensor, axes: "tuple[WindowAxis, ...]") -> tuple[tl.tuple, tl.tensor]:
    """The tap on each axis, and what is left of its number."""
    taps = ()
    for i in tl.static_range(len(axes) - 1, -1, -1):
        taps = (tap % axes[i].taps,) + taps
        tap //= axes[i].taps
    return taps, tap


@triton.jit
def is_within(cell: tl.tensor, size: tl.tensor) -> tl.tensor:
    unsigned: tl.constexpr = tl.uint64 if cell.dtype == tl.int64 else tl.uint32
    return cell.to(unsigned) < size.to(unsigned)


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
def mean(total: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Integers round to nearest, with ties to even."""
    if total.dtype.is_int():
        quotient = tl.abs(total) // tl.abs(count)
        twice_rest = 2 * (tl.abs(total) - quotient * tl.abs(count))
        quotient += (twice_rest + quotient % 2 > tl.abs(count)).to(total.dtype)
        quotient = tl.where((total < 0) == (count < 0), quotient, -quotient)
    elif total.dtype == tl.float32:
        quotient = tl.div_rn(total, count.to(total.dtype))  # so that equal cells give their value
    else:
        quotient = total / count
    return quotient


@triton.jit
def saturated(total: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    if ELEMENT.is_int() and ELEMENT.primitive_bitwidth < 64:
        total = tl.maximum(total, ELEMENT.get_int_min_value())
        total = tl.minimum(total, ELEMENT.get_int_max_value())
    return total.to(ELEMENT)


@dataclass(frozen=True)
class Windowed:
    """Axes that no window slides along, such as the batch, have a single tap."""

    image: View  # (channel, *axes)
    windows: View  # (channel, *positions), and for patches (*taps) after those
    slides: tuple[Slide, ...]
    argmax: View | None = None  # as `windows`, as is the next
    indices: View | None = None
    counted: tuple[tuple[int, int], ...] = ()  # see `Sliding`
    divisor: int | None = None  # None unless the windows are averages

    @classmethod
    def of(cls, problem: SlidingProblem) -> "Windowed":
        sliding, batch = problem.sliding, problem.sliding.image[0]
        views = {
            name: View.of(name, each).move(1, 0) for name, each in problem.operands.items() if each
        }
        windows = views["windows"]
        if sliding.keeps_taps:
            windows = windows.split(0, sliding.taps).move(1, -1).unflatten(2, sliding.positions)
            windows = windows.unflatten(-1, (1, *sliding.window.kernel))
            taps = range(windows.rank - sliding.window.rank, windows.rank)
            windows = windows.flip(taps) if sliding.window.flip else windows
        counted = (0, 0, *sliding.counted)
        return cls(
            views["image"],
            windows,
            (Slide(batch, batch), *sliding.slides),
            views.get("argmax"),
            views.get("indices"),
            counted=tuple(zip(counted[::2], counted[1::2], strict=True)) * bool(sliding.counted),
            divisor=sliding.divisor if sliding.kind is Kind.AVERAGE else None,
        )

    @property
    def taps(self) -> int:
        return math.prod(slide.taps for slide in self.slides)

    @property
    def keeps_taps(self) -> bool:
        return self.windows.rank > self.image.rank

    @property
    def vector(self) -> int:
        """The channels that one access can take, in every tensor whose channels are contiguous."""
        views = (self.image, self.windows, self.argmax)
        return min((v.vector(0) for v in views if v and v.strides[0] == 1), default=1)

    def in_halves(self) -> "Windowed":
        """Complex patches as real ones, with the two parts as a further axis."""

        def halved(view: View, axis: int) -> View:
            strides = [2 * stride for stride in view.strides]
            view = replace(view, dtype=view.dtype.to_real(), shape=(*view.shape, 2))
            return replace(view, strides=(*strides, 1)).move(-1, axis)

        image, windows = halved(self.image, self.image.rank), halved(self.windows, self.image.rank)
        return Windowed(image, windows.expand(windows.rank), (*self.slides, Slide(2, 2)))

    def with_channels_as_axis(self) -> "Windowed":
        """For a pooling. They follow the batch, and leave a single channel in their place."""
        views = (self.image, self.windows, self.argmax, self.indices)
        image, windows, argmax, indices = (v and v.move(0, 1).expand(0) for v in views)
        assert image and windows
        channels = self.image.shape[0]
        slides = (self.slides[0], Slide(channels, channels), *self.slides[1:])
        counted = self.counted[:1] + self.counted
        return Windowed(image, windows, slides, argmax, indices, counted, self.divisor)

    def known(self, number: int) -> Scalar:
        """A fact about the window, compiled in unless that is a large pooling's."""
        is_fixed = self.keeps_taps or self.taps <= MOST_UNROLLED_TAPS or number == 1
        return Const(number) if is_fixed else number

    def arguments(
        self,
        rows: int,
        columns: Sequence[int],
        tile: tuple[int, int],
        vector: int = 1,
        *,
        has_fixed_rows: bool = True,
    ) -> tuple[int, dict[str, Any]]:
        """The number of tiles over `rows` and the product of `columns`, and shared arguments.

        Rows are fixed if their number does not follow the batch or the image.
        """
        total = math.prod(columns)
        views = (self.image, self.windows, self.argmax)
        longest = max(rows, total, *(abs(s.before) + s.size + s.after for s in self.slides))
        wide = longest >= LONGEST_AXIS or any(view and view.is_wide for view in views)
        counts = ceil_div(rows, tile[0]), ceil_div(total, tile[1])
        row, column = digits(counts, (1, 0) if is_channels_first(self.image) else (0, 1))
        channel_pitches, *axis_pitches = self._pitches(vector)
        counted = self.counted or [(0, 0)] * len(self.slides)
        axes = tuple(
            WindowAxis(
                Divisor.of(count),
                Int(slide.size, wide=wide),
                Int(slide.output_size, wide=wide),
                self.known(slide.taps),
                self.known(slide.stride),
                Const(slide.dilation),
                Int(slide.before, wide=wide),
                mode_argument(slide.mode if slide.is_padded else None),
                (-before, slide.size + after),
                pitch,
            )
            for count, slide, (before, after), pitch in zip(
                columns, self.slides, counted, axis_pitches, strict=True
            )
        )
        is_whole = Const(has_fixed_rows and rows % tile[0] == 0)
        return math.prod(counts), {
            "image": self.image,
            "windows": self.windows,
            "argmax": self.argmax,
            "divisor": self.divisor,
            "tiling": Tiling(
                row, column, Int(rows, vector), Int(total, wide=wide), is_whole, channel_pitches
            ),
            "axes": axes,
            "ROWS": tile[0],
            "COLUMNS": tile[1],
            "IMAGE_CHANNELS_FIRST": is_channels_first(self.image),
            "WINDOWS_CHANNELS_FIRST": is_channels_first(self.windows),
        }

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
    steps = [
        abs(step) or math.inf
        for size, step in zip(view.shape, view.strides, strict=True)
        if size > 1
    ]
    return view.shape[0] == 1 or steps[0] > min(steps)


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int = 4

    def for_rows(self, count: int) -> "Tile":
        """With as many elements, and no more rows than `count` needs."""
        rows = min(self.rows, next_power_of_2(count))
        return Tile(rows, self.rows * self.columns // rows, self.warps)


def windows_overlap(work: Windowed) -> bool:
    return any(slide.span > slide.stride for slide in work.slides)


def tile_by_channels(work: Windowed, share: int) -> Tile:
    """A lane takes `share` channels of one column, or a vector of them if they are contiguous."""
    channels, vector = work.image.shape[0], work.vector
    if is_channels_first(work.image) and is_channels_first(work.windows):
        return Tile(_dividing(channels, share, 4), LANES)
    rows = _dividing(channels, LINE_BYTES // work.image.dtype.itemsize, max(vector, 8))
    if is_channels_first(work.image) or is_channels_first(
        work.windows
    ):  # a warp must fit along the columns too
        rows = min(rows, 16)
        return Tile(rows, LANES * max(vector, min(share, 8)) // rows)
    return Tile(rows, LANES * max(vector, 4) // rows)


def _dividing(channels: int, most: int, fewest: int) -> int:
    """Rows that leave little of the last tile empty."""
    rows = min(most, next_power_of_2(channels))
    while rows > fewest and -channels % rows > channels // 4:
        rows //= 2
    return rows


def unroll_factor(work: Windowed, steps: int, otherwise: int = 4) -> int:
    """All steps or a row of them, if their number is compiled in."""
    if not isinstance(work.known(steps), Const):
        return otherwise
    return steps if steps <= _UNROLL_CAP else math.gcd(steps, work.slides[-1].taps, 840)
