"""`unfold` and `fold` in Triton. A fold whose patches overlap or leave gaps is a `gather`."""

import math
from dataclasses import replace

import triton
import triton.language as tl

from convolt.core.dtypes import BITS
from convolt.core.geometry import Slide, next_power_of_2
from convolt.device.gpu.copy import as_real
from convolt.device.gpu.indexing import UNPADDED, Divisor, is_within, repeated_pixel, tile_offsets
from convolt.runtime.recorder import Recorder
from convolt.sliding import gpu as sliding
from convolt.sliding.gather import gather
from convolt.sliding.gpu import WIDE_STRIDE, Tile, Tiling, WindowAxis, Windowed
from convolt.sliding.problem import Kind, SlidingProblem

_SECTOR_BYTES = 32
_FEWEST_PLANES = 4  # that share the arithmetic of a tap and a position
_CACHED_PLANE_BYTES = 2**22  # a tile's planes then stay in the L2 cache from tap to tap


@triton.jit
def move_patches(
    image: tl.tensor,
    patches: tl.tensor,
    tiling: Tiling,
    axes: "tuple[WindowAxis, ...]",
    channels: Divisor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    TAPS_IN_COLUMNS: tl.constexpr,  # between the first axis and the others
    CHANNELS_INSIDE: tl.constexpr,  # whether they change faster than taps, from row to row
    IMAGE_CHANNELS_FIRST: tl.constexpr,  # whether lanes lie along the columns on that side
    WINDOWS_CHANNELS_FIRST: tl.constexpr,
    FOLD: tl.constexpr,  # each pixel then has exactly one window
) -> None:
    """Copy between an image and its patches.

    Layout: any strides; image [channel, *axes], patches [channel, *positions, *taps].
    Tiles: [BLOCK_M channels and taps, BLOCK_N positions]; TAPS_IN_COLUMNS moves the taps across.
    Fast because: an element's address is a row's offset plus a column's, and lanes lie along
    whichever of the two is closer in memory, on each side.
    """
    rows, positions, live = sliding.cta_tile(tiling, axes, BLOCK_M, BLOCK_N)
    if TAPS_IN_COLUMNS:
        taps, first = sliding.unravel_tap(positions[0], axes)
        channel, positions = rows, (first,) + positions[1:]
    elif CHANNELS_INSIDE:
        rows, channel = sliding.divide_any(rows, channels)
        taps = sliding.unravel_tap(rows, axes)[0]
    else:
        taps, channel = sliding.unravel_tap(rows, axes)

    patch_taps, image_taps, patch_columns, image_columns, inside = 0, 0, 0, 0, live
    for i in tl.static_range(len(axes)):
        patch_taps += taps[i] * axes[i].pitches.tap
        patch_columns += positions[i] * axes[i].pitches.position
        start, reach = positions[i] * axes[i].stride - axes[i].before, taps[i] * axes[i].dilation
        if axes[i].mode == UNPADDED:
            image_taps += reach * axes[i].pitches.image
            image_columns += start * axes[i].pitches.image
        else:
            pixel = repeated_pixel(start + reach, axes[i].size, axes[i].mode)
            inside &= is_within(pixel, axes[i].size)
            image_taps += pixel * axes[i].pitches.image
    patch_rows, image_rows = channel * tiling.pitches.position, channel * tiling.pitches.image
    if TAPS_IN_COLUMNS:
        patch_columns, image_columns = patch_columns + patch_taps, image_columns + image_taps
    else:
        patch_rows, image_rows = patch_rows + patch_taps, image_rows + image_taps
    image += tile_offsets(image_rows, image_columns, IMAGE_CHANNELS_FIRST)
    patches += tile_offsets(patch_rows, patch_columns, WINDOWS_CHANNELS_FIRST)
    if FOLD:
        tl.store(image, tl.load(patches, inside), inside)
    else:
        tl.store(patches, tl.load(image, inside, 0), live)


def lower(recorder: Recorder, problem: SlidingProblem) -> None:
    if problem.is_adjoint:
        fold(recorder, Windowed.of(problem), mean=problem.sliding.kind is Kind.MEAN_PATCHES)
    else:
        unfold(recorder, Windowed.of(problem))


