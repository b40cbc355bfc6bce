"""The properties of a problem that the rules ask about."""

import math

from convolt.problems.conv import ConvProblem

STEP_CHANNELS = 16  # the depth of one tensor-core instruction


def is_depthwise(problem: ConvProblem) -> bool:
    is_thin = problem.groups == 1 and problem.group_out_channels >= STEP_CHANNELS
    return problem.group_in_channels == 1 and not is_thin


def is_one_window(problem: ConvProblem) -> bool:
    return math.prod(problem.output.shape[2:]) == 1


def is_channels_first(problem: ConvProblem) -> bool:
    tensors = (problem.input, problem.output)
    return all(each.strides[-1] == 1 and each.shape[-1] > 1 for each in tensors)


def is_channels_last(problem: ConvProblem) -> bool:
    return all(tensor.strides[1] == 1 for tensor in (problem.input, problem.output))
