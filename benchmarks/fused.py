"""Check and time epilogues, 8-bit operands, padding and streams on a GPU, one JSON line each.

    python benchmarks/fused.py results.jsonl epilogue eight-bit quantize padding stream

A line holds the microseconds of each variant of one layer. Variants take turns, so that a GPU whose
clock drifts with its temperature treats them alike.
"""

import argparse
import json
import statistics
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import convolt
from convolt.convolution.call import layer_conv
from convolt.convolution.quantize import quantized, quantizing_pays
from convolt.core.activations import ACTIVATIONS, activated
from convolt.core.dtypes import FP8, LARGEST
from convolt.core.reference import worst_error
from convolt.runtime.compiler import compile_in_parallel
from convolt.runtime.timing import Timer
from convolt.tools.bench import oracle
from convolt.tools.bench.case import ConvOperands, empty, randomize, reordered
from convolt.tools.bench.conv_cases import convolt_call
from convolt.tools.bench.layers import ORDERS, ConvLayer, load_suite
from convolt.tools.bench.oracle import torch_call
from convolt.tools.bench.switches import launching_nothing, switched

GPU, BF16 = torch.device("cuda", 0), torch.bfloat16
EIGHT_BITS = {"int8": torch.int8, "fp8": FP8}
SCALE = 2.0**-10
TURNS = 3

Call = Callable[[], Any]
Calls = dict[str, Call]
Lines = Iterator[dict[str, Any]]


def layers(*families: str) -> list[ConvLayer]:
    suite = load_suite("models")
    return [each for each in suite if isinstance(each, ConvLayer) and each.family in families]


def timed(calls: Mapping[str, Call]) -> dict[str, float]:
    timer = Timer(GPU, budget_ms=3)
    with switched(torch.backends.cudnn, "benchmark", True):
        turns = [{name: timer(call) for name, call in calls.items()} for _ in range(TURNS)]
    return {name: round(statistics.median(turn[name] for turn in turns), 1) for name in calls}


def check(result: Tensor, expected: Tensor, tolerance: float = oracle.tolerance(BF16)) -> float:
    error = worst_error(result, expected)
    if error > tolerance:
        raise ArithmeticError(f"a result is off by {error}")
    return error


def in_float32(layer: ConvLayer, operands: ConvOperands) -> Tensor:
    """Operands of up to 16 bits are exact in TF32, so this is float32 arithmetic, and fast."""
    return torch_call(layer, "forward", operands.to(torch.float32))()


def compile_ahead(calls: Iterator[Call]) -> None:
    with launching_nothing() as builds:
        for call in calls:
            call()
    compile_in_parallel(builds)


def without_bias(operands: ConvOperands) -> ConvOperands:
    return replace(operands, bias=None)


def epilogue_calls(layer: ConvLayer, operands: ConvOperands, bias: Tensor) -> Calls:
    bare = convolt_call(layer, "forward", without_bias(operands))
    biased = partial(bare.func, *bare.args[:2], bias, **bare.keywords)
    calls = {"bare": bare} | {name: partial(biased, activation=name) for name in ACTIVATIONS}
    return calls | {"residual": partial(calls["relu"], residual=operands.grad_output)}


def epilogue() -> Lines:
    """Each activation comes with a bias, and the residual with a bias and `relu`."""
    work = list(product(layers("dense1d", "dense2d", "dense3d", "depthwise"), ORDERS))

    def calls_on(make: Callable[..., ConvOperands], layer: ConvLayer, order: str) -> Any:
        operands = without_bias(make(layer, BF16, GPU, order))
        bias = randomize(operands.input.new_empty(layer.output[1]))
        return operands, bias, epilogue_calls(layer, operands, bias)

    with convolt.options(vendor=False):
        compile_ahead(c for each in work for c in calls_on(ConvOperands.empty, *each)[2].values())
        for layer, order in work:
            operands, bias, calls = calls_on(ConvOperands.random, layer, order)
            exact = in_float32(layer, operands).add_(bias.view(-1, *[1] * len(layer.stride)))
            for name in ACTIVATIONS:
                check(calls[name](), activated(exact, name))
            check(calls["residual"](), exact.add_(operands.grad_output).relu_())
            line = {"layer": layer.name, "order": order, "bytes": operands.grad_output.nbytes}
            yield line | timed(calls)


