"""The kernels as GPUs get them. None is needed: planning and compiling take a GPU's description."""

import random
import re
from dataclasses import replace

import pytest
import torch

from convolt.core.options import Options
from convolt.core.plans import Context
from convolt.core.views import Operand
from convolt.deform.algorithms import plan_backward, plan_forward
from convolution.kernels.kernel_cases import GPUS
from deform.deform_checks import Case

DENSE = Case((64, 64), (256, 256), batch=16, dtype=torch.float16)
TENSOR_CORES = {80: "mma.sync", 90: "wgmma.mma_async"}


def kernels(case, gpu=GPUS["sm_90"], deterministic=False):
    """The builds of a case's deformable kernels for both passes, by name."""
    with torch.device("meta"):
        tensors = case.tensors("meta")
    input, offset, weight, bias, mask = (
        t if t is None else Operand.of(t) for t in tensors.values()
    )
    context = Context(gpu, Options(), False, True, deterministic, False, False)
    window, sources = case.window(tensors), (input, offset, weight, mask)
    forward = plan_forward((window, case.channels_last), context, *sources, bias, None)
    backward = plan_backward((window, (True,) * 4), context, *sources, forward.problem.output)
    builds = forward.program.builds + backward.program.builds
    return {build.name: build for build in builds if "deform" in build.name}


@pytest.mark.parametrize("gpu", [GPUS["sm_80"], GPUS["sm_90"]], ids=lambda gpu: gpu.name)
def test_vectors_feed_the_tensor_cores(gpu, compiled):
    found = kernels(DENSE, gpu)
    assert set(found) == {"deform_gemm", "deform_weight_grad", "deform_data_grad"}
    for name, build in found.items():
        shared_bytes, ptx = compiled(build)
        assert shared_bytes <= build.shared_bytes
        assert TENSOR_CORES[gpu.capability] in ptx
        assert re.search(r"ld\.global\.v4|cp\.async\S* .*, 0x10,", ptx)
        atomics = re.findall(r"\s(?:atom|red)\.\S+", ptx)
        assert bool(atomics) == (name == "deform_data_grad")
        assert all(".v4" in atomic for atomic in atomics) or gpu.capability < 90


@pytest.mark.parametrize(
    "case",
    [
        Case((9, 9, 9), (3, 8), mask=False, bias=False, dtype=torch.bfloat16, channels_last=True),
        Case((4096, 4096), (64, 64), groups=64, batch=8),
    ],
    ids=["thin-volume", "depthwise-past-2**31"],
)
def test_other_layers_compile_and_fit(case, compiled):
    for build in kernels(case, GPUS["sm_89"]).values():
        assert compiled(build)[0] <= build.shared_bytes


def test_deterministic_mode_has_no_atomics(compiled):
    build = kernels(DENSE, deterministic=True)["deform_data_grad"]
    assert not re.search(r"\s(atom|red)\.", compiled(build)[1])


@pytest.mark.parametrize("channels_last", [False, True])
def test_sizes_are_not_compiled_in(channels_last):
    pick = random.Random(0).randint
    layer = replace(DENSE, channels_last=channels_last)
    cases = [
        replace(layer, size=(pick(2, 200), pick(2, 200)), batch=pick(1, 16)) for _ in range(40)
    ]
    cases.append(replace(layer, size=(2, 2), batch=1))
    assert len({build for case in cases for build in kernels(case).values()}) == 3
