"""Linear upsampling and its gradient in Triton."""

import math

import triton
import triton.language as tl

from convolt.core.geometry import ceil_div
from convolt.device.gpu.epilogue import narrowed
from convolt.device.gpu.indexing import UNPADDED, is_within, tile_offsets
from convolt.runtime.arguments import Const
from convolt.runtime.recorder import Recorder
from convolt.sliding import gpu as sliding
from convolt.sliding.gpu import Tiling, WindowAxis, Windowed, is_channels_first
from convolt.sliding.problem import Kind, SlidingProblem


@triton.jit
def weigh_tents(
    source: tl.tensor,
    target: tl.tensor,
    tiling: Tiling,
    axes: "tuple[WindowAxis, ...]",
    counts: "tuple[tl.constexpr, ...]",  # of one result's terms on each axis
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    TERMS: tl.constexpr,
    UNROLL: tl.constexpr,
    SOURCE_CHANNELS_FIRST: tl.constexpr,
    TARGET_CHANNELS_FIRST: tl.constexpr,
    UPSAMPLES: tl.constexpr,  # from the windows to the image; the gradient goes the other way
    ALIGNS_CORNERS: tl.constexpr,
) -> None:
    """Sum each result's neighbours in the other tensor, by their shares.

    Layout: any strides; both [channel, *axes].
    Tiles: [BLOCK_M channels, BLOCK_N places] of the target.
    Fast because: the gradient gathers too, so there are no atomics, and the channels share each
    term's address and weight.
    """
    channel, places, live = sliding.cta_tile(tiling, axes, BLOCK_M, BLOCK_N)
    acc = tl.zeros(live.shape, sliding.sum_type(source.dtype.element_ty))
    rows = channel * (tiling.pitches.position if UPSAMPLES else tiling.pitches.image)
    for term in tl.range(TERMS, loop_unroll_factor=UNROLL):
        rest, offsets, exists = tl.cast(term, tl.int32), 0, places[0] >= 0
        weight = tl.full(exists.shape, 1, acc.dtype)
        for i in tl.static_range(len(axes) - 1, -1, -1):
            pixel, position = places[i], places[i]
            if axes[i].mode != UNPADDED:
                step = rest % counts[i]
                rest //= counts[i]
                if UPSAMPLES:
                    position = (pixel + axes[i].before) // axes[i].stride - step
                    exists &= is_within(position, axes[i].positions)
                else:
                    pixel = position * axes[i].stride - axes[i].before + step
                    exists &= is_within(pixel, axes[i].size)
                share, whole = _share(pixel, position, axes[i], ALIGNS_CORNERS)
                exists &= share > 0  # or a NaN would spread through a weight of zero
                weight *= share.to(acc.dtype) * (1.0 / tl.cast(whole, acc.dtype))
            if UPSAMPLES:
                offsets += position * axes[i].pitches.position
            else:
                offsets += pixel * axes[i].pitches.image
        pointers = source + tile_offsets(rows, offsets, SOURCE_CHANNELS_FIRST)
        acc += weight * tl.load(pointers, live & exists, 0).to(acc.dtype)

    rows, offsets = channel * (tiling.pitches.image if UPSAMPLES else tiling.pitches.position), 0
    for i in tl.static_range(len(axes)):
        offsets += places[i] * (axes[i].pitches.image if UPSAMPLES else axes[i].pitches.position)
    target += tile_offsets(rows, offsets, TARGET_CHANNELS_FIRST)
    tl.store(target, narrowed(acc, target.dtype.element_ty), live)


@triton.jit
def _share(
    pixel: tl.tensor, position: tl.tensor, axis: WindowAxis, ALIGNS_CORNERS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Of a small tensor's position in the large one's pixel, as an exact fraction."""
    if ALIGNS_CORNERS:  # the products may wrap around, but their difference is small
        whole, place = axis.size - 1, pixel * (axis.positions - 1)
    else:
        whole = 2 * axis.stride
        place = tl.minimum(tl.maximum(2 * pixel + 1 - axis.stride, 0), whole * (axis.positions - 1))
    return whole - tl.abs(place - position * whole), whole


class _Tents(Windowed):
    @property
    def is_large(self) -> bool:
        return False  # their few sizes follow the factors, and are all compiled in


def lower(recorder: Recorder, problem: SlidingProblem) -> None:
    work, upsamples = _Tents.of(problem), problem.is_adjoint
    source, target = (work.windows, work.image) if upsamples else (work.image, work.windows)
    counts = [ceil_div(s.taps, s.stride) if upsamples else s.taps for s in work.slides]
    terms = math.prod(counts)
    work.launch(
        recorder,
        weigh_tents,
        sliding.tile_by_channels(work, 16 if upsamples else 4),
        target.shape,
        work.vector,
        source=source,
        target=target,
        counts=tuple(map(Const, counts)),
        TERMS=terms,
        UNROLL=sliding.unroll_factor(work, terms),
        SOURCE_CHANNELS_FIRST=is_channels_first(source),
        TARGET_CHANNELS_FIRST=is_channels_first(target),
        UPSAMPLES=upsamples,
        ALIGNS_CORNERS=problem.sliding.kind is Kind.CORNER_TENT,
    )