def is_wide_3x3(layer: ConvLayer) -> bool:
    return set(layer.weight[2:]) == {3} and min(layer.weight[:2]) >= 128


def in_eight_bits(operands: ConvOperands, dtype: torch.dtype) -> ConvOperands:
    def levels(values: Tensor) -> Tensor:
        scaled = values.float() * (LARGEST[dtype] / values.abs().max().item())
        return (scaled.round() if dtype is torch.int8 else scaled).to(dtype)

    return ConvOperands(levels(operands.input), levels(operands.weight), None, operands.grad_output)


def bare_cudnn(layer: ConvLayer, operands: ConvOperands) -> Callable[[], Tensor]:
    """One kernel: padding that cuDNN cannot do is written out beforehand."""
    if any(before != after for before, after in layer.padding):
        input = F.pad(operands.input, torch_widths(layer))
        layer = replace(layer, input=tuple(input.shape), padding=((0, 0),) * len(layer.stride))
        operands = replace(operands, input=input)
    return torch_call(layer, "forward", operands)


def torch_widths(layer: ConvLayer) -> list[int]:
    return [width for pair in reversed(layer.padding) for width in pair]


def eight_bit_calls(layer: ConvLayer, levels: ConvOperands) -> tuple[Call, Call]:
    """With a scaled bfloat16 result, and with the bare accumulators."""
    call = convolt_call(layer, "forward", levels)
    scale = torch.full(layer.output[1:2], SCALE, device=GPU)
    return partial(call, scale=scale, out_dtype=BF16), partial(call, out_dtype=torch.float32)


def eight_bit() -> Lines:
    """Channels-last, with a scale for each channel and a bfloat16 result. cuDNN has no bias."""
    work = list(filter(is_wide_3x3, layers("dense2d", "dense3d")))
    compile_ahead(
        call
        for layer, dtype in product(work, EIGHT_BITS.values())
        for call in eight_bit_calls(
            layer, without_bias(ConvOperands.empty(layer, dtype, GPU, "last"))
        )
    )
    for layer in work:
        operands = without_bias(ConvOperands.random(layer, BF16, GPU, "last"))
        calls: Calls = {"cudnn": bare_cudnn(layer, operands)}
        line: dict[str, Any] = {"layer": layer.name}
        for name, dtype in EIGHT_BITS.items():
            levels = in_eight_bits(operands, dtype)
            (calls[name], wide), exact = eight_bit_calls(layer, levels), in_float32(layer, levels)
            check(calls[name](), exact * SCALE, 0.03 if dtype is FP8 else oracle.tolerance(BF16))
            line[f"{name} error"] = (torch.dist(wide(), exact) / exact.norm()).item()
        yield line | timed(calls)


def quantized_layer(
    layer: ConvLayer, operands: ConvOperands, dtype: torch.dtype, order: str
) -> Tensor:
    weight, steps = quantized(operands.weight, None, None, dtype)
    levels, scale = quantized(operands.input, None, steps, dtype)
    settings = (layer.stride, layer.padding, layer.dilation, layer.groups)
    last = order == "last"
    return layer_conv(
        levels, weight, operands.bias, *settings, channels_last=last, scale=scale, out_dtype=BF16
    )


def quantize_calls(layer: ConvLayer, operands: ConvOperands, order: str) -> Calls:
    steps = torch.ones(layer.weight[0], device=GPU)
    calls: Calls = {
        name: partial(quantized_layer, layer, operands, dtype, order)
        for name, dtype in EIGHT_BITS.items()
    }
    return calls | {
        "bf16": convolt_call(layer, "forward", operands),
        "quantizing input": partial(quantized, operands.input, None, steps, FP8),
        "quantizing weight": partial(quantized, operands.weight, None, None, FP8),
    }


