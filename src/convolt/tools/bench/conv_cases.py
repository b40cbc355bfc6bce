"""The cases of convolutions and the other sliding windows, and of changes of memory order."""

import importlib.util
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import convolt
from convolt.core.reference import worst_error
from convolt.deform import reference as deform
from convolt.memory_order import api as memory_order
from convolt.patches import reference as patches
from convolt.pooling.reference import max_pool, sum_pool
from convolt.runtime.compiler import KernelBuild
from convolt.tools.bench import oracle
from convolt.tools.bench.case import (
    Case,
    ConvOperands,
    LayerCases,
    backward_call,
    plan_of,
    randomize,
    reordered,
    worst_of,
)
from convolt.tools.bench.layers import BenchLayer, ConvLayer, DeformLayer, WindowLayer
from convolt.tools.bench.switches import convolutions_use_tf32, launching_nothing

_OFFSET_PIXELS = 2.0  # their deviation, which is about that of trained layers
_DEFORM_ALLOWANCE = 4  # samples and their gradients are rounded on their way to the tensor cores


def convolt_call(layer: ConvLayer, pass_name: str, operands: ConvOperands) -> partial[Tensor]:
    """The call of a public function; its `func`, `args` and `keywords` suit `convolt.plan`."""
    x, weight, grad_y = operands.input, operands.weight, operands.grad_output

    def bind(function: Callable[..., Tensor], *args: object, **more: object) -> partial[Tensor]:
        geometry = {"stride": layer.stride, "padding": layer.padding, "dilation": layer.dilation}
        return partial(function, *args, groups=layer.groups, **geometry, **more)

    match pass_name, layer.transposed:
        case "forward", False:
            return bind(convolt.conv, x, weight, operands.bias)
        case "input_grad", False:
            return bind(convolt.grad.conv_input, layer.input, weight, grad_y)
        case "weight_grad", False:
            return bind(convolt.grad.conv_weight, x, layer.weight, grad_y)
        case "forward", True:
            extra = layer.output_padding
            return bind(convolt.conv_transpose, x, weight, operands.bias, output_padding=extra)
        case "input_grad", True:
            return bind(convolt.conv, grad_y, weight)
        case "weight_grad", True:
            return bind(convolt.grad.conv_weight, grad_y, layer.weight, x)
    raise ValueError(f"A convolution has no pass {pass_name!r}.")


@dataclass
class ConvCases(LayerCases[ConvLayer]):
    # The latest pass's, which both orders share.
    _expected: dict[str, Tensor] = field(default_factory=dict, init=False)

    @cached_property
    def _operands(self) -> ConvOperands:
        return ConvOperands.random(self.layer, self.dtype, self.device)

    def builds(self, pass_name: str, order: str) -> tuple[KernelBuild, ...]:
        operands = ConvOperands.empty(self.layer, self.dtype, self.device, order)
        return plan_of(convolt_call(self.layer, pass_name, operands)).builds

    def case(self, pass_name: str, order: str) -> Case:
        layer, dtype = self.layer, self.dtype
        operands = self._operands if order == "first" else self._operands.reordered(order)
        call = convolt_call(layer, pass_name, operands)
        algorithm = plan_of(call).algorithm
        tf32 = convolutions_use_tf32(self.device)
        moved_bytes = layer.elements * dtype.itemsize
        return Case(
            algorithm=algorithm,
            convolt=call,
            torch=oracle.torch_call(layer, pass_name, operands),
            error=partial(self._error, pass_name),
            tolerance=oracle.tolerance(dtype, tf32=tf32, algorithm=algorithm),
            operand_bytes=sum(each.nbytes for each in call.args if isinstance(each, Tensor)),
            floor_us=lambda _, ceilings: ceilings.floor_us(moved_bytes, layer.flops, dtype),
        )

    def _error(self, pass_name: str, result: Tensor) -> float:
        if pass_name not in self._expected:
            self._expected.clear()
            self._expected[pass_name] = oracle.expected(self.layer, pass_name, self._operands)
        return worst_error(result, self._expected[pass_name])


