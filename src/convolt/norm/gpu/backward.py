"""The backward pass.

With `g` the gradient before the activation, `n` the normalised input and means over a statistic's
elements, the input's gradient is `(w g - mean(w g) - n mean(w g n)) / deviation`. The sums of `g`
and `g n` for each channel give those means, and are the gradients of the bias and the weight.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from convolt.core.dtypes import sum_dtype
from convolt.core.geometry import ceil_div
from convolt.core.views import View
from convolt.device.gpu.activations import KernelActivation, activation_grad
from convolt.device.gpu.epilogue import accumulator_type
from convolt.device.gpu.indexing import Divisor, admit_next, await_previous, divide
from convolt.norm.gpu.forward import WHOLE_CHANNELS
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
from convolt.norm.problem import Backward, Over
from convolt.runtime.arguments import Const, Int, float_bits
from convolt.runtime.compiler import Resources
from convolt.runtime.recorder import Recorder, views_of

SUMS = Efforts(first=Effort(1024, 64, fewest_steps=4), last=Effort(2048, 4, fewest_steps=4))
INPUT_GRAD = Efforts(first=Effort(2048, 1024), last=Effort(2048, 64))
PIXELS = Efforts(first=Effort(4096, 64), last=Effort(2048, 64))

_READ = ("input", "grad", "residual", "rectified")


class Rows(NamedTuple):
    """Rows of parts to sum. An entry is a chunk, within a member of a group or within a sample."""

    ctas: int
    rows: int
    entries: int
    row_pitch: Int
    pitch: Int  # between those members or samples
    block_rows: Any  # a `Const`, as is the next
    block_columns: Any

    @classmethod
    def of(cls, rows: int, entries: int, row_pitch: int, pitch: int) -> "Rows":
        height, width = row_tile(entries)
        pitches = Int(row_pitch, wide=True), Int(pitch, wide=True)
        return cls(ceil_div(rows, height), rows, entries, *pitches, Const(height), Const(width))


def lower(recorder: Recorder, problem: Backward) -> None:
    norm, views = problem.norm, views_of(problem)
    names = [name for name in (*_READ, "residual_grad", "input_grad") if name in views]
    tensors = {name: arranged(recorder, norm.over, views[name]) for name in names}
    input_grad = tensors.pop("input_grad", None)
    scaling = Scaling.of(norm, views, views.get("statistics"))
    means = None
    if input_grad and norm.over in (Over.BATCH, Over.GROUP):
        means = recorder.scratch(views["statistics"].shape, views["statistics"].dtype)
    if means or problem.weight_grad or problem.bias_grad or problem.residual_grad:
        _sum_gradients(recorder, problem, dict(tensors), scaling, means)
    if input_grad is None:
        return
    gated = tensors.pop("residual_grad", None)
    if gated and gated.dtype.itemsize >= problem.dtype.itemsize:  # one tensor to read for two
        tensors = {"input": tensors["input"], "grad": gated}
        scaling = scaling._replace(activation=KernelActivation.of(None))
    tensors["input_grad"] = input_grad
    if norm.over is Over.CHANNELS:
        tiling = Tiling.of(recorder.device, tensors, PIXELS, WHOLE_CHANNELS)
        flags = {"CENTER": norm.center, "WHOLE": tiling.shape[1] <= tiling.block_c}
        tiling.launch(recorder, pixel_gradients, *_READ, scaling=scaling, **flags)
    else:
        tiling = Tiling.of(recorder.device, tensors, INPUT_GRAD)
        count = means.shape[1] if means else 0
        tiling.launch(recorder, tile_gradients, *_READ, scaling=scaling, means=means, count=count)


def _sum_gradients(
    recorder: Recorder,
    problem: Backward,
    tensors: dict[str, View],
    scaling: Scaling,
    means: View | None,
) -> None:
    tiling = Tiling.of(recorder.device, tensors, SUMS)
    parts = parts_of(recorder, 2, tiling, sum_dtype(problem.dtype))
    tiling.launch(recorder, partial_sums, *_READ, "residual_grad", scaling=scaling, parts=parts)
    (outer, channels, *_), chunks, views = tiling.shape, tiling.chunks, views_of(problem)
    grads = {n: unaligned(views[n]) if n in views else None for n in ("weight_grad", "bias_grad")}
    count, members = means.shape[1] if means else 0, scaling.members.value
    by_statistic = Rows.of(count, members * chunks, members * chunks, chunks)
    by_channel = Rows.of(channels * any(grads.values()), outer * chunks, chunks, channels * chunks)
    if ctas := by_statistic.ctas + by_channel.ctas:
        recorder.launch(
            combine_sums,
            ctas,
            Resources(4),
            early=True,
            parts=parts,
            weight=scaling.weight[0] if scaling.weight else None,
            means=means,
            by_statistic=by_statistic,
            by_channel=by_channel,
            chunks=Divisor.of(chunks),
            groups=Divisor.of(channels // members),
            members=members,
            elements_bits=float_bits(problem.input.numel // max(count, 1)),
            **grads,
        )


@triton.jit
def _before_activation(
    grad: Strided,
    residual: Strided,
    rectified: Strided,
    affine: tl.tensor,  # the normalised input, with weight and bias
    scaling: Scaling,
    place: "tuple[tl.tensor, ...]",
    live: tl.tensor,
) -> tl.tensor:
    """The gradient of the activation's input."""
    if rectified is not None:
        affine = read(rectified, place, live, affine.dtype)
    elif residual is not None:
        affine += read(residual, place, live, affine.dtype)
    COARSE: tl.constexpr = is_coarse(grad.pointer.dtype.element_ty, affine.dtype)
    return activation_grad(
        read(grad, place, live, affine.dtype), affine, scaling.activation, COARSE
    )


