"""Launching the passes of a separable filter."""

import functools
import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from convolt.algorithms.filters import tiling
from convolt.algorithms.filters.base import Filtering, Windows
from convolt.algorithms.filters.batches import AXES, Batch, Table
from convolt.algorithms.filters.tiling import Sweep
from convolt.kernels.gpu.borders import mode_argument
from convolt.kernels.gpu.filter_bands import band_bytes
from convolt.kernels.gpu.filter_strips import stage_bytes
from convolt.kernels.gpu.separable import filter_tiles
from convolt.problems.device import Device
from convolt.runtime.compiler import KernelBuild
from convolt.runtime.devices import describe
from convolt.runtime.program import Program
from convolt.runtime.view import View


class _Pass(NamedTuple):
    program: Program
    programs: int
    source: Tensor
    target: Tensor
    table: Table


def workspace_bytes(filtering: Filtering) -> int:
    shapes = _shapes_between(filtering, tiling.sweeps(filtering))
    return sum(filtering.targets.packing(each)[2] for each in shapes) * filtering.sum_dtype.itemsize


def builds(filtering: Filtering) -> tuple[KernelBuild, ...]:
    passes = _passes(filtering, torch.device("meta"))
    return tuple(build for each in passes for build in each.program.builds)


def run(filtering: Filtering) -> None:
    device = filtering.sources.device
    passes = _passes(filtering, device)
    taps, spans, *tables = _uploaded(
        filtering.windows, [each.table for each in passes], filtering.sum_dtype, device
    )
    for each, table in zip(passes, tables, strict=True):
        each.program.run(each.source, each.target, table, spans, taps, programs=each.programs)


def _shapes_between(filtering: Filtering, sweeps: tuple[Sweep, ...]) -> list[Table]:
    """Of the result of each pass but the last."""
    shapes = [filtering.sources.shapes]
    for sweep in sweeps[:-1]:
        shapes.append(shapes[-1].copy())
        shapes[-1][:, sweep.filtered] = filtering.targets.shapes[:, sweep.filtered]
    return shapes[1:]


def _between(filtering: Filtering, shapes: list[Table], device: torch.device) -> list[Batch]:
    """Batches of these shapes in one scratch buffer, which stands for all their tensors."""
    if not shapes:
        return []
    like, dtype = filtering.targets, filtering.sum_dtype
    packings = [like.packing(each) for each in shapes]
    sizes = [total for _, _, total in packings]
    parts = torch.empty(sum(sizes), dtype=dtype, device=device).split_with_sizes(sizes)
    return [
        Batch([part], like.places, shape, strides, part.data_ptr() + starts * dtype.itemsize)
        for part, shape, (strides, starts, _) in zip(parts, shapes, packings, strict=True)
    ]


def _passes(filtering: Filtering, scratch_device: torch.device) -> list[_Pass]:
    sweeps, windows, sum_dtype = tiling.sweeps(filtering), filtering.windows, filtering.sum_dtype
    device = describe(filtering.sources.device)
    between = _between(filtering, _shapes_between(filtering, sweeps), scratch_device)
    pairs = itertools.pairwise((filtering.sources, *between, filtering.targets))
    passes = []
    for sweep, (sources, targets) in zip(sweeps, pairs, strict=True):
        bands = tiling.allows_bands(sources.dtype, targets.dtype, len(sweep.filtered))
        table, programs, is_wide = tiling.tiling(
            sweep, sources, targets, windows, sum_dtype, tiling.PROGRAMS[bands], device.processors
        )
        down, across = (
            filtering.modes[axis - AXES] if axis in sweep.filtered else None
            for axis in sweep.roles[:2]
        )
        program = _program(
            device, sources.dtype, targets.dtype, sum_dtype, down, across, bands, is_wide
        )
        passes.append(_Pass(program, programs, sources.tensors[0], targets.tensors[0], table))
    return passes


@functools.cache
def _program(
    device: Device,
    source: torch.dtype,
    target: torch.dtype,
    sums: torch.dtype,
    down: str | None,
    across: str | None,
    bands: bool,
    is_wide: bool,
) -> Program:
    """One launch, whose grid and sizes each run brings."""
    program, resources = Program(device), tiling.PROGRAMS[bands]
    lanes = 32 * resources.warps
    shared_bytes = max(stage_bytes(lanes), band_bytes(lanes) if bands else 0)
    program.launch(
        filter_tiles,
        0,
        resources,
        sources=View(0, source, (), (), aligned=False),
        targets=View(1, target, (), (), aligned=False),
        table=View(2, torch.int64, (), (), aligned=False),
        spans=View(3, torch.int32, (), (), aligned=False),
        taps=View(4, sums, (), ()),
        stand_in=program.scratch((shared_bytes,), torch.uint8) if device.interpreted else None,
        LANES=lanes,
        SHARED_BYTES=shared_bytes,
        DOWN=down and mode_argument(down).value,
        ACROSS=across and mode_argument(across).value,
        BANDS=bands,
        AHEAD=tiling.AHEAD,
        WIDE=is_wide,
    )
    return program


def _uploaded(
    windows: Windows, tables: list[Table], dtype: torch.dtype, device: torch.device
) -> list[Tensor]:
    """Taps, spans and tables on the device. What the host holds goes in one copy, with no wait."""
    taps, spans, width = windows.taps, windows.spans, tiling.window_taps(windows)
    if taps.dtype != dtype or taps.shape[-1] != width:
        taps = torch.constant_pad_nd(taps.to(dtype), (0, width - taps.shape[-1]))
    placed, arrays = [taps, spans], tables
    if taps.device != device:
        placed, arrays = [], [each.numpy().ravel().view(np.int64) for each in placed] + tables
    sizes = [array.size for array in arrays]
    staged = torch.empty(sum(sizes), dtype=torch.int64, pin_memory=device.type == "cuda")
    np.concatenate(arrays, out=staged.numpy())
    return [*placed, *staged.to(device, non_blocking=True).split_with_sizes(sizes)]
