"""Check and time every algorithm that could run a layer, beside PyTorch, on a GPU.

    python benchmarks/sweep.py sweep.jsonl benchmarks/layers/*.toml
    python benchmarks/sweep.py sweep.jsonl --family 'dense*' --try implicit_gemm=12 pointwise=12

Without a file it takes the 60 layers, and without `--try` each algorithm's first config. A pass in
one memory order gives one JSON line, with the microseconds of the GPU and of the host. The rules in
`convolution/rules.py` and the algorithms' models of time are fitted to these lines. A layer that
ends its process gets a line with the `error`. A second run skips the layers that have a line.
`score_choice.py` judges the default choice by them.
"""

import argparse
import collections
import itertools
import json
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import FileLock

from convolt.convolution.select import ALGORITHMS, ConvPlan, offered
from convolt.convolution.tuning import rivals_of
from convolt.core.reference import worst_error
from convolt.runtime.compiler import compile_together
from convolt.runtime.timing import Timer, launch_time
from convolt.tools.bench import oracle
from convolt.tools.bench.case import ConvOperands, plan_of
from convolt.tools.bench.conv_cases import convolt_call
from convolt.tools.bench.layers import (
    CONV_DTYPES,
    CONV_PASSES,
    ORDERS,
    ConvLayer,
    load_layers,
    load_suite,
)
from convolt.tools.bench.switches import switched
from convolt.tools.bench.workers import Ended, in_processes, worker_count

GPU = torch.device("cuda", 0)
BUDGET_MS = 1.5
CUDNN_PLANS = 4  # that it times, as under `--fast-search`; all ten take seconds on a large layer
HOPELESS = 3  # times PyTorch's time; such a candidate is timed only twice

Line = dict[str, Any]


class Job(NamedTuple):
    layers: list[ConvLayer]
    dtype: torch.dtype
    most: dict[str, int]  # configs, by algorithm
    lock: Path  # of the GPU. Planning and compiling need none, and take longer.


def candidates(default: ConvPlan, most: dict[str, int]) -> list[ConvPlan]:
    """Unless some are named: the tuner's algorithms, less `im2col`, which only saves memory."""
    plans = []
    for name in most or [name for name in rivals_of(default) if name != "im2col"]:
        # Most problems admit Winograd and the FFT only by name.
        options = replace(default.options, algorithm=name) if most else default.options
        plans += itertools.islice(offered(name, default.problem, options), most.get(name, 1))
    return plans


def program_operands(layer: ConvLayer, pass_name: str, operands: ConvOperands) -> tuple[Any, ...]:
    """With no result yet, and no history."""
    if pass_name == "forward":
        return operands.input, operands.weight, None, None, operands.bias
    if pass_name == "input_grad":
        return operands.grad_output, operands.weight, None, None, None
    pair = (operands.input, operands.grad_output)
    return *(pair[::-1] if layer.transposed else pair), None, None, None


def timed(call: Callable[[], object], timer: Timer, hopeless_us: float = float("inf")) -> Line:
    on_gpu = timer(call, hopeless_us / 1e3)
    if on_gpu > hopeless_us:  # that one run may have waited for another process
        on_gpu = min(on_gpu, timer(call, hopeless_us / 1e3))
    on_host = launch_time(call, GPU) if on_gpu < min(hopeless_us, 200) else None  # else hidden
    return {"us": round(on_gpu, 1), "host_us": on_host and round(on_host)}


def tried(plan: ConvPlan, given: Any, expected: torch.Tensor, time: Callable[..., Line]) -> Line:
    named = {"algorithm": plan.algorithm, "config": plan.config}
    tolerance = oracle.tolerance(plan.problem.dtype, tf32=True, algorithm=plan.algorithm)
    try:
        result = plan.program.run(*given)
        is_right = worst_error(result, expected) <= tolerance
        result.fill_(torch.nan)  # the next candidate may get this memory
        return named | {"right": is_right} | time(partial(plan.program.run, *given))
    except Exception as error:
        torch.cuda.synchronize()  # raises again if the GPU has faulted
        return named | {"error": repr(error)[-300:]}


def measure(layer: ConvLayer, plans: dict[Any, list[ConvPlan]], dtype: torch.dtype) -> list[Line]:
    timer, lines = Timer(GPU, BUDGET_MS), []
    first = ConvOperands.random(layer, dtype, GPU)
    for pass_name in CONV_PASSES:
        # 16-bit values are exact in TF32, so this is float32 arithmetic at a good speed.
        with switched(torch.backends.cudnn, "benchmark", False):
            expected = oracle.torch_call(layer, pass_name, first.to(torch.float32))()
        for order in ORDERS:
            operands = first.reordered(order)
            theirs = timed(oracle.torch_call(layer, pass_name, operands), timer)
            given = program_operands(layer, pass_name, operands)
            time = partial(timed, timer=timer, hopeless_us=HOPELESS * theirs["us"])
            found = [tried(plan, given, expected, time) for plan in plans[pass_name, order]]
            case = {"layer": layer.name, "pass": pass_name, "order": order}
            lines.append(case | {"torch": theirs, "candidates": found})
    return lines


def run(job: Job) -> Iterator[list[Line]]:
    torch.backends.cudnn.benchmark, torch.backends.cudnn.benchmark_limit = True, CUDNN_PLANS
    for layer in job.layers:
        plans = {}
        for pass_name, order in itertools.product(CONV_PASSES, ORDERS):
            call = convolt_call(layer, pass_name, ConvOperands.empty(layer, job.dtype, GPU, order))
            plans[pass_name, order] = found = candidates(plan_of(call).plan, job.most)
            compile_together(build for plan in found for build in plan.program.builds)
        with FileLock(job.lock).acquire(poll_interval=0.002):
            lines = measure(layer, plans, job.dtype)
            torch.cuda.empty_cache()
        yield lines


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("output", type=Path)
    parser.add_argument("files", type=Path, nargs="*")
    parser.add_argument("--family", nargs="+", default=["*"])
    parser.add_argument("--dtype", choices=CONV_DTYPES, default="bfloat16")
    parser.add_argument("--try", dest="most", nargs="+", default=[], metavar="ALGORITHM=COUNT")
    args = parser.parse_args()
    most = {name: int(count) for name, count in (entry.split("=") for entry in args.most)}
    if unknown := most.keys() - ALGORITHMS.keys():
        parser.error(f"--try names no algorithm: {', '.join(sorted(unknown))}")
    with args.output.open("a+", buffering=1) as output:
        output.seek(0)
        done, layers = {json.loads(line)["layer"] for line in output}, []
        for layer in [each for path in args.files for each in load_layers(path)] or load_suite():
            is_wanted = any(fnmatch(layer.family, pattern) for pattern in args.family)
            if isinstance(layer, ConvLayer) and is_wanted and layer.name not in done:
                layers.append(layer)
        settings = CONV_DTYPES[args.dtype], most, args.output.with_suffix(".lock")
        # Few processes, since each loads cuDNN in its turn. A run that is cut short has a sample.
        random.Random(0).shuffle(layers)
        workers = worker_count(GPU)
        jobs = collections.deque(Job(layers[i::workers], *settings) for i in range(workers))
        for job, lines in in_processes(run, jobs, workers):
            if isinstance(lines, Ended):
                if not (left := [layer for layer in job.layers if layer.name not in done]):
                    continue
                lines = [{"layer": left[0].name, "error": f"ended with status {lines.status}"}]
                jobs.append(job._replace(layers=left[1:]))
            done.add(lines[0]["layer"])
            output.write("".join(json.dumps(line) + "\n" for line in lines))


if __name__ == "__main__":
    main()
