"""Tile shapes for `conv_gemm`, ranked by a model of their time.

The model's figures are fitted to `benchmarks/sweep.py` on an H100.
"""

import enum
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from convolt.convolution.gemm.loads import needs_whole_blocks
from convolt.convolution.gemm.product import Product
from convolt.convolution.gemm.staging import FEWEST_CHANNELS, step_channels
from convolt.convolution.gemm.stores import is_channels_first
from convolt.core.algorithm import config_name
from convolt.core.devices import Device
from convolt.core.geometry import ceil_div
from convolt.core.views import LINE_BYTES
from convolt.device.gpu.walks import Boxes
from convolt.runtime.compiler import Resources


class Interleave(enum.Enum):
    """How the phases of the last axis meet, so that a strided result is stored in whole runs."""

    APART = "apart"  # they don't: each has its own tiles
    PAIRED = "paired"  # a tile sums two, one after the other
    MERGED = "merged"  # they are further rows of one product


@dataclass(frozen=True)
class Tiles:
    rows: int
    pixels: int
    depth: int
    resources: Resources
    persistent: bool  # whether programs loop over tiles, or each has one
    tma_store: bool
    interleave: Interleave
    parts: int = 1  # in which TMA stores a tile, since it needs room for each
    annex_rows: int = 0  # see `conv_gemm`
    annex_pixels: int = 0

    @property
    def name(self) -> str:
        return config_name(
            tile=(self.rows, self.pixels, self.depth),
            extra_m=self.annex_rows,
            extra_n=self.annex_pixels,
            persistent=self.persistent,
            tma_store=self.tma_store,
            store_parts=self.parts,
            phases=self.interleave.value,
            **self.resources.settings,
        )

    def row_blocks(self, product: Product) -> int:
        return ceil_div(product.rows, self.rows + self.annex_rows)

    def own_boxes(self, boxes: Boxes) -> int:
        """Those that a tile takes whole. Annexes share out the rest."""
        return ceil_div(boxes.total * self.pixels, self.pixels + self.annex_pixels)

    def count(self, product: Product, boxes: Boxes) -> int:
        phases = product.phases // (2 if self.interleave is Interleave.PAIRED else 1)
        return product.groups * self.own_boxes(boxes) * phases * self.row_blocks(product)


class _Shape(NamedTuple):
    rows: int
    pixels: int
    warps: int
    blocks_per_sm: int
    channel_clocks: float  # of a processor, to add one channel of one tap to one tile
    most_depth_bytes: int = LINE_BYTES
    annex_rows: int = 0
    annex_pixels: int = 0

    @property
    def height(self) -> int:
        return self.rows + self.annex_rows

    @property
    def width(self) -> int:
        return self.pixels + self.annex_pixels


