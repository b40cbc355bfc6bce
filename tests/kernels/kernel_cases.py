"""Problems built by hand, and their check against the float64 reference."""

import importlib
import pkgutil
import re
from dataclasses import dataclass, replace

import torch

from convolt.algorithms.registry import ALGORITHMS
from convolt.kernels import gpu
from convolt.problems.conv import ConvProblem, Pass
from convolt.problems.device import Device
from convolt.problems.operand import Operand
from convolt.problems.window import Window
from convolt.reference import conv as reference
from convolt.runtime.compiler import _hash_callees_first, compile_kernel
from convolt.runtime.devices import describe
from convolt.runtime.guarded import Guarded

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
        operands = [self._operand(shape) for shape in shapes]
        problem = ConvProblem(
            computes, self.window, self.groups, *operands, None, self.dtype, device, self.tf32
        )
        biased = problem.input if computes is Pass.INPUT_GRAD else problem.output
        return replace(problem, bias=self._operand(biased.shape[1:2])) if self.bias else problem

    def _operand(self, shape):
        dense = Operand.dense(shape, channels_last=self.order == "last" and len(shape) > 1)
        if self.order == "gaps":
            return Operand(shape, tuple(2 * stride for stride in dense.strides), aligned=False)
        return dense


def random_tensor(operand, dtype, device):
    return Guarded(operand, dtype, device).tensor.copy_(torch.randn(operand.shape, device=device))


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


def check(name, problem, configs=None):
    """Run each configuration, by default the first, and compare it with the reference."""
    algorithm, dtype, device = ALGORITHMS[name], problem.dtype, problem.device.torch_device
    assert algorithm.why_not(problem) is None
    first, second = (random_tensor(operand, dtype, device) for operand in problem.operands)
    bias = problem.bias and random_tensor(problem.bias, dtype, device)
    want = expected(problem, first, second, bias)
    tolerance = TF32_TOLERANCE if problem.tf32 else TOLERANCE[dtype]
    for config in configs or algorithm.configs(problem)[:1]:
        prepared = algorithm.prepare(problem, config)
        out = Guarded(problem.result, dtype, device)
        if prepared.sums_bias:
            sums = Guarded(problem.bias, dtype, device)
            bias = sums.tensor
        prepared.run(first, second, bias, out.tensor)
        assert_filled(out, want, tolerance * want.abs().max().item(), config)
        if prepared.sums_bias:
            terms = second.double().transpose(0, 1).flatten(1)
            scale = max(terms.norm(dim=1).max().item(), terms.sum(1).abs().max().item())
            assert_filled(sums, terms.sum(1), TOLERANCE[dtype] * scale, config)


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
    return [_hash_callees_first(pkgutil.resolve_name(f"convolt.kernels.gpu.{k}")) for k in kernels][
        -1
    ]


def all_kernels():
    """The names of the Triton functions that no other one calls."""
    names = [f"{gpu.__name__}.{module.name}" for module in pkgutil.iter_modules(gpu.__path__)]
    members = [each for name in names for each in vars(importlib.import_module(name)).values()]
    functions = [each.fn for each in members if hasattr(each, "warmup") and hasattr(each, "fn")]
    called = {name for function in functions for name in function.__code__.co_names}
    return {function.__name__ for function in functions} - called
