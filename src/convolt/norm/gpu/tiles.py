"""How tensors are cut into tiles of channels by positions, and how a CTA finds and reads them."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from convolt.core.devices import Device
from convolt.core.geometry import ceil_div, next_power_of_2
from convolt.core.views import LINE_BYTES, View
from convolt.device.gpu.activations import KernelActivation
from convolt.device.gpu.copy import copy
from convolt.device.gpu.indexing import Divisor, divide
from convolt.norm.problem import Normalization, Over
from convolt.runtime.arguments import Const, Int, Scalar, float_bits
from convolt.runtime.compiler import Resources
from convolt.runtime.recorder import Recorder


class Effort(NamedTuple):
    """How a kernel's work is shared out."""

    tile: int  # elements, for four warps
    ctas_per_sm: int  # in the whole grid; those that do not fit wait their turn
    fewest_steps: int = 1  # tiles for a CTA, so that what it does once counts for little


class Efforts(NamedTuple):
    """By memory order. In channels-last order a thread holds the terms of eight channels, which
    takes registers and is worth spreading over more work."""

    first: Effort
    last: Effort  # if any tensor lies that way


class Strided(NamedTuple):
    """A tensor in a kernel. Where samples lie apart, a position is a sample and a pixel in it."""

    pointer: View
    outer_pitch: Scalar
    channel_pitch: Scalar
    pixel_pitch: Scalar
    samples: tuple[Divisor, Int] | tuple[()] = ()  # the pixels in each, and their pitch
    run: Const = Const(0)  # pixels in a vector, if they are contiguous


class Grid(NamedTuple):
    """CTAs by (outer, chunk, block of channels). A chunk's tiles lie `chunks` apart, so that all
    CTAs together move through memory in one direction."""

    channels: Any  # an `Int`, as is the next
    positions: Any
    blocks: Divisor
    chunks: Divisor


class Scaling(NamedTuple):
    """All that takes an input to the activation. A tuple holds no None, so absent terms are ()."""

    mean: View
    variance: View
    members: Divisor  # channels that share a statistic
    by_position: Const  # whether each position has the statistic instead
    eps_bits: Int
    eps_is_floor: Const
    weight: tuple[View, ...]
    bias: tuple[View, ...]
    activation: KernelActivation

    @classmethod
    def of(cls, norm: Normalization, views: dict[str, View], statistics: View | None) -> "Scaling":
        """Without `statistics` the running ones are read, if there are any."""
        if statistics is None:
            mean, variance = (views.get(f"running_{n}", views["input"]) for n in ("mean", "var"))
        else:
            mean, variance = statistics.slice(0, 0, 1), statistics.slice(0, 1, 1)
        members = views["input"].shape[1] // norm.groups if norm.over is Over.GROUP else 1
        weight, bias = ((unaligned(views[n]),) if n in views else () for n in ("weight", "bias"))
        return cls(
            unaligned(mean),
            unaligned(variance),
            Divisor.of(members),
            Const(norm.over is Over.CHANNELS),
            float_bits(norm.eps),
            Const(norm.eps_is_floor),
            weight,
            bias,
            KernelActivation.of(norm.activation),
        )


def unaligned(view: View) -> View:
    """For a small operand, whose alignment is not worth a variant of the kernel."""
    return View(view.tensor, view.dtype, view.shape, view.strides, view.offset, aligned=False)


