"""The kernels as GPUs get them. None is needed: planning and compiling take a GPU's description."""

import random
import re
from dataclasses import replace

import pytest
import torch

from convolt.core.views import Operand
from convolt.pooling.algorithms import SearchProblem
from convolt.sliding.op import FAMILIES
from convolt.sliding.problem import Kind, Sliding, SlidingProblem
from convolution.kernels.kernel_cases import GPUS
from sliding.window_cases import Case

STEM = Case((8, 64, 112, 112), 3, 2, before=1)
MAPS = {  # the kind, and whether it is the adjoint
    "unfold": (Kind.PATCHES, False),
    "fold": (Kind.PATCHES, True),
    "max": (Kind.PICK, False),
    "max-backward": (Kind.PICK, True),
    "average": (Kind.AVERAGE, False),
    "average-backward": (Kind.AVERAGE, True),
}


def build(name, case, channels_last, gpu=GPUS["sm_90"]):
    kind, adjoint = MAPS[name]
    counted = (0, 0) * case.window.rank if kind is Kind.AVERAGE else ()
    sliding = Sliding(kind, case.window, case.shape, counted)
    image = Operand.dense(sliding.image, torch.bfloat16, channels_last)
    windows = Operand.dense(sliding.windows, image.dtype, channels_last and not sliding.keeps_taps)
    argmax = replace(windows, dtype=sliding.argmax_dtype) if kind is Kind.PICK else None
    fields = sliding, adjoint, image, windows, argmax
    if name == "max":
        problem = SearchProblem(*fields, None, device=gpu)
    else:
        problem = SlidingProblem(*fields, device=gpu)
    (only,) = FAMILIES[kind].algorithms[0].prepare(problem, None).builds
    return only


@pytest.mark.parametrize("gpu", [GPUS["sm_80"], GPUS["sm_90"]], ids=lambda gpu: gpu.name)
@pytest.mark.parametrize("name", MAPS)
def test_one_launch_without_atomics(name, gpu, compiled):
    _, ptx = compiled(build(name, STEM, True, gpu))
    assert not re.search(r"\s(atom|red)\.", ptx)
    assert "fold" in name or "ld.global.v" in ptx


@pytest.mark.parametrize("name", ["unfold", "fold", "max", "max-backward"])
def test_tensors_past_32_bits_compile(name, compiled):
    huge = build(name, Case((2, 3, 40000, 40000), 3, 2, before=1), False)
    assert "i64" in repr(huge.signature) and "st.global" in compiled(huge)[1]


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", MAPS)
def test_sizes_are_not_compiled_in(name, channels_last):
    pick = random.Random(0).randint
    shapes = [(pick(1, 8), 64, pick(8, 99), pick(8, 99)) for _ in range(40)]
    cases = [Case(shape, 3, 2, before=1) for shape in shapes]
    assert len({build(name, case, channels_last) for case in cases}) <= 2
