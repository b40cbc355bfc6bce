"""The copies that put a deformable convolution's tensors in the order that its kernels read."""

from dataclasses import replace

import torch

from convolt.algorithms.deform.layer import DeformLayer
from convolt.algorithms.deform.tiles import Tile
from convolt.algorithms.lowering.copies import copy
from convolt.problems.integers import next_power_of_2, round_up
from convolt.problems.operand import ALIGNMENT
from convolt.runtime.program import Program
from convolt.runtime.view import View

_SECTOR_BYTES = 32  # the least that a cache moves


def stage_input(program: Program, layer: DeformLayer) -> View:
    """The input with each corner's channels together, in a tensor that has no gaps."""
    source = layer.as_input(layer.operands.input)
    whole = source.merge(0, source.rank)
    is_dense = whole is not None and whole.strides == (1,) and source.aligned
    if is_dense and _fills_sectors(source) and layer.channels == layer.padded_channels:
        return source
    # Each segment is an image of its own, so that neighbouring corners share a cache line.
    batch, *size, segments, _ = source.shape
    images = program.scratch((batch, segments, *size, layer.padded_channels), source.dtype)
    copy(program, source, images.move(1, -2))
    return images.move(1, -2)


def stage_gradient(program: Program, layer: DeformLayer, grad_output: View) -> View:
    """The output's gradient as (flat pixel, group, row), with rows in whole vectors."""
    source = layer.as_output(grad_output)
    vector = min(ALIGNMENT // source.dtype.itemsize, next_power_of_2(layer.rows))
    flat = source.merge(0, source.rank - 2)
    if flat and flat.vector(-1) >= vector and _fills_sectors(flat):
        return flat
    *pixels, groups, rows = source.shape
    staged = program.scratch((groups, *pixels, round_up(rows, vector)), source.dtype).move(0, -2)
    copy(program, source, staged)
    return staged.flatten(0, len(pixels))


def _fills_sectors(view: View) -> bool:
    """Whether reading one of the runs that lie side by side in a pixel fetches little else."""
    runs, length = view.shape[-2:]
    return runs == 1 or length * view.dtype.itemsize >= _SECTOR_BYTES


def pack_weight(program: Program, layer: DeformLayer, tile: Tile) -> View:
    """The weight as (segment, row, tap, channel), in whole tiles."""
    weight = layer.operands.weight
    if not weight.merge(2, weight.rank):
        weight = program.scratch(weight.shape, weight.dtype)
        copy(program, layer.operands.weight, weight)
    packed = program.scratch(packed_shape(layer, tile), weight.dtype)
    copy(program, layer.as_weight(weight), packed)
    return packed.flatten(0, 2)


def packed_shape(layer: DeformLayer, tile: Tile) -> tuple[int, ...]:
    """That of `DeformLayer.as_weight`, in whole tiles."""
    rows, taps = round_up(layer.filter_rows, tile.rows), round_up(layer.taps, tile.taps)
    return layer.groups, layer.segments // layer.groups, rows, taps, layer.padded_channels


def sums_like(program: Program, view: View, count: int) -> View:
    """Scratch for `count` sets of sums, each laid out as a view that has no gaps."""
    memory = program.scratch((count, view.numel), sum_dtype(view))
    return replace(memory, shape=(count, *view.shape), strides=(view.numel, *view.strides))


def clear(program: Program, view: View) -> None:
    """Fill a view that has no gaps with zeros, as the padding of nothing."""
    flat = replace(view, shape=(view.numel,), strides=(1,))
    copy(program, flat.slice(0, 0, 0), flat)


def sum_dtype(view: View) -> torch.dtype:
    return torch.promote_types(view.dtype, torch.float32)
