"""The fused kernels as GPUs get them."""

import contextlib
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from convolt.compat.int8_products import fp8_products_as_int8
from convolt.convolution.problem import Pass
from convolt.convolution.select import ALGORITHMS
from convolt.core.dtypes import FP8, FP8_CAPABILITY
from convolt.core.views import Operand
from convolution.kernels.kernel_cases import GPUS, Case, is_pipelined, with_epilogue

DENSE = Case((128, 128), (128, 128), before=1, batch=8, bias=False)
INSTRUCTIONS = {torch.int8: ("s32.s8.s8", "kind::i8"), FP8: ("f32.e4m3.e4m3", "kind::f8f6f4")}


def builds(problem):
    algorithm = ALGORITHMS["implicit_gemm"]
    return algorithm.prepare(problem, algorithm.configs(problem)[0]).builds


@pytest.mark.parametrize("gpu", GPUS.values(), ids=GPUS)
@pytest.mark.parametrize("dtype", INSTRUCTIONS, ids=str)
def test_eight_bits_run_on_their_own_tensor_cores(dtype, gpu, compiled):
    if dtype is FP8 and gpu.capability < FP8_CAPABILITY:
        pytest.skip("has no fp8")
    problem = replace(DENSE, dtype=dtype).problem(Pass.FORWARD, gpu)
    output = replace(problem.output, dtype=torch.bfloat16)
    scale = Operand((128,), (1,), dtype=torch.float32)
    terms = {"scale": scale, "residual": output, "activation": "gelu"}
    [build] = builds(with_epilogue(replace(problem, output=output), **terms))
    shared_bytes, ptx = compiled(build)
    assert shared_bytes <= gpu.shared_bytes
    assert any(instruction in ptx for instruction in INSTRUCTIONS[dtype])
    if gpu.capability == 90:
        assert ("e4m3" in ptx) == (dtype is FP8)
        assert re.search(r"wgmma\.wait_group\.sync\.aligned 1", ptx), "each step waits for its own"


@pytest.mark.parametrize("gpu", ["sm_90", "sm_100"])
def test_video_stream_is_one_pipelined_launch(gpu, compiled):
    case = replace(DENSE, size=(4, 256, 256), before=(2, 1, 1), after=(0, 1, 1), batch=1)
    problem = replace(case, mode=("zeros", "reflect", "zeros")).problem(Pass.FORWARD, GPUS[gpu])
    history = Operand.dense((1, 128, 2, 256, 256), case.dtype, True)
    [build] = builds(replace(problem, history=history))
    shared_bytes, ptx = compiled(build)
    assert shared_bytes <= GPUS[gpu].shared_bytes
    assert is_pipelined(ptx)


def test_float64_is_repaired_in_an_fp8_result(compiled):
    case = Case((7, 7), (3, 1), groups=3, batch=1, bias=False, dtype=torch.float64)
    problem = case.problem(Pass.FORWARD, GPUS["sm_90"])
    problem = replace(problem, output=replace(problem.output, dtype=FP8))
    algorithm = ALGORITHMS["block_diagonal"]
    repair = algorithm.prepare(problem, algorithm.configs(problem)[0]).builds[-1]
    assert repair.name == "repair_conv" and "e4m3" in compiled(repair)[1]


def test_threads_replace_their_own_products_side_by_side():
    from triton import knobs

    ptx = "wgmma.mma_async.sync.f32.e4m3.e4m3 a, b, 1, 1;"
    inside = threading.Barrier(3, timeout=30)

    def made(poses):
        with fp8_products_as_int8() if poses else contextlib.nullcontext():
            inside.wait()
            stages = {"ptx": lambda *_: ptx}
            knobs.runtime.add_stages_inspection_hook(None, stages)
            inside.wait()
        return stages["ptx"]("", {})

    with ThreadPoolExecutor(3) as pool:
        assert ["s8" in text for text in pool.map(made, (True, False, True))] == [True, False, True]
    assert knobs.runtime.add_stages_inspection_hook is None
