"""The kernels as GPUs get them. None is needed: planning and compiling take a GPU's description."""

import random
import re
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context

import pytest
import torch

from convolt.convolution.layer import LayerViews
from convolt.convolution.problem import Pass
from convolt.convolution.select import ALGORITHMS
from convolt.core.views import Operand, View
from convolt.device.gpu.copy import copy
from convolt.runtime.arguments import Descriptor
from convolt.runtime.recorder import Recorder
from convolution.kernels.kernel_cases import GPUS, Case, is_pipelined, last_cache_key

TENSOR_CORES = {80: "mma.sync", 89: "mma.sync", 90: "wgmma.mma_async", 100: "tcgen05.mma"}

DENSE = Case((56, 56), (128, 256), before=1, batch=32, dtype=torch.bfloat16)
STEM = Case((224, 224), (3, 32), stride=2, before=1, batch=32, order="first")
LAYERS = {
    "dense": ("implicit_gemm", DENSE),
    "strided": ("implicit_gemm", replace(DENSE, stride=2, order="first")),
    "video": ("implicit_gemm", Case((4, 64, 64), (64, 64), before=1, mode="replicate")),
    "stem": ("implicit_gemm", Case((64, 64), (3, 64), kernel=4, stride=2, before=1)),
    "tf32": ("pointwise", replace(DENSE, kernel=1, before=0, dtype=torch.float32, tf32=True)),
    "float64": ("implicit_gemm", Case((64,), dtype=torch.float64)),
    "depthwise": ("depthwise", Case((56, 56), (1, 1), before=1, groups=96)),
    "depthwise-first": ("depthwise", Case((1000,), (1, 1), 4, before=3, groups=96, order="first")),
    "strips": ("strip_gemm", STEM),
    "banded": ("banded", Case((56, 56), (1, 1), 31, before=15, groups=8, order="first")),
    "direct": ("direct", Case((9, 9), before=2, mode="reflect", order="first")),
}


def builds(name, case, computes, gpu):
    problem = case.problem(computes, gpu)
    algorithm = ALGORITHMS[name]
    return algorithm.prepare(problem, algorithm.configs(problem)[0]).builds


# Kernels without TMA or wgmma have two forms: before Hopper, and from it on.
@pytest.mark.parametrize(
    ("layer", "gpu"),
    [
        pytest.param(layer, gpu, id=f"{layer}-{target}")
        for layer, (name, _) in LAYERS.items()
        for target, gpu in GPUS.items()
        if name not in ("depthwise", "strip_gemm", "direct") or target in ("sm_80", "sm_90")
    ],
)
def test_layer_compiles_and_fits(layer, gpu, compiled):
    name, case = LAYERS[layer]
    for computes in Pass:
        for build in builds(name, case, computes, gpu):
            shared_bytes, ptx = compiled(build)
            assert shared_bytes <= gpu.shared_bytes
            if "gemm" in build.name and layer in ("dense", "strided", "tf32"):
                assert TENSOR_CORES[gpu.capability] in ptx
                assert ("cp.async.bulk.tensor" in ptx) == gpu.has_tma
            if "gemm" in build.name and "cp.async.bulk.tensor" in ptx:
                assert is_pipelined(ptx, 1 if layer == "stem" else 2)  # pointers gather its input
            assert not re.search(r"\s(atom|red)\.\S*f\d", ptx)


@pytest.mark.parametrize("computes", Pass, ids=lambda computes: computes.value)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("order", ["first", "last"])
def test_strips_reach_the_tensor_cores_in_their_own_registers(order, dtype, computes, compiled):
    """That rests on the layouts which Triton picks, and a wrong guess costs only speed."""
    case = Case((56, 56), (4, 32), before=1, batch=64, order=order, dtype=dtype)
    found = builds("strip_gemm", replace(case, tf32=dtype.itemsize == 4), computes, GPUS["sm_90"])
    _, ptx = compiled(next(build for build in found if "strip_gemm" in build.name))
    assert "mma.sync" in ptx and "ld.global.v" in ptx
    loop = ptx[: ptx.rindex("mma.sync")]
    assert not re.search(r"shfl|st\.shared|stmatrix", loop)


@pytest.mark.parametrize("gpu", GPUS.values(), ids=GPUS)
@pytest.mark.parametrize("channels", [3, 64])
@pytest.mark.parametrize("to_last", [True, False])
def test_layout_changes_move_whole_vectors(to_last, channels, gpu, compiled):
    recorder = Recorder(gpu)
    source, target = (
        View.of(name, Operand.dense((8, channels, 256, 256), torch.uint8, last))
        for name, last in (("source", not to_last), ("target", to_last))
    )
    copy(recorder, source, target)
    _, ptx = compiled(*recorder.builds)
    assert "ld.global.v" in ptx and "st.global.v4" in ptx
    assert "ld.global.b8" not in ptx and "st.global.b8" not in ptx


