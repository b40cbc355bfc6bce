"""An image and its windows as views, and as the arguments of their kernels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from convolt.algorithms.layer import LONGEST_AXIS
from convolt.kernels.gpu.borders import mode_argument
from convolt.kernels.gpu.digits import Divisor, digits
from convolt.kernels.gpu.windows import Pitches, Tiling, WindowAxis
from convolt.problems.integers import ceil_div
from convolt.problems.operand import Operand
from convolt.problems.slide import Slide
from convolt.problems.sliding import Kind, SlidingProblem
from convolt.runtime.arguments import Const, Int, Scalar, pitches
from convolt.runtime.view import View

# Larger windows are pooled by one kernel for all their sizes, which often follow the image's.
MOST_UNROLLED_TAPS = 64


@dataclass(frozen=True)
class Windowed:
    """Axes that no window slides along, such as the batch, have a single tap."""

    image: View  # (channel, *axes)
    windows: View  # (channel, *positions), and for patches (*taps) after those
    slides: tuple[Slide, ...]
    winners: View | None = None  # as `windows`, as is the next
    indices: View | None = None
    counted: tuple[tuple[int, int], ...] = ()  # see `Sliding`
    divisor: int | None = None  # None unless the windows are averages

    @classmethod
    def of(cls, problem: SlidingProblem) -> "Windowed":
        """The tensors fill the slots in the order of the fields."""
        sliding, dtype = problem.sliding, problem.dtype

        def view(slot: int, operand: Operand, dtype: torch.dtype) -> View:
            return View.of(slot, operand, dtype).move(1, 0)

        windows, batch = view(1, problem.windows, dtype), sliding.image[0]
        if sliding.keeps_taps:
            windows = windows.split(0, sliding.taps).move(1, -1).unflatten(2, sliding.positions)
            windows = windows.unflatten(-1, (1, *sliding.window.kernel))
            taps = range(windows.rank - sliding.window.rank, windows.rank)
            windows = windows.flip(taps) if sliding.window.flip else windows
        counted = (0, 0, *sliding.counted)
        return cls(
            view(0, problem.image, dtype),
            windows,
            (Slide(batch, batch), *sliding.slides),
            view(2, problem.winners, sliding.winner_dtype) if problem.winners else None,
            view(3, problem.windows, torch.int64) if problem.has_indices else None,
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
        views = (self.image, self.windows, self.winners)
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
        views = (self.image, self.windows, self.winners, self.indices)
        image, windows, winners, indices = (v and v.move(0, 1).expand(0) for v in views)
        assert image and windows
        channels = self.image.shape[0]
        slides = (self.slides[0], Slide(channels, channels), *self.slides[1:])
        counted = self.counted[:1] + self.counted
        return Windowed(image, windows, slides, winners, indices, counted, self.divisor)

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
        views = (self.image, self.windows, self.winners)
        longest = max(rows, total, *(abs(s.before) + s.size + s.after for s in self.slides))
        wide = longest >= LONGEST_AXIS or any(view and view.is_wide for view in views)
        counts = ceil_div(rows, tile[0]), ceil_div(total, tile[1])
        row, column = digits(counts, (1, 0) if is_planar(self.image) else (0, 1))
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
            "winners": self.winners,
            "divisor": self.divisor,
            "tiling": Tiling(
                row, column, Int(rows, vector), Int(total, wide=wide), is_whole, channel_pitches
            ),
            "axes": axes,
            "ROWS": tile[0],
            "COLUMNS": tile[1],
            "IMAGE_PLANAR": is_planar(self.image),
            "WINDOWS_PLANAR": is_planar(self.windows),
        }

    def _pitches(self, vector: int) -> list[Pitches]:
        """Of the channels, and of each axis."""
        rank = self.image.rank

        def of(view: View | None) -> tuple[Scalar, ...]:
            if view is None:
                return (Const(0),) * rank
            if is_planar(view):
                return pitches(view, rank - 1)
            return pitches(view, 0, vector if view.strides[0] == 1 else 1)

        windows = of(self.windows)
        taps = (Const(0), *windows[rank:]) if self.keeps_taps else of(None)
        return list(map(Pitches, of(self.image), windows, taps, of(self.winners)))


def is_planar(view: View) -> bool:
    """Whether some other axis lies closer than the channels."""
    steps = [
        abs(step) or math.inf
        for size, step in zip(view.shape, view.strides, strict=True)
        if size > 1
    ]
    return view.shape[0] == 1 or steps[0] > min(steps)
