"""The cases of convolutions, and of changes of memory order."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial

import torch
from torch import Tensor

import convolt
from convolt.core.reference import worst_error
from convolt.memory_order import api as memory_order
from convolt.runtime.compiler import KernelBuild
from convolt.tools.bench import oracle
from convolt.tools.bench.case import Case, LayerCases, plan_of
from convolt.tools.bench.layers import BenchLayer, ConvLayer
from convolt.tools.bench.operands import ConvOperands, randomize
from convolt.tools.bench.switches import convolutions_use_tf32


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
            tolerance=oracle.tolerance(dtype, tf32=tf32, vendor=algorithm == "vendor"),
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
