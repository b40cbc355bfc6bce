"""Patches and pooling on the GPU, each in one launch and with no workspace."""

import torch

from convolt.algorithms.windows import Runner
from convolt.problems.sliding import Direction, SlidingProblem
from convolt.runtime.program import Program

_INTEGERS = (torch.uint8, torch.int8, torch.uint16, torch.int16, torch.int32, torch.int64)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_COMPLEX = (torch.complex32, torch.complex64, torch.complex128)


def applies(problem: SlidingProblem) -> bool:
    device, dtype = problem.device, problem.dtype
    if not device.capability or (device.interpreted and dtype is torch.bfloat16):
        return False
    moves_bits = problem.sliding.keeps_taps and problem.direction is Direction.FORWARD
    return moves_bits or dtype in (*_INTEGERS, *_FLOATS, *_COMPLEX)


def prepare(problem: SlidingProblem) -> Runner:
    from convolt.algorithms.lowering.windows import lower

    program = Program(problem.device)
    lower(program, problem)
    return program.run
