"""The forward pass."""

import triton
import triton.language as tl

from convolt.core.dtypes import sum_dtype
from convolt.core.geometry import ceil_div
from convolt.core.views import View
from convolt.device.gpu.activations import activated
from convolt.device.gpu.epilogue import accumulator_type
from convolt.device.gpu.indexing import admit_next, await_previous
from convolt.norm.gpu.tiles import (
    Effort,
    Efforts,
    Grid,
    Scaling,
    Strided,
    Tiling,
    arranged,
    backwards,
    from_bits,
    inside,
    inverse_deviation,
    is_coarse,
    locate,
    parts_of,
    read,
    read_affine,
    read_statistics,
    row_tile,
    statistic_of,
    unaligned,
    write,
)
from convolt.norm.problem import Forward, Over
from convolt.runtime.arguments import float_bits
from convolt.runtime.compiler import Resources
from convolt.runtime.recorder import Recorder, views_of

MOMENTS = Efforts(first=Effort(1024, 16, fewest_steps=4), last=Effort(2048, 8, fewest_steps=4))
NORMALIZE = Efforts(first=Effort(2048, 1024), last=Effort(4096, 64))
PIXELS = Efforts(first=Effort(4096, 64), last=Effort(4096, 64))
WHOLE_CHANNELS = 1024  # that stay in registers between a pixel's statistics and its result


def lower(recorder: Recorder, problem: Forward) -> None:
    norm, views = problem.norm, views_of(problem)
    names: list[str] = [name for name in ("input", "residual", "output") if name in views]
    tensors = {name: arranged(recorder, norm.over, views[name]) for name in names}
    statistics = views.get("statistics")
    if norm.over is Over.CHANNELS:
        tiling = Tiling.of(recorder.device, tensors, PIXELS, WHOLE_CHANNELS)
        tiling.launch(
            recorder,
            normalize_pixels,
            "residual",
            scaling=Scaling.of(norm, views, statistics),
            CENTER=norm.center,
            SAVES=statistics is not None,
            WHOLE=tiling.shape[1] <= tiling.block_c,
        )
        return
    if norm.over is not Over.NOTHING:
        shape = 2, norm.statistics_in(problem.input.shape)
        statistics = statistics or recorder.scratch(shape, sum_dtype(problem.dtype))
        _take_statistics(recorder, problem, tensors["input"], statistics)
    tiling = Tiling.of(recorder.device, tensors, NORMALIZE)
    tiling.launch(
        recorder, normalize_tiles, "residual", scaling=Scaling.of(norm, views, statistics)
    )