def quantize() -> Lines:
    """A whole layer of `accelerate(precision=...)`, quantising included, beside bfloat16."""
    work = list(product(layers("dense1d", "dense2d", "dense3d"), ORDERS))
    compile_ahead(
        call
        for layer, order in work
        for call in quantize_calls(
            layer, ConvOperands.empty(layer, BF16, GPU, order), order
        ).values()
    )
    for layer, order in work:
        operands = ConvOperands.random(layer, BF16, GPU, order)
        calls = quantize_calls(layer, operands, order)
        for name in EIGHT_BITS:
            check(calls[name](), calls["bf16"]().float(), 0.3)
        pays = quantizing_pays(operands.input, layer.weight, layer.stride, layer.groups)
        yield {"layer": layer.name, "order": order, "pays": pays} | timed(calls)


def padding() -> Lines:
    """Replicate padding, beside the same layer with zeros."""
    names = ("sdxl-vae-c128", "sdxl-vae-c512", "nnunet-c128", "nnunet-c32", "mbv-dw3", "x3d-dw3")
    found = layers("dense2d", "dense3d", "thin", "depthwise")
    for layer, order in product([each for each in found if each.name in names], ORDERS):
        operands = ConvOperands.random(layer, BF16, GPU, order)
        zeros = convolt_call(layer, "forward", operands)
        theirs = partial(padded_by_torch, layer)
        ours = partial(zeros, padding_mode="replicate")
        check(ours(), theirs(operands.to(torch.float32)))
        calls = {"zeros": zeros, "convolt": ours, "pytorch": partial(theirs, operands)}
        yield {"layer": layer.name, "order": order} | timed(calls)


def padded_by_torch(layer: ConvLayer, operands: ConvOperands) -> Tensor:
    convolve = (F.conv1d, F.conv2d, F.conv3d)[len(layer.stride) - 1]
    padded = F.pad(operands.input, torch_widths(layer), "replicate")
    return convolve(padded, operands.weight, operands.bias, groups=layer.groups)


def torch_step(x: Tensor, cache: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    padded = F.pad(torch.cat([cache, x], 2), (1, 1, 1, 1, 0, 0), "replicate")
    return F.conv3d(padded, weight, bias), x[:, :, -2:].clone()


def stream() -> Lines:
    """One step of a causal 3x3x3 layer with replicate padding. Both sides copy the next state."""
    shapes = ((1, 128, 4, 256, 256), (1, 256, 4, 120, 208), (1, 512, 2, 64, 64))
    for shape, order in product(shapes, ORDERS):
        x, earlier = (randomize(empty(shape, BF16, GPU, order), seed) for seed in (1, 2))
        layer = convolt.nn.CausalConv3d(shape[1], shape[1], 3, padding_mode="replicate")
        layer.to(GPU, BF16)
        layer.weight.data = reordered(layer.weight.data, order)
        state = layer.step(earlier)[1]
        tensors: tuple[Any, ...] = (x, state, layer.weight, layer.bias)
        check(layer.step(x, state)[0], torch_step(*(each.float() for each in tensors))[0])
        calls = {"convolt": partial(layer.step, x, state), "pytorch": partial(torch_step, *tensors)}
        yield {"input": shape, "order": order} | timed(calls)


PARTS = {
    part.__name__.replace("_", "-"): part
    for part in (epilogue, eight_bit, quantize, padding, stream)
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("output", type=Path)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    args = parser.parse_args()
    with args.output.open("a", buffering=1) as output, torch.no_grad():
        for name in args.parts:
            for line in PARTS[name]():
                print(json.dumps({"part": name} | line), file=output)


if __name__ == "__main__":
    main()
