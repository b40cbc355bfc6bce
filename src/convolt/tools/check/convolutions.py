"""One pass of a random convolution, under every algorithm and configuration."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from random import Random

import torch
from torch import Tensor

from convolt.convolution import reference
from convolt.convolution.problem import ConvProblem, Pass
from convolt.convolution.select import ALGORITHMS
from convolt.convolution.trials import Sample
from convolt.core.activations import ACTIVATIONS, read_activation
from convolt.core.algorithm import Program
from convolt.core.devices import Device
from convolt.core.dtypes import FP8, FP8_CAPABILITY, LARGEST, sum_dtype
from convolt.core.epilogue import Epilogue, Norm, epilogue_by_torch
from convolt.core.reference import (
    FP8_SUM_TOLERANCE,
    TF32_TOLERANCE,
    TOLERANCES,
    VENDOR_ALLOWANCE,
    WINOGRAD_TOLERANCE,
)
from convolt.core.views import Operand
from convolt.tools.check import draws
from convolt.tools.check.draws import CheckCase, Dice, Probe

# Whether to run a configuration: (algorithm, what sets this use of it apart, its place) -> yes
Wanted = Callable[[str, str, int], bool]

_LARGE_SHARE = 0.1  # a compiler can get a tile wrong only where a CTA makes several


def convolution(random: Dice, device: Device, wanted: Wanted) -> CheckCase:
    is_large = random.random() < _LARGE_SHARE and device.torch_device.type == "cuda"
    problem = _draw_problem(random, device, is_large)
    seed = random.sizing.getrandbits(32)

    @functools.cache
    def sample_and_expected() -> tuple[Sample, list[Tensor]]:
        sample = Sample(problem, torch.promote_types(sum_dtype(problem.dtype), torch.float32), seed)
        return sample, _expected(problem, sample)

    def fault(name: str, program: Program) -> str | None:
        sample, expected = sample_and_expected()
        return sample.fault(program, expected, _tolerance(problem, name))

    def probes() -> Iterator[Probe]:
        for name, algorithm in ALGORITHMS.items():
            configs = () if algorithm.why_not(problem) else algorithm.configs(problem)
            for place, config in enumerate(configs):
                if wanted(name, f"{problem.computes} {is_large} {config}", place):
                    program = algorithm.prepare(problem, config)
                    run = functools.partial(fault, name, program)
                    yield Probe(name, config.name if config else "", run, program.builds)

    return CheckCase(_title(problem), list(probes()))


def _draw_problem(random: Dice, device: Device, is_large: bool) -> ConvProblem:
    window = replace(draws.window(random, random.randint(1, 3)), flip=random.random() < 0.2)
    if random.random() < 0.15:  # a patch embedding
        none = (0,) * window.rank
        ones = (1,) * window.rank
        window = replace(window, stride=window.kernel, dilation=ones, before=none, after=none)
    groups, inputs, outputs = _draw_channels(random, device)
    batch = random.sizing.randint(8, 16) if is_large else random.sizing.randint(1, 3)
    size = draws.size(random, window, 8000 if is_large else 30 if device.interpreted else 400)
    shapes = (
        (batch, groups * inputs, *size),
        (groups * outputs, inputs, *window.kernel),
        (batch, groups * outputs, *window.output_size(size)),
    )
    computes, last = random.choice(list(Pass)), random.random() < 0.5
    dtype = draws.float_dtype(random, device)
    roles = (Pass.INPUT_GRAD, Pass.WEIGHT_GRAD, Pass.FORWARD)
    input, weight, output = (
        draws.operand(random, shape, dtype, last=last, written=role is computes)
        for role, shape in zip(roles, shapes, strict=True)
    )
    biased = (input if computes is Pass.INPUT_GRAD else output).shape[1:2]
    bias = draws.operand(random, biased, dtype, last=False, written=computes is Pass.WEIGHT_GRAD)
    problem = ConvProblem(
        *(computes, window, groups, input, weight, output),
        Epilogue(random.choice((bias, None))),
        device=device,
        tf32=random.random() < 0.5 and dtype is torch.float32 and bool(device.capability),
    )
    if computes is Pass.WEIGHT_GRAD or random.random() < 0.6:
        return problem
    return _with_epilogue(random, _with_history(random, problem, last), last)


def _draw_channels(random: Random, device: Device) -> tuple[int, int, int]:
    """Groups, and each one's inputs and outputs: depthwise, grouped, thin or dense."""
    wide = (16, 24, 32) if device.interpreted else (16, 24, 32, 64, 96, 100, 128, 192, 272)
    few, choice = (1, 2, 3, 4, 5, 8, 16), random.choice
    return choice(
        (
            (choice((2, 3, 8, *wide[:4])), 1, choice((1, 1, 1, 2))),
            (choice((2, 3, 4)), choice((*few, 32)), choice((*few, 32))),
            (1, choice(few), choice(wide)),
            (1, choice(wide), choice(few)),
            (1, choice(wide), choice(wide)),
        )
    )


