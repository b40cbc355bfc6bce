"""Patches and pooling on the GPU, each in one launch and with no workspace."""

import torch

from convolt.algorithms.windows import Runner
from convolt.problems.sliding import FLOATS, INTEGERS, Direction, Kind, SlidingProblem

_COMPLEX = (torch.complex32, torch.complex64, torch.complex128)


def applies(problem: SlidingProblem) -> bool:
    device, dtype = problem.device, problem.dtype
    if not device.capability or (device.interpreted and dtype is torch.bfloat16):
        return False
    moves_bits = problem.sliding.keeps_taps and problem.direction is Direction.FORWARD
    if dtype is torch.int64 and problem.sliding.kind in (Kind.AVERAGE, Kind.MEAN_PATCHES):
        return False  # the kernels' sums could overflow where the mean does not
    return moves_bits or dtype in (*INTEGERS, *FLOATS, *_COMPLEX)


def prepare(problem: SlidingProblem) -> Runner:
    from convolt.algorithms.lowering.windows import lower
    from convolt.runtime.program import Program

    program = Program(problem.device)
    lower(program, problem)
    return lambda *tensors: program.run(*tensors)  # a dry run replaces the method