@triton.jit
def partial_sums(
    input: Strided,
    grad: Strided,
    residual: Strided,
    rectified: Strided,
    residual_grad: Strided,
    scaling: Scaling,
    parts: "tuple[tl.tensor, ...]",
    grid: Grid,
    BLOCK_C: tl.constexpr,
    BLOCK_P: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Each channel's sums of `g` and `g n` over one chunk. `g` is the residual's gradient."""
    await_previous(CHAINED)
    admit_next(CHAINED)
    DTYPE: tl.constexpr = parts[0].dtype.element_ty
    outer, chunk, channel = locate(grid, BLOCK_C)
    exists = channel < grid.channels
    weight, bias = read_affine(scaling, grid, channel, DTYPE)
    if not scaling.by_position:
        index = statistic_of(scaling, grid, outer, channel)
        mean, inverse = read_statistics(scaling, index, exists, DTYPE)
    sums = tl.zeros((BLOCK_C, BLOCK_P), DTYPE)
    products = tl.zeros((BLOCK_C, BLOCK_P), DTYPE)
    tiles = tl.cdiv(grid.positions, BLOCK_P)
    for step in range(chunk, tiles, grid.chunks.value):
        position = backwards(step, tiles) * BLOCK_P + tl.arange(0, BLOCK_P)
        place, live = (outer, channel, position), inside(grid, channel, position)
        if scaling.by_position:
            mean, inverse = read_statistics(scaling, position, position < grid.positions, DTYPE)
        normal = tl.where(live, (read(input, place, live, DTYPE) - mean) * inverse, 0.0)
        affine = tl.fma(normal, weight, bias)
        gated = _before_activation(grad, residual, rectified, affine, scaling, place, live)
        if residual_grad is not None:
            write(residual_grad, place, live, gated)
        sums += gated
        products += gated * normal
    part = (outer * grid.channels + channel).to(tl.int64) * grid.chunks.value + chunk
    tl.store(parts[0] + part, tl.sum(sums, 1), exists)
    tl.store(parts[1] + part, tl.sum(products, 1), exists)


@triton.jit
def combine_sums(
    parts: "tuple[tl.tensor, ...]",
    weight: tl.tensor,
    means: tl.tensor,  # of `w g` for each statistic, and then of `w g n`
    weight_grad: tl.tensor,
    bias_grad: tl.tensor,
    by_statistic: Rows,
    by_channel: Rows,
    chunks: Divisor,
    groups: Divisor,
    members: tl.tensor,
    elements_bits: tl.tensor,  # elements for each statistic
    CHAINED: tl.constexpr,
) -> None:
    """The first CTAs sum the parts by statistic, and the others by channel."""
    await_previous(CHAINED)
    admit_next(CHAINED)
    cta = tl.program_id(0)
    if cta < by_statistic.ctas:
        if means is not None:
            index = cta * by_statistic.block_rows + tl.arange(0, by_statistic.block_rows)
            weights = None
            if weight is not None:
                weights = weight + divide(index, groups)[1] * members
            first, second = _sum_rows(parts, by_statistic, chunks, index, weights)
            elements = from_bits(elements_bits, first.dtype)
            tl.store(means + index, first / elements, index < by_statistic.rows)
            tl.store(
                means + by_statistic.rows + index, second / elements, index < by_statistic.rows
            )
    else:
        channel = (cta - by_statistic.ctas) * by_channel.block_rows
        channels = channel + tl.arange(0, by_channel.block_rows)
        sums, products = _sum_rows(parts, by_channel, chunks, channels, None)
        if bias_grad is not None:
            tl.store(bias_grad + channels, sums, channels < by_channel.rows)
        if weight_grad is not None:
            tl.store(weight_grad + channels, products, channels < by_channel.rows)


@triton.jit
def _sum_rows(
    parts: "tuple[tl.tensor, ...]",
    rows: Rows,
    chunks: Divisor,
    row: tl.tensor,
    weights: tl.tensor,  # for each row, a pointer to those of its members
) -> tuple[tl.tensor, tl.tensor]:
    DTYPE: tl.constexpr = parts[0].dtype.element_ty
    sums = tl.zeros((rows.block_rows, rows.block_columns), DTYPE)
    products = tl.zeros((rows.block_rows, rows.block_columns), DTYPE)
    for start in range(0, rows.entries, rows.block_columns):
        entry = start + tl.arange(0, rows.block_columns)[None, :]
        live = (row < rows.rows)[:, None] & (entry < rows.entries)
        member, chunk = divide(entry, chunks)
        place = (row * rows.row_pitch)[:, None] + member * rows.pitch + chunk
        first, second = tl.load(parts[0] + place, live, 0.0), tl.load(parts[1] + place, live, 0.0)
        if weights is not None:
            weight = tl.load(weights[:, None] + member, live, 0.0).to(DTYPE)
            first, second = first * weight, second * weight
        sums += first
        products += second
    return tl.sum(sums, 1), tl.sum(products, 1)


@triton.jit
def tile_gradients(
    input: Strided,
    grad: Strided,
    residual: Strided,
    rectified: Strided,
    input_grad: Strided,
    scaling: Scaling,
    means: tl.tensor,  # None if the statistics do not depend on the input
    count: tl.tensor,  # of statistics
    grid: Grid,
    BLOCK_C: tl.constexpr,
    BLOCK_P: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One chunk of the input's gradient."""
    await_previous(CHAINED)
    admit_next(CHAINED)
    DTYPE: tl.constexpr = accumulator_type(input.pointer.dtype.element_ty)
    outer, chunk, channel = locate(grid, BLOCK_C)
    exists = channel < grid.channels
    index = statistic_of(scaling, grid, outer, channel)
    mean, inverse = read_statistics(scaling, index, exists, DTYPE)
    weight, bias = read_affine(scaling, grid, channel, DTYPE)
    if means is not None:
        shift = tl.load(means + index, exists)[:, None]
        slope = tl.load(means + count + index, exists)[:, None]
    for tile in range(chunk, tl.cdiv(grid.positions, BLOCK_P), grid.chunks.value):
        position = tile * BLOCK_P + tl.arange(0, BLOCK_P)
        place, live = (outer, channel, position), inside(grid, channel, position)
        normal = (read(input, place, live, DTYPE) - mean) * inverse
        affine = tl.fma(normal, weight, bias)
        result = weight * _before_activation(
            grad, residual, rectified, affine, scaling, place, live
        )
        if means is not None:
            result = result - shift - normal * slope
        write(input_grad, place, live, result * inverse)


@triton.jit
def pixel_gradients(
    input: Strided,
    grad: Strided,
    residual: Strided,
    rectified: Strided,
    input_grad: Strided,
    scaling: Scaling,
    grid: Grid,
    CENTER: tl.constexpr,
    WHOLE: tl.constexpr,  # whether one tile holds all channels
    BLOCK_C: tl.constexpr,
    BLOCK_P: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One chunk of a channel norm's input gradient. If WHOLE, the two loops share their loads."""
    await_previous(CHAINED)
    admit_next(CHAINED)
    DTYPE: tl.constexpr = accumulator_type(input.pointer.dtype.element_ty)
    outer, chunk, block = locate(grid, BLOCK_C)
    share = 1 / tl.cast(grid.channels, DTYPE)
    weight, bias = read_affine(scaling, grid, block, DTYPE)
    for tile in range(chunk, tl.cdiv(grid.positions, BLOCK_P), grid.chunks.value):
        position = tile * BLOCK_P + tl.arange(0, BLOCK_P)
        mean, inverse = read_statistics(scaling, position, position < grid.positions, DTYPE)
        shift = tl.zeros((1, BLOCK_P), DTYPE)
        slope = tl.zeros((1, BLOCK_P), DTYPE)
        for writes in tl.static_range(2):  # the means, and then the gradient
            for start in range(0, 1 if WHOLE else grid.channels, BLOCK_C):
                channel = start + block
                place, live = (outer, channel, position), inside(grid, channel, position)
                if not WHOLE:
                    weight, bias = read_affine(scaling, grid, channel, DTYPE)
                normal = tl.where(live, (read(input, place, live, DTYPE) - mean) * inverse, 0.0)
                affine = tl.fma(normal, weight, bias)
                gated = _before_activation(grad, residual, rectified, affine, scaling, place, live)
                if writes:
                    result = weight * gated - shift - normal * slope
                    write(input_grad, place, live, result * inverse)
                else:
                    if CENTER:
                        shift += tl.sum(weight * gated, 0, keep_dims=True) * share
                    slope += tl.sum(weight * gated * normal, 0, keep_dims=True) * share
            if scaling.eps_is_floor:  # below it, the deviation does not depend on the input
                variance = tl.load(scaling.variance + position, position < grid.positions)
                slope = tl.where(variance[None, :] < from_bits(scaling.eps_bits, DTYPE), 0.0, slope)
