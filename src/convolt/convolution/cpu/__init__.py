"""`depthwise` and `direct` on the CPU: the plan that the Numba kernels follow."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from convolt.convolution.cpu import tables
from convolt.convolution.problem import ConvProblem, Pass
from convolt.convolution.steps import WrittenPadding, completed, delivering, step_dtype
from convolt.core.algorithm import Program
from convolt.core.devices import CPU_LINE_BYTES, why_no_numba
from convolt.core.dtypes import FLOATS, LARGEST
from convolt.core.geometry import ceil_div
from convolt.core.views import dense_strides
from convolt.runtime.threads import prefer_huge_pages, threads_for

CPU_ALGORITHMS = ("depthwise", "direct")

_TASKS_PER_THREAD = 4  # so that threads end together
_CLAIMS_PER_THREAD = 16  # each of neighbouring planes, so that a thread prefetches its own
_MOST_PREFETCHED_BYTES = 1 << 17
_MOST_PADDED_PIXELS, _MOST_GROWTH = 2**26, 64

Strides = tuple[int, ...]


def runs_on_cpu(problem: ConvProblem) -> bool:
    return problem.device.torch_device.type == "cpu" and not problem.device.interpreted


def why_not(problem: ConvProblem) -> str | None:
    if problem.dtype not in (*FLOATS, *LARGEST):
        return f"has no kernel for {problem.dtype}"
    window, size = problem.window, problem.input.shape[2:]
    padded = math.prod(map(sum, zip(window.before, size, window.after, strict=True)))
    pixels = max(math.prod(size), math.prod(problem.output.shape[2:]))
    if padded > _MOST_PADDED_PIXELS + _MOST_GROWTH * pixels:
        return f"would write out the padding, which turns {pixels} pixels into {padded}"
    return why_no_numba(problem.device)


def prepare(problem: ConvProblem) -> Program:
    padding = WrittenPadding(problem, leaves_zeros=True)
    dtype = torch.promote_types(step_dtype(problem), torch.float32)
    core = _ChannelsFirstPass(problem, padding, dtype)
    step, copied_bytes = completed(core, problem, padding, dtype)
    return Program(delivering(step, problem), copied_bytes + core.workspace_bytes)


class _ChannelsFirstPass:
    """The pass on an input that already holds its written padding."""

    def __init__(self, problem: ConvProblem, padding: WrittenPadding, dtype: torch.dtype) -> None:
        from convolt.convolution.cpu.kernels import BUNDLE, convolve, weight_grad
        from convolt.device.cpu.compiler import REGISTER_BYTES
        from convolt.device.cpu.launch import launch

        self._problem, self._dtype, window = problem, dtype, problem.window
        is_adjoint = problem.computes is Pass.INPUT_GRAD
        sizes = padding.shape[2:], problem.output.shape[2:]
        settings = window.kernel, window.stride, window.dilation, padding.left_to_torch
        axis_of = tables.adjoint_axis if is_adjoint else tables.forward_axis
        axes = list(map(axis_of, *sizes, *settings))
        self._flat = flat = tables.Flat.of(axes, REGISTER_BYTES // dtype.itemsize, BUNDLE)

        shapes = padding.shape, problem.output.shape
        self._source_shape, self._target_shape = shapes[::-1] if is_adjoint else shapes
        summed = problem.group_out_channels if is_adjoint else problem.group_in_channels
        # The last bundle reads on into the target, and at most one gap beyond it.
        beyond = max(flat.gaps[flat.along], math.prod(window.kernel) * flat.lanes)
        self._scratch_size = summed * flat.source_size + flat.target_size + beyond
        self._macs = problem.macs
        kernel = weight_grad if problem.computes is Pass.WEIGHT_GRAD else convolve
        self._launch = functools.partial(launch, kernel, scratch=[(self._scratch_size, dtype)])

    @property
    def workspace_bytes(self) -> int:
        """With as many threads as torch has now."""
        problem, result = self._problem, self._problem.result
        elements = threads_for(problem.macs) * self._scratch_size
        if result.strides != dense_strides(result.shape, False):
            elements += result.numel
        return elements * self._dtype.itemsize + 2 * problem.weight.numel * torch.float64.itemsize

    def __call__(self, first: Tensor, second: Tensor, bias: Tensor | None) -> Tensor:
        if self._problem.computes is Pass.WEIGHT_GRAD:
            totals = first.new_zeros(self._problem.weight.shape, dtype=torch.float64)
            self._run(first, second, totals)
            return totals.to(self._dtype)
        # Channels-first, or threads would write the same cache lines.
        target = first.new_empty(self._target_shape)
        prefer_huge_pages(target, target.nbytes)
        weight = second.contiguous()
        terms = weight if bias is None else bias.contiguous()
        self._run(first, target, weight, terms, bias is not None)
        return target

    def _run(self, source: Tensor, target: Tensor, *others: object) -> None:
        threads, job = _job(self, source.stride(), target.stride(), threads_for(self._macs))
        self._launch(threads, job, source, target, *others)

    def job(self, source: Strides, target: Strides, threads: int) -> tuple[int, object]:
        """For tensors with these strides; and how many of the threads it has work for."""
        from convolt.convolution.cpu.kernels import Job, Planes

        problem, flat, row = self._problem, self._flat, self._flat.axes[-1]
        is_wgrad, groups = problem.computes is Pass.WEIGHT_GRAD, int(problem.groups)
        kernel = problem.window.kernel
        source_runs = tables.source_runs(flat, source[2:])
        target_runs, chains, tap_indices, parts = tables.target_tables(flat, kernel, target[2:])
        bundles, singles = tables.covers(flat, exact=is_wgrad)

        def planes(shape: Sequence[int], strides: Strides, step: int, runs: tables.Table) -> Planes:
            sample, channel, *_, pixel = strides
            lines = _prefetched_lines(shape, strides, self._dtype, len(bundles) * (len(parts) - 1))
            return Planes(sample, channel, shape[1] // groups, step * pixel, runs, lines)

        samples, produced = self._target_shape[0], self._target_shape[1] // groups
        tasks = groups if is_wgrad else groups * samples
        chunks = ceil_div(_TASKS_PER_THREAD * threads, tasks) if threads > 1 else 1
        chunk = ceil_div(produced, chunks)
        tasks *= ceil_div(produced, chunk)
        per_out, per_in = dense_strides(problem.weight.shape)[:2]
        channels = (per_in, per_out) if problem.computes is Pass.INPUT_GRAD else (per_out, per_in)
        return min(threads, tasks), Job(
            source=planes(self._source_shape, source, row.source_step, source_runs),
            target=planes(self._target_shape, target, row.target_step, target_runs),
            source_size=flat.source_size,
            target_size=flat.target_size,
            gap=flat.gaps[flat.along],
            taps=len(tap_indices),
            chains=chains,
            tap_indices=tap_indices,
            parts=parts,
            bundles=bundles,
            singles=singles,
            samples=samples,
            groups=groups,
            chunk=chunk,
            tasks_per_claim=max(tasks // (_CLAIMS_PER_THREAD * threads), 1),
            scratch_size=self._scratch_size,
            filter_strides=(problem.group_out_channels * per_out, *channels),
        )


# Apart from the plans, of which far more are kept, since a volume's tables take megabytes.
_job = functools.lru_cache(maxsize=256)(_ChannelsFirstPass.job)


def _prefetched_lines(
    shape: Sequence[int], strides: Strides, dtype: torch.dtype, bundles: int
) -> int:
    """For each bundle. Zero, unless a plane lies in one piece that the cache can keep."""
    pixels = math.prod(shape[2:])
    span = 1 + sum((n - 1) * stride for n, stride in zip(shape[2:], strides[2:], strict=True))
    if not bundles or span > 2 * pixels or span * dtype.itemsize > _MOST_PREFETCHED_BYTES:
        return 0
    return ceil_div(span * dtype.itemsize, CPU_LINE_BYTES * bundles)
