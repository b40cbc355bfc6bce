"""The configs of `conv_gemm`, ranked by a model of their time.

The model's figures are fitted to `benchmarks/sweep.py` on an H100.
"""

import enum
import itertools
from dataclasses import dataclass, replace
from typing import NamedTuple

from convolt.convolution.gemm.loads import needs_whole_blocks
from convolt.convolution.gemm.product import Product
from convolt.convolution.gemm.staging import FEWEST_CHANNELS, step_channels
from convolt.convolution.gemm.stores import target_descriptor
from convolt.convolution.layer import is_channels_first
from convolt.core.algorithm import config_name
from convolt.core.devices import Device
from convolt.core.geometry import ceil_div
from convolt.core.views import LINE_BYTES
from convolt.device.gpu.walks import Boxes
from convolt.runtime.compiler import Resources

BARRIER_CHANNELS = 20  # that take as long as a step's barriers
_START_CLOCKS = 2500  # for a CTA to fill its pipeline
_FETCH_CLOCKS = 0.02  # for TMA to fetch one byte
_SHORTEST_RUN_BYTES = 80  # TMA fetches a shorter run of a box no sooner
_STORE_CLOCKS = 0.025  # for one element
_STRIDED_STORE = 16  # times as slow, where a store fills every other pixel of a row
_SHOWN_ENDS = 0.25  # of starting and storing, where another CTA can use the tensor cores
_IDLE_SLOT = 0.15  # of a tile's time, for each CTA that an SM has room for but lacks
_STATIC_SCHEDULE = 1.1  # what unequal tiles cost persistent CTAs, which cannot trade them
_MOST_PAIRED_BYTES = 2**15  # of the first phase's results, that registers hold beside 16-bit tiles


class Interleave(enum.Enum):
    """How the phases of the last axis meet, so that a strided result is stored in whole runs."""

    APART = "apart"  # they don't: each has its own tiles
    PAIRED = "paired"  # a tile sums two, one after the other
    MERGED = "merged"  # they are further rows of one product


@dataclass(frozen=True)
class GemmConfig:
    block_m: int  # channels of the result
    block_n: int  # pixels of the result
    block_k: int  # channels that one step sums
    extra_m: int  # rows of a second accumulator tile; see `conv_gemm`
    extra_n: int  # or its columns
    resources: Resources
    persistent: bool  # whether CTAs loop over tiles, or each has one
    interleave: Interleave
    tma_store: bool = False
    store_parts: int = 1  # in which TMA stores a tile, since it needs room for each

    @property
    def name(self) -> str:
        return config_name(
            tile=(self.block_m, self.block_n, self.block_k),
            extra_m=self.extra_m,
            extra_n=self.extra_n,
            persistent=self.persistent,
            tma_store=self.tma_store,
            store_parts=self.store_parts,
            phases=self.interleave.value,
            **self.resources.settings,
        )

    @property
    def tile_phases(self) -> int:
        """The phases that one tile sums in turn."""
        return 2 if self.interleave is Interleave.PAIRED else 1

    def boxes(self, product: Product) -> Boxes:
        return product.boxes(self.block_n, product.width * self.tile_phases)

    def row_blocks(self, product: Product) -> int:
        return ceil_div(product.rows, self.block_m + self.extra_m)

    def own_boxes(self, boxes: Boxes) -> int:
        """Those that a tile takes whole. The extra accumulators share out the rest."""
        return ceil_div(boxes.total * self.block_n, self.block_n + self.extra_n)

    def count_tiles(self, product: Product, boxes: Boxes) -> int:
        phases = product.phases // self.tile_phases
        return product.groups * self.own_boxes(boxes) * phases * self.row_blocks(product)


class _Shape(NamedTuple):
    block_m: int
    block_n: int
    warps: int
    blocks_per_sm: int
    channel_clocks: float  # of an SM, to add one channel of one tap to one tile
    most_k_bytes: int = LINE_BYTES
    extra_m: int = 0
    extra_n: int = 0