@pytest.mark.parametrize("computes", Pass, ids=lambda computes: computes.value)
@pytest.mark.parametrize("order", ["first", "last"])
def test_new_sizes_stop_compiling(order, computes):
    """A size picks among a few tiles and vector widths, and is itself never compiled in."""
    pick = random.Random(0).randint
    sizes = [((pick(16, 512), pick(16, 512)), pick(1, 16)) for _ in range(300)]
    cases = [replace(DENSE, size=size, batch=batch, order=order) for size, batch in sizes]
    variants = [set(builds("implicit_gemm", case, computes, GPUS["sm_90"])) for case in cases]
    assert len(set().union(*variants)) <= (30 if order == "first" else 8)


@pytest.mark.parametrize("computes", Pass, ids=lambda computes: computes.value)
@pytest.mark.parametrize(("name", "most"), [("depthwise", 6), ("strip_gemm", 9)])
def test_new_sizes_of_a_depthwise_layer_stop_compiling(name, most, computes):
    pick = random.Random(0).randint
    layer = Case((), (1, 1), kernel=7, before=3, groups=96, order="first", bias=False)
    sizes = [((pick(64, 512), pick(64, 512)), pick(1, 16)) for _ in range(150)]
    cases = [replace(layer, size=size, batch=batch) for size, batch in sizes]
    variants = [set(builds(name, case, computes, GPUS["sm_90"])) for case in cases]
    assert len(set().union(*variants)) <= most + (computes is Pass.WEIGHT_GRAD)  # and its repair


@pytest.mark.parametrize("computes", [Pass.FORWARD, Pass.WEIGHT_GRAD], ids=lambda c: c.value)
def test_strides_too_long_for_tma_go_by_pointers(computes, compiled):
    case = Case((5, 2160, 3840), (256, 256), before=(0, 1, 1), stride=(2, 1, 1), batch=1)
    kernel = next(
        b for b in builds("implicit_gemm", case, computes, GPUS["sm_90"]) if "gemm" in b.name
    )
    assert "wgmma" in compiled(kernel)[1]


@pytest.mark.parametrize("order", ["first", "last"])
@pytest.mark.parametrize("computes", [Pass.FORWARD, Pass.INPUT_GRAD], ids=lambda c: c.value)
@pytest.mark.parametrize("mode", ["zeros", "reflect", ("replicate", "zeros", "zeros")])
def test_workspace_is_within_one_copy_of_the_layers_tensors(mode, computes, order):
    case = Case((6, 480, 832), (96, 96), before=1, mode=mode, batch=1, order=order)
    problem, algorithm = case.problem(computes, GPUS["sm_90"]), ALGORITHMS["implicit_gemm"]
    workspace = algorithm.prepare(problem, algorithm.configs(problem)[0]).workspace_bytes
    tensors = (problem.input, problem.weight, problem.output)
    assert workspace <= sum(tensor.numel for tensor in tensors) * case.dtype.itemsize


@pytest.mark.parametrize("computes", Pass, ids=lambda computes: computes.value)
@pytest.mark.parametrize(
    "layer",
    [STEM, Case((), (1, 1), 7, before=3, groups=96), Case((), (4, 4), before=1, groups=32)],
    ids=["stem", "depthwise", "grouped"],
)
def test_sizes_of_one_alignment_share_their_strip_kernel(layer, computes):
    pick = random.Random(0).randint
    for remainder in (0, 2, 7):
        sizes = [((pick(200, 900), 16 * pick(12, 60) + remainder), pick(32, 64)) for _ in range(12)]
        cases = [replace(layer, size=size, batch=batch, order="first") for size, batch in sizes]
        found = {b for case in cases for b in builds("strip_gemm", case, computes, GPUS["sm_90"])}
        narrow = [b for b in found if "strip_gemm" in b.name and "'i64" not in repr(b.signature)]
        assert len(narrow) == 1


@pytest.mark.parametrize(
    ("earlier", "kernel"),
    [
        ("device.gpu.copy:copy_tiles", "convolution.gemm.forward:conv_gemm"),
        ("convolution.direct.gpu:conv_direct", "convolution.repair:repair_conv"),
    ],
    ids=["callee", "module.callee"],
)
def test_key_on_disk_does_not_depend_on_what_was_compiled_before(earlier, kernel, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with ProcessPoolExecutor(2, get_context("spawn"), max_tasks_per_child=1) as pool:
        alone, later = pool.map(last_cache_key, [[kernel], [earlier, kernel]])
    assert alone == later


def test_parameters_are_those_that_the_compiled_kernels_take(compiled):
    """We launch them ourselves, so a Triton that passes arguments otherwise would go unnoticed."""
    problem = replace(DENSE, stride=2, order="first").problem(Pass.FORWARD, GPUS["sm_90"])
    algorithm, recorder = ALGORITHMS["implicit_gemm"], Recorder(problem.device)
    algorithm.lower(recorder, LayerViews.of(problem), algorithm.configs(problem)[0])
    for launch in recorder.launches:
        entry = re.search(r"\.entry \w+\((.*?)\)", compiled(launch.build)[1], re.DOTALL)[1]
        declared = entry.split(",")
        for text, parameter in zip(declared, launch.parameters, strict=True):
            assert ("[128]" in text) == isinstance(parameter, Descriptor)
            assert ".ptr" in text or not isinstance(parameter, View)
        assert all(".ptr" in text for text in declared[-2:])
