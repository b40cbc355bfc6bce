"""Check and time the algorithms' configurations on a GPU, one JSON line each.

    python benchmarks/sweep.py sweep.jsonl --family 'dense*' --try implicit_gemm=12 pointwise=12

The rules in `convolution/rules.py` and the algorithms' models of time are fitted to these
lines. A fault in a kernel ends the process; running the command again goes on after it.
"""

import argparse
import json
from collections.abc import Iterator
from fnmatch import fnmatch
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch

from convolt.convolution.select import ALGORITHMS
from convolt.core.algorithm import Program
from convolt.core.reference import worst_error
from convolt.runtime.compiler import compile_in_parallel
from convolt.runtime.timing import Timer
from convolt.tools.bench import oracle
from convolt.tools.bench.case import ConvOperands, plan_of
from convolt.tools.bench.conv_cases import convolt_call
from convolt.tools.bench.layers import CONV_DTYPES, CONV_PASSES, ORDERS, ConvLayer, load_suite
from convolt.tools.bench.oracle import torch_call

GPU = torch.device("cuda", 0)

Candidate = tuple[str, Program]  # the first names the algorithm and its configuration
Work = dict[tuple[ConvLayer, str, str], list[Candidate]]  # by layer, pass and order


def candidates(
    layer: ConvLayer, pass_name: str, operands: ConvOperands, most: dict[str, int]
) -> Iterator[Candidate]:
    """The `most` likely configurations of each algorithm that applies, ready to run."""
    call = convolt_call(layer, pass_name, operands)
    problem = plan_of(call).plan.problem
    for name, count in most.items():
        algorithm = ALGORITHMS[name]
        if algorithm.why_not(problem) is None:
            for config in algorithm.configs(problem)[:count]:
                yield f"{name} {config.name if config else ''}", algorithm.prepare(problem, config)


def planned(layers: list[ConvLayer], dtype: torch.dtype, most: dict[str, int]) -> Work:
    return {
        (layer, pass_name, order): list(
            candidates(layer, pass_name, ConvOperands.empty(layer, dtype, GPU, order), most)
        )
        for layer, pass_name, order in product(layers, CONV_PASSES, ORDERS)
    }


def program_operands(layer: ConvLayer, pass_name: str, operands: ConvOperands) -> tuple[Any, ...]:
    if pass_name == "forward":
        return operands.input, operands.weight, operands.bias
    if pass_name == "input_grad":
        return operands.grad_output, operands.weight, None
    pair = (operands.input, operands.grad_output)
    return *(pair[::-1] if layer.transposed else pair), None


def measure(work: Work, dtype: torch.dtype, done: set[tuple[str, ...]]) -> Iterator[dict[str, Any]]:
    timer = Timer(GPU, budget_ms=2)
    tolerance = oracle.tolerance(dtype, tf32=True)
    for (layer, pass_name, order), found in work.items():
        if order == ORDERS[0]:
            first = ConvOperands.random(layer, dtype, GPU)
            # 16-bit values are exact in TF32, so this is float32 arithmetic at a good speed.
            expected = torch_call(layer, pass_name, first.to(torch.float32))()
        *tensors, bias = program_operands(layer, pass_name, first.reordered(order))
        for config, program in found:
            line = {"layer": layer.name, "pass": pass_name, "order": order, "config": config}
            if tuple(line.values()) in done:
                continue
            try:
                result = program.run(*tensors, None, None, bias)  # no result yet, and no history
                right = worst_error(result, expected) <= tolerance
                yield line | {
                    "right": right,
                    "us": timer(partial(program.run, *tensors, result, None, bias)),
                }
                result.fill_(torch.nan)  # the next configuration may get this memory
            except Exception as error:
                yield line | {"error": repr(error)[-300:]}
                torch.cuda.synchronize()  # raises again if the GPU has faulted


def sweep(work: Work, dtype: torch.dtype, path: Path) -> None:
    compile_in_parallel(
        b for found in work.values() for _, program in found for b in program.builds
    )
    with path.open("a+", buffering=1) as output:
        output.seek(0)
        done = {tuple(json.loads(line).values())[:4] for line in output}
        for line in measure(work, dtype, done):
            print(json.dumps(line), file=output)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("output", type=Path)
    parser.add_argument("--suite", default="models")
    parser.add_argument("--family", nargs="+", default=["*"])
    parser.add_argument("--dtype", choices=CONV_DTYPES, default="bfloat16")
    parser.add_argument("--try", dest="most", nargs="+", required=True, metavar="ALGORITHM=COUNT")
    args = parser.parse_args()
    layers = [
        layer
        for layer in load_suite(args.suite)
        if isinstance(layer, ConvLayer) and any(fnmatch(layer.family, f) for f in args.family)
    ]
    most = {name: int(count) for name, count in (entry.split("=") for entry in args.most)}
    dtype = CONV_DTYPES[args.dtype]
    sweep(planned(layers, dtype, most), dtype, args.output)


if __name__ == "__main__":
    main()
