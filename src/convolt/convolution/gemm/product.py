"""A forward pass or an input gradient as the one GEMM that `conv_gemm` computes.

Its rows (M) are the target's channels, its columns (N) the target's pixels, and its depth (K) the
source's channels at each tap.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from convolt.convolution.gemm.loads import TMA_LOADERS
from convolt.convolution.gemm.staging import readable_input, readable_output
from convolt.convolution.layer import KERNEL, LayerViews, is_channels_first
from convolt.convolution.problem import Pass
from convolt.core.epilogue import Epilogue
from convolt.core.geometry import ceil_div
from convolt.core.views import ALIGNMENT, BATCH, CHANNEL, View
from convolt.device.gpu.walks import Boxes, Walk, cover, rows
from convolt.runtime.recorder import Recorder

SECTOR_PIXELS = 16  # of 16-bit channels-first memory, and so the shortest useful run of a box
_MOST_MERGED_PHASES = 16
_WORTH_TRIMMING = 0.06  # the fraction of an axis's reads that fall in the padding
_MOST_TRIMMED_TAPS = 256  # since planning looks at each
_FULL_RUN = 64  # pixels, from which a longer run is stored no faster
_RAGGED_RUN_MACS = 10_000  # of a row, that take as long as storing one unaligned run


@dataclass(frozen=True)
class Product:
    source: View
    weight: View  # (group, channel, width, depth, *taps)
    target: View
    walks: tuple[Walk, ...]
    epilogue: Epilogue[View]
    tf32: bool
    loader: str = "flat"  # of the source; see `loads`
    skipped: int = 0  # pixels of the first position's width that lie before the target
    history: View | None = None
    borders: tuple[tuple[int, str], ...] = ()  # the index and mode of each walk that has one

    @classmethod
    def of(cls, recorder: Recorder, layer: LayerViews) -> "Product":
        """Records the copy, if any, that makes the source readable."""
        stage = readable_input if layer.computes is Pass.FORWARD else readable_output
        layer, loader = stage(recorder, layer.simplified())
        # A copy may have made more axes adjacent.
        return replace(cls.unstaged(layer.simplified()), loader=loader)

    @classmethod
    def unstaged(cls, layer: LayerViews) -> "Product":
        """On the layer's own tensors, whether or not a fast loader can read them."""
        if layer.computes is Pass.FORWARD:
            weight, walks = layer.weight.expand(2), tuple(map(Walk.forward, layer.slides))
            product = cls(layer.input, weight, layer.output, walks, layer.epilogue, layer.tf32)
            borders = tuple((axis - BATCH, mode) for axis, (_, mode) in layer.borders.items())
            return replace(product, history=layer.history, borders=borders)
        weight = layer.weight.flip(range(KERNEL, layer.weight.rank)).move(1, 2).expand(2)
        walks = tuple(map(Walk.backward, layer.slides))
        return cls(layer.output, weight, layer.input, walks, layer.epilogue, layer.tf32)

    @property
    def thin_axes(self) -> frozenset[int]:
        return frozenset(index for index, _ in self.borders)

    @property
    def uses_tma(self) -> bool:
        return self.loader in TMA_LOADERS

    @property
    def groups(self) -> int:
        return self.weight.shape[0]

    @property
    def width(self) -> int:
        """Neighbouring pixels of the target's last axis that each channel has a row for."""
        return self.weight.shape[2]

    @property
    def rows(self) -> int:
        return self.weight.shape[1] * self.width

    @property
    def depth(self) -> int:
        return self.source.shape[CHANNEL]

    @property
    def taps(self) -> int:
        """Over all phases."""
        return math.prod(walk.taps for walk in self.walks)

    @property
    def phases(self) -> int:
        return math.prod(walk.phases for walk in self.walks)

    @property
    def spreads(self) -> list[int]:
        """On each axis of the target, the pixels from one position of a box to the next."""
        return [*(walk.phases for walk in self.walks[:-1]), self.walks[-1].phases * self.width]

    @property
    def can_merge(self) -> bool:
        walk = self.walks[-1]
        fills_rows = 1 < walk.phases <= _MOST_MERGED_PHASES and walk.phases.bit_count() == 1
        return fills_rows and walk.dilation == 1 and walk.is_even

    def merged(self) -> "Product":
        """With the last axis's phases as further rows, which then share their loads of pixels.

        Phases start where the padding does, so that all of them read the same pixels.
        """
        walk = self.walks[-1]
        width, taps = walk.phases, walk.taps // walk.phases
        whole, skipped = divmod(walk.last_shift, width)  # the layer's padding before the axis
        pixels = ceil_div(self.target.shape[-1] + skipped, width)
        weight = self.weight.flatten(1, 3).split(-1, width).flip([-1]).move(-1, 2)
        walks = (*self.walks[:-1], Walk(pixels, taps, offset=whole - taps + 1))
        return replace(self, weight=weight, walks=walks, skipped=skipped)

    @cached_property
    def trimmed_sizes(self) -> tuple[int | None, ...]:
        """The source's size on each axis where many of the taps read only padding."""
        axes = enumerate(zip(self.walks, self.source.shape[BATCH:], strict=True))
        return tuple(
            size if index not in self.thin_axes and _is_worth_trimming(walk, size) else None
            for index, (walk, size) in axes
        )

    def boxes(self, block_n: int, width: int) -> Boxes:
        """Of `block_n` positions, each of which stores `width` pixels of the last axis."""
        extent = tuple(walk.pixels for walk in self.walks)
        if self.loader == "channels_first":
            return rows(extent, block_n)
        if self.loader == "flat" and is_channels_first(self.source):
            run = SECTOR_PIXELS
        else:
            run = max(SECTOR_PIXELS // width, 1) if is_channels_first(self.target) else 1
        costs = tuple(
            tuple(walk.steps(1 << bits, size) for bits in range(block_n.bit_length()))
            for walk, size in zip(self.walks, self.trimmed_sizes, strict=True)
        )
        vector_bytes = self.target.vector(-1) * self.target.dtype.itemsize
        if is_channels_first(self.target) and vector_bytes < ALIGNMENT:
            macs = self.depth * self.taps // self.phases
            with_stores = (
                steps * (macs + _RAGGED_RUN_MACS // min(width << bits, _FULL_RUN))
                for bits, steps in enumerate(costs[-1])
            )
            costs = (*costs[:-1], tuple(with_stores))
        return cover(extent, block_n, run, costs, self.thin_axes)

    def count_taps(self, boxes: Boxes) -> int:
        """Over all boxes and phases."""
        return math.prod(map(Walk.steps, self.walks, boxes.shape, self.trimmed_sizes))

    @property
    def has_equal_tiles(self) -> bool:
        return all(walk.is_even for walk in self.walks) and not any(self.trimmed_sizes)


def _is_worth_trimming(walk: Walk, size: int) -> bool:
    if not walk.phases < walk.taps <= _MOST_TRIMMED_TAPS:
        return False
    return 1 - walk.steps(1, size) / walk.steps(1, None) > _WORTH_TRIMMING
