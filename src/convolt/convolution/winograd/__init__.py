"""Winograd's minimal filtering: fewer multiplications along one or two axes with three taps.

`matrices` derives the transforms, and `transforms` holds their kernels, which are made of `tiles`
and `scales`. `passes` puts those around the implicit GEMM. A third axis would need 216 registers
for one channel's tile, and half as much memory traffic again.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from convolt.convolution.gemm import ImplicitGemm
from convolt.convolution.layer import LayerViews, record_layer
from convolt.convolution.problem import ConvProblem, Pass
from convolt.convolution.winograd.matrices import OUTPUTS, TAPS
from convolt.core.algorithm import Algorithm, Program, config_name
from convolt.core.dtypes import HALVES
from convolt.core.geometry import Shape
from convolt.runtime.recorder import Recorder

_MOST_AXES = 2
_USUAL_SLAB_BYTES = 2**29  # of both activations' points
_BYTES_PER_CLOCK = 2100  # to or from memory, in the clocks of the GEMM's model
_SLOWDOWN = 1.25  # of a pass over its model: the transforms do not reach the memory's full speed


@dataclass(frozen=True)
class WinogradConfig:
    form: Shape  # as in `Slabs`
    extent: Shape  # a slab's
    gemm: Any

    @property
    def name(self) -> str:
        return f"{config_name(form=self.form[1:])} {self.gemm.name}"


class Winograd(Algorithm[ConvProblem]):
    """Its workspace holds the points of the weight, and of one slab of both activations."""

    name = "winograd"

    def why_not(self, problem: ConvProblem) -> str | None:
        window = problem.window
        if problem.dtype not in HALVES and not (problem.dtype is torch.float32 and problem.tf32):
            return f"multiplies in float16, and so needs 16-bit floats or TF32, got {problem.dtype}"
        if problem.computes is Pass.INPUT_GRAD and max(window.stride) > 1:
            return f"needs a stride of 1 for an input gradient, got {window.stride}"
        if not _axes(problem):
            return (
                f"needs an axis with {TAPS} taps, and no stride or dilation there; got kernel "
                f"{window.kernel}, stride {window.stride}, dilation {window.dilation}"
            )
        if not _forms(problem):
            return f"needs a causal layer to have 1 or {TAPS} taps in time, with no stride"
        return ImplicitGemm().why_not(problem)

    def configs(self, problem: ConvProblem) -> Sequence[WinogradConfig]:
        """One for each form, in the largest slabs that fit, or else the smallest."""
        costs = dict(self._fitted(problem, form) for form in _forms(problem))
        return sorted(costs, key=costs.__getitem__)

    def saved_clocks(self, problem: ConvProblem) -> float:
        """Over the implicit GEMM, by the models of both."""
        excess, clocks = min(self._fitted(problem, form)[1] for form in _forms(problem))
        return -math.inf if excess else min(ImplicitGemm().clocks(problem).values()) - clocks

    def _fitted(
        self, problem: ConvProblem, form: Shape
    ) -> tuple[WinogradConfig, tuple[int, float]]:
        """With its rank: by the bytes that it takes beyond the limit, and then by its time."""
        from convolt.convolution.winograd.passes import Slabs

        limit = math.inf if problem.workspace_limit is None else problem.workspace_limit
        has_limit = problem.workspace_limit is not None
        choices = list(Slabs.of(LayerViews.of(problem), form).ever_smaller())
        for slabs in choices:
            activations, weight = slabs.bytes_of_points(problem.device)
            if activations > min(_USUAL_SLAB_BYTES, limit - weight) and slabs is not choices[-1]:
                continue
            gemm, clocks = slabs.best_gemm(problem.device)
            config = WinogradConfig(form, slabs.extent, gemm)
            needed = self.prepare(problem, config).workspace_bytes if has_limit else 0
            if needed <= limit:
                break
        count = len(slabs.starts)
        products = count * max(clocks, (activations + weight) / _BYTES_PER_CLOCK)
        tensors = problem.input, problem.weight, problem.output, problem.history
        pixels = sum(each.numel * each.dtype.itemsize for each in tensors if each)
        transforms = (count * activations + weight + pixels) / _BYTES_PER_CLOCK
        return config, (needed if needed > limit else 0, (products + transforms) * _SLOWDOWN)

    def prepare(self, problem: ConvProblem, config: WinogradConfig) -> Program:
        from convolt.convolution.winograd.passes import lower

        def record(recorder: Recorder, layer: LayerViews) -> None:
            lower(recorder, layer, config.form, config.extent, config.gemm)

        return record_layer(problem, record)


def _axes(problem: ConvProblem) -> list[int]:
    """The spatial ones that can be transformed."""
    window = problem.window
    settings = zip(window.kernel, window.stride, window.dilation, strict=True)
    return [axis for axis, each in enumerate(settings) if each == (TAPS, 1, 1)]


def _forms(problem: ConvProblem) -> list[Shape]:
    window, size = problem.window, problem.output.shape[2:]
    if problem.computes is Pass.INPUT_GRAD:
        size = problem.input.shape[2:]
    outputs = [min((m for m in OUTPUTS if m >= length), default=max(OUTPUTS)) for length in size]
    # Frames that the GEMM convolves share a scale, through which a later one would reach back.
    is_causal = problem.computes is Pass.FORWARD and window.after[0] <= 0 and size[0] > 1
    needs_time = is_causal and (window.kernel[0], window.stride[0]) != (1, 1)
    return [
        (1, *(outputs[axis] if axis in chosen else 1 for axis in range(window.rank)))
        for count in range(_MOST_AXES, 0, -1)
        for chosen in itertools.combinations(_axes(problem), count)
        if 0 in chosen or not needs_time
    ]
