"""The tiles of the deformable kernels. They depend on no batch or image size."""

import math
from typing import NamedTuple

from convolt.algorithms.deform.layer import DeformLayer
from convolt.problems.integers import ceil_div
from convolt.problems.operand import ALIGNMENT, LINE_BYTES
from convolt.runtime.compiler import Resources

_SHORTEST_SIDE = 16  # of a `tl.dot`
_SAMPLING_ROWS = 256  # making a sample takes about as long as multiplying it with this many rows
_LOADS_IN_FLIGHT = 8  # vectors for each lane
_WIDE = Resources(warps=8, resident=2)
_NARROW = Resources(warps=4, resident=4)


class Tile(NamedTuple):
    rows: int
    pixels: int
    taps: int
    width: int  # channels
    resources: Resources


def sampling_tile(layer: DeformLayer) -> Tile:
    """For the forward pass and the weight gradient."""
    return _tile(layer, _most_rows(layer), stages=2 if layer.itemsize == 2 else 1)


def data_grad_tile(layer: DeformLayer) -> Tile:
    """Its rows are the steps of a loop."""
    return _tile(layer, LINE_BYTES // layer.itemsize, stages=3)


def _tile(layer: DeformLayer, most_rows: int, stages: int) -> Tile:
    """Only wide tiles gain from loads that run `stages` ahead; narrow ones lose up to half."""
    width = math.gcd(layer.padded_channels, LINE_BYTES // layer.itemsize)
    if layer.is_depthwise:
        rows, taps = 1, 1
    else:
        rows, taps = _rows(layer, most_rows), ceil_div(_SHORTEST_SIDE, width)
    vectors = taps * ceil_div(width * layer.itemsize, ALIGNMENT)  # in one corner of a pixel
    is_wide = rows > 64 or (rows == 64 and vectors == 8)
    resources = _WIDE._replace(stages=stages) if is_wide else _NARROW
    loads = 32 * resources.warps * _LOADS_IN_FLIGHT // 2**layer.window.rank
    pixels = max(loads // vectors, _SHORTEST_SIDE)
    return Tile(rows, pixels if layer.is_depthwise else min(pixels, 64), taps, width, resources)


def _most_rows(layer: DeformLayer) -> int:
    """Without tensor cores, the operands take registers too."""
    return 256 if layer.tf32 or layer.itemsize == 2 else {4: 128, 8: 32}[layer.itemsize]


def _rows(layer: DeformLayer, most: int) -> int:
    """Each block of rows makes the samples again, so a half-empty tile may beat two full ones."""
    sides = (1 << bits for bits in range(_SHORTEST_SIDE.bit_length() - 1, most.bit_length()))
    return min(sides, key=lambda rows: ceil_div(layer.rows, rows) * (rows + _SAMPLING_ROWS))
