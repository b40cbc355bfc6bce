"""For each operator: the calls to compare, and how to judge the result."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import convolt
from convolt.core.reference import worst_error
from convolt.memory_order import api as memory_order
from convolt.plans import CallPlan
from convolt.runtime.compiler import KernelBuild
from convolt.tools.bench import blur_oracle, oracle
from convolt.tools.bench.blur_inputs import BlurInput, noise, read_photos, tilings
from convolt.tools.bench.blur_peers import PEERS
from convolt.tools.bench.calls import convolt_call, torch_call
from convolt.tools.bench.case import Case, Cases
from convolt.tools.bench.layers import BlurLayer, ConvLayer, DeformLayer, Layer, WindowLayer
from convolt.tools.bench.operands import ConvOperands, empty, randomize
from convolt.tools.bench.switches import convolutions_use_tf32
from convolt.tools.bench.window_cases import DeformCases, PatchCases, PoolCases


def cases_of(
    layer: Layer, dtype: torch.dtype, device: torch.device, photos: Sequence[str] = ()
) -> Cases:
    if isinstance(layer, BlurLayer):
        return _BlurCases(layer, dtype, device, photos)
    if isinstance(layer, WindowLayer):
        return (PatchCases if layer.op == "unfold" else PoolCases)(layer, dtype, device)
    if isinstance(layer, DeformLayer):
        return DeformCases(layer, dtype, device)
    if isinstance(layer, ConvLayer):
        return _ConvCases(layer, dtype, device)
    return _LayoutCases(layer, dtype, device)


def _plan(call: functools.partial[Any]) -> CallPlan:
    return convolt.plan(call.func, *call.args, **call.keywords)


class _ConvCases:
    def __init__(self, layer: ConvLayer, dtype: torch.dtype, device: torch.device) -> None:
        self._layer = layer
        self._dtype = dtype
        self._device = device
        self._expected: dict[str, Tensor] = {}  # the latest pass's, which both orders share

    @functools.cached_property
    def _operands(self) -> ConvOperands:
        return ConvOperands.random(self._layer, self._dtype, self._device)

    def builds(self, pass_name: str, order: str) -> tuple[KernelBuild, ...]:
        operands = ConvOperands.empty(self._layer, self._dtype, self._device, order)
        return _plan(convolt_call(self._layer, pass_name, operands)).builds

    def case(self, pass_name: str, order: str) -> Case:
        layer, dtype = self._layer, self._dtype
        operands = self._operands if order == "first" else self._operands.reordered(order)
        call = convolt_call(layer, pass_name, operands)
        algorithm = _plan(call).algorithm
        tf32 = convolutions_use_tf32(self._device)
        moved_bytes = layer.elements * dtype.itemsize
        return Case(
            algorithm=algorithm,
            convolt=call,
            torch=torch_call(layer, pass_name, operands),
            dtype=dtype,
            error=functools.partial(self._error, pass_name),
            tolerance=oracle.tolerance(dtype, tf32=tf32, vendor=algorithm == "vendor"),
            operand_bytes=sum(each.nbytes for each in call.args if isinstance(each, Tensor)),
            floor_us=lambda _, ceilings: ceilings.floor_us(moved_bytes, layer.flops, dtype),
        )

    def _error(self, pass_name: str, result: Tensor) -> float:
        if pass_name not in self._expected:
            self._expected.clear()
            self._expected[pass_name] = oracle.expected(self._layer, pass_name, self._operands)
        return worst_error(result, self._expected[pass_name])


class _LayoutCases:
    def __init__(self, layer: Layer, dtype: torch.dtype, device: torch.device) -> None:
        self._empty = functools.partial(empty, layer.input, dtype, device)

    def builds(self, pass_name: str, order: str) -> tuple[KernelBuild, ...]:
        return convolt.plan(getattr(memory_order, pass_name), self._empty(order)).builds

    def case(self, pass_name: str, order: str) -> Case:
        source = randomize(self._empty(order))
        to_last = pass_name == "to_channels_last"
        change = convolt.to_channels_last if to_last else convolt.to_channels_first

        def by_torch() -> Tensor:
            # Torch has no channels-last format in 1-D; in the other ranks this is the same copy.
            return source.movedim(1, -1).contiguous() if to_last else source.contiguous()

        def error(result: Tensor) -> float:
            ordered = (result.movedim(1, -1) if to_last else result).is_contiguous()
            return 0.0 if ordered and torch.equal(result, source) else float("inf")

        algorithm = convolt.plan(getattr(memory_order, pass_name), source).algorithm
        return Case(
            algorithm="vendor" if algorithm == "torch" else algorithm,
            convolt=functools.partial(change, source),
            torch=by_torch,
            dtype=source.dtype,
            error=error,
            tolerance=0.0,
            operand_bytes=source.nbytes,
            floor_us=lambda timer, _: timer(source.clone),
        )


class _BlurCases:
    def __init__(
        self, layer: BlurLayer, dtype: torch.dtype, device: torch.device, photos: Sequence[str]
    ) -> None:
        self._layers = [layer, layer.uniform()] if layer.min_size else [layer]
        self._dtype = dtype
        self._device = device
        self._photos = photos

    def _inputs(self) -> list[BlurInput]:
        return [BlurInput.empty(layer, self._dtype, self._device) for layer in self._layers]

    def builds(self, pass_name: str, order: str) -> tuple[KernelBuild, ...]:
        plans = [_plan(source.convolt_call()) for source in self._inputs()]
        return tuple(build for plan in plans for build in plan.builds)

    def case(self, pass_name: str, order: str) -> Case:
        device = self._device
        is_noise = pass_name == "random"
        content = noise(device) if is_noise else tilings(read_photos(self._photos), device)
        source, *uniform = (each.fill(content) for each in self._inputs())
        call = source.convolt_call()
        peers = PEERS[device.type]
        return Case(
            algorithm=_plan(call).algorithm,
            convolt=call,
            torch=None,
            dtype=self._dtype,
            error=functools.partial(blur_oracle.error, source),
            tolerance=blur_oracle.tolerance(self._dtype),
            operand_bytes=source.nbytes,
            floor_us=lambda _, ceilings: ceilings.copy_us(source.nbytes),
            peers={name: functools.partial(peer, source) for name, peer in peers.items()},
            uniform=uniform[0].convolt_call() if uniform else None,
        )
