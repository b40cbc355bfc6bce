"""Every GPU kernel compiles. CI repeats this under each Triton that users may have."""

import functools
import itertools
import sys
from dataclasses import replace

import pytest
import torch

import convolt
from convolt import ndimage
from convolt.convolution.problem import Pass
from convolt.convolution.quantize import QuantizeProblem, gpu
from convolt.convolution.select import ALGORITHMS
from convolt.core.devices import describe
from convolt.core.dtypes import FP8
from convolt.core.epilogue import Norm
from convolt.core.plans import forget_plans
from convolt.core.views import Operand
from convolt.memory_order.algorithms import CopyProblem, Triton
from convolt.tools.bench.switches import launching_nothing
from convolt.upsampling import upsample
from convolution.kernels.kernel_cases import GPUS, Case, all_kernels, with_epilogue
from norm.norm_checks import ordered
from sliding import test_compiling as windows

H100 = GPUS["sm_90"]
THIN = Case((33, 33), (3, 4), before=1, batch=8, order="first")
WIDE = Case((33, 33), (64, 64), before=1, batch=8, dtype=torch.bfloat16)


def convolution(name, case):
    algorithm, problems = ALGORITHMS[name], [case.problem(each, H100) for each in Pass]
    term = case.operand(problems[0].output.shape[1:2])
    epilogue = {"scale": term, "residual": problems[0].output, "activation": "silu"}
    problems[0] = with_epilogue(problems[0], norm=Norm(term, term, term, None, 1e-5), **epilogue)
    return [
        b for each in problems for b in algorithm.prepare(each, algorithm.configs(each)[0]).builds
    ]


def launched_on_an_h100(call):
    """The kernels that a call on CPU tensors would launch there."""
    pretended = replace(H100, torch_device=torch.device("cpu"))
    all_kernels()  # imports their launchers
    modules = [each for name, each in sys.modules.items() if name.startswith("convolt.")]
    with pytest.MonkeyPatch.context() as patch, launching_nothing() as found:
        for module in modules:
            if vars(module).get("describe") is describe:
                patch.setattr(module, "describe", lambda _: pretended)
        forget_plans()
        call()
    forget_plans()
    return found


def filtering(source, target):
    image, modes = torch.ones(40, 40, dtype=source), ("reflect", "zeros")
    return launched_on_an_h100(
        lambda: convolt.gaussian_blur(image, 5, padding_mode=modes, out_dtype=target)
    )


def filtering_as_scipy():
    volume = torch.ones(4, 40, 40)

    def call():
        ndimage.gaussian_gradient_magnitude(volume, 1, mode="mirror")
        ndimage.laplace(volume.double(), mode=("wrap", "constant", "reflect"))
        ndimage.uniform_filter(volume.short(), (1, 50, 70))

    return launched_on_an_h100(call)


def pooling():
    found = [windows.build(name, windows.STEM, False) for name in windows.MAPS]
    return [*found, windows.build("average-backward", replace(windows.STEM, kernel=9), True)]


def deformable():
    shapes = (2, 32, 16, 16), (2, 18, 14, 14), (32, 32, 3, 3), (32,), (2, 9, 14, 14)
    *tensors, mask = (torch.ones(s, dtype=torch.float16, requires_grad=True) for s in shapes)
    return launched_on_an_h100(lambda: convolt.deform_conv(*tensors, mask=mask).sum().backward())


def folding():
    shapes = (1, 64, 8, 8), (64, 64, 3, 3)
    x, w = (torch.ones(s, dtype=torch.bfloat16, requires_grad=True) for s in shapes)
    found = launched_on_an_h100(lambda: convolt.conv(x, w, None, 1, 1, upsample=2).sum().backward())
    return [build for build in found if build.name == "fold_taps"]


def upsampling():
    first, last = (
        ordered(torch.ones(2, 32, 4, 6, 8), o).requires_grad_() for o in ("first", "last")
    )

    def call():
        for y in (upsample(first, (2, 1, 2), True), upsample(last, (1, 2, 2), False)):
            y.backward(y)

    return launched_on_an_h100(call)


