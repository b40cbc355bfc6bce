"""Tile shapes for `weight_grad_gemm`, ranked by a model of their time.

The model's figures are fitted to `benchmarks/sweep.py` on an H100.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from convolt.algorithms.lowering.correlation import Correlation
from convolt.problems.device import Device
from convolt.problems.integers import ceil_div
from convolt.problems.operand import LINE_BYTES
from convolt.runtime.compiler import Resources


@dataclass(frozen=True)
class Panels:
    rows: int
    columns: int
    panels: int
    pixels: int
    resources: Resources
    splits: int  # of the pixels, each with its own partial sums


class _Shape(NamedTuple):
    rows: int
    columns: int
    panels: int
    warps: int
    resident: int
    pixel_clocks: float  # of a processor, to add one pixel to one tile

    @property
    def area(self) -> int:
        return self.rows * self.columns * self.panels


_TMA_SHAPES = (
    _Shape(128, 256, 1, 8, 1, 14.1),
    _Shape(256, 128, 1, 8, 1, 15.5),
    _Shape(128, 128, 3, 8, 1, 21.7),
    _Shape(128, 128, 1, 4, 2, 7.3),
    _Shape(128, 128, 1, 8, 1, 8.2),
    _Shape(128, 64, 3, 4, 1, 13.5),
    _Shape(128, 64, 1, 4, 3, 5.8),
    _Shape(64, 128, 1, 4, 2, 6.8),
    _Shape(64, 64, 3, 4, 2, 9.4),
    _Shape(64, 64, 1, 4, 3, 3.8),
)
_GATHER_SHAPES = (
    _Shape(128, 128, 1, 8, 1, 16),
    _Shape(64, 64, 1, 4, 2, 6),
    _Shape(16, 64, 1, 4, 2, 4),
)
_EXACT_SHAPES = (_Shape(64, 64, 1, 4, 2, 64), _Shape(16, 64, 1, 4, 2, 24))

_START_CLOCKS = 1500  # for a program to fill its pipeline
_STORE_CLOCKS = 0.2  # for a program to store one sum
_FOLD_CLOCKS = 0.004  # for the whole GPU to add one partial sum
_PLANAR_ROW_CLOCKS = 0.007  # more for a pixel, where each row of the gradient is a run of its own
_DILATED_COLUMN_CLOCKS = 0.04  # the same for each column, where taps share no cached rows
_SHALLOW_STRIDED = 1.15  # times as slow, since few of a strided layer's loads hit the L2 cache
_MOST_WAVES = 6
_FEWEST_STEPS = 4  # of a split


def timed_panels(correlation: Correlation, device: Device) -> Iterator[tuple[Panels, float]]:
    """Every tiling that can run the correlation, with its likely time in clocks."""
    layer = correlation.layer
    itemsize = layer.input.dtype.itemsize
    uses_tma = {correlation.input_loader, correlation.gradient_loader} <= {"box", "planar"}
    shapes: tuple[_Shape, ...] = _TMA_SHAPES if uses_tma else _GATHER_SHAPES
    if itemsize > 2 and not layer.tf32:
        shapes = _EXACT_SHAPES
    pixels = LINE_BYTES // itemsize
    boxes = correlation.boxes(pixels).total
    row_clocks = _PLANAR_ROW_CLOCKS * (correlation.gradient_loader == "planar")
    column_clocks = _DILATED_COLUMN_CLOCKS * any(slide.dilation > 1 for slide in layer.slides[:-1])
    is_strided = any(slide.stride > 1 for slide in layer.slides)
    for shape in shapes:
        resources = Resources(shape.warps, 5 if uses_tma else 3, shape.resident)
        stage_bytes = (shape.rows + shape.columns * shape.panels) * LINE_BYTES
        resources = resources.fitted(device, stage_bytes)
        if resources.stages < 2:
            continue
        panel_sets = ceil_div(correlation.count_panels(shape.columns), shape.panels)
        tiles = layer.groups * ceil_div(layer.out_channels, shape.rows) * panel_sets
        slots = shape.resident * device.processors
        loading = shape.rows * row_clocks + shape.columns * shape.panels * column_clocks
        pixel_clocks = shape.pixel_clocks + loading
        if is_strided and uses_tma and shape.panels == 1 and resources.stages <= 3:
            pixel_clocks *= _SHALLOW_STRIDED
        for waves in range(_MOST_WAVES + 1):
            splits = max(min(waves * slots // tiles, boxes // _FEWEST_STEPS), 1)
            summing = ceil_div(boxes, splits) * pixels * pixel_clocks
            program = _START_CLOCKS + summing + shape.area * _STORE_CLOCKS
            clocks = ceil_div(tiles * splits, slots) * shape.resident * program
            clocks += layer.weight.numel * splits * _FOLD_CLOCKS if splits > 1 else 0
            yield Panels(shape.rows, shape.columns, shape.panels, pixels, resources, splits), clocks