@dataclass(frozen=True)
class Tiling:
    """One launch's tiles, for tensors as (outer, channels, samples, pixels)."""

    views: dict[str, View]
    block_c: int
    block_p: int
    chunks: int
    blocks: int
    warps: int

    @classmethod
    def of(
        cls, device: Device, views: dict[str, View], efforts: Efforts, whole_channels: int = 0
    ) -> "Tiling":
        """With `whole_channels`, a CTA takes all channels, up to so many in one tile."""
        outer, channels, samples, pixels = next(iter(views.values())).shape
        positions, effort = samples * pixels, efforts[any(map(_lies_last, views.values()))]
        block_c = _channels_in_tile(list(views.values()), effort.tile, whole_channels)
        block_p = max(effort.tile // block_c, 1)
        if whole_channels and not all(map(_lies_last, views.values())):
            block_p = max(block_p, 16)  # a sector of each channel
        warps = min(4 * max(block_c * block_p // effort.tile, 1), 16)
        blocks = 1 if whole_channels else ceil_div(channels, block_c)
        tiles = ceil_div(positions, block_p)
        wanted = max(effort.ctas_per_sm * device.sm_count // (outer * blocks), 1)
        steps = max(ceil_div(tiles, wanted), effort.fewest_steps)
        return cls(views, block_c, block_p, ceil_div(tiles, steps), blocks, warps)

    @property
    def shape(self) -> tuple[int, ...]:
        return next(iter(self.views.values())).shape

    def launch(self, recorder: Recorder, kernel: object, *absent: str, **others: object) -> None:
        """The views go by their names; those of `absent` that have none are None."""
        outer, channels, samples, pixels = self.shape
        # A mask keeps a vector whole only if its bound is known to be a multiple of that.
        grid = Grid(
            Int(channels, self._vector(1)),
            Int(samples * pixels, self._vector(3)),
            Divisor.of(self.blocks),
            Divisor.of(self.chunks),
        )
        tensors = dict.fromkeys(absent) | {n: _strided(view) for n, view in self.views.items()}
        recorder.launch(
            kernel,
            outer * self.chunks * self.blocks,
            Resources(self.warps),
            early=True,
            grid=grid,
            BLOCK_C=self.block_c,
            BLOCK_P=self.block_p,
            **tensors,
            **others,
        )

    def _vector(self, axis: int) -> int:
        return max(view.vector(axis) for view in self.views.values())


def _lies_last(view: View) -> bool:
    _, channels, samples, pixels = view.shape
    return channels > 1 and (samples * pixels == 1 or view.strides[1] == 1)


def _channels_in_tile(views: list[View], tile: int, whole_channels: int) -> int:
    _, channels, samples, pixels = views[0].shape
    if whole_channels:
        return min(next_power_of_2(channels), whole_channels)
    orders = {_lies_last(view) for view in views if any(view.strides)}
    if True not in orders:
        # Few widths, since each is a kernel to compile.
        return next(n for n in (1, 8, 64) if samples * pixels * n >= 2 * tile or n == 64)
    line = LINE_BYTES // views[0].dtype.itemsize
    if channels <= line or False in orders:
        return min(next_power_of_2(channels), line)
    return min((2 * line, line), key=lambda width: ceil_div(channels, width) * width)


def _strided(view: View) -> Strided:
    axis = 1 if _lies_last(view) else 3
    vector, wide = view.vector(axis), view.is_wide
    pitches: list[Scalar] = [
        Int(stride if size > 1 else 0, vector, wide)
        for size, stride in zip(view.shape, view.strides, strict=True)
    ]
    if view.strides[axis] == 1:
        pitches[axis] = Const(1)
    outer, channel, sample, pixel = pitches
    if view.shape[2] == 1:
        return Strided(view, outer, channel, pixel)
    assert isinstance(sample, Int)
    run = Const(vector if axis == 3 and view.strides[3] == 1 else 0)
    return Strided(view, outer, channel, pixel, (Divisor.of(view.shape[3]), sample), run)


def arranged(recorder: Recorder, over: Over, view: View) -> View:
    """As (outer, channels, samples, pixels), by way of a dense copy if its pixels have gaps."""
    view = view.expand(2) if view.rank == 2 else view
    merged = view.merge(2, view.rank)
    if merged is None:
        is_last = view.strides[1] < view.strides[-1]
        source = view.move(1, -1) if is_last else view
        dense = recorder.scratch(source.shape, view.dtype)
        copy(recorder, source, dense)
        merged = (dense.move(-1, 1) if is_last else dense).flatten(2, view.rank)
    if over is Over.GROUP:
        return merged.expand(2)
    by_channel = merged.move(1, 0).expand(0)
    flat = by_channel.merge(2, 4)
    return by_channel if flat is None else flat.expand(2)


def row_tile(entries: int) -> tuple[int, int]:
    """The rows and columns in which a combining kernel reads rows of so many parts."""
    columns = next(n for n in (16, 128, 1024) if entries <= 2 * n or n == 1024)
    return max(512 // columns, 1), columns


def parts_of(
    recorder: Recorder, count: int, tiling: Tiling, dtype: torch.dtype
) -> tuple[View, ...]:
    """Scratch for `count` numbers from each CTA for each channel, as (outer, channels, chunks)."""
    length = math.prod(tiling.shape[:2]) * tiling.chunks
    return tuple(recorder.scratch((length,), dtype) for _ in range(count))


@triton.jit
def locate(grid: Grid, BLOCK_C: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The CTA's outer index and its chunk, and its channels."""
    rest, block = divide(tl.program_id(0), grid.blocks)
    outer, chunk = divide(rest, grid.chunks)
    return outer, chunk, block * BLOCK_C + tl.arange(0, BLOCK_C)


@triton.jit
def inside(grid: Grid, channel: tl.tensor, position: tl.tensor) -> tl.tensor:
    return (channel < grid.channels)[:, None] & (position < grid.positions)[None, :]


@triton.jit
def backwards(step: tl.tensor, tiles: tl.tensor) -> tl.tensor:
    """The tile for a step, from the end of the tensor, which its writer has left in L2. The pass
    that follows then finds the beginning there. The last tile, which may be ragged, stays last."""
    return tl.where(step == tiles - 1, step, tiles - 2 - step)


@triton.jit
def pointers(
    tensor: Strided, outer: tl.tensor, channel: tl.tensor, position: tl.tensor
) -> tl.tensor:
    if len(tensor.samples) > 0:
        sample, pixel = divide(position, tensor.samples[0])
        offset = sample * tensor.samples[1] + pixel * tensor.pixel_pitch
        RUN: tl.constexpr = tensor.run
        if RUN > 0:  # a claim of 2 with no alignment widens no access, but lays warps along pixels
            offset = tl.max_contiguous(tl.multiple_of(offset, RUN), max(RUN, 2))
    else:
        offset = position * tensor.pixel_pitch
    start = tensor.pointer + outer * tensor.outer_pitch
    return start + (channel * tensor.channel_pitch)[:, None] + offset[None, :]


@triton.jit
def read(
    tensor: Strided, place: "tuple[tl.tensor, ...]", live: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    """`place` is (outer, channel, position). What lies outside reads as 0."""
    return tl.load(pointers(tensor, place[0], place[1], place[2]), live, 0.0).to(DTYPE)


@triton.jit
def write(
    tensor: Strided, place: "tuple[tl.tensor, ...]", live: tl.tensor, values: tl.tensor
) -> None:
    tl.store(pointers(tensor, place[0], place[1], place[2]), values, live)


@triton.jit
def from_bits(bits: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return bits.to(tl.float64, bitcast=True).to(DTYPE)


@triton.jit
def inverse_deviation(variance: tl.tensor, scaling: Scaling) -> tl.tensor:
    eps = from_bits(scaling.eps_bits, variance.dtype)
    if scaling.eps_is_floor:
        variance = tl.maximum(variance, eps, tl.PropagateNan.ALL)
    else:
        variance += eps
    return 1 / tl.sqrt(variance)


@triton.jit
def statistic_of(scaling: Scaling, grid: Grid, outer: tl.tensor, channel: tl.tensor) -> tl.tensor:
    """Its index among the means."""
    return outer * divide(grid.channels, scaling.members)[0] + divide(channel, scaling.members)[0]


@triton.jit
def read_statistics(
    scaling: Scaling, index: tl.tensor, live: tl.tensor, DTYPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The mean and one over the deviation, as a row or a column of the tile."""
    AXIS: tl.constexpr = 0 if scaling.by_position else 1
    mean = tl.load(scaling.mean + index, live, 0.0).to(DTYPE)
    variance = tl.load(scaling.variance + index, live, 1.0).to(DTYPE)
    return mean.expand_dims(AXIS), inverse_deviation(variance, scaling).expand_dims(AXIS)


@triton.jit
def read_affine(
    scaling: Scaling, grid: Grid, channel: tl.tensor, DTYPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """As columns. Were they loaded with two axes, Triton might move the tile into their layout."""
    live = channel < grid.channels
    weight = tl.full(channel.shape, 1, DTYPE)
    bias = tl.zeros(channel.shape, DTYPE)
    if len(scaling.weight) > 0:
        weight = tl.load(scaling.weight[0] + channel, live, 0.0).to(DTYPE)
    if len(scaling.bias) > 0:
        bias = tl.load(scaling.bias[0] + channel, live, 0.0).to(DTYPE)
    return weight[:, None], bias[:, None]


@triton.constexpr_function
def is_coarse(stored: tl.dtype, computed: tl.dtype) -> bool:
    """Whether an activation may use the hardware's approximations."""
    return bool(stored.primitive_bitwidth == 16 and computed == tl.float32)
