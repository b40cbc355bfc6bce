"""Launching the kernels of patches and pooling."""

import itertools
import math
from dataclasses import replace

from convolt.algorithms.lowering import window_tiles as tiles
from convolt.algorithms.lowering.windowed import MOST_UNROLLED_TAPS, Windowed, is_planar
from convolt.kernels.gpu.borders import Repeats
from convolt.kernels.gpu.digits import Divisor
from convolt.kernels.gpu.patches import Meetings, gather_windows, move_patches
from convolt.kernels.gpu.pooling import pool_windows, spread_windows
from convolt.problems.integers import ceil_div
from convolt.problems.operand import BITS
from convolt.problems.slide import Slide
from convolt.problems.sliding import Direction, Kind, SlidingProblem
from convolt.runtime.arguments import Const, Table
from convolt.runtime.compiler import Resources
from convolt.runtime.program import Program
from convolt.runtime.view import View

_SECTOR_BYTES = 32
_FEWEST_PLANES = 4  # that share the arithmetic of a tap and a position
_CACHED_PLANE_BYTES = 2**22  # a tile's planes then stay in the L2 cache from tap to tap
_MOST_BLOCK_CELLS = 16
_MOST_BLOCK_WINDOWS = 9
_UNROLL_CAP = 64
_APART_UNROLL = 16


def lower(program: Program, problem: SlidingProblem) -> None:
    work, kind = Windowed.of(problem), problem.sliding.kind
    if problem.direction is Direction.ADJOINT and work.keeps_taps:
        fold(program, work, mean=kind is Kind.MEAN_PATCHES)
    elif problem.direction is Direction.ADJOINT:
        spread(program, work)
    elif work.keeps_taps:
        unfold(program, work)
    else:
        _pool(program, work, search=problem.direction is Direction.SEARCH)


