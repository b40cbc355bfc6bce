"""The workload of `make sanitize`: problems of `convolt check` that launch every kernel."""

import importlib
import multiprocessing
import os
import pkgutil
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import torch
from triton.runtime.jit import JITFunction

from convolt.check.runner import Checker
from convolt.kernels import gpu
from convolt.ops.quantize import quantized
from convolt.problems.epilogue import LARGEST
from convolt.runtime import guarded
from convolt.runtime.program import Program

GPU = torch.device("cuda", 0)
PROBLEMS = 400
MOST_PROCESSES = 8


def run_share(numbers):
    guarded._BAND_BYTES = 0  # so that a stray access leaves the allocation
    launches, run = Counter(), Program.run

    def counted(program, *tensors, **more):
        launches.update(build.name for build in program.builds)
        run(program, *tensors, **more)

    Program.run = counted
    for dtype in LARGEST:  # `check` does not quantise
        input, history = (
            torch.randn(2, 19, frames, 5, numbers.start + 7, device=GPU).bfloat16()
            for frames in (3, 2)
        )
        quantized(input, history, torch.ones(5, device=GPU), dtype)
    checker = Checker(GPU, seed=0, algorithm=None, most_configs=1)
    outcomes = [each for n in numbers for each in checker.outcomes(n, checker.case(n))]
    torch.cuda.synchronize()
    return launches, [each for each in outcomes if each.fault]


def main():
    processes = min(len(os.sched_getaffinity(0)), MOST_PROCESSES)
    shares = [range(first, PROBLEMS, processes) for first in range(processes)]
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        counts, mismatches = zip(*pool.map(run_share, shares), strict=True)
    launches = sum(counts, Counter())
    print(f"{launches.total()} launches of {len(launches)} kernels: {dict(launches)}")
    complaints = [str(each) for share in mismatches for each in share]
    complaints += [f"{name} was never launched." for name in all_kernels() - set(launches)]
    sys.exit("\n".join(complaints) or None)


if __name__ == "__main__":
    main()