class LayoutCases(LayerCases[BenchLayer]):
    def builds(self, pass_name: str, order: str) -> tuple[KernelBuild, ...]:
        source = self.empty(self.layer.input, order)
        return convolt.plan(getattr(memory_order, pass_name), source).builds

    def case(self, pass_name: str, order: str) -> Case:
        source = randomize(self.empty(self.layer.input, order))
        to_last = pass_name == "to_channels_last"

        def by_torch() -> Tensor:
            # Torch has no channels-last format in 1-D; in the other ranks this is the same copy.
            return source.movedim(1, -1).contiguous() if to_last else source.contiguous()

        def error(result: Tensor) -> float:
            ordered = (result.movedim(1, -1) if to_last else result).is_contiguous()
            return 0.0 if ordered and torch.equal(result, source) else float("inf")

        algorithm = convolt.plan(getattr(memory_order, pass_name), source).algorithm
        return Case(
            algorithm="vendor" if algorithm == "torch" else algorithm,
            convolt=partial(getattr(convolt, pass_name), source),
            torch=by_torch,
            error=error,
            tolerance=0.0,
            operand_bytes=source.nbytes,
            floor_us=lambda timer, _: timer(source.clone),
        )


class _WindowCases(LayerCases[WindowLayer]):
    @property
    def _settings(self) -> dict[str, Any]:
        return {key: getattr(self.layer, key) for key in ("kernel_size", "stride", "padding")}

    @property
    def _moved_bytes(self) -> int:
        return (math.prod(self.layer.input) + math.prod(self.layer.output)) * self.dtype.itemsize

    def _case(
        self,
        algorithm: str,
        calls: Sequence[Any],
        operand: Tensor,
        expected: Callable[[], Tensor],
        **more: Any,
    ) -> Case:
        return Case(
            algorithm=algorithm,
            convolt=calls[0],
            torch=calls[1],
            error=lambda result: worst_of(result, [expected()]),
            tolerance=oracle.tolerance(self.dtype, algorithm=algorithm),
            operand_bytes=operand.nbytes,
            floor_us=lambda _, ceilings: ceilings.floor_us(self._moved_bytes, 0, self.dtype),
            **more,
        )


