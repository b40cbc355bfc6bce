"""A deformable convolution as views with the axes that its kernels index."""

import math
from dataclasses import dataclass

from convolt.algorithms.deform.operands import Operands
from convolt.problems.integers import round_up
from convolt.problems.window import Window
from convolt.runtime.view import View

_CHANNEL_MULTIPLES = (64, 32, 16, 8, 4, 2, 1)
_MOST_PADDING = 4 / 3


@dataclass(frozen=True)
class DeformLayer:
    """Input channels come in segments: runs that share a weight group and an offset group."""

    window: Window
    operands: Operands[View]
    tf32: bool

    @property
    def itemsize(self) -> int:
        return self.operands.input.dtype.itemsize

    @property
    def taps(self) -> int:
        return math.prod(self.window.kernel)

    @property
    def pixels(self) -> int:
        """Of the output, over the whole batch."""
        batch, _, *size = self.operands.offset.shape
        return batch * math.prod(size)

    @property
    def is_depthwise(self) -> bool:
        input, _, weight, _ = self.operands
        return weight.shape[:2] == (input.shape[1], 1)

    @property
    def groups(self) -> int:
        """Of weights. A depthwise layer makes one of all channels that share their positions."""
        if self.is_depthwise:
            return self.offset_groups
        return self.operands.input.shape[1] // self.operands.weight.shape[1]

    @property
    def offset_groups(self) -> int:
        return self.operands.offset.shape[1] // (self.taps * self.window.rank)

    @property
    def segments(self) -> int:
        return math.lcm(self.groups, self.offset_groups)

    @property
    def rows(self) -> int:
        """Output channels in a weight group."""
        return self.operands.weight.shape[0] // self.groups

    @property
    def filter_rows(self) -> int:
        """Weights that meet each sample."""
        return 1 if self.is_depthwise else self.rows

    @property
    def channels(self) -> int:
        """In a segment."""
        return self.operands.input.shape[1] // self.segments

    @property
    def padded_channels(self) -> int:
        """A multiple of every tile's width, so that no access needs a mask for channels."""
        padded = (round_up(self.channels, multiple) for multiple in _CHANNEL_MULTIPLES)
        return next(count for count in padded if count <= _MOST_PADDING * self.channels)

    def as_input(self, view: View) -> View:
        """(batch, *cell, segment, channel)"""
        return view.move(1, -1).split(-1, self.channels)

    def as_offset(self, view: View) -> View:
        """(batch, *pixel, offset group, tap, axis)"""
        return view.move(1, -1).split(-1, self.window.rank).split(-2, self.taps)

    def as_mask(self, view: View) -> View:
        """(batch, *pixel, offset group, tap)"""
        return view.move(1, -1).split(-1, self.taps)

    def as_output(self, view: View) -> View:
        """(batch, *pixel, group, row)"""
        return view.move(1, -1).split(-1, self.rows)

    def as_weight(self, view: View) -> View:
        """(group, segment in it, row, tap, channel), of a view whose taps make one axis."""
        by_tap = view.flatten(2, view.rank)
        if self.is_depthwise:
            return by_tap.split(0, self.channels).move(1, -1).expand(1)
        return by_tap.split(1, self.channels).split(0, self.rows).permute((0, 2, 1, 4, 3))