def _take_statistics(recorder: Recorder, problem: Forward, input: View, statistics: View) -> None:
    views, count = views_of(problem), statistics.shape[1]
    tiling = Tiling.of(recorder.device, {"input": input}, MOMENTS)
    parts = parts_of(recorder, 3, tiling, statistics.dtype)
    tiling.launch(recorder, partial_moments, parts=parts)
    entries = parts[0].numel // count
    rows, columns = row_tile(entries)
    buffers = {
        name: unaligned(views[name]) if name in views else None
        for name in ("running_mean", "running_var", "batches")
    }
    recorder.launch(
        combine_moments,
        ceil_div(count, rows),
        Resources(4),
        early=True,
        parts=parts,
        statistics=statistics,
        count=count,
        entries=entries,
        elements_bits=float_bits(input.numel // count),
        momentum_bits=float_bits(problem.norm.momentum),
        ROWS=rows,
        COLUMNS=columns,
        **buffers,
    )


@triton.jit
def partial_moments(
    input: Strided,
    parts: "tuple[tl.tensor, ...]",  # each channel's count, mean, and sum of squared deviations
    grid: Grid,
    BLOCK_C: tl.constexpr,
    BLOCK_P: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """The moments of each channel over one chunk of tiles.

    Every element of the tile runs Welford's update on its own. So nothing cancels, threads meet
    only once, and the division is by a count that they all share.
    """
    await_previous(CHAINED)
    admit_next(CHAINED)
    DTYPE: tl.constexpr = parts[0].dtype.element_ty
    outer, chunk, channel = locate(grid, BLOCK_C)
    tiles = tl.cdiv(grid.positions, BLOCK_P)
    means = tl.zeros((BLOCK_C, BLOCK_P), DTYPE)
    squares = tl.zeros((BLOCK_C, BLOCK_P), DTYPE)
    steps = tl.cdiv(tiles - chunk, grid.chunks.value)
    for step in range(steps):
        tile = backwards(chunk + step * grid.chunks.value, tiles)
        position = tile * BLOCK_P + tl.arange(0, BLOCK_P)
        live = inside(grid, channel, position)
        values = read(input, (outer, channel, position), live, DTYPE)
        change = tl.where(live, values - means, 0.0)
        means += change * (1 / tl.cast(step + 1, DTYPE))
        squares += change * (values - means)
    last = (chunk + (steps - 1) * grid.chunks.value) * BLOCK_P + tl.arange(0, BLOCK_P)
    counts = tl.where(last < grid.positions, steps, steps - 1).to(DTYPE)[None, :]
    count = tl.sum(counts)
    mean = tl.sum(means * (counts / count), 1)
    squares += counts * (means - mean[:, None]) * (means - mean[:, None])
    place = (outer * grid.channels + channel).to(tl.int64) * grid.chunks.value + chunk
    tl.store(parts[0] + place, count, channel < grid.channels)
    tl.store(parts[1] + place, mean, channel < grid.channels)
    tl.store(parts[2] + place, tl.sum(squares, 1), channel < grid.channels)


@triton.jit
def combine_moments(
    parts: "tuple[tl.tensor, ...]",
    statistics: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    batches: tl.tensor,
    count: tl.tensor,  # of statistics
    entries: tl.tensor,  # parts for each, which lie side by side
    elements_bits: tl.tensor,  # elements for each
    momentum_bits: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """The means and variances of ROWS statistics from their parts, and the running ones."""
    await_previous(CHAINED)
    admit_next(CHAINED)
    DTYPE: tl.constexpr = statistics.dtype.element_ty
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    first = (row.to(tl.int64) * entries)[:, None]
    counts = tl.zeros((ROWS, COLUMNS), DTYPE)
    means = tl.zeros((ROWS, COLUMNS), DTYPE)
    squares = tl.zeros((ROWS, COLUMNS), DTYPE)
    for start in range(0, entries, COLUMNS):  # by Chan's formula for two sets
        entry = start + tl.arange(0, COLUMNS)[None, :]
        live = (row < count)[:, None] & (entry < entries)
        added = tl.load(parts[0] + first + entry, live, 0.0)
        change = tl.where(live, tl.load(parts[1] + first + entry, live, 0.0) - means, 0.0)
        share = added / tl.maximum(counts + added, 1)
        squares += tl.load(parts[2] + first + entry, live, 0.0) + counts * share * change * change
        means += share * change
        counts += added
    elements = from_bits(elements_bits, DTYPE)
    mean = tl.sum(means * (counts / elements), 1)
    change = means - mean[:, None]
    total = tl.sum(squares + counts * change * change, 1)
    tl.store(statistics + row, mean, row < count)
    tl.store(statistics + count + row, total / elements, row < count)
    if running_mean is not None:
        momentum = from_bits(momentum_bits, DTYPE)
        _follow(running_mean + row, row < count, mean, momentum)
        _follow(running_var + row, row < count, total / (elements - 1), momentum)
    if batches is not None:
        if tl.program_id(0) == 0:
            before = tl.load(batches)
            tl.debug_barrier()  # as in `_follow`
            tl.store(batches, before + 1)


@triton.jit
def _follow(running: tl.tensor, live: tl.tensor, value: tl.tensor, momentum: tl.tensor) -> None:
    before = tl.load(running, live).to(value.dtype)
    tl.debug_barrier()  # several warps may read an element that one of them writes
    tl.store(running, (1 - momentum) * before + momentum * value, live)


@triton.jit
def normalize_tiles(
    input: Strided,
    residual: Strided,
    output: Strided,
    scaling: Scaling,
    grid: Grid,
    BLOCK_C: tl.constexpr,
    BLOCK_P: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One chunk of the result, from statistics that are known."""
    await_previous(CHAINED)
    admit_next(CHAINED)
    DTYPE: tl.constexpr = accumulator_type(input.pointer.dtype.element_ty)
    outer, chunk, channel = locate(grid, BLOCK_C)
    index = statistic_of(scaling, grid, outer, channel)
    mean, inverse = read_statistics(scaling, index, channel < grid.channels, DTYPE)
    weight, bias = read_affine(scaling, grid, channel, DTYPE)
    for tile in range(chunk, tl.cdiv(grid.positions, BLOCK_P), grid.chunks.value):
        position = tile * BLOCK_P + tl.arange(0, BLOCK_P)
        place, live = (outer, channel, position), inside(grid, channel, position)
        normal = (read(input, place, live, DTYPE) - mean) * inverse
        _finish(tl.fma(normal, weight, bias), residual, output, scaling, place, live)


@triton.jit
def normalize_pixels(
    input: Strided,
    residual: Strided,
    output: Strided,
    scaling: Scaling,
    grid: Grid,
    CENTER: tl.constexpr,
    SAVES: tl.constexpr,  # the statistics, to where `scaling` points
    WHOLE: tl.constexpr,  # whether one tile holds all channels
    BLOCK_C: tl.constexpr,
    BLOCK_P: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One chunk of a channel norm. If WHOLE, the three loops fold into one load of each tile."""
    await_previous(CHAINED)
    admit_next(CHAINED)
    DTYPE: tl.constexpr = accumulator_type(input.pointer.dtype.element_ty)
    outer, chunk, block = locate(grid, BLOCK_C)
    share = 1 / tl.cast(grid.channels, DTYPE)
    weight, bias = read_affine(scaling, grid, block, DTYPE)
    for tile in range(chunk, tl.cdiv(grid.positions, BLOCK_P), grid.chunks.value):
        position = tile * BLOCK_P + tl.arange(0, BLOCK_P)
        mean = tl.zeros((BLOCK_P,), DTYPE)
        variance = tl.zeros((BLOCK_P,), DTYPE)
        if CENTER:
            for start in range(0, 1 if WHOLE else grid.channels, BLOCK_C):
                live = inside(grid, start + block, position)
                values = read(input, (outer, start + block, position), live, DTYPE)
                mean += tl.sum(values, 0) * share
        for start in range(0, 1 if WHOLE else grid.channels, BLOCK_C):
            live = inside(grid, start + block, position)
            values = read(input, (outer, start + block, position), live, DTYPE)
            values = tl.where(live, values - mean[None, :], 0.0) if CENTER else values
            variance += tl.sum(values * values, 0) * share
        inverse = inverse_deviation(variance, scaling)[None, :]
        for start in range(0, 1 if WHOLE else grid.channels, BLOCK_C):
            channel = start + block
            place, live = (outer, channel, position), inside(grid, channel, position)
            if not WHOLE:
                weight, bias = read_affine(scaling, grid, channel, DTYPE)
            normal = (read(input, place, live, DTYPE) - mean[None, :]) * inverse
            _finish(tl.fma(normal, weight, bias), residual, output, scaling, place, live)
        if SAVES:
            tl.store(scaling.mean + position, mean, position < grid.positions)
            tl.store(scaling.variance + position, variance, position < grid.positions)


@triton.jit
def _finish(
    values: tl.tensor,
    residual: Strided,
    output: Strided,
    scaling: Scaling,
    place: "tuple[tl.tensor, ...]",
    live: tl.tensor,
) -> None:
    if residual is not None:
        values += read(residual, place, live, values.dtype)
    COARSE: tl.constexpr = is_coarse(output.pointer.dtype.element_ty, values.dtype)
    write(output, place, live, activated(values, scaling.activation, COARSE))