class PatchCases(_WindowCases):
    """The order is the image's. PyTorch has both operators in 2-D only."""

    def case(self, pass_name: str, order: str) -> Case:
        layer, size = self.layer, self.layer.input[2:]
        if pass_name == "unfold":
            operand = randomize(self.empty(layer.input, order))
            calls = [partial(each.unfold, operand, **self._settings) for each in (convolt, F)]
            expected = partial(patches.unfold, operand, layer.window)
        else:
            operand = randomize(self.empty(layer.output, "first")).flatten(2)
            calls = [partial(each.fold, operand, size, **self._settings) for each in (convolt, F)]
            if order == "last":
                calls[0] = partial(calls[0], layout=f"N{'DHW'[-len(size) :]}C")
            expected = partial(patches.fold, operand, layer.window, size)
        ours, theirs = calls[0], calls[1] if len(size) == 2 else None
        call = (lambda: ours().movedim(-1, 1)) if "layout" in ours.keywords else ours
        peers = {"copy": self._copy}
        return self._case(plan_of(ours).algorithm, (call, theirs), operand, expected, peers=peers)

    def _copy(self) -> Callable[[], Tensor]:
        """Moves as many bytes."""
        source = randomize(self.empty((self._moved_bytes // 2 // self.dtype.itemsize,), "first"))
        return partial(torch.empty_like(source).copy_, source)


class PoolCases(_WindowCases):
    def case(self, pass_name: str, order: str) -> Case:
        layer = self.layer
        x = randomize(self.empty(layer.input, order)).requires_grad_(pass_name != "inference")
        pools = getattr(convolt, layer.op), getattr(F, f"{layer.op}{len(layer.stride)}d")
        calls: list[Any] = [partial(pool, x, **self._settings) for pool in pools]
        algorithm = plan_of(calls[0]).algorithm.replace("torch", "vendor")
        if pass_name != "backward":
            return self._case(algorithm, calls, x, lambda: self._exact(x.detach()))

        grad = randomize(self.empty(layer.output, order), seed=1)

        def expected() -> Tensor:
            wide = x.detach().double().requires_grad_()
            return torch.autograd.grad(self._exact(wide), wide, grad.double())[0]

        calls = [backward_call(call(), [x], grad) for call in calls]
        return self._case(algorithm, calls, grad, expected)

    def _exact(self, x: Tensor) -> Tensor:
        window = self.layer.window
        if self.layer.op == "max_pool":
            return max_pool(x, window)[0]
        return sum_pool(x, window) / math.prod(window.kernel)


class DeformCases(LayerCases[DeformLayer]):
    """The peer is torchvision, where that is installed and can run the layer."""

    def builds(self, pass_name: str, order: str) -> tuple[KernelBuild, ...]:
        operands, grad = self._operands(order)
        call = self._bind(convolt.deform_conv, operands, self.layer.padding)
        builds = plan_of(call).builds
        if pass_name == "forward" or not builds:
            return builds
        inputs = [each.requires_grad_() for each in operands if each is not None]
        with launching_nothing() as found:  # no plan shows the backward pass
            torch.autograd.grad(call(), inputs, grad)
        return tuple(found)

    def case(self, pass_name: str, order: str) -> Case:
        layer, dtype, window = self.layer, self.dtype, self.layer.window
        operands, grad = self._operands(order)
        is_backward = pass_name == "backward"
        inputs = [each.requires_grad_(is_backward) for each in operands if each is not None]
        calls: list[Any] = [self._bind(convolt.deform_conv, operands, layer.padding)]
        algorithm = plan_of(calls[0]).algorithm
        suits_peer = window.rank == 2 and window.before == window.after and dtype != torch.bfloat16
        if suits_peer and importlib.util.find_spec("torchvision"):
            from torchvision.ops import deform_conv2d

            calls.append(self._bind(deform_conv2d, operands, window.before))
        if is_backward:
            calls = [backward_call(call(), inputs, grad) for call in calls]
        operand_bytes, passes = sum(each.nbytes for each in inputs), 1 + is_backward
        tf32 = convolutions_use_tf32(self.device)
        return Case(
            algorithm=algorithm,
            convolt=calls[0],
            torch=calls[1] if calls[1:] else None,
            error=lambda result: worst_of(result, self._exact(operands, grad, is_backward)),
            tolerance=_DEFORM_ALLOWANCE * oracle.tolerance(dtype, tf32=tf32),
            operand_bytes=operand_bytes,
            floor_us=lambda _, ceilings: ceilings.floor_us(
                passes * operand_bytes + grad.nbytes, passes * layer.flops, dtype
            ),
        )

    def _operands(self, order: str) -> tuple[list[Tensor | None], Tensor]:
        """(input, offset, weight, bias, mask), and the result's gradient."""
        layer = self.layer
        plain = ConvOperands.random(layer, self.dtype, self.device, order)
        batch, _, *size = layer.output
        taps = layer.offset_groups * math.prod(self.layer.window.kernel)
        offset = randomize(plain.input.new_empty(batch, taps * len(size), *size), 5, _OFFSET_PIXELS)
        mask = reordered(randomize(offset.new_empty(batch, taps, *size), 6).sigmoid(), order)
        tensors = plain.input, reordered(offset, order), plain.weight, plain.bias
        return [*tensors, mask if layer.mask else None], plain.grad_output

    def _bind(self, function: Any, operands: Sequence[Tensor | None], padding: Any) -> partial[Any]:
        *tensors, mask = operands
        return partial(function, *tensors, self.layer.stride, padding, self.layer.dilation, mask)

    def _exact(
        self, operands: Sequence[Tensor | None], grad: Tensor, is_backward: bool
    ) -> list[Tensor]:
        """One image at a time, since the reference keeps a dozen copies of the columns."""
        wide: list[Any] = [each if each is None else each.detach().double() for each in operands]
        inputs = [each.requires_grad_(is_backward) for each in wide if each is not None]
        (input, offset, weight, bias, mask), window, results = wide, self.layer.window, []
        for index in range(self.layer.input[0]):
            own = slice(index, index + 1)
            own_mask = None if mask is None else mask[own]
            result = deform.forward(input[own], offset[own], weight, bias, own_mask, window)
            if is_backward:
                torch.autograd.backward(result, grad[own].double())
            results.append(result.detach())
        return [each.grad for each in inputs] if is_backward else [torch.cat(results)]