def normalizing(order):
    """With odd sizes and more channels than a tile holds in one order, and aligned in the other."""
    shape = (2, 64, 16, 16) if order == "last" else (2, 1030, 7, 7)
    x, skip = (ordered(torch.ones(shape).bfloat16(), order).requires_grad_() for _ in range(2))
    weight, bias = (torch.ones(shape[1], requires_grad=True) for _ in range(2))
    running, affine = (torch.zeros(shape[1]), torch.ones(shape[1])), (weight, bias)

    def call():
        results = [convolt.batch_norm(x, *running, *affine, True, residual=skip, activation="relu")]
        if order == "last":
            results.append(convolt.group_norm(x, 2, residual=skip, activation="silu"))
            results.append(convolt.channel_norm(x, *affine, activation="gelu"))
        else:
            results.append(convolt.batch_norm(x, *running, activation=("leaky_relu", 0.2)))
            results.append(convolt.channel_norm(x, center=False, residual=skip, activation="mish"))
        for result in results:
            torch.autograd.grad(result, (x, skip, *affine), result, allow_unused=True)

    return launched_on_an_h100(call)


def causal(order):
    """Packed and with states, in the backward pass's two ways of walking."""
    x = ordered(torch.ones(1, 8, 32).bfloat16(), order).requires_grad_()
    weight, state, starts = torch.ones(8, 4), torch.ones(2, 8, 3), torch.tensor([0, 5, 32])
    packing = {"cu_seqlens": starts} if order == "last" else {"seq_idx": x[:, 0].long()}

    def call():
        settings = {"initial_states": state, "activation": "silu", **packing}
        results = convolt.causal_conv1d_fn(x, weight, return_final_states=True, **settings)
        torch.autograd.grad(results, x, results)

    return launched_on_an_h100(call)


def causal_without_options():
    """The interpreter accepts code that does not compile, so each branch on None needs a build."""
    x, weight = torch.ones(2, 8, 32).bfloat16().requires_grad_(), torch.ones(8, 4)
    indices = None, torch.arange(2)

    def call():
        result = convolt.causal_conv1d_fn(x, weight)
        result.backward(result)
        for each in itertools.product(indices, indices):
            convolt.causal_conv1d_update(x.detach(), torch.ones(2, 8, 3), weight, None, None, *each)

    return launched_on_an_h100(call)


def quantizing_and_copying():
    input, scale = Operand.dense((2, 3, 16, 16), torch.float16), Operand.dense((8,), torch.float32)
    first, last = (Operand.dense(input.shape, torch.uint8, order) for order in (False, True))
    return [
        *gpu.prepare(QuantizeProblem(input, None, scale, FP8, device=H100)).builds,
        *gpu.prepare(QuantizeProblem(input, None, None, torch.int8, device=H100)).builds,
        *Triton().prepare(CopyProblem(first, last, device=H100), None).builds,
    ]


RECIPES = {
    "implicit_gemm": functools.partial(convolution, "implicit_gemm", WIDE),
    "banded": functools.partial(convolution, "banded", WIDE),
    "strip_gemm": functools.partial(convolution, "strip_gemm", THIN),
    "depthwise": functools.partial(convolution, "depthwise", replace(THIN, channels=(1, 1))),
    "direct": functools.partial(convolution, "direct", THIN),
    "winograd": functools.partial(convolution, "winograd", replace(WIDE, kernel=(3, 1))),
    "filter-uint8": functools.partial(filtering, torch.uint8, torch.uint8),
    "filter-float16": functools.partial(filtering, torch.float16, torch.float32),
    "filter-int32": functools.partial(filtering, torch.int32, torch.int32),
    "filter-terms-stencil-box": filtering_as_scipy,
    "pooling": pooling,
    "deformable": deformable,
    "folding": folding,
    "upsampling": upsampling,
    "norms-first": functools.partial(normalizing, "first"),
    "norms-last": functools.partial(normalizing, "last"),
    "causal-first": functools.partial(causal, "first"),
    "causal-last": functools.partial(causal, "last"),
    "causal-plain": causal_without_options,
    "quantizing": quantizing_and_copying,
}


def test_the_recipes_reach_every_kernel():
    assert {build.name for recipe in RECIPES.values() for build in recipe()} == all_kernels()


@pytest.mark.parametrize("name", RECIPES)
def test_kernels_compile_and_fit(name, compiled):
    for build in RECIPES[name]():
        shared_bytes, ptx = compiled(build)
        assert shared_bytes <= H100.shared_bytes and f".entry {build.name}" in ptx
