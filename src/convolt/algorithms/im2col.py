"""Convolution as `unfold` and a matrix product; its input gradient as a product and `fold`."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from convolt.algorithms.base import Prepared
from convolt.algorithms.implicit_gemm import ImplicitGemm
from convolt.algorithms.layer import Layer
from convolt.problems.conv import ConvProblem, Pass
from convolt.problems.integers import ceil_div
from convolt.problems.operand import Operand
from convolt.runtime.program import Program
from convolt.runtime.view import BATCH, CHANNEL, View

_USUAL_WORKSPACE = 2**28
_FEWEST_PIXELS = 64  # of a piece; fewer would not fill one tile
_SUMS_SLOT = 4  # a weight gradient has no fused tensors to fill it

Extent = tuple[int, ...]  # of a piece: its channels in a group, its samples, and its size


class Im2col:
    """Works in pieces whose columns fit the workspace. Each pass needs one of the two halves."""

    name = "im2col"

    def why_not(self, problem: ConvProblem) -> str | None:
        if problem.history:
            return "cannot read a stream's earlier frames"
        return ImplicitGemm().why_not(problem)

    def configs(self, problem: ConvProblem) -> Sequence[Extent]:
        """The largest pieces that fit, or else the smallest."""
        limit = problem.workspace_limit
        limit = _USUAL_WORKSPACE if limit is None else min(limit, _USUAL_WORKSPACE)
        for extent in _extents(_layer(problem)):
            if self.prepare(problem, extent).workspace_bytes <= limit:
                break
        return (extent,)

    def prepare(self, problem: ConvProblem, config: Extent) -> Prepared:
        layer, device, result = _layer(problem), problem.device.torch_device, problem.result
        sums = None
        if problem.computes is Pass.WEIGHT_GRAD:
            shape = (2, *layer.weight.move(2, -1).shape)
            dtype = torch.promote_types(problem.dtype, torch.float32)
            sums = View.of(_SUMS_SLOT, Operand.dense(shape), dtype)
        programs = functools.partial(_programs, problem, config, sums)
        recorded = functools.cache(lambda: list(programs()))

        def run(
            a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor | None, *rest: Any
        ) -> Tensor:
            if out is None:
                out = a.new_empty_strided(result.shape, result.strides, dtype=result.dtype)
            if sums:
                rest = (torch.empty(sums.numel, dtype=sums.dtype, device=device),)
            for program in recorded():
                program.run(a, b, bias, out, *rest)
            return out

        largest = next(programs())
        held = sums.numel * sums.dtype.itemsize if sums else 0
        return Prepared(run, largest.scratch_bytes + held, largest.builds)


class Col2im(Im2col):
    """The same pair under the other half's name, so that either can be forced through training."""

    name = "col2im"


def _layer(problem: ConvProblem) -> Layer:
    return Layer.of(
        replace(problem, bias=None) if problem.computes is Pass.WEIGHT_GRAD else problem
    )


def _whole(layer: Layer) -> Extent:
    return (layer.input if layer.computes is Pass.INPUT_GRAD else layer.output).shape[CHANNEL:]


def _extents(layer: Layer) -> Iterator[Extent]:
    """Ever smaller, cut on the outermost axis that is left."""
    extent = list(_whole(layer))
    axes = list(range(BATCH, layer.input.rank))
    if layer.computes is Pass.INPUT_GRAD:  # windows at one end of a circular axis reach the other
        circular = [axis for axis, (_, mode) in layer.borders.items() if mode == "circular"]
        axes = [*(axis for axis in axes if axis not in circular), CHANNEL]
    yield tuple(extent)
    for axis in axes:
        while extent[axis - CHANNEL] > 1 and math.prod(extent[1:]) > _FEWEST_PIXELS:
            extent[axis - CHANNEL] = ceil_div(extent[axis - CHANNEL], 2)
            yield tuple(extent)


def _programs(problem: ConvProblem, extent: Extent, sums: View | None) -> Iterator[Program]:
    """One for each piece, so that they take their scratch in turn."""
    from convolt.algorithms.lowering import columns

    layer, panels = _layer(problem), None
    whole = _whole(layer)
    for starts in itertools.product(*map(range, [0] * len(whole), whole, extent)):
        axes = zip(starts, extent, whole, strict=True)
        piece = [range(start, min(start + length, size)) for start, length, size in axes]
        program = Program(problem.device)
        if sums:
            panels = columns.weight_grad(program, layer, piece, sums, panels)
        elif problem.computes is Pass.FORWARD:
            columns.forward(program, layer, piece)
        else:
            columns.input_grad(program, layer, piece)
        yield program
