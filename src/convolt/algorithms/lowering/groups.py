"""Several groups seen as one, under a block-diagonal weight."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from convolt.algorithms.layer import Layer
from convolt.algorithms.lowering.copies import copy
from convolt.algorithms.lowering.repair import arm
from convolt.problems.conv import Pass
from convolt.runtime.program import Program
from convolt.runtime.view import View


@contextmanager
def merged_groups(program: Program, layer: Layer, members: int) -> Iterator[Layer]:
    """The layer with every `members` groups as one. A weight gradient is then cut back to size."""
    weight = layer.weight.split(0, members).move(3, -1)  # (group, member, out, *taps, in)
    blocks = program.scratch((*weight.shape[:-1], members, layer.in_channels), weight.dtype)
    if layer.computes is not Pass.WEIGHT_GRAD:
        arm(program, layer)
        # Each member sees the same blocks of zeros around its own, shifted by one.
        padded = program.scratch(
            (*weight.shape[:-1], 2 * members - 1, layer.in_channels), weight.dtype
        )
        copy(
            program,
            weight.expand(weight.rank - 1),
            padded,
            {weight.rank - 1: (members - 1, "zeros")},
        )
        copy(program, _sheared(padded.slice(-2, members - 1, members), -1), blocks)
    merged = blocks.flatten(blocks.rank - 2, blocks.rank).flatten(1, 3).move(-1, 2)
    yield layer.reshaped(lambda view: view.split(0, members).flatten(1, 3), merged)
    if layer.computes is Pass.WEIGHT_GRAD:
        diagonal = _sheared(blocks.slice(-2, 0, 1), 1)
        copy(program, diagonal.flatten(diagonal.rank - 2, diagonal.rank), weight)


def _sheared(blocks: View, shift: int) -> View:
    """Move each member `shift` blocks further than the one before."""
    group_pitch, member_pitch, *rest = blocks.strides
    return replace(blocks, strides=(group_pitch, member_pitch + shift * rest[-2], *rest))