def _with_history(random: Random, problem: ConvProblem, last: bool) -> ConvProblem:
    window, (batch, channels, _, *size) = problem.window, problem.input.shape
    is_causal = window.before[0] > 0 and window.mode[0] == "zeros"
    if problem.computes is not Pass.FORWARD or not is_causal or random.random() < 0.7:
        return problem
    shape = (batch, channels, random.randint(1, window.before[0]), *size)
    return replace(problem, history=draws.operand(random, shape, problem.dtype, last=last))


def _with_epilogue(random: Random, problem: ConvProblem, last: bool) -> ConvProblem:
    device, result = problem.device, problem.result
    has_fp8 = device.capability >= FP8_CAPABILITY and not device.interpreted
    narrow = (torch.int8, FP8) if has_fp8 else (torch.int8,)
    floats = problem.dtype
    dtype = random.choice((floats, floats, floats, *narrow))
    result = replace(result, dtype=random.choice((floats, floats, torch.float32, *narrow)))
    scale = Operand(result.shape[1:2], (random.randint(0, 1),), torch.float32)
    epilogue = Epilogue(
        problem.bias,
        random.choice((scale, None)),
        random.choice((draws.operand(random, result.shape, floats, last=last), None)),
        read_activation(random.choice((None, *ACTIVATIONS, ("leaky_relu", -1.5)))),
    )
    if dtype is torch.int8 and random.random() < 0.4:  # the bare accumulators
        result, epilogue = replace(result, dtype=torch.int32), Epilogue()
    elif random.random() < 0.3:
        term = Operand(result.shape[1:2], (1,), random.choice((floats, torch.float32)))
        affine = random.choice((term, None))
        epilogue = epilogue._replace(norm=Norm(term, term, affine, affine, 0.25))
    problem = problem.map(lambda operand: replace(operand, dtype=dtype))
    problem = replace(problem, epilogue=epilogue, tf32=problem.tf32 and dtype is torch.float32)
    is_forward = problem.computes is Pass.FORWARD
    return replace(problem, output=result) if is_forward else replace(problem, input=result)


def _expected(problem: ConvProblem, sample: Sample) -> list[Tensor]:
    first, second, window = sample.first.double(), sample.second.double(), problem.window
    if problem.computes is Pass.WEIGHT_GRAD:
        exact = reference.weight_grad(first, second, window, problem.groups, problem.weight.shape)
        return [exact, second.movedim(1, 0).flatten(1).sum(1)] if problem.bias else [exact]
    if sample.history is not None:
        first = torch.cat([sample.history.double(), first], 2)
        before = (window.before[0] - sample.history.shape[2], *window.before[1:])
        window = replace(window, before=before)
    if problem.computes is Pass.FORWARD:
        exact = reference.forward(first, second, window, problem.groups)
    else:
        exact = reference.input_grad(first, second, window, problem.groups, problem.input.shape)
    return [epilogue_by_torch(exact, sample.epilogue, torch.float64)]


def _tolerance(problem: ConvProblem, algorithm: str) -> float:
    of_sums = TOLERANCES[torch.promote_types(sum_dtype(problem.dtype), torch.float32)]
    if problem.tf32 or problem.dtype is FP8:
        of_sums = TF32_TOLERANCE if problem.tf32 else FP8_SUM_TOLERANCE
    if algorithm == "vendor" and problem.dtype not in LARGEST:
        of_sums = TOLERANCES[problem.dtype] * VENDOR_ALLOWANCE
    if algorithm == "winograd":
        of_sums = WINOGRAD_TOLERANCE
    if problem.result.dtype is torch.int32:
        return 0
    return max(of_sums, TOLERANCES.get(problem.result.dtype, 0))


def _title(problem: ConvProblem) -> str:
    facts = {name: value for name, value in vars(problem).items() if value and name != "device"}
    return ", ".join(f"{name}={value}" for name, value in facts.items())
