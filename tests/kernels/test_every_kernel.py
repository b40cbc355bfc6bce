"""Every GPU kernel compiles. CI repeats this under each Triton that users may have."""

import functools
from dataclasses import replace
from unittest import mock

import pytest
import torch

from convolt.algorithms.filters import launches, tiling
from convolt.algorithms.lowering import copies, quantize
from convolt.algorithms.registry import ALGORITHMS
from convolt.functional import deform
from convolt.planning import deform as deform_planning
from convolt.problems.conv import Pass
from convolt.problems.epilogue import FP8, Norm
from convolt.problems.operand import Operand
from convolt.runtime.program import Program
from convolt.runtime.view import View
from deform import deform_checks
from kernels.kernel_cases import GPUS, Case, all_kernels
from windows import test_compiling as windows

H100 = GPUS["sm_90"]
THIN = Case((33, 33), (3, 4), before=1, batch=8, order="first")
WIDE = Case((33, 33), (64, 64), before=1, batch=8, dtype=torch.bfloat16)


def convolution(name, case):
    algorithm, problems = ALGORITHMS[name], [case.problem(each, H100) for each in Pass]
    term = Operand.dense(problems[0].output.shape[1:2])
    epilogue = {"scale": term, "residual": problems[0].output, "activation": "silu"}
    problems[0] = replace(problems[0], norm=Norm(term, term, term, None, 1e-5), **epilogue)
    return [
        b for each in problems for b in algorithm.prepare(each, algorithm.configs(each)[0]).builds
    ]


def filtering(source, target, sums):
    modes = ("reflect", "zeros")
    return launches._program(H100, source, target, sums, *modes, tiling._SMALL, False).builds


def pooling():
    found = [windows.build(name, windows.STEM, False) for name in windows.MAPS]
    return [*found, windows.build("average-backward", replace(windows.STEM, kernel=9), True)]


def deformable():
    case = deform_checks.Case((16, 16), (32, 32), dtype=torch.float16)
    deform_planning._record.cache_clear()
    with mock.patch.object(deform_planning, "describe", lambda _: H100), torch.device("meta"):
        forward, backward = deform.builds(**case.tensors("meta"), **case.settings)
    deform_planning._record.cache_clear()
    return [*forward, *backward]


def quantizing_and_copying():
    program, input = Program(H100), Operand.dense((2, 3, 16, 16))
    quantize.record_input(program, input, None, Operand.dense((8,)), torch.bfloat16, FP8)
    quantize.record_weight(program, input, torch.float32, torch.int8)
    last = Operand.dense(input.shape, channels_last=True)
    copies.copy(program, View.of(0, input, torch.uint8), View.of(1, last, torch.uint8))
    return program.builds


RECIPES = {
    "implicit_gemm": functools.partial(convolution, "implicit_gemm", WIDE),
    "banded": functools.partial(convolution, "banded", WIDE),
    "strip_gemm": functools.partial(convolution, "strip_gemm", THIN),
    "depthwise": functools.partial(convolution, "depthwise", replace(THIN, channels=(1, 1))),
    "direct": functools.partial(convolution, "direct", THIN),
    "filter-uint8": functools.partial(filtering, torch.uint8, torch.uint8, torch.float32),
    "filter-float16": functools.partial(filtering, torch.float16, torch.float32, torch.float32),
    "filter-int32": functools.partial(filtering, torch.int32, torch.int32, torch.float64),
    "pooling": pooling,
    "deformable": deformable,
    "quantizing": quantizing_and_copying,
}


def test_the_recipes_reach_every_kernel():
    assert {build.name for recipe in RECIPES.values() for build in recipe()} == all_kernels()


@pytest.mark.parametrize("name", RECIPES)
def test_kernels_compile_and_fit(name, compiled):
    for build in RECIPES[name]():
        shared_bytes, ptx = compiled(build)
        assert shared_bytes <= H100.shared_bytes and f".entry {build.name}" in ptx
