"""Tile shapes for `weight_grad_gemm`, ranked by a model of their time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import triton

from convolt.algorithms.lowering.correlation import Correlation
from convolt.problems.device import Device
from convolt.runtime.compiler import Resources


@dataclass(frozen=True)
class Panels:
    rows: int
    columns: int
    panels: int
    pixels: int
    resources: Resources
    splits: int  # of the pixels, each with its own partial sums


# (rows, columns, panels, warps, programs that fit a processor)
_TMA_SHAPES = (
    (128, 256, 1, 8, 1),
    (256, 128, 1, 8, 1),
    (128, 128, 1, 4, 2),
    (128, 128, 1, 8, 1),
    (128, 128, 2, 8, 1),
    (128, 128, 3, 8, 1),
    (128, 32, 3, 4, 2),
    (128, 64, 1, 4, 3),
    (64, 256, 1, 4, 1),
    (128, 64, 3, 8, 1),
    (64, 64, 3, 4, 2),
    (64, 128, 1, 4, 2),
    (64, 64, 1, 4, 3),
)
_GATHER_SHAPES = ((128, 128, 1, 8, 1), (64, 64, 1, 4, 2), (16, 64, 1, 4, 2))
_EXACT_SHAPES = ((64, 64, 1, 4, 2), (16, 64, 1, 4, 2))


def ranked_panels(correlation: Correlation, device: Device) -> list[Panels]:
    """Every tiling that can run the correlation, the likely fastest first."""
    return sorted(
        dict.fromkeys(_tilings(correlation, device)), key=lambda p: _clocks(correlation, p, device)
    )


def _tilings(correlation: Correlation, device: Device) -> Iterator[Panels]:
    layer = correlation.layer
    itemsize = layer.input.dtype.itemsize
    uses_tma = {correlation.input_loader, correlation.gradient_loader} <= {"box", "planar"}
    shapes = (
        _EXACT_SHAPES
        if itemsize > 2 and not layer.tf32
        else _TMA_SHAPES
        if uses_tma
        else _GATHER_SHAPES
    )
    pixels = 128 // itemsize
    boxes = correlation.boxes(pixels).total
    for rows, columns, panels, warps, resident in shapes:
        stage = (rows + columns * panels) * pixels * itemsize
        stages = min((device.shared_bytes // resident - 1024) // stage, 5 if uses_tma else 3)
        tiles = _count_tiles(correlation, rows, columns, panels)
        for waves in (1, 2, 4):
            splits = max(min(waves * resident * device.processors // tiles, boxes // 4), 1)
            if stages >= 2:
                yield Panels(
                    rows, columns, panels, pixels, Resources(warps, stages, resident), splits
                )


def _count_tiles(correlation: Correlation, rows: int, columns: int, panels: int) -> int:
    layer = correlation.layer
    panel_sets = triton.cdiv(correlation.count_panels(columns), panels)
    return int(layer.groups * triton.cdiv(layer.out_channels, rows) * panel_sets)


def _clocks(correlation: Correlation, panels: Panels, device: Device) -> float:
    count = panels.splits * _count_tiles(correlation, panels.rows, panels.columns, panels.panels)
    steps = triton.cdiv(correlation.boxes(panels.pixels).total, panels.splits)
    width = panels.columns * panels.panels
    step = max(panels.rows * width / 2048, (panels.rows + width) / 28) * panels.pixels + 30
    store = panels.rows * width / 3
    return float(math.ceil(count / device.processors) * (steps * step + store))
