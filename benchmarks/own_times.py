"""Check and time convolt's own kernels on a GPU, to compare two Tritons or two commits.

    python benchmarks/own_times.py before.json
    python benchmarks/own_times.py after.json --against before.json

It covers the 60 layers with `vendor=False`, and the blurs. No peer is timed, so it takes seconds
once the kernels are compiled. `--overflow` also times each layer's training step with an output
gradient that is all NaN, and one that is all Inf.
"""

import argparse
import json
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

import convolt
from convolt.runtime.compiler import compile_in_parallel
from convolt.runtime.timing import Timer
from convolt.tools.bench.case import ConvOperands
from convolt.tools.bench.conv_cases import convolt_call
from convolt.tools.bench.layers import (
    CONV_PASSES,
    DTYPES,
    ORDERS,
    BenchLayer,
    ConvLayer,
    load_suite,
)
from convolt.tools.bench.runner import cases_of

GPU = torch.device("cuda", 0)
BUDGET_MS = 8

Figures = dict[str, dict[str, float]]  # by family, and by case


def dtype_of(layer: BenchLayer) -> torch.dtype:
    return DTYPES[layer.dtype or "bfloat16"]


def times(layers: list[BenchLayer], timer: Timer) -> Figures:
    found: Figures = defaultdict(dict)
    for layer in layers:
        cases = cases_of(layer, dtype_of(layer), GPU)
        for pass_name, order in layer.cases:
            case, name = cases.case(pass_name, order), f"{layer.name} {pass_name} {order}"
            if not (error := case.error(case.convolt())) <= case.tolerance:
                raise ArithmeticError(f"{name} is off by {error}")
            family = layer.family if isinstance(layer, ConvLayer) else "blurs"
            found[family][name] = timer(case.convolt)
    return found


def overflowed_steps(layer: ConvLayer, timer: Timer) -> Iterator[tuple[str, str, float]]:
    """The time of all three passes, over that with finite gradients."""

    def step(operands: ConvOperands) -> float:
        return sum(timer(convolt_call(layer, name, operands)) for name in CONV_PASSES)

    for order in ORDERS:
        operands = ConvOperands.random(layer, dtype_of(layer), GPU, order)
        finite = step(operands)
        for value in (torch.nan, torch.inf):
            gradient = torch.full_like(operands.grad_output, value)
            yield str(value), order, step(replace(operands, grad_output=gradient)) / finite


def show(title: str, ratios: Figures) -> None:
    print(f"{title}: geometric mean, and the largest")
    for family, cases in ratios.items():
        worst = max(cases, key=cases.__getitem__)
        mean = statistics.geometric_mean(cases.values())
        print(f"  {family:<16}{mean:6.3f}{cases[worst]:7.2f}  {worst}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("output", type=Path)
    parser.add_argument("--against", type=Path, help="an earlier output")
    parser.add_argument("--overflow", action="store_true")
    parser.add_argument("--blurs", action="store_true", help="leave the 60 layers out")
    args = parser.parse_args()
    convolt.set_options(vendor=False)
    convolutions = [layer for layer in load_suite("models") if isinstance(layer, ConvLayer)]
    convolutions = [] if args.blurs else convolutions
    layers, timer = [*convolutions, *load_suite("filters")], Timer(GPU, BUDGET_MS)
    planned = [(layer, cases_of(layer, dtype_of(layer), GPU)) for layer in layers]
    compile_in_parallel(
        b for layer, of in planned for case in layer.cases for b in of.builds(*case)
    )

    found = times(layers, timer)
    overflow: Figures = defaultdict(dict)
    for layer in convolutions if args.overflow else ():
        for value, order, ratio in overflowed_steps(layer, timer):
            overflow[f"{value} {layer.family}"][f"{layer.name} {order}"] = ratio
    args.output.write_text(json.dumps({"microseconds": found, "overflow": overflow}, indent=1))
    if args.against:
        earlier = json.loads(args.against.read_text())["microseconds"]
        ratios = {
            family: {name: time / earlier[family][name] for name, time in cases.items()}
            for family, cases in found.items()
        }
        show(f"Time over that in {args.against}", ratios)
    if overflow:
        show("Time of a step that overflowed, over a finite one's", dict(sorted(overflow.items())))


if __name__ == "__main__":
    main()
