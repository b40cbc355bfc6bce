"""What both passes do with a strip of tokens: load its windows, and sum them.

As in `convolution.strips`, a strip is a tuple with a [LANES, VECTOR] tensor for each token.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import triton
import triton.language as tl

from convolt.causal.gpu.packing import Marks
from convolt.causal.problem import Pass, has_channels_last
from convolt.convolution import strips
from convolt.convolution.strips import Layout
from convolt.core.views import ALIGNMENT, View
from convolt.device.gpu.indexing import mode_argument
from convolt.runtime.arguments import Const, Int, Scalar
from convolt.runtime.recorder import Recorder, views_of


class Reach(NamedTuple):
    """The tokens that a lane loads of one tensor."""

    layout: Layout
    chunks: Const
    surplus: Const  # tokens that the first chunk has before them


@triton.jit
def load(data: tl.tensor, reach: Reach, where: tl.tuple, DTYPE: tl.constexpr) -> tl.tuple:
    CHUNKS: tl.constexpr = reach.chunks.value
    return strips.load(data, reach.layout, where, CHUNKS, DTYPE)[reach.surplus :]


@triton.jit
def load_marks(data: tl.tensor, reach: Reach, where: tl.tuple) -> tl.tuple:
    """As [LANES, 1] tensors, which serve all of a lane's channels."""
    return load(data, reach, (0,) + where[1:], tl.int32)


@triton.jit
def load_filter(
    weight: tl.tensor,
    bias: tl.tensor,
    pitches: tl.tuple,  # of the weight's channels and taps, and of the bias
    channel: tl.tensor,
    WIDTH: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor]:
    weights = ()
    for tap in tl.static_range(WIDTH):
        weights += (tl.load(weight + (channel * pitches[0] + tap * pitches[1])).to(DTYPE),)
    start = tl.zeros(channel.shape, DTYPE)
    if bias is not None:
        start = tl.load(bias + channel * pitches[2]).to(DTYPE)
    return weights, start


