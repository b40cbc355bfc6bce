"""A forward pass or an input gradient as the one product that `conv_gemm` computes."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from convolt.convolution.gemm.staging import readable_input, readable_output
from convolt.convolution.gemm.stores import is_channels_first, target_descriptor
from convolt.convolution.layer import KERNEL, LayerViews
from convolt.convolution.problem import Pass
from convolt.core.epilogue import Epilogue
from convolt.core.geometry import ceil_div
from convolt.core.views import ALIGNMENT, BATCH, CHANNEL, View
from convolt.device.gpu.walks import Boxes, Walk, cover, rows
from convolt.runtime.arguments import Descriptor
from convolt.runtime.recorder import Recorder

_MOST_MERGED_CELLS = 16
_WORTH_TRIMMING = 0.06  # of an axis's reads
_MOST_TRIMMED_TAPS = 256  # since planning looks at each
_CHANNELS_FIRST_RUN = 16  # cells: a sector of 16-bit elements
_FULL_RUN = 64  # cells, from which a longer run is stored no faster
_RAGGED_RUN_TERMS = 10_000  # products of a row that take as long as storing one unaligned run


@dataclass(frozen=True)
class Product:
    source: View
    loader: str
    weight: View  # (group, row, cell, depth, *taps)
    target: View
    walks: tuple[Walk, ...]
    epilogue: Epilogue[View]
    skipped: int = 0  # merged cells of the first pixel that lie before the target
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
        if layer.computes is Pass.FORWARD:
            walks = tuple(map(Walk.forward, layer.slides))
            weight, epilogue = layer.weight.expand(2), layer.epilogue
            product = cls(layer.input, "flat", weight, layer.output, walks, epilogue)
            borders = tuple((axis - BATCH, mode) for axis, (_, mode) in layer.borders.items())
            return replace(product, history=layer.history, borders=borders)
        weight = layer.weight.flip(range(KERNEL, layer.weight.rank)).move(1, 2).expand(2)
        walks = tuple(map(Walk.backward, layer.slides))
        return cls(layer.output, "flat", weight, layer.input, walks, layer.epilogue)

    @property
    def thin_axes(self) -> frozenset[int]:
        return frozenset(index for index, _ in self.borders)

    @property
    def uses_tma(self) -> bool:
        return self.loader in ("box", "planar")

    @property
    def groups(self) -> int:
        return self.weight.shape[0]

    @property
    def cells(self) -> int:
        """Neighbouring cells of the target's last axis that each channel has a row for."""
        return self.weight.shape[2]

    @property
    def rows(self) -> int:
        return self.weight.shape[1] * self.cells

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
    def fills_phases(self) -> bool:
        return all(walk.fills_phases for walk in self.walks)

    @property
    def can_pair(self) -> bool:
        return self.walks[-1].phases % 2 == 0

    @property
    def can_merge(self) -> bool:
        walk = self.walks[-1]
        fills_rows = 1 < walk.phases <= _MOST_MERGED_CELLS and walk.phases.bit_count() == 1
        return fills_rows and walk.dilation == 1 and walk.is_even

    def merged(self) -> "Product":
        """With the last axis's phases as further rows, which then share their loads of pixels.

        Phases start where the padding does, so that all of them read the same pixels.
        """
        walk = self.walks[-1]
        cells, taps = walk.phases, walk.taps // walk.phases
        whole, skipped = divmod(walk.last_shift, cells)  # the layer's padding before the axis
        pixels = ceil_div(self.target.shape[-1] + skipped, cells)
        weight = self.weight.flatten(1, 3).split(-1, cells).flip([-1]).move(-1, 2)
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

    def boxes(self, pixels: int, cells: int) -> Boxes:
        """Tiles of `pixels`, each of which stores `cells` of the last axis."""
        extent = tuple(walk.pixels for walk in self.walks)
        if self.loader == "planar":
            return rows(extent, pixels)
        if self.loader == "flat" and is_channels_first(self.source):
            run = _CHANNELS_FIRST_RUN
        else:
            run = max(_CHANNELS_FIRST_RUN // cells, 1) if is_channels_first(self.target) else 1
        costs = tuple(
            tuple(walk.steps(1 << bits, size) for bits in range(pixels.bit_length()))
            for walk, size in zip(self.walks, self.trimmed_sizes, strict=True)
        )
        vector_bytes = self.target.vector(-1) * self.target.dtype.itemsize
        if is_channels_first(self.target) and vector_bytes < ALIGNMENT:
            terms = self.depth * self.taps // self.phases
            with_stores = (
                steps * (terms + _RAGGED_RUN_TERMS // min(cells << bits, _FULL_RUN))
                for bits, steps in enumerate(costs[-1])
            )
            costs = (*costs[:-1], tuple(with_stores))
        return cover(extent, pixels, run, costs, self.thin_axes)

    def count_taps(self, boxes: Boxes) -> int:
        """Over all boxes and phases."""
        return math.prod(map(Walk.steps, self.walks, boxes.shape, self.trimmed_sizes))

    @property
    def has_equal_tiles(self) -> bool:
        return all(walk.is_even for walk in self.walks) and not any(self.trimmed_sizes)

    def descriptor(self, rows: int, boxes: Boxes) -> Descriptor | None:
        """Of the target, if TMA can store tiles whose phases stay apart."""
        spreads = [walk.phases for walk in self.walks]
        return target_descriptor(self.target, spreads, boxes, rows)


def _is_worth_trimming(walk: Walk, size: int) -> bool:
    return (
        walk.phases < walk.taps <= _MOST_TRIMMED_TAPS
        and walk.padding_fraction(size) > _WORTH_TRIMMING
    )
