"""Tile shapes for `conv_gemm`, ranked by a model of their time."""

import enum
import math
from collections.abc import Iterator
from dataclasses import dataclass

from convolt.algorithms.lowering.product import Product
from convolt.algorithms.lowering.staging import LINE_BYTES
from convolt.kernels.gpu.sources import needs_whole_blocks
from convolt.kernels.gpu.targets import is_planar
from convolt.problems.device import Device
from convolt.problems.integers import ceil_div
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


_TMA_SHAPES = (
    (128, 256, 8, 1),
    (128, 128, 4, 2),
    (128, 128, 8, 1),
    (64, 256, 4, 2),
    (64, 256, 8, 1),
    (64, 128, 4, 3),
    (128, 64, 4, 3),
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
    for shape in shapes:
        rows, pixels, warps, resident = shape
        depth = min(depths, key=lambda d: -(-product.depth // d) * (d + 8))
        if shape == (64, 256, 4, 2):
            depth = min(depth, 32)
        if rows > 64 and product.rows * (2 if product.can_merge else 1) <= 64:
            continue
        for interleave in interleaves:
            paired = interleave is Interleave.PAIRED
            if (
                is_planar(product.target)
                and len(interleaves) > 1
                and interleave is Interleave.APART
            ):
                continue
            if paired and not is_planar(product.target):
                continue
            if shape in ((128, 128, 8, 2), (128, 64, 4, 3)) and not paired:
                continue
            if paired and rows * pixels * 4 > 16384 * warps // (2 if warps == 8 else 1):
                continue
            stage = (rows + pixels) * depth * itemsize
            can_persist = uses_tma and product.fills_phases
            for persistent in (True, False)[not can_persist :]:
                if not persistent and can_persist and resident == 1 and rows * pixels < 32768:
                    continue
                if persistent and resident == 3 and not paired:
                    continue
                boxes = product.boxes(pixels, 1)
                can_store = (
                    uses_tma and interleave is Interleave.APART and product.descriptor(rows, boxes)
                )
                stores = (
                    (True, False)
                    if can_store and shape == (128, 256, 8, 1) and persistent
                    else (bool(can_store and persistent and (resident == 1 or rows == 64)),)
                )
                for tma_store in stores:
                    epilogue = (
                        rows * pixels * itemsize
                        if tma_store
                        else 4096 * warps
                        if is_planar(product.target) or interleave is not Interleave.APART
                        else 8192
                    )
                    resources = Resources(warps, 1, resident)
                    room = (
                        resources.shared_bytes(device) - 128 - epilogue * (persistent or tma_store)
                    )
                    stages = min(room // stage, 6 if uses_tma else 3)
                    if stages >= 3 or (stages == 2 and not uses_tma):
                        yield Tiles(
                            rows,
                            pixels,
                            depth,
                            resources._replace(stages=stages),
                            persistent,
                            tma_store,
                            interleave,
                        )


def _clocks(product: Product, tiles: Tiles, device: Device) -> float:
    if tiles.interleave is Interleave.MERGED:
        product = product.merged()
    cells = product.cells + (tiles.interleave is Interleave.PAIRED)
    boxes = product.boxes(tiles.pixels, cells)
    count = product.groups * boxes.total * product.phases * ceil_div(product.rows, tiles.rows)
    taps = product.count_taps(boxes) / boxes.total / product.phases
    steps = taps * ceil_div(product.depth, tiles.depth)
    if product.loader == "flat":
        steps = math.ceil(taps * product.depth / tiles.depth)
    step = (
        max(tiles.rows * tiles.pixels / 2048, (tiles.rows + tiles.pixels) / 28) * tiles.depth + 30
    )
    store = tiles.rows * tiles.pixels / 12
    return float(math.ceil(count / device.processors) * (steps * step + store))
