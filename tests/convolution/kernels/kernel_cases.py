"""Problems built by hand, and their check against the float64 reference."""

import importlib
import pkgutil
import re
from dataclasses import dataclass, replace
from pathlib import Path

import torch

import convolt
from convolt.compat.triton import hash_callees_first
from convolt.convolution import reference
from convolt.convolution.problem import ConvProblem, Pass
from convolt.convolution.select import ALGORITHMS
from convolt.core.devices import Device, describe
from convolt.core.epilogue import Epilogue
from convolt.core.geometry import Window
from convolt.core.reference import Guarded
from convolt.core.views import Operand
from convolt.runtime.compiler import compile_kernel

# The largest error allowed, as a share of the largest value of the result.
TOLERANCE = {torch.float16: 1e-3, torch.bfloat16: 8e-3, torch.float32: 2e-5, torch.float64: 1e-13}
TF32_TOLERANCE = 2e-3

CUDA = torch.device("cuda", 0)
GPUS = {
    "sm_80": Device(CUDA, "A100", 80, 108, 163 * 1024),
    "sm_89": Device(CUDA, "L4", 89, 58, 99 * 1024),
    "sm_90": Device(CUDA, "H100", 90, 132, 227 * 1024, has_tma=True),
    "sm_100": Device(CUDA, "B200", 100, 148, 227 * 1024, has_tma=True),
}


@dataclass(frozen=True)
class Case:
    """A layer. Per-axis fields take one value for all axes."""

    size: tuple
    channels: tuple = (16, 16)  # in and out, of a group
    kernel: object = 3
    stride: object = 1
    dilation: object = 1
    before: object = 0
    after: object = None  # the same as before
    mode: object = "zeros"
    groups: int = 1
    batch: int = 2
    flip: bool = False
    bias: bool = True
    order: str = "last"  # "first", "last", or "gaps": misaligned, with no contiguous axis
    dtype: torch.dtype = torch.float16
    tf32: bool = False

    @property
    def window(self):
        after = self.before if self.after is None else self.after
        fields = (self.kernel, self.stride, self.dilation, self.before, after, self.mode)
        rank = len(self.size)
        return Window(*(f if isinstance(f, tuple) else (f,) * rank for f in fields), self.flip)

    def problem(self, computes, device):
        in_channels, out_channels = self.channels
        shapes = (
            (self.batch, self.groups * in_channels, *self.size),
            (self.groups * out_channels, in_channels, *self.window.kernel),
            (self.batch, self.groups * out_channels, *self.window.output_size(self.size)),
        )
        operands = [self.operand(shape) for shape in shapes]
        bias = self.operand(shapes[0 if computes is Pass.INPUT_GRAD else 2][1:2])
        epilogue = Epilogue(bias if self.bias else None)
        layer = computes, self.window, self.groups, *operands
        return ConvProblem(*layer, epilogue, tf32=self.tf32, device=device)

    def operand(self, shape):
        dense = Operand.dense(shape, self.dtype, self.order == "last" and len(shape) > 1)
        if self.order == "gaps":
            strides = tuple(2 * stride for stride in dense.strides)
            return replace(dense, strides=strides, aligned=False)
        return dense


def random_tensor(operand, device):
    return Guarded(operand, device).tensor.copy_(torch.randn(operand.shape, device=device))


def with_epilogue(problem, **terms):
    return replace(problem, epilogue=problem.epilogue._replace(**terms))


def expected(problem, first, second, bias):
    geometry = (first.double(), second.double(), problem.window, problem.groups)
    if problem.computes is Pass.WEIGHT_GRAD:
        return reference.weight_grad(*geometry, problem.weight.shape)
    if problem.computes is Pass.FORWARD:
        result = reference.forward(*geometry)
    else:
        result = reference.input_grad(*geometry, problem.input.shape)
    return result if bias is None else result + bias.double().view(-1, *[1] * problem.window.rank)


def problem_on(case, computes, device, *, tma=True):
    """Without `tma`, the problem is planned as for an Ampere, and still runs here."""
    described = describe(device)
    return case.problem(computes, described if tma else replace(described, has_tma=False))


def check(name, problem, configs=None, tolerance=None):
    """Run each configuration, by default the first, and compare it with the reference."""
    algorithm, dtype, device = ALGORITHMS[name], problem.dtype, problem.device.torch_device
    assert algorithm.why_not(problem) is None
    first, second = (random_tensor(operand, device) for operand in problem.inputs)
    bias = problem.bias and random_tensor(problem.bias, device)
    want = expected(problem, first, second, bias)
    tolerance = tolerance or (TF32_TOLERANCE if problem.tf32 else TOLERANCE[dtype])
    for config in configs or algorithm.configs(problem)[:1]:
        out, bias_grad = Guarded(problem.result, device), None
        if problem.bias and problem.computes is Pass.WEIGHT_GRAD:
            bias_grad = Guarded(problem.bias, device)
            bias = bias_grad.tensor
        algorithm.prepare(problem, config).run(first, second, out.tensor, None, bias)
        assert_filled(out, want, tolerance * want.abs().max().item(), config)
        if bias_grad:
            terms = second.double().transpose(0, 1).flatten(1)
            scale = max(terms.norm(dim=1).max().item(), terms.sum(1).abs().max().item())
            assert_filled(bias_grad, terms.sum(1), TOLERANCE[dtype] * scale, config)


def assert_filled(out, want, tolerance, config):
    error = (out.tensor.double() - want).abs().max().item()
    assert error <= tolerance, f"{config} is off by {error}"
    assert out.wipe(), f"{config} wrote outside"


def shared_bytes_and_ptx(build):
    compiled = compile_kernel(build)
    return compiled.metadata.shared, compiled.asm["ptx"]


def is_pipelined(ptx, operands=2):
    """Whether TMA loads tiles ahead of the loop as well as in it. Triton gives up silently."""
    return len(re.findall(r"cp\.async\.bulk\.tensor\.\dd\.shared", ptx)) >= 3 * operands


def last_cache_key(kernels):
    return [hash_callees_first(pkgutil.resolve_name(f"convolt.{k}")) for k in kernels][-1]


def all_kernels():
    """The names of the Triton functions that no other one calls."""
    root = Path(convolt.__file__).parent
    paths = (path for path in root.rglob("*.py") if "@triton.jit" in path.read_text())
    names = [".".join(path.relative_to(root.parent).with_suffix("").parts) for path in paths]
    members = [each for name in names for each in vars(importlib.import_module(name)).values()]
    functions = [each.fn for each in members if hasattr(each, "warmup") and hasattr(each, "fn")]
    called = {name for function in functions for name in function.__code__.co_names}
    return {function.__name__ for function in functions} - called