def unfold(program: Program, work: Windowed, *, back: bool = False) -> None:
    if work.image.dtype.itemsize not in BITS:
        work = work.in_halves()
    bits = BITS[work.image.dtype.itemsize]
    image, patches = replace(work.image, dtype=bits), replace(work.windows, dtype=bits)
    work = replace(work, image=image, windows=patches)
    planes = None if back else _by_planes(work)
    tile = tiles.copying_planes(work) if planes else tiles.copying(work)
    work = planes or work
    rows, columns = work.image.shape[0], [slide.output_size for slide in work.slides]
    if planes:
        columns[0] *= work.taps
    else:
        rows *= work.taps
    programs, shared = work.arguments(rows, columns, tile[:2], has_fixed_rows=not planes)
    program.launch(
        move_patches,
        programs,
        Resources(tile.warps),
        **shared | {"IMAGE_PLANAR": is_planar(image) and not tiles.has_long_tap_rows(work)},
        patches=work.windows,
        channels=Divisor.of(work.image.shape[0]),
        TAPS_IN_COLUMNS=planes is not None,
        CHANNELS_INSIDE=not (is_planar(image) and is_planar(patches)),
        BACK=back,
    )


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
        not is_planar(work.image)
        or tiles.has_long_tap_rows(work)
        or patches.strides[0] * planes != patches.numel
        or image.numel * itemsize > planes * _CACHED_PLANE_BYTES
    ):
        return None
    run = math.gcd(_SECTOR_BYTES // math.gcd(_SECTOR_BYTES, patches.strides[0] * itemsize), planes)
    while planes < run * min(tiles.copying_planes(work).rows, planes):
        run //= 2
    return Windowed(image.split(0, run), patches.split(0, run), (Slide(run, run), *work.slides[1:]))


def fold(program: Program, work: Windowed, *, mean: bool = False) -> None:
    is_copy = work.image.dtype == work.windows.dtype
    if is_copy and all(map(_tiles_image, work.slides)):
        unfold(program, work, back=True)
    else:
        _gather(program, work.in_halves() if work.image.dtype.is_complex else work, mean=mean)


def _tiles_image(slide: Slide) -> bool:
    """Whether each cell lies under exactly one tap."""
    covers = slide.output_size * slide.stride >= slide.before + slide.size and slide.before >= 0
    return slide.taps == slide.stride == slide.span and covers and not slide.repeats_cells


def _gather(program: Program, work: Windowed, *, mean: bool = False) -> None:
    meetings, copies, terms = [], 1, 1
    for slide in work.slides:
        common = math.gcd(slide.stride, slide.dilation)
        period, retreat = slide.stride // common, slide.dilation // common
        repeats = Repeats.of(slide.effective_mode, slide.size, slide.before, slide.after)
        numbers = ceil_div(slide.taps, period), period, retreat, pow(retreat, -1, period)
        count, period_, retreat_, inverse = map(work.known, numbers)
        meetings.append(Meetings(count, period_, retreat_, inverse, Const(common), repeats))
        copies *= repeats.copies if isinstance(repeats.copies, int) else 1
        terms *= numbers[0]
    tile, cells = tiles.gathering(work), [slide.size for slide in work.slides]
    programs, shared = work.arguments(work.image.shape[0], cells, tile[:2], work.vector)
    program.launch(
        gather_windows,
        programs,
        Resources(tile.warps),
        **shared,
        meetings=tuple(meetings),
        copies=copies if copies > 1 else Const(1),
        terms=work.known(terms),
        UNROLL=_unroll(work, terms),
        MEAN=mean,
    )


def _pool(program: Program, work: Windowed, *, search: bool) -> None:
    """Where neighbouring windows lie far apart in memory, a warp reads one of them."""
    is_apart = tiles.has_distant_windows(work)
    is_shared = is_planar(work.image) and is_apart and work.taps >= tiles.SHARED_TAPS.rows
    if is_shared:
        work, vector, tile = work.with_channels_as_axis(), 1, tiles.SHARED_TAPS
    else:
        vector, tile = work.vector, tiles.pooling(work)
    rows = tile.rows if is_shared else work.image.shape[0]
    positions = [slide.output_size for slide in work.slides]
    programs, shared = work.arguments(rows, positions, tile[:2], vector)
    if is_shared:
        shared |= {"IMAGE_PLANAR": False, "WINDOWS_PLANAR": False}
    program.launch(
        pool_windows,
        programs,
        Resources(tile.warps),
        **shared,
        indices=work.indices,
        taps=work.known(work.taps),
        UNROLL=2 if is_shared else _unroll(work, work.taps, _APART_UNROLL if is_apart else 4),
        SEARCH=search,
        SHARED=is_shared,
    )


def spread(program: Program, work: Windowed) -> None:
    """By blocks if their registers hold the windows, and otherwise cell by cell."""
    strides = [slide.stride for slide in work.slides]
    if math.prod(strides) > _MOST_BLOCK_CELLS or work.taps > MOST_UNROLLED_TAPS:
        return _gather(program, work)
    shifts, cells = _block_meetings(work.slides)
    if len(shifts) > _MOST_BLOCK_WINDOWS:
        return _gather(program, work)

    vector, image = work.vector, work.image
    tile = tiles.spreading(work)
    paired = strides[-1] % 2 == 0 and image.vector(-1) > 1 and image.dtype.itemsize < 8
    blocks = [ceil_div(slide.size, slide.stride) for slide in work.slides]
    work = replace(work, image=_in_pairs(image)) if paired else work
    programs, shared = work.arguments(image.shape[0], blocks, tile[:2], vector)
    program.launch(
        spread_windows,
        programs,
        Resources(tile.warps),
        **shared,
        SHIFTS=shifts,
        CELLS=cells,
        PAIRED=paired,
    )


def _block_meetings(slides: tuple[Slide, ...]) -> tuple[Table, Table]:
    """SHIFTS and CELLS of `spread_windows`."""
    shifts: dict[tuple[int, ...], int] = {}
    places = itertools.product(*(range(slide.stride) for slide in slides))
    cells: dict[tuple[int, ...], list[tuple[int, int]]] = {place: [] for place in places}
    for number, taps in enumerate(itertools.product(*(range(slide.taps) for slide in slides))):
        axes = zip(taps, slides, strict=True)
        reaches = [divmod(tap * s.dilation - s.before, s.stride) for tap, s in axes]
        window = shifts.setdefault(tuple(-blocks for blocks, _ in reaches), len(shifts))
        cells[tuple(place for _, place in reaches)].append((window, number))
    return Table(tuple(shifts)), Table(tuple((at, tuple(met)) for at, met in cells.items()))


def _in_pairs(image: View) -> View:
    halved = tuple(stride // 2 for stride in image.strides[:-1])
    shape = (*image.shape[:-1], image.shape[-1] // 2)
    return replace(image, dtype=BITS[2 * image.dtype.itemsize], shape=shape, strides=(*halved, 1))


def _unroll(work: Windowed, steps: int, otherwise: int = 4) -> int:
    """All steps or a row of them, if their number is compiled in."""
    if not isinstance(work.known(steps), Const):
        return otherwise
    return steps if steps <= _UNROLL_CAP else math.gcd(steps, work.slides[-1].taps, 840)
