"""The algorithms of `unfold` and `fold`, and their forms in torch's operators."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from convolt.core.algorithm import Algorithm, Program, allocating
from convolt.core.devices import why_no_numba, why_no_triton
from convolt.core.dtypes import BITS, FLOATS, INTEGERS
from convolt.sliding import torch_ops
from convolt.sliding.problem import (
    FEWEST_CPU_VISITS,
    WIDEST_VECTOR_STRIDE,
    Kind,
    Sliding,
    SlidingProblem,
)

_COMPLEX = (torch.complex32, torch.complex64, torch.complex128)
_FEW_WINDOWS = 8  # in a row; the CPU kernels' loops over fewer cost more than they do
_FRESH_BYTES = 32 << 20  # from here on `malloc` maps new pages, and huge ones save most of the time


class Triton(Algorithm[SlidingProblem]):
    """One launch, and no workspace. `unfold` only moves bits, and so takes any dtype."""

    name = "triton"

    def why_not(self, problem: SlidingProblem) -> str | None:
        dtype = problem.dtype
        if dtype is torch.int64 and problem.sliding.kind is Kind.MEAN_PATCHES:
            return "could overflow int64 where the mean does not"
        if problem.is_adjoint and dtype not in (*INTEGERS, *FLOATS, *_COMPLEX):
            return f"cannot add {dtype}"
        return why_no_triton(problem.device, dtype)

    def prepare(self, problem: SlidingProblem, config: None) -> Program:
        from convolt.patches.gpu import lower
        from convolt.runtime.recorder import record

        return record(problem, lower)


class Numba(Algorithm[SlidingProblem]):
    name = "numba"

    def why_not(self, problem: SlidingProblem) -> str | None:
        sliding, dtype = problem.sliding, problem.dtype
        # A mean divides the stored sums, so those of 16 bits would be rounded twice.
        summable = FLOATS if sliding.kind is Kind.PATCHES else FLOATS[2:]
        if not (dtype in summable if problem.is_adjoint else dtype.itemsize in BITS):
            return f"has no kernel for {dtype}"
        if not sliding.suits_cpu_kernels:
            return "needs zero padding, and rows that int32 can index"
        if not beats_torch(problem):
            return "is no faster than torch here"
        return why_no_numba(problem.device)

    def prepare(self, problem: SlidingProblem, config: None) -> Program:
        from convolt.patches import cpu

        fill = cpu.by_blocks if _has_few_blocks(problem.sliding) else cpu.by_tiles
        return Program(allocating(problem, fill(problem)))


class Torch(Algorithm[SlidingProblem]):
    name = "torch"

    def prepare(self, problem: SlidingProblem, config: None) -> Program:
        fill = _fold if problem.is_adjoint else _unfold
        return Program(allocating(problem, functools.partial(fill, problem.sliding)))


ALGORITHMS = (Triton(), Numba(), Torch())


def beats_torch(problem: SlidingProblem) -> bool:
    """Whether the Numba kernels are faster than torch's strided copies and sums."""
    sliding, itemsize = problem.sliding, problem.dtype.itemsize
    if sliding.visits < FEWEST_CPU_VISITS:
        return False
    if problem.is_adjoint or sliding.visits * itemsize >= _FRESH_BYTES or _has_few_blocks(sliding):
        return True
    # Torch copies whole rows as fast, and far-apart pixels and single bytes faster.
    stride = sliding.window.stride[-1]
    has_work = stride > 1 or any(slide.is_padded for slide in sliding.slides)
    return has_work and stride <= WIDEST_VECTOR_STRIDE and itemsize > 1


def _has_few_blocks(sliding: Sliding) -> bool:
    """Whether the patches are large blocks that partition the image."""
    slides = sliding.slides
    is_cut = not sliding.window.flip and all(s.is_partition for s in slides)
    return is_cut and slides[-1].output_size < _FEW_WINDOWS <= slides[-1].taps


def _unfold(sliding: Sliding, image: Tensor, columns: Tensor, _: None) -> None:
    bits = BITS.get(image.itemsize, image.dtype)
    patches = torch_ops.patches_of(torch_ops.with_padding(image.view(bits), sliding), sliding)
    columns.view(bits).view(patches.shape).copy_(_flipped(patches, sliding))


def _fold(sliding: Sliding, columns: Tensor, image: Tensor, _: None) -> None:
    shape = (*sliding.image[:2], *sliding.window.kernel, *sliding.positions)
    patches = _flipped(torch_ops.widened(columns).reshape(shape), sliding)
    add_up = functools.partial(torch_ops.folded, sliding=sliding)
    if sliding.kind is Kind.MEAN_PATCHES:
        counts = torch_ops.coverage(sliding, image.device)
        total = torch_ops.mean_of(add_up, patches, counts, image.dtype)
    else:
        total = add_up(patches)
    torch_ops.store_saturated(image, total)


def _flipped(patches: Tensor, sliding: Sliding) -> Tensor:
    window = sliding.window
    return patches.flip(tuple(range(2, 2 + window.rank))) if window.flip else patches


def as_onnx(sliding: Sliding, adjoint: bool, input: Tensor) -> Tensor:
    from convolt.core.tracing import padded, pads_as_torch_does, unpadded

    window, size = sliding.window, sliding.image[2:]
    if sliding.kind is not Kind.PATCHES or window.rank != 2 or window.flip:
        raise NotImplementedError(
            "ONNX export takes unfold and fold in 2-D without flip or reduce='mean'; "
            f"got {sliding.kind.value} with {window}."
        )
    if pads_as_torch_does(window):
        settings = window.kernel, window.dilation, window.before, window.stride
        return F.fold(input, size, *settings) if adjoint else F.unfold(input, *settings)
    if not adjoint:
        return F.unfold(padded(input, window), window.kernel, window.dilation, 0, window.stride)
    whole = tuple(map(sum, zip(window.before, size, window.after, strict=True)))
    image = F.fold(input, whole, window.kernel, window.dilation, 0, window.stride)
    return unpadded(image, window, size)
