"""The two memory orders in which kernels that work on strips read an activation."""

import math
from dataclasses import replace
from typing import Any

from convolt.algorithms.epilogue import Epilogue
from convolt.algorithms.lowering.copies import copy
from convolt.kernels.gpu.epilogue import epilogue_arguments
from convolt.kernels.gpu.strips import Field, chunks_of
from convolt.problems.operand import ALIGNMENT
from convolt.runtime.program import Program
from convolt.runtime.view import BATCH, CHANNEL, View

_FEWEST_CHANNELS = 16  # that fill a sector
_FEWEST_IN_A_VECTOR = 4  # as a lane gives the tensor cores at each step


def has_planes(view: View) -> bool:
    """Whether a view of (channel, ..., cell) holds its cells closer than its channels."""
    return view.shape[0] == 1 or (view.shape[-1] > 1 and view.strides[-1] < view.strides[0])


def planar_vector(view: View) -> int:
    """Cells in the widest access to an activation of (group, channel, ...), once it has planes."""
    if has_planes(view.flatten(0, BATCH)):
        return view.vector(-1)
    return math.gcd(view.shape[-1], ALIGNMENT // view.dtype.itemsize)


def widest_load(view: View, step: int, *, planar: bool = True) -> int:
    """Cells that one load can bring, to strips that start `step` apart."""
    return math.gcd(view.vector(-1), step) if planar else 1


def channel_vector(view: View) -> int:
    """Channels in the widest access to such an activation, or 0 if it is better off with planes."""
    is_wide = view.shape[CHANNEL] >= _FEWEST_CHANNELS and not has_planes(view.flatten(0, BATCH))
    vector = view.vector(CHANNEL)
    return vector if is_wide and vector >= _FEWEST_IN_A_VECTOR else 0


def in_planes(program: Program, view: View, *, planar: bool = True) -> View:
    """The activation, transposed if its memory order is the other one."""
    if has_planes(view) == planar or 1 in (view.shape[0], view.shape[-1]):
        return view
    return dense_copy(program, view, planar=planar)


def dense_copy(program: Program, view: View, *, planar: bool) -> View:
    """A copy in scratch memory, with its channels outermost if `planar`, else innermost."""
    if planar:
        staged = program.scratch(view.shape, view.dtype)
    else:
        staged = program.scratch(view.move(0, -1).shape, view.dtype).move(-1, 0)
    copy(program, view, staged)
    return staged


def strip_epilogue(program: Program, epilogue: Epilogue, cells: int, vector: int) -> dict[str, Any]:
    """`finished_strip`'s arguments, for lanes that hold a `vector` of channels, or else planes."""
    residual, field, chunks = epilogue.residual, None, None
    if residual:
        if 0 not in residual.strides:  # one that is broadcast stays in the cache in any order
            residual = in_planes(program, residual, planar=not vector)
        field = Field.of(residual, cells, vector and math.gcd(vector, residual.vector(0)))
        chunks = chunks_of(range(cells), widest_load(residual, cells, planar=not vector))[0]
    arguments = epilogue_arguments(**vars(replace(epilogue, residual=residual)))
    return arguments | {"residual_cells": field, "RESIDUAL_CHUNKS": chunks}