@triton.jit
def window_of(
    values: tl.tuple, depths: tl.tuple, TOKEN: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tuple:
    """Zeros replace what lies before the sequence. A product with 0 would let NaN through."""
    window = ()
    for tap in tl.static_range(WIDTH):
        value = values[TOKEN + tap]
        if len(depths) > 0 and tap < WIDTH - 1:
            value = tl.where(depths[TOKEN] >= WIDTH - tap, value, 0.0)
        window += (value,)
    return window


@triton.jit
def weighted(window: tl.tuple, weights: tl.tuple, total: tl.tensor) -> tl.tensor:
    for tap in tl.static_range(len(weights)):
        total = tl.fma(weights[tap], window[tap], total)
    return total


@triton.jit
def locate_head(
    pitches: tl.tuple, channel: tl.tensor, owner: tl.tensor, depth: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The offset of a token's head, and whether it has one."""
    offsets = owner * pitches[0] + (depth - 1) * pitches[2] + channel * pitches[1]
    return offsets, (owner >= 0) & (depth > 0) & (depth < WIDTH)


@dataclass(frozen=True)
class Access:
    """How lanes address tensors of (batch, channel, token)."""

    strip: int  # tokens
    vector: int  # a lane's channels in channels-last memory, and otherwise 0
    run: int  # tokens to which every row of channels-first memory is aligned

    def layout(self, view: View) -> Layout:
        """Unlike `Layout.of`, it has nothing that changes with the length."""
        unit, multiple = (1, self.vector) if self.vector else (2, self.run)
        wide = view.is_wide
        steps: list[Scalar] = [
            Int(stride * (size > 1), multiple, wide)
            for size, stride in zip(view.shape, view.strides, strict=True)
        ]
        if multiple > 1 or view.strides[unit] == 1:
            steps[unit] = Const(1)
        sizes = view.shape[0], Int(view.shape[2], self.run)
        modes = (mode_argument("zeros"),) * 2
        return Layout(Const(1), Const(self.strip), steps[1], sizes, (steps[0], steps[2]), modes)

    def reach(self, view: View, first: int, count: int) -> Reach:
        """So many tokens, from the `first` after the strip's origin."""
        widest = math.gcd(self.run, self.strip, ALIGNMENT // view.dtype.itemsize)
        chunks = strips.chunks_of(range(first, first + count), widest)
        return Reach(self.layout(view), Const(chunks), Const(first - chunks.rows[0][0]))

    def marks_reach(self, marks: View | None, count: int) -> Reach | None:
        aligned = Access(self.strip, 0, ALIGNMENT)
        return marks and aligned.reach(marks.expand(1), 0, count)


def accesses(
    recorder: Recorder, views: list[View], strip: int, vector: int
) -> Iterator[tuple[Access, bool]]:
    """Those to record, each with whether it runs. A `vector` of 0 means channels-first.

    There the length decides whether rows are aligned. The variant that does not apply is recorded
    with no CTAs, so that both compile together, and no later length has to wait.
    """
    if vector:
        yield Access(strip, math.gcd(vector, *(view.vector(1) for view in views)), 1), True
        return
    run = min(strip, ALIGNMENT // min(view.dtype.itemsize for view in views))
    is_aligned = all(_rows_fit(view, run) for view in views)
    yield Access(strip, 0, run if is_aligned else 1), True
    if not recorder.device.interpreted and all(view.strides[2] == 1 for view in views):
        yield Access(strip, 0, 1 if is_aligned else run), False


def _rows_fit(view: View, run: int) -> bool:
    steps = (stride for size, stride in zip(view.shape[:2], view.strides, strict=False) if size > 1)
    is_whole = math.gcd(run, view.shape[2], *steps) == run
    return is_whole and view.strides[2] == 1 and view.alignment == ALIGNMENT


def views_of_pass(problem: Pass) -> dict[str, View]:
    """With the weight and its gradient as (channel, tap)."""
    views = views_of(problem)
    for name in views.keys() & {"weight", "weight_grad"}:
        shape, strides = views[name].shape, views[name].strides
        views[name] = replace(
            views[name], shape=(shape[0], shape[-1]), strides=(strides[0], strides[-1])
        )
    return views


def in_order_of(recorder: Recorder, x: View, view: View) -> View:
    """The view itself if its memory order suits lanes that follow `x`, and otherwise scratch."""
    (batch, channels, length), is_last = view.shape, has_channels_last(x.strides)
    if has_channels_last(view.strides) == is_last or 1 in (channels, length):
        return view
    if is_last:
        return recorder.scratch((batch, length, channels), view.dtype).move(1, 2)
    return recorder.scratch(view.shape, view.dtype)


def row_pitches(view: View, vector: int) -> tuple[Scalar, ...]:
    """Of small channels-last scratch."""
    return Int(view.strides[0], vector, True), Const(1), Int(view.strides[2], vector, True)


def shared_arguments(
    views: dict[str, View], marks: Marks | None, heads: View | None, access: Access, tokens: int
) -> dict[str, Any]:
    """For a kernel that loads the marks of so many tokens."""
    weight, bias = views["weight"], views.get("bias")
    depths, owners = marks and marks.depths, marks and heads and marks.owners
    return {
        "x": views["x"],
        "weight": weight,
        "bias": bias,
        "depths": depths,
        "owners": owners,
        "heads": heads,
        "filter_pitches": (*weight.strides, bias.strides[0] if bias else 0),
        "depth_reach": access.marks_reach(depths, tokens),
        "owner_reach": access.marks_reach(owners, tokens),
        "head_pitches": heads and row_pitches(heads, access.vector or 1),
        "WIDTH": weight.shape[1],
        "STRIP": access.strip,
        "VECTOR": access.vector or 1,
        "CHANNELS_FIRST": not access.vector,
    }
