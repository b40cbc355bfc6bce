"""Convolution as `unfold` and a matrix product; its input gradient as a product and `fold`."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from convolt.convolution.gemm import ImplicitGemm
from convolt.convolution.layer import LayerViews
from convolt.convolution.problem import ConvProblem, Pass
from convolt.convolution.steps import with_bias_grad
from convolt.core.algorithm import Algorithm, Program, allocating, config_name
from convolt.core.dtypes import sum_dtype
from convolt.core.geometry import ceil_div
from convolt.core.views import BATCH, CHANNEL, Operand, View
from convolt.runtime.recorder import Recorder

_USUAL_WORKSPACE = 2**28
_FEWEST_PIXELS = 64  # of a piece; fewer would not fill one tile


class Extent(tuple[int, ...]):
    """Of a piece: its channels in a group, its samples, and its size."""

    @property
    def name(self) -> str:
        return config_name(piece=self)


class Im2col(Algorithm[ConvProblem]):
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

    def prepare(self, problem: ConvProblem, config: Extent) -> Program:
        partials = None
        if problem.computes is Pass.WEIGHT_GRAD:
            shape = (2, *_layer(problem).weight.move(2, -1).shape)
            partials = View.of("partials", Operand.dense(shape, sum_dtype(problem.dtype)))
        recorded = functools.cache(lambda: list(_pieces(problem, config, partials)))

        def fill(*tensors: Any) -> None:
            held = partials and tensors[0].new_empty(partials.numel, dtype=partials.dtype)
            for recorder in recorded():
                recorder.queue(held, *tensors)

        largest = next(_pieces(problem, config, partials))
        run = with_bias_grad(problem, allocating(problem, fill))
        held = partials.numel * partials.dtype.itemsize if partials else 0
        return Program(run, largest.scratch_bytes + held, largest.builds)


class Col2im(Im2col):
    """The same pair under the other half's name, so that either can be forced through training."""

    name = "col2im"


def _layer(problem: ConvProblem) -> LayerViews:
    return replace(LayerViews.of(problem), bias_grad=None)


def _extents(layer: LayerViews) -> Iterator[Extent]:
    """Ever smaller, cut on the outermost axis that is left."""
    extent = list(layer.target.shape[CHANNEL:])
    axes = list(range(BATCH, layer.input.rank))
    if layer.computes is Pass.INPUT_GRAD:  # windows at one end of a circular axis reach the other
        circular = [axis for axis, (_, mode) in layer.borders.items() if mode == "circular"]
        axes = [*(axis for axis in axes if axis not in circular), CHANNEL]
    yield Extent(extent)
    for axis in axes:
        while extent[axis - CHANNEL] > 1 and math.prod(extent[1:]) > _FEWEST_PIXELS:
            extent[axis - CHANNEL] = ceil_div(extent[axis - CHANNEL], 2)
            yield Extent(extent)


def _pieces(problem: ConvProblem, extent: Extent, partials: View | None) -> Iterator[Recorder]:
    """One for each piece, so that they take their scratch in turn."""
    from convolt.convolution.im2col import gpu

    layer, config = _layer(problem), None
    whole = layer.target.shape[CHANNEL:]
    for starts in itertools.product(*map(range, [0] * len(whole), whole, extent)):
        axes = zip(starts, extent, whole, strict=True)
        piece = [range(start, min(start + length, size)) for start, length, size in axes]
        recorder = Recorder(problem.device, ("partials", *problem.operands))
        if partials:
            config = gpu.weight_grad(recorder, layer, piece, partials, config)
        elif problem.computes is Pass.FORWARD:
            gpu.forward(recorder, layer, piece)
        else:
            gpu.input_grad(recorder, layer, piece)
        yield recorder
