"""`depthwise` and `direct` on the CPU, by Numba kernels."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from convolt.algorithms.base import Prepared
from convolt.algorithms.plane_tables import (
    Flat,
    Table,
    Tables,
    adjoint_axis,
    forward_axis,
    tables_of,
)
from convolt.algorithms.steps import completed, delivering, step_dtype
from convolt.algorithms.vendor_padding import WrittenPadding
from convolt.problems.conv import ConvProblem, Pass
from convolt.problems.epilogue import FLOATS, LARGEST
from convolt.problems.integers import ceil_div
from convolt.problems.operand import Operand
from convolt.runtime.devices import has_numba
from convolt.runtime.pages import prefer_huge_pages
from convolt.runtime.threads import threads_for

CPU_ALGORITHMS = ("depthwise", "direct")

_TASKS_A_THREAD = 4  # so that threads end together
_MOST_PADDED_CELLS, _MOST_GROWTH = 2**26, 64


def runs_on_cpu(problem: ConvProblem) -> bool:
    return problem.device.torch_device.type == "cpu" and not problem.device.interpreted


def why_not(problem: ConvProblem) -> str | None:
    if not has_numba():
        return "needs Numba on the CPU: pip install 'convolt[cpu]'"
    if problem.dtype not in (*FLOATS, *LARGEST):
        return f"has no kernel for {problem.dtype}"
    window, size = problem.window, problem.input.shape[2:]
    padded = math.prod(map(sum, zip(window.before, size, window.after, strict=True)))
    cells = max(math.prod(size), math.prod(problem.output.shape[2:]))
    if padded > _MOST_PADDED_CELLS + _MOST_GROWTH * cells:
        return f"would write out the padding, which makes {padded} cells of {cells}"
    return None


def prepare(problem: ConvProblem) -> Prepared:
    padding = WrittenPadding(problem)
    dtype = torch.promote_types(step_dtype(problem), torch.float32)
    core = _PlanarPass(problem, padding, dtype)
    step, copied_bytes = completed(core, problem, padding, dtype)
    return Prepared(delivering(step, problem), copied_bytes + core.workspace_bytes)


class _PlanarPass:
    """The pass on an input that already holds its written padding."""

    def __init__(self, problem: ConvProblem, padding: WrittenPadding, dtype: torch.dtype) -> None:
        from convolt.kernels.cpu.compiler import REGISTER_BYTES
        from convolt.kernels.cpu.planes import BUNDLE

        self._problem, self._dtype, window = problem, dtype, problem.window
        is_adjoint = problem.computes is Pass.INPUT_GRAD
        sizes = padding.shape[2:], problem.output.shape[2:]
        settings = window.kernel, window.stride, window.dilation, padding.left_to_torch
        axes = list(map(adjoint_axis if is_adjoint else forward_axis, *sizes, *settings))
        self._flat = flat = Flat.of(axes, REGISTER_BYTES // dtype.itemsize, BUNDLE)

        self._target_shape = padding.shape if is_adjoint else problem.output.shape
        summed = problem.group_out_channels if is_adjoint else problem.group_in_channels
        # The last bundle reads on into the target, and at most one gap beyond it.
        beyond = max(flat.gaps[flat.along], math.prod(window.kernel) * flat.lanes)
        self._scratch_cells = summed * flat.source_cells + flat.target_cells + beyond

    @property
    def workspace_bytes(self) -> int:
        """With as many threads as torch has now."""
        problem, result = self._problem, self._problem.result
        cells = threads_for(problem.products) * self._scratch_cells
        if result.strides != Operand.dense(result.shape, channels_last=False).strides:
            cells += result.numel
        return cells * self._dtype.itemsize + 2 * problem.weight.numel * torch.float64.itemsize

    def __call__(self, first: Tensor, second: Tensor, bias: Tensor | None) -> Tensor:
        if self._problem.computes is Pass.WEIGHT_GRAD:
            return self._weight_grad(first, second)
        return self._convolve(first, second, bias)

    def _convolve(self, source: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        from convolt.kernels.cpu.planes import convolve

        # Channels-first, or threads would write the same cache lines.
        target = source.new_empty(self._target_shape)
        prefer_huge_pages(target, target.nbytes)
        tables = self._tables(source, target)
        weights = torch.unflatten(weight.flatten(2), 0, (self._problem.groups, -1))
        if self._problem.computes is Pass.INPUT_GRAD:
            weights = weights.transpose(1, 2)
        ordered = weights[..., tables.numbers].contiguous()
        terms = source.new_zeros(target.shape[1]) if bias is None else bias.contiguous()
        self._run(convolve, source, target, tables, len(source), ordered, terms)
        return target

    def _weight_grad(self, input: Tensor, grad: Tensor) -> Tensor:
        from convolt.kernels.cpu.planes import correlate

        shape, tables = self._problem.weight.shape, self._tables(input, grad)
        totals = input.new_zeros((*shape[:2], len(tables.numbers)), dtype=torch.float64)
        self._run(correlate, input, grad, tables, 1, totals)
        return totals.to(self._dtype)[..., tables.numbers.argsort()].reshape(shape)

    def _tables(self, source: Tensor, target: Tensor) -> Tables:
        problem, strides = self._problem, (source.stride()[2:], target.stride()[2:])
        is_exact = problem.computes is Pass.WEIGHT_GRAD
        return tables_of(self._flat, problem.window.kernel, *strides, is_exact)

    def _run(
        self,
        function: Callable[..., None],
        source: Tensor,
        target: Tensor,
        tables: Tables,
        tasks_a_group: int,
        *others: Tensor,
    ) -> None:
        from convolt.kernels.cpu.launch import launch
        from convolt.kernels.cpu.planes import Job, Planes

        groups, flat, row = self._problem.groups, self._flat, self._flat.axes[-1]

        def planes(tensor: Tensor, step: int, runs: Table) -> Planes:
            sample, channel, *_, cell = tensor.stride()
            channels = tensor.shape[1] // groups
            return Planes(sample, channel, channels, step * cell, runs)

        threads, tasks = threads_for(self._problem.products), groups * tasks_a_group
        produced = target.shape[1] // groups
        chunks = ceil_div(_TASKS_A_THREAD * threads, tasks) if threads > 1 else 1
        job = Job(
            source=planes(source, row.source_step, tables.source_runs),
            target=planes(target, row.target_step, tables.target_runs),
            source_cells=flat.source_cells,
            target_cells=flat.target_cells,
            gap=flat.gaps[flat.along],
            taps=len(tables.numbers),
            chains=tables.chains,
            parts=tables.parts,
            bundles=tables.bundles,
            singles=tables.singles,
            samples=len(source),
            groups=groups,
            chunk=ceil_div(produced, chunks),
            scratch_cells=self._scratch_cells,
        )
        threads, scratch = min(threads, tasks * produced), [(self._scratch_cells, self._dtype)]
        launch(function, threads, job, source, target, *others, scratch=scratch)