_TMA_SHAPES = (
    _Shape(128, 256, 8, 1, 11.0),
    _Shape(128, 128, 4, 2, 6.65),
    _Shape(128, 128, 8, 1, 6.7),
    _Shape(64, 256, 8, 1, 6.75),
    _Shape(64, 256, 4, 2, 6.7, LINE_BYTES // 2),
    _Shape(64, 128, 4, 3, 4.5),
    _Shape(256, 128, 8, 1, 11.6),
    _Shape(128, 256, 8, 1, 16.8, extra_m=64),
    _Shape(256, 128, 8, 1, 15.8, extra_m=64),
    _Shape(128, 256, 8, 1, 14.0, extra_n=64),
    _Shape(128, 128, 8, 1, 9.1, extra_n=64),
)
_GATHER_SHAPES = (_Shape(128, 128, 8, 1, 14), _Shape(64, 128, 4, 2, 8))
_EXACT_SHAPES = (_Shape(64, 64, 4, 2, 48), _Shape(16, 64, 4, 2, 20))


def estimates(product: Product, device: Device) -> dict[GemmConfig, float]:
    """Every config that can run the product, with its likely time in clocks."""
    shapes: tuple[_Shape, ...] = _TMA_SHAPES if product.uses_tma else _GATHER_SHAPES
    if product.source.dtype.itemsize > 2 and not product.tf32:
        shapes = _EXACT_SHAPES
    ways = {Interleave.APART: product}
    if product.walks[-1].phases % 2 == 0 and is_channels_first(product.target):
        ways[Interleave.PAIRED] = product
    if product.can_merge:
        ways[Interleave.MERGED] = product.merged()
    return {
        config: _clocks(ways[way], config, shape.channel_clocks, device)
        for shape, way, persistent in itertools.product(shapes, ways, (True, False))
        if (config := _fitted(ways[way], shape, way, persistent, device))
    }


def fetch_clocks(product: Product, config: GemmConfig, device: Device) -> float:
    """The time that TMA alone needs. It is the limit where few rows use each fetched pixel."""
    boxes = config.boxes(product)
    blocks = config.row_blocks(product) * ceil_div(product.depth, config.block_k)
    lines = config.block_m + config.extra_m + config.block_n
    runs = product.groups * product.count_taps(boxes) * blocks * lines
    run_bytes = max(config.block_k * product.source.dtype.itemsize, _SHORTEST_RUN_BYTES)
    return runs * run_bytes * _FETCH_CLOCKS / device.sm_count


def _fitted(
    product: Product, shape: _Shape, way: Interleave, persistent: bool, device: Device
) -> GemmConfig | None:
    """The shape with the deepest pipeline that fits, if it suits the product."""
    block_m, block_n, warps, blocks_per_sm, _, most_k_bytes, extra_m, extra_n = shape
    itemsize, has_extra = product.source.dtype.itemsize, extra_m or extra_n
    if block_m < product.width:
        return None
    # With a second accumulator tile, a persistent CTA takes up to twice as long.
    if has_extra and (persistent or way is Interleave.PAIRED):
        return None
    # A second box would need taps and frames of its own.
    if extra_n and (any(product.trimmed_sizes) or product.borders):
        return None
    fills_phases = all(walk.fills_phases for walk in product.walks)
    if persistent and not (product.uses_tma and fills_phases and blocks_per_sm < 3):
        return None
    # Both persistent CTAs of an SM may draw one tile more. For 8 bits, that never paid.
    if persistent and itemsize == 1 and blocks_per_sm > 1 and block_m > 64:
        return None
    # Triton 3.6 fails to fuse the loops of a persistent pair.
    held_itemsize = max(product.target.dtype.itemsize, 4 * bool(product.epilogue.residual))
    held = block_m * block_n * held_itemsize // max(itemsize // 2, 1)
    if way is Interleave.PAIRED and (persistent or held > _MOST_PAIRED_BYTES):
        return None

    block_k = _block_k(product, most_k_bytes // itemsize)
    stage_bytes = (block_m + extra_m + block_n + extra_n) * block_k * itemsize
    most = Resources(warps, 6 if product.uses_tma else 3, blocks_per_sm)
    config = GemmConfig(block_m, block_n, block_k, extra_m, extra_n, most, persistent, way)
    interleaved = way is not Interleave.APART or product.width > 1
    if persistent and not interleaved:
        if stored := _with_tma_store(product, config, stage_bytes, device):
            return stored
    # The accumulator is transposed in shared memory, beside a persistent CTA's pipeline.
    transposing_bytes = warps * (4096 if is_channels_first(product.target) or interleaved else 512)
    resources = most.fitted(device, stage_bytes, transposing_bytes if persistent else 0)
    if resources.stages < (4 if has_extra else 3 if product.uses_tma else 2):
        return None
    return replace(config, resources=resources)


def _with_tma_store(
    product: Product, config: GemmConfig, stage_bytes: int, device: Device
) -> GemmConfig | None:
    """With the pipeline that fits beside TMA's tiles of result and residual."""
    target, residual = product.target, product.epilogue.residual
    if not target_descriptor(target, product.spreads, config.boxes(product), config.block_m):
        return None
    itemsize = target.dtype.itemsize + (residual.dtype.itemsize if residual else 0)
    tile_bytes = config.block_m * config.block_n * itemsize
    fits = {n: config.resources.fitted(device, stage_bytes, tile_bytes // n) for n in (1, 2, 4)}
    if not residual and product.source.dtype == target.dtype:
        parts, least = 2 if fits[2].stages > fits[1].stages else 1, 3
    else:
        # Loads that miss the L2 cache need a deeper pipeline.
        rereads = product.has_equal_tiles and all(walk.stride == 1 for walk in product.walks)
        least = 3 if rereads else 4
        parts = next((n for n in fits if fits[n].stages >= least), 4)
    stored = replace(config, resources=fits[parts], tma_store=True, store_parts=parts)
    return stored if stored.resources.stages >= least else None


def _block_k(product: Product, most: int) -> int:
    least = step_channels(product.source.dtype)
    if product.loader == "flat":
        return least  # each row has its own offsets, which fill the registers
    lengths = [k for k in (4 * least, 2 * least) if k <= most] + [least]
    if product.uses_tma and needs_whole_blocks(product.source, product.walks):
        return next(k for k in lengths if product.depth % k == 0)
    return min(lengths, key=lambda k: ceil_div(product.depth, k) * (k + least // 2))


def _clocks(product: Product, config: GemmConfig, channel_clocks: float, device: Device) -> float:
    boxes, blocks_per_sm = config.boxes(product), config.resources.blocks_per_sm
    taps = product.count_taps(boxes) / (boxes.total * product.phases)
    steps = taps * ceil_div(product.depth, config.block_k)
    if product.loader == "flat":
        steps = taps * product.depth / config.block_k
    depth = config.block_k * FEWEST_CHANNELS // step_channels(product.source.dtype)
    main_loop = steps * (depth + BARRIER_CHANNELS) * channel_clocks

    ends = (config.block_m + config.extra_m) * (config.block_n + config.extra_n) * _STORE_CLOCKS
    if is_channels_first(product.target) and product.walks[-1].phases > config.tile_phases:
        ends *= _STRIDED_STORE * product.walks[-1].phases
    ends += 0 if config.persistent else _START_CLOCKS
    ends *= _SHOWN_ENDS if blocks_per_sm > 1 else 1

    count = config.count_tiles(product, boxes)
    waves: float = ceil_div(count, device.sm_count)
    if not product.has_equal_tiles:
        waves = max(count / device.sm_count + 0.5, 1)
        main_loop *= _STATIC_SCHEDULE if config.persistent else 1
    waves += _IDLE_SLOT * max(blocks_per_sm - waves, 0)
    return waves * config.tile_phases * (main_loop + ends)