def unfold(recorder: Recorder, work: Windowed, *, folds: bool = False) -> None:
    """If it `folds`, the same copy runs the other way."""
    if work.image.dtype.itemsize not in BITS:
        work = _in_halves(work)
    bits = BITS[work.image.dtype.itemsize]
    image, patches = replace(work.image, dtype=bits), replace(work.windows, dtype=bits)
    work = replace(work, image=image, windows=patches)
    planes = None if folds else _by_planes(work)
    tile = _tile_of_planes(work) if planes else _tile_of_taps(work)
    work = planes or work
    rows, columns = work.image.shape[0], [slide.output_size for slide in work.slides]
    if planes:
        columns[0] *= work.taps
    else:
        rows *= work.taps
    work.launch(
        recorder,
        move_patches,
        tile,
        (rows, *columns),
        has_fixed_rows=not planes,
        patches=work.windows,
        channels=Divisor.of(work.image.shape[0]),
        TAPS_IN_COLUMNS=planes is not None,
        CHANNELS_INSIDE=not (
            sliding.is_channels_first(image) and sliding.is_channels_first(patches)
        ),
        IMAGE_CHANNELS_FIRST=sliding.is_channels_first(image) and not _has_long_tap_rows(work),
        FOLD=folds,
    )


def fold(recorder: Recorder, work: Windowed, *, mean: bool = False) -> None:
    is_copy = work.image.dtype == work.windows.dtype
    if is_copy and all(map(_tiles_image, work.slides)):
        unfold(recorder, work, folds=True)
    else:
        gather(recorder, _in_halves(work) if work.image.dtype.is_complex else work, mean=mean)


def _tiles_image(slide: Slide) -> bool:
    """Whether each pixel lies under exactly one tap."""
    covers = slide.output_size * slide.stride >= slide.before + slide.size and slide.before >= 0
    return slide.taps == slide.stride == slide.span and covers and not slide.repeats_pixels


def _in_halves(work: Windowed) -> Windowed:
    """Complex patches as real ones, with the two parts as a further axis."""
    image, windows = (as_real(v).move(-1, work.image.rank) for v in (work.image, work.windows))
    return Windowed(image, windows.expand(windows.rank), (*work.slides, Slide(2, 2)))


def _by_planes(work: Windowed) -> Windowed | None:
    """With runs of whole planes as channels, if both tensors are made of planes.

    A run's patches are then one stretch of memory that starts where a sector does. Warps that write
    parts of sectors, as they do when each tap has a row of its own, are up to a quarter slower.
    """
    image, patches = (view.move(1, 0).merge(0, 2) for view in (work.image, work.windows))
    if not (image and patches) or work.image.shape[0] < _FEWEST_PLANES:
        return None
    planes, itemsize = image.shape[0], image.dtype.itemsize
    if (
        not sliding.is_channels_first(work.image)
        or _has_long_tap_rows(work)
        or patches.strides[0] * planes != patches.numel
        or image.numel * itemsize > planes * _CACHED_PLANE_BYTES
    ):
        return None
    run = math.gcd(_SECTOR_BYTES // math.gcd(_SECTOR_BYTES, patches.strides[0] * itemsize), planes)
    while planes < run * min(_tile_of_planes(work).block_m, planes):
        run //= 2
    return Windowed(image.split(0, run), patches.split(0, run), (Slide(run, run), *work.slides[1:]))


def _has_long_tap_rows(work: Windowed) -> bool:
    last = work.slides[-1]
    return min(last.stride, last.taps) >= WIDE_STRIDE


def _tile_of_taps(work: Windowed) -> Tile:
    """[channels and taps, positions]"""
    if _has_long_tap_rows(work):
        tile = Tile(64, 32)
    elif sliding.is_channels_first(work.windows):
        tile = Tile(4, 512) if sliding.is_channels_first(work.image) else Tile(8, 256)
    else:
        tile = Tile(32, 64)
    return _with_rows_for(tile, work.image.shape[0] * work.taps)


def _tile_of_planes(work: Windowed) -> Tile:
    """[runs of planes, taps and positions]"""
    tile = Tile(4, 512) if work.image.dtype.itemsize >= 4 else Tile(8, 256)
    return _with_rows_for(tile, work.image.shape[0])


def _with_rows_for(tile: Tile, count: int) -> Tile:
    """With as many elements, and no more rows than `count` needs."""
    rows = min(tile.block_m, next_power_of_2(count))
    return Tile(rows, tile.block_m * tile.block_n // rows)
