"""Tiled copies between any two layouts, with padding, and their adjoint, which also reduces."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import methodcaller
from typing import Any, NamedTuple

import triton
import triton.language as tl

from convolt.core.dtypes import BITS
from convolt.core.epilogue import Epilogue
from convolt.core.geometry import ceil_div, next_power_of_2, round_up
from convolt.core.views import ALIGNMENT, View
from convolt.device.gpu import indexing
from convolt.device.gpu.epilogue import KernelEpilogue, apply_epilogue, epilogue_arguments
from convolt.device.gpu.indexing import UNPADDED, Digit, Repeats, admit_next, await_previous
from convolt.device.gpu.registers import interleave
from convolt.runtime.arguments import Const, Int, Scalar, pitches
from convolt.runtime.compiler import Resources
from convolt.runtime.recorder import Recorder

# Per axis, the padding before the data, and its mode. Sizes tell how much comes after.
Borders = Mapping[int, tuple[int, str]]

_TILE_BYTES = 8192
_SMALLEST_TILE = 512  # elements
_RAGGED_TILES = {1: (128, 32), 2: (256, 64), 4: (128, 32), 8: (64, 32)}  # by element size
_RAGGED_ELEMENTS = 2048  # of the smallest of them
_WHOLE_RUN = 64  # up to this, a tile takes all of a run, and so writes one stretch of memory
_MOST_OVERHANG = 1.25
_FOLD_LOADS = 2048  # elements that a CTA of `fold_tiles` loads at once
_SMALLEST_FOLD_TILE = 128
_MOST_TERMS = 400
_BARE = Epilogue[View]()


class CopyAxis(NamedTuple):
    tile: Digit  # of the CTA's index
    size: Scalar
    source_size: Scalar
    before: Scalar
    mode: Const
    repeats: Repeats
    source_pitch: Scalar
    target_pitch: Scalar
    channel_pitch: Scalar  # of the channel's number, for the epilogue
    residual_pitch: Scalar


Tiling = tuple[tuple[CopyAxis, ...], tuple[int, int], int]  # axes, a tile's shape, and their number


@triton.jit
def tile_elements(
    tile: tl.tensor, axes: "tuple[CopyAxis, ...]", BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tuple:
    """A tile's indices in the target: one on each outer axis, and a range on the last two."""
    indices = ()
    for i in tl.static_range(len(axes)):
        index = indexing.digit(tile, axes[i].tile).to(axes[i].size.dtype)
        if i == len(axes) - 2:
            index = (index * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
        elif i == len(axes) - 1:
            index = index * BLOCK_N + tl.arange(0, BLOCK_N)
        indices += (index,)
    return indices


@triton.jit
def target_offsets(axes: "tuple[CopyAxis, ...]", indices: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    offsets = 0
    for i in tl.static_range(len(axes)):
        offsets += indices[i] * axes[i].target_pitch
    last: tl.constexpr = len(axes) - 1
    return offsets, (indices[last - 1] < axes[last - 1].size) & (indices[last] < axes[last].size)


@triton.jit
def _converted(
    values: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    residual: tl.tensor,
    epilogue: KernelEpilogue,
    axes: "tuple[CopyAxis, ...]",
    indices: tl.tuple,
    inside: tl.tensor,
    ELEMENT: tl.constexpr,
) -> tl.tensor:
    channel = 0
    offsets = 0
    for i in tl.static_range(len(axes)):
        channel += indices[i] * axes[i].channel_pitch
        offsets += indices[i] * axes[i].residual_pitch
    added = None if residual is None else tl.load(residual + offsets, inside)
    if epilogue.has_channels:
        values = apply_epilogue(values, bias, scale, added, epilogue, channel, inside, ELEMENT)
    else:
        values = apply_epilogue(values, bias, scale, added, epilogue, 0, None, ELEMENT)
    return values


@triton.jit
def copy_tiles(
    source: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    residual: tl.tensor,
    epilogue: KernelEpilogue,  # None: bits move as they are
    target: tl.tensor,
    axes: "tuple[CopyAxis, ...]",
    is_independent: tl.tensor,  # of what the kernel before writes
    BLOCK_M: tl.constexpr,  # elements of the last axis but one
    BLOCK_N: tl.constexpr,  # of the last, along which the source is read
    SCATTERED: tl.constexpr,  # whether a stride or a border keeps the columns from being contiguous
    CHAINED: tl.constexpr,
) -> None:
    """Fill one [BLOCK_M, BLOCK_N] tile of the target, which is the source with its padding.

    Fast because: the tile spans the source's contiguous axis and the target's, so both sides move
    whole vectors, and Triton transposes the tile in swizzled shared memory.
    """
    if is_independent == 0:
        await_previous(CHAINED)
    admit_next(CHAINED)
    element: tl.constexpr = target.dtype.element_ty
    indices = tile_elements(tl.program_id(0), axes, BLOCK_M, BLOCK_N)
    places, inside = target_offsets(axes, indices)
    offsets = 0
    in_source = inside
    for i in tl.static_range(len(axes)):
        index = indices[i]
        if axes[i].mode != UNPADDED:
            index = indexing.repeated_pixel(
                index - axes[i].before, axes[i].source_size, axes[i].mode
            )
            in_source &= (index >= 0) & (index < axes[i].source_size)
        along = index * axes[i].source_pitch
        offsets = indexing.tile_offsets(offsets, along, SCATTERED and i == len(axes) - 1)
    values = tl.load(source + offsets, in_source, 0)
    if epilogue is not None:
        values = _converted(values, bias, scale, residual, epilogue, axes, indices, inside, element)
    tl.store(target + places, values, inside)
    if tl.program_id(0) == tl.num_programs(0) - 1:
        await_previous(CHAINED)  # so that whoever waits for this kernel has waited for both


@triton.jit
def fold_tiles(
    source: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    residual: tl.tensor,
    epilogue: KernelEpilogue,
    target: tl.tensor,
    axes: "tuple[CopyAxis, ...]",
    terms: tl.tensor,
    BLOCK_M: tl.constexpr,  # elements of the last axis but one
    BLOCK_N: tl.constexpr,  # of the last, along which the source is read
    TERMS: tl.constexpr,  # that are loaded at once
    CHAINED: tl.constexpr,
) -> None:
    """Sum, in a fixed order, the elements of a padded source that repeat each of the target's.

    Tiles: [TERMS, BLOCK_M, BLOCK_N] of the source at a time, so that many loads are in flight.
    """
    await_previous(CHAINED)
    admit_next(CHAINED)
    element: tl.constexpr = target.dtype.element_ty
    indices = tile_elements(tl.program_id(0), axes, BLOCK_M, BLOCK_N)
    places, inside = target_offsets(axes, indices)
    acc = tl.zeros((TERMS, BLOCK_M, BLOCK_N), source.dtype.element_ty)
    for first in tl.range(0, terms, TERMS, loop_unroll_factor=2):
        term = (first + tl.arange(0, TERMS))[:, None, None]
        offsets = 0
        in_source = inside & (term < terms)
        for i in tl.static_range(len(axes)):
            index = indices[i]
            if axes[i].mode != UNPADDED:
                copy = axes[i].repeats.first + term % axes[i].repeats.copies
                term //= axes[i].repeats.copies
                index, held = indexing.repeat_of(index, axes[i].size, copy, axes[i].mode)
                index += axes[i].before
                in_source &= held & (index >= 0) & (index < axes[i].source_size)
            offsets += index * axes[i].source_pitch
        acc += tl.load(source + offsets, in_source, 0)
    total = tl.sum(acc, 0)
    total = _converted(total, bias, scale, residual, epilogue, axes, indices, inside, element)
    tl.store(target + places, total, inside)


@dataclass(frozen=True)
class _Copy:
    """Views of one rank, and the border of each axis."""

    source: View
    target: View
    channels: View  # see `channel_numbers`
    residual: View
    borders: tuple[tuple[int, str] | None, ...]

    @property
    def transposes(self) -> bool:
        """Whether the target is written along the last axis but one."""
        return abs(self.target.strides[-2]) < abs(self.target.strides[-1])

    @property
    def splits_sectors(self) -> bool:
        """Whether a transposed tile's runs start at unaligned addresses."""
        aligned = self.target.run_alignment(-2) * self.target.dtype.itemsize >= ALIGNMENT
        return self.transposes and not aligned

    @property
    def views(self) -> tuple[View, View, View, View]:
        return self.source, self.target, self.channels, self.residual

    def changed(self, change: Callable[[View], View], borders: Iterable[Any]) -> "_Copy":
        source, target, channels, residual = map(change, self.views)
        return _Copy(source, target, channels, residual, tuple(borders))

    def permute(self, order: list[int]) -> "_Copy":
        return self.changed(lambda view: view.permute(order), [self.borders[a] for a in order])

    def arguments(self, epilogue: Epilogue[View] | None) -> dict[str, Any]:
        """The tensors of either kernel. A part's channels are numbered from its first."""
        terms = dict.fromkeys(("bias", "scale", "residual", "epilogue"))
        if epilogue is not None:
            own = epilogue.map(lambda term: term.slice(0, self.channels.offset, term.numel))
            terms = epilogue_arguments(own.reshaped(lambda _: self.residual))
        return {"source": self.source, "target": self.target, **terms}


def copy(recorder: Recorder, source: View, target: View, borders: Borders | None = None) -> None:
    """Record `target = pad(source)`. An axis that is longer in the target ends in zeros."""
    if source.dtype.itemsize not in BITS:  # complex128 moves as two halves
        source, target = as_real(source), as_real(target)
    bits = BITS[source.dtype.itemsize]
    work = _arrange(replace(source, dtype=bits), replace(target, dtype=bits), borders or {})
    is_plain = work.target.rank == 3 and not any(work.borders)
    if not (is_plain and interleave(recorder, work.source, work.target)):
        _launch_copy(recorder, work, None)


def staged(
    recorder: Recorder, view: View, tail: Sequence[int] = (), borders: Borders | None = None
) -> View:
    """A contiguous copy in scratch memory, with its last axes padded to the sizes in `tail`."""
    target = recorder.scratch((*view.shape[: view.rank - len(tail)], *tail), view.dtype)
    copy(recorder, view, target, borders)
    return target


def convert(
    recorder: Recorder,
    source: View,
    target: View,
    epilogue: Epilogue[View],
    channels: View | None = None,
) -> None:
    """Record `target = epilogue(source)`. `channels` numbers the target's, if they have terms."""
    _launch_copy(recorder, _arrange(source, target, {}, channels, epilogue.residual), epilogue)


def _launch_copy(recorder: Recorder, work: _Copy, epilogue: Epilogue[View] | None) -> None:
    axes, tile, ctas = _tiling(work, recorder.device.sm_count)
    border = work.borders[-1]
    recorder.launch(
        copy_tiles,
        ctas,
        Resources(warps=8 if math.prod(tile) > _TILE_BYTES else 4),
        early=True,
        axes=axes,
        is_independent=int(epilogue is None and not recorder.is_scratch(work.source)),
        BLOCK_M=tile[0],
        BLOCK_N=tile[1],
        SCATTERED=work.source.strides[-1] != 1 or (border is not None and border[1] != "zeros"),
        **work.arguments(epilogue),
    )


def fold(
    recorder: Recorder,
    source: View,
    target: View,
    borders: Borders,
    epilogue: Epilogue[View] = _BARE,
    channels: View | None = None,
) -> None:
    """Record the adjoint of `copy`, and then an epilogue as `convert` takes it, rounding once."""
    work = _arrange(source, target, borders, channels, epilogue.residual)
    axes, tile, ctas = _tiling(work, recorder.device.sm_count, folds=True)
    recorder.launch(
        fold_tiles,
        ctas,
        Resources(),
        early=True,
        axes=axes,
        terms=indexing.count_copies(axis.repeats for axis in axes),
        BLOCK_M=tile[0],
        BLOCK_N=tile[1],
        TERMS=max(_FOLD_LOADS // math.prod(tile), 1),
        **work.arguments(epilogue),
    )


def sum_axes(recorder: Recorder, source: View, target: View, count: int = 1) -> None:
    """Record the sum over the first `count` axes: circular padding of one element repeats it."""
    # A small target has few CTAs, so it takes many terms in stages.
    while source.shape[0] > 1 and math.prod(source.shape[:count]) > _MOST_TERMS:
        fewer = recorder.scratch((ceil_div(source.shape[0], 32), *source.shape[1:]), source.dtype)
        fold(recorder, source, fewer, {0: (0, "circular")})
        source = fewer
    for _ in range(count):
        target = target.expand(0)
    summed = [axis for axis in range(count) if axis == 0 or source.shape[axis] > 1]
    fold(recorder, source, target, dict.fromkeys(summed, (0, "circular")))


def tiles_of(recorder: Recorder, view: View) -> Tiling:
    """A cover of the view in the order of its memory."""
    return _tiling(_arrange(view, view, {}), recorder.device.sm_count)


def as_real(view: View) -> View:
    """A complex view, with its two parts as a last axis."""
    strides = (*(2 * stride for stride in view.strides), 1)
    return replace(view, dtype=view.dtype.to_real(), shape=(*view.shape, 2), strides=strides)


def _arrange(
    source: View,
    target: View,
    borders: Borders,
    channels: View | None = None,
    residual: View | None = None,
) -> _Copy:
    """Merge the axes that can be, and put last the two that a tile should span."""
    unused = replace(target, strides=(0,) * target.rank, offset=0)
    by_axis = tuple(
        borders.get(axis, (0, "zeros") if source.shape[axis] != size else None)
        for axis, size in enumerate(target.shape)
    )
    kept = [axis for axis in range(target.rank) if target.shape[axis] > 1 or by_axis[axis]]
    kept.sort(key=lambda axis: (target.shape[axis] > 1, -abs(target.strides[axis])))
    work = _Copy(source, target, channels or unused, residual or unused, by_axis).permute(kept)

    for axis in reversed(range(len(kept) - 1)):
        pair = axis, axis + 2
        if not any(work.borders[slice(*pair)]) and all(view.merge(*pair) for view in work.views):
            rest = work.borders[:axis] + work.borders[axis + 1 :]
            work = work.changed(methodcaller("flatten", *pair), rest)
    # Three axes at least, so that a batch of one shares its kernel with larger batches.
    while work.target.rank < 3:
        work = work.changed(lambda view: view.expand(0), (None, *work.borders))

    written = work.target.rank - 1
    spanned = [axis for axis in range(written + 1) if work.target.shape[axis] > 1]
    read = min(spanned, key=lambda a: abs(work.source.strides[a]) or math.inf, default=written)
    if read == written:
        return work
    return work.permute([axis for axis in range(written + 1) if axis != read] + [read])


def _tile_shape(work: _Copy, sm_count: int, smallest: int) -> tuple[int, int]:
    """As square as the axes allow, and smaller where that would leave SMs idle."""
    itemsize = work.source.dtype.itemsize
    full = elements = _TILE_BYTES // itemsize
    while elements > smallest and work.target.numel < 4 * sm_count * elements:
        elements = max(elements // 4, smallest)
    rows, columns = (next_power_of_2(size) for size in work.target.shape[-2:])
    if work.splits_sectors and elements == full:
        return _ragged_tile(work.target.shape[-2], columns, itemsize)
    side = 1 << elements.bit_length() // 2
    if work.transposes and rows > side:
        columns = min(columns, side)
    else:
        columns = min(columns, elements // rows if work.transposes else elements)
    return max(min(rows, elements // columns), smallest // columns), columns


def _ragged_tile(run: int, columns: int, itemsize: int) -> tuple[int, int]:
    """Long in the written direction, since each end of a run leaves a sector half written."""
    longest, width = _RAGGED_TILES[itemsize]
    rows = min(longest, next_power_of_2(run))
    while run > _WHOLE_RUN and round_up(run, rows) > _MOST_OVERHANG * run:
        rows //= 2
    columns = min(columns, width if rows == longest else max(_RAGGED_ELEMENTS // rows, 32))
    return max(rows, _RAGGED_ELEMENTS // columns), columns


def _tiling(work: _Copy, sm_count: int, *, folds: bool = False) -> Tiling:
    source, target, rank = work.source, work.target, work.target.rank
    tile = _tile_shape(work, sm_count, _SMALLEST_FOLD_TILE if folds else _SMALLEST_TILE)
    steps = (1,) * (rank - 2) + tile
    counts = [ceil_div(size, step) for size, step in zip(target.shape, steps, strict=True)]
    # The shorter tile axis first: on one side, neighbouring CTAs then share whole rows.
    # CTAs that share a sector come first of all.
    first = [rank - 1, rank - 2]
    first = first[::-1] if work.splits_sectors else sorted(first, key=counts.__getitem__)
    order = [*first, *reversed(range(rank - 2))]

    read = rank - 1
    written = rank - 2 if target.strides[-2] == 1 else rank - 1
    source_pitches = pitches(source, read, source.run_alignment(read))
    target_pitches = pitches(target, written, target.run_alignment(written))
    channel_pitches, residual_pitches = (
        pitches(view, None) if any(view.strides) else (Const(0),) * rank
        for view in (work.channels, work.residual)
    )
    wide = source.is_wide or target.is_wide

    axes = []
    for axis, tile_digit in enumerate(indexing.digits(counts, order)):
        size, source_size = target.shape[axis], source.shape[axis]
        vector = max(
            source.run_alignment(read) if axis == read else 1,
            target.run_alignment(written) if axis == written else 1,
        )
        before, mode = work.borders[axis] or (0, None)
        after = source_size - size - before
        axes.append(
            CopyAxis(
                tile_digit,
                Int(size, math.gcd(size, vector), wide),
                Int(source_size, math.gcd(source_size, vector), wide),
                before or Const(0),
                indexing.mode_argument(mode),
                Repeats.of(mode if folds and mode else "zeros", size, before, after),
                source_pitches[axis],
                target_pitches[axis],
                channel_pitches[axis],
                residual_pitches[axis],
            )
        )
    return tuple(axes), tile, math.prod(counts)