_TMA_SHAPES = (
    _Shape(128, 256, 8, 1, 11.0),
    _Shape(128, 128, 4, 2, 6.65),
    _Shape(128, 128, 8, 1, 6.7),
    _Shape(64, 256, 8, 1, 6.75),
    _Shape(64, 256, 4, 2, 6.7, LINE_BYTES // 2),
    _Shape(64, 128, 4, 3, 4.5),
    _Shape(256, 128, 8, 1, 11.6),
    _Shape(128, 256, 8, 1, 16.8, annex_rows=64),
    _Shape(256, 128, 8, 1, 15.8, annex_rows=64),
    _Shape(128, 256, 8, 1, 14.0, annex_pixels=64),
    _Shape(128, 128, 8, 1, 9.1, annex_pixels=64),
)
_GATHER_SHAPES = (_Shape(128, 128, 8, 1, 14), _Shape(64, 128, 4, 2, 8))
_EXACT_SHAPES = (_Shape(64, 64, 4, 2, 48), _Shape(16, 64, 4, 2, 20))

STEP_CHANNELS = 20  # that take as long as a step's barriers
_START_CLOCKS = 2500  # for a program to fill its pipeline
_FETCH_CLOCKS = 0.02  # for TMA to fetch one byte
_SHORTEST_RUN_BYTES = 80  # TMA fetches a shorter run of a box no sooner
_STORE_CLOCKS = 0.025  # for one sum
_STRIDED_STORE = 16  # times as slow, where a store fills every other cell of a row
_SHOWN_ENDS = 0.25  # of starting and storing, where another program can use the tensor cores
_IDLE_SLOT = 0.15  # of a tile's time, for each program that a processor has room for but lacks
_FIXED_SHARES = 1.1  # what unequal tiles cost persistent programs, which cannot trade them
_MOST_PAIRED_BYTES = 2**15  # of the first phase's results, that registers hold beside 16-bit tiles


def timed_tiles(product: Product, device: Device, *, tf32: bool) -> Iterator[tuple[Tiles, float]]:
    """Every tiling that can run the product, with its likely time in clocks."""
    shapes: tuple[_Shape, ...] = _TMA_SHAPES if product.uses_tma else _GATHER_SHAPES
    if product.source.dtype.itemsize > 2 and not tf32:
        shapes = _EXACT_SHAPES
    ways = {Interleave.APART: product}
    if product.can_pair and is_channels_first(product.target):
        ways[Interleave.PAIRED] = product
    if product.can_merge:
        ways[Interleave.MERGED] = product.merged()
    for shape, way, persistent in itertools.product(shapes, ways, (True, False)):
        if tiles := _fitted(ways[way], shape, way, persistent, device):
            yield tiles, _clocks(ways[way], shape, tiles, device)


def fetch_clocks(product: Product, tiles: Tiles, device: Device) -> float:
    """The time that TMA alone needs. It is the limit where few rows use each fetched pixel."""
    boxes = product.boxes(tiles.pixels, product.cells)
    blocks = tiles.row_blocks(product) * ceil_div(product.depth, tiles.depth)
    lines = tiles.rows + tiles.annex_rows + tiles.pixels
    runs = product.groups * product.count_taps(boxes) * blocks * lines
    run_bytes = max(tiles.depth * product.source.dtype.itemsize, _SHORTEST_RUN_BYTES)
    return runs * run_bytes * _FETCH_CLOCKS / device.sm_count


def _fitted(
    product: Product, shape: _Shape, way: Interleave, persistent: bool, device: Device
) -> Tiles | None:
    """The shape with the deepest pipeline that fits, if it suits the product."""
    area, itemsize = shape.rows * shape.pixels, product.source.dtype.itemsize
    if shape.rows < product.cells:
        return None
    has_annex = shape.annex_rows or shape.annex_pixels
    # With an annex, a persistent program takes up to twice as long.
    if has_annex and (persistent or way is Interleave.PAIRED):
        return None
    # A second box would need taps and frames of its own.
    if shape.annex_pixels and (any(product.trimmed_sizes) or product.borders):
        return None
    if persistent and not (product.uses_tma and product.fills_phases and shape.blocks_per_sm < 3):
        return None
    # Both persistent programs of a processor may draw an extra tile. For 8 bits, that never paid.
    if persistent and itemsize == 1 and shape.blocks_per_sm > 1 and shape.rows > 64:
        return None
    # Triton 3.6 fails to fuse the loops of a persistent pair.
    held = area * max(product.target.dtype.itemsize, 4 * bool(product.epilogue.residual))
    held //= max(itemsize // 2, 1)
    if way is Interleave.PAIRED and (persistent or held > _MOST_PAIRED_BYTES):
        return None

    depth = _depth(product, shape.most_depth_bytes // itemsize)
    stage_bytes = (shape.height + shape.width) * depth * itemsize
    most = Resources(shape.warps, 6 if product.uses_tma else 3, shape.blocks_per_sm)
    interleaved = way is not Interleave.APART or product.cells > 1
    may_use_tma = persistent and not interleaved
    if may_use_tma and (stored := _tma_store(product, shape, most, stage_bytes, device)):
        resources, parts = stored
        return Tiles(shape.rows, shape.pixels, depth, resources, True, True, way, parts)
    # Sums turn in shared memory before they are stored, beside a persistent program's pipeline.
    turned = is_channels_first(product.target) or interleaved
    turning_bytes = shape.warps * (4096 if turned else 512)
    resources = most.fitted(device, stage_bytes, turning_bytes if persistent else 0)
    if resources.stages < (4 if has_annex else 3 if product.uses_tma else 2):
        return None
    annex = shape.annex_rows, shape.annex_pixels
    return Tiles(shape.rows, shape.pixels, depth, resources, persistent, False, way, 1, *annex)


def _tma_store(
    product: Product, shape: _Shape, most: Resources, stage_bytes: int, device: Device
) -> tuple[Resources, int] | None:
    """The pipeline that fits beside TMA's tiles of results and residual, and their parts."""
    boxes, residual = product.boxes(shape.pixels, 1), product.epilogue.residual
    if not product.descriptor(shape.rows, boxes):
        return None
    itemsize = product.target.dtype.itemsize + (residual.dtype.itemsize if residual else 0)
    # Loads that miss the L2 cache need a deeper pipeline.
    rereads = product.has_equal_tiles and all(walk.stride == 1 for walk in product.walks)
    is_plain = not residual and product.source.dtype == product.target.dtype
    fits = [
        (most.fitted(device, stage_bytes, shape.rows * shape.pixels * itemsize // parts), parts)
        for parts in ((1, 2) if is_plain else (1, 2, 4))
    ]
    if is_plain:
        return max(fits, key=lambda fit: fit[0].stages) if fits[-1][0].stages >= 3 else None
    return next((fit for fit in fits if fit[0].stages >= (3 if rereads else 4)), None)


def _depth(product: Product, most: int) -> int:
    """The channels of one step."""
    least = step_channels(product.source.dtype)
    if product.loader == "flat":
        return least  # each row has its own offsets, which fill the registers
    depths = [depth for depth in (4 * least, 2 * least) if depth <= most] + [least]
    if product.uses_tma and needs_whole_blocks(product.source, product.walks):
        return next(depth for depth in depths if product.depth % depth == 0)
    return min(depths, key=lambda depth: ceil_div(product.depth, depth) * (depth + least // 2))


def _clocks(product: Product, shape: _Shape, tiles: Tiles, device: Device) -> float:
    members = 2 if tiles.interleave is Interleave.PAIRED else 1
    boxes = product.boxes(tiles.pixels, product.cells * members)
    taps = product.count_taps(boxes) / (boxes.total * product.phases)
    steps = taps * ceil_div(product.depth, tiles.depth)
    if product.loader == "flat":
        steps = taps * product.depth / tiles.depth
    depth = tiles.depth * FEWEST_CHANNELS // step_channels(product.source.dtype)
    summing = steps * (depth + STEP_CHANNELS) * shape.channel_clocks

    ends = shape.height * shape.width * _STORE_CLOCKS
    if is_channels_first(product.target) and product.walks[-1].phases > members:
        ends *= _STRIDED_STORE * product.walks[-1].phases
    ends += 0 if tiles.persistent else _START_CLOCKS
    ends *= _SHOWN_ENDS if shape.blocks_per_sm > 1 else 1

    count = tiles.count(product, boxes)
    turns: float = ceil_div(count, device.sm_count)
    if not product.has_equal_tiles:
        turns = max(count / device.sm_count + 0.5, 1)
        summing *= _FIXED_SHARES if tiles.persistent else 1
    turns += _IDLE_SLOT * max(shape.blocks_per_sm - turns, 0)
    return turns * members * (summing + ends)
