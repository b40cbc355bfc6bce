"""Linear upsampling by whole factors, as the adjoint of a window whose taps form a tent.

Torch's gradient adds with atomics, and both its passes are slow on channels-last volumes.
"""

import functools

import torch
from torch import Tensor
from torch.nn import functional

from convolt.core.algorithm import Algorithm, Program, allocating
from convolt.core.devices import why_no_triton
from convolt.core.dispatch import runs_directly
from convolt.core.geometry import Shape, Window
from convolt.core.plans import CAPACITY
from convolt.core.views import lies_last
from convolt.sliding.op import FAMILIES, Family, slide
from convolt.sliding.problem import Kind, Sliding, SlidingProblem
from convolt.sliding.torch_ops import widened

MODES = {2: "bilinear", 3: "trilinear"}  # by rank


def upsample(input: Tensor, factors: Shape, align_corners: bool) -> Tensor:
    """`F.interpolate` of a batch of floats that is not empty. Each factor is 1 or even."""
    direct = runs_directly(input)
    make = _cached_tent if direct else tent  # symbolic sizes cannot be hashed
    sliding = make(tuple(input.shape), factors, align_corners)
    return slide(sliding, True, lies_last(input), input, None, direct)


def tent(shape: Shape, factors: Shape, align_corners: bool) -> Sliding:
    """The window of each pixel of such an input, over all the results that it has a share in."""
    # With aligned corners, a pixel's place drifts through its block of results along the axis.
    margin = tuple([f - 1 if align_corners else f // 2 for f in factors])
    taps = tuple([f + 2 * each for f, each in zip(factors, margin, strict=True)])
    window = Window(taps, factors, (1,) * len(taps), margin, margin, ("zeros",) * len(taps))
    size = [n * f for n, f in zip(shape[2:], factors, strict=True)]
    return Sliding(Kind.CORNER_TENT if align_corners else Kind.TENT, window, (*shape[:2], *size))


_cached_tent = functools.lru_cache(maxsize=CAPACITY)(tent)


class Triton(Algorithm[SlidingProblem]):
    name = "triton"

    def why_not(self, problem: SlidingProblem) -> str | None:
        return why_no_triton(problem.device, problem.dtype)

    def prepare(self, problem: SlidingProblem, config: None) -> Program:
        from convolt.runtime.recorder import record
        from convolt.upsampling.gpu import lower

        return record(problem, lower)


class Torch(Algorithm[SlidingProblem]):
    name = "torch"

    def prepare(self, problem: SlidingProblem, config: None) -> Program:
        def fill(source: Tensor, target: Tensor, _: None) -> None:
            target.copy_(_by_torch(problem.sliding, problem.is_adjoint, widened(source)))

        return Program(allocating(problem, fill))


def _by_torch(sliding: Sliding, adjoint: bool, source: Tensor) -> Tensor:
    mode, size = MODES[sliding.window.rank], sliding.image[2:]
    aligns = sliding.kind is Kind.CORNER_TENT
    if adjoint:
        return functional.interpolate(source, size, mode=mode, align_corners=aligns)
    gradient = getattr(torch.ops.aten, f"upsample_{mode}{len(size)}d_backward")
    result: Tensor = gradient(source, size, sliding.windows, aligns)
    return result


FAMILIES[Kind.TENT] = FAMILIES[Kind.CORNER_TENT] = Family((Triton(), Torch()), _by_torch)
