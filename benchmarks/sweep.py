"""Check and time the GEMM algorithms' candidate tilings on a GPU, one JSON line each.

    python benchmarks/sweep.py sweep.jsonl --family 'dense*' --most 12

The models in `convolt.algorithms.lowering` are fitted to these lines. A fault in a kernel ends the
process; running the command again goes on after it.
"""

import argparse
import fnmatch
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import convolt
from convolt.algorithms import ALGORITHMS
from convolt.bench import oracle
from convolt.bench.calls import convolt_call, torch_call
from convolt.bench.layer_files import load_suite
from convolt.bench.layers import CONV_DTYPES, CONV_PASSES, ORDERS, ConvLayer
from convolt.bench.operands import ConvOperands
from convolt.bench.timing import Timer
from convolt.runtime.compiler import compile_in_parallel

GPU = torch.device("cuda", 0)


def candidates(
    layer: ConvLayer, pass_name: str, operands: ConvOperands, most: int
) -> Iterator[Any]:
    """The likeliest tilings of the algorithm that would be chosen, each ready to run."""
    call = convolt_call(layer, pass_name, operands)
    with convolt.options(vendor=False):
        plan = convolt.plan(call.func, *call.args, **call.keywords)
    algorithm = ALGORITHMS[plan.algorithm]
    for config in algorithm.configs(plan.problem)[:most]:
        yield config, algorithm.prepare(plan.problem, config)


def runner_operands(layer: ConvLayer, pass_name: str, operands: ConvOperands) -> tuple[Any, ...]:
    if pass_name == "forward":
        return operands.input, operands.weight, operands.bias
    if pass_name == "input_grad":
        return operands.grad_output, operands.weight, None
    pair = (operands.input, operands.grad_output)
    return *(pair[::-1] if layer.transposed else pair), None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--suite", default="models")
    parser.add_argument("--family", nargs="+", default=["*"])
    parser.add_argument("--dtype", choices=CONV_DTYPES, default="bfloat16")
    parser.add_argument("--most", type=int, default=12, help="tilings for each pass and order")
    args = parser.parse_args()
    dtype = CONV_DTYPES[args.dtype]
    layers = [
        layer
        for layer in load_suite(args.suite)
        if isinstance(layer, ConvLayer)
        and any(fnmatch.fnmatch(layer.family, pattern) for pattern in args.family)
    ]

    began = time.monotonic()
    work = {
        (layer, pass_name, order): list(
            candidates(layer, pass_name, ConvOperands.empty(layer, dtype, GPU, order), args.most)
        )
        for layer in layers
        for pass_name in CONV_PASSES
        for order in ORDERS
    }
    builds = {build for found in work.values() for _, ready in found for build in ready.builds}
    compile_in_parallel(builds)
    print(
        f"{len(builds)} variants compiled after {time.monotonic() - began:.0f} s", file=sys.stderr
    )

    timer = Timer(GPU, budget_ms=2)
    tolerance = oracle.tolerance(dtype, tf32=True)
    with args.output.open("a+", buffering=1) as output:
        output.seek(0)
        done = {tuple(json.loads(line).values())[:4] for line in output}
        for layer in layers:
            first = ConvOperands.random(layer, dtype, GPU)
            by_order = {"first": first, "last": first.reordered("last")}
            for pass_name in CONV_PASSES:
                # 16-bit values are exact in TF32, so this is float32 arithmetic at a good speed.
                expected = torch_call(layer, pass_name, first.to(torch.float32))()
                for order, operands in by_order.items():
                    tensors = runner_operands(layer, pass_name, operands)
                    for config, ready in work[layer, pass_name, order]:
                        line = {"layer": layer.name, "pass": pass_name, "order": order}
                        line["config"] = repr(config)
                        if tuple(line.values()) in done:
                            continue
                        try:
                            result = ready.run(*tensors, None)
                            line["right"] = oracle.error(result, expected) <= tolerance
                            line["us"] = timer(lambda: ready.run(*tensors, result))  # noqa: B023
                            result.fill_(torch.nan)  # the next tiling may get this memory
                        except Exception as error:
                            line["error"] = repr(error)[-300:]
                        print(json.dumps(line), file=output)
                        torch.cuda.synchronize()


if __name__ == "__main__":
    main()
