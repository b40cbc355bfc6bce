"""Tile shapes for `conv_gemm`, ranked by a model of their time."""

import enum
import math
from collections.abc import Iterator
from dataclasses import dataclass

import triton

from convolt.algorithms.lowering.product import Product
from convolt.algorithms.lowering.staging import LINE_BYTES
from convolt.kernels.gpu.sources import needs_whole_blocks
from convolt.kernels.gpu.targets import is_planar
from convolt.problems.device import Device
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


# (rows, pixels, warps, programs that fit a processor)
_TMA_SHAPES = (
    (128, 256, 8, 1),
    (256, 128, 8, 1),
    (128, 128, 4, 2),
    (128, 128, 8, 1),
    (64, 256, 4, 2),
    (64, 256, 8, 1),
    (64, 128, 4, 3),
    (128, 64, 4, 3),
    (64, 64, 4, 4),
)
_GATHER_SHAPES = ((128, 128, 8, 1), (64, 128, 4, 2), (16, 128, 4, 2))
_EXACT_SHAPES = ((64, 64, 4, 2), (16, 64, 4, 2))


def ranked_tiles(product: Product, device: Device, *, tf32: bool) -> list[Tiles]:
    """Every tiling that can run the product, the likely fastest first."""
    return sorted(_tilings(product, device, tf32), key=lambda t: _clocks(product, t, device))


def _tilings(product: Product, device: Device, tf32: bool) -> Iterator[Tiles]:
    itemsize = product.source.dtype.itemsize
    uses_tma = product.loader in ("box", "planar")
    shapes = (
        _EXACT_SHAPES if itemsize > 2 and not tf32 else _TMA_SHAPES if uses_tma else _GATHER_SHAPES
    )
    depths = [d for d in (64, 32, 16) if d * itemsize <= LINE_BYTES]
    if uses_tma and needs_whole_blocks(product.source, product.walks):
        depths = [d for d in depths if product.depth % d == 0]
    interleaves = [Interleave.APART]
    interleaves += [Interleave.PAIRED] * product.can_pair + [Interleave.MERGED] * product.can_merge
    for rows, pixels, warps, resident in shapes:
        for depth in depths[:2]:
            for interleave in interleaves:
                paired = interleave is Interleave.PAIRED
                if paired and rows * pixels * resident > 16384 * (1.5 if resident == 3 else 1):
                    continue
                if (
                    depth < depths[0]
                    and product.depth % depths[0] == 0
                    and (rows, pixels, warps) != (64, 256, 4)
                ):
                    continue
                stage = (rows + pixels) * depth * itemsize
                for persistent in (True, False)[
                    not (uses_tma and product.is_even and not paired) :
                ]:
                    if (
                        not persistent
                        and resident == 1
                        and uses_tma
                        and product.is_even
                        and not paired
                        and rows * pixels < 32768
                    ):
                        continue
                    can_store = (
                        uses_tma
                        and interleave is Interleave.APART
                        and product.descriptor(rows, pixels)
                    )
                    for tma_store in (True, False)[not can_store :]:
                        epilogue = (
                            rows * pixels * itemsize
                            if tma_store
                            else 4096 * warps
                            if is_planar(product.target) or interleave is not Interleave.APART
                            else 8192
                        )
                        room = (
                            device.shared_bytes // resident
                            - 1024
                            - epilogue * (persistent or tma_store)
                        )
                        stages = min(room // stage, 6 if uses_tma else 3)
                        if stages >= 3 or (stages == 2 and not uses_tma):
                            yield Tiles(
                                rows,
                                pixels,
                                depth,
                                Resources(warps, stages, resident),
                                persistent,
                                tma_store,
                                interleave,
                            )


def _clocks(product: Product, tiles: Tiles, device: Device) -> float:
    if tiles.interleave is Interleave.MERGED:
        product = product.merged()
    cells = product.cells + (tiles.interleave is Interleave.PAIRED)
    boxes = product.boxes(tiles.pixels, cells).total
    count = product.groups * boxes * product.phases * triton.cdiv(product.rows, tiles.rows)
    taps = product.taps / product.phases
    steps = taps * triton.cdiv(product.depth, tiles.depth)
    if product.loader == "flat":
        steps = math.ceil(taps * product.depth / tiles.depth)
    step = (
        max(tiles.rows * tiles.pixels / 2048, (tiles.rows + tiles.pixels) / 28) * tiles.depth + 30
    )
    scattered = is_planar(product.target) and product.phases > 1 and cells == 1
    store = tiles.rows * tiles.pixels / (2 if scattered else 12)
    return float(math.ceil(count / device.processors) * (steps * step + store))
