"""Copies between memory orders."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from convolt.compat.private import profiled
from convolt.planning.fallback import fallback
from convolt.problems.operand import Operand
from convolt.runtime.devices import describe, has_numba

if TYPE_CHECKING:
    from convolt.runtime.compiler import KernelBuild
    from convolt.runtime.program import Program

_LEAST_CPU_BYTES = 1 << 20  # a smaller tensor stays in the cache, where torch copies it as fast


def copy_into(source: Tensor, target: Tensor) -> None:
    """Copy between plain tensors of one shape, dtype and device, whatever their strides."""
    program = _program_for(source, target)
    with profiled("convolt.reorder", (source,)):
        with fallback:
            if program is not None:
                return program.run(source, target)
            if copies_by_numba(source, target):
                from convolt.algorithms.windows import numba_reorder

                return numba_reorder.reorder(source, target)
        target.copy_(source)


def copy_builds(source: Tensor, target: Tensor) -> tuple[KernelBuild, ...]:
    """The kernels that `copy_into` would launch."""
    program = _program_for(source, target)
    return program.builds if program else ()


def copies_by_numba(source: Tensor, target: Tensor) -> bool:
    if not source.is_cpu or source.nbytes < _LEAST_CPU_BYTES or source.is_conj() or source.is_neg():
        return False
    if not has_numba():
        return False
    from convolt.algorithms.windows import numba_reorder

    return numba_reorder.applies(source, target)


def _program_for(source: Tensor, target: Tensor) -> Program | None:
    # The kernel moves bits, so it would miss a conjugation or negation that torch has put off.
    if not source.is_cuda or source.numel() == 0 or source.is_conj() or source.is_neg():
        return None
    return _program(Operand.of(source), Operand.of(target), source.dtype, source.device)


@functools.lru_cache(maxsize=1024)
def _program(
    source: Operand, target: Operand, dtype: torch.dtype, device: torch.device
) -> Program | None:
    if not describe(device).capability:
        return None
    from convolt.algorithms.lowering.copies import copy
    from convolt.runtime.program import Program
    from convolt.runtime.view import View

    program = Program(describe(device))
    copy(program, View.of(0, source, dtype), View.of(1, target, dtype))
    return program
