"""`make sanitize`: problems that launch every kernel, under CUDA's compute-sanitizer.

Kernels compile first, unwatched. Each shard of the problems then has a sanitizer of its own, which
follows no child process, so a crash names its shard and spares the others.
"""

import json
import os
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import torch

from convolt import ndimage, to_channels_first, to_channels_last
from convolt.convolution.problem import Pass
from convolt.convolution.quantize import quantized
from convolt.convolution.select import ALGORITHMS
from convolt.core import reference
from convolt.core.dtypes import LARGEST
from convolt.runtime.compiler import compile_in_parallel
from convolt.runtime.recorder import Recorder
from convolt.tools.check import Checker
from convolt.upsampling import upsample
from convolution.kernels import test_nonfinite
from convolution.kernels.kernel_cases import all_kernels

GPU = torch.device("cuda", 0)
PROBLEMS = 400
SHARDS = 16
# Each tensor gets an allocation of its own. The kernels of torch and cuDNN run unwatched.
ENVIRONMENT = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "1"}
SANITIZER = """compute-sanitizer --error-exitcode 1 --padding 256 --report-api-errors no
    --target-processes application-only --kernel-name-exclude kns=_Z --kernel-name-exclude kns=cudnn
"""


def new_checker():
    return Checker(GPU, seed=0, algorithm=None, most_configs=1)


def spoilt_problems():
    """Those whose NaNs make the repair kernels work."""
    found = [
        (name, test_nonfinite.problem_of(case, computes, GPU))
        for name, case in test_nonfinite.LAYERS.values()
        for computes in Pass
    ]
    return [(name, problem) for name, problem in found if not ALGORITHMS[name].why_not(problem)]


def builds():
    checker = new_checker()
    for number in range(PROBLEMS):
        for probe in checker.case(number).probes:
            yield from probe.builds
    for name, problem in spoilt_problems():
        yield from ALGORITHMS[name].prepare(problem, ALGORITHMS[name].configs(problem)[0]).builds


def run_shard(shard):
    """Prints the launches and the mismatches as one line of JSON."""
    reference._BAND_BYTES = 0  # so that a stray access leaves the allocation
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    launches, run = Counter(), Recorder.submit

    def counted(recorder, *tensors, **more):
        launches.update(build.name for build in recorder.builds)
        run(recorder, *tensors, **more)

    Recorder.submit = counted
    for dtype in LARGEST:  # `check` does not quantise
        input, history = (
            torch.randn(2, 19, frames, 5, shard + 7, device=GPU).bfloat16() for frames in (3, 2)
        )
        quantized(input, history, torch.ones(5, device=GPU), dtype)
        quantized(input, None, None, dtype)
    for order in (to_channels_first, to_channels_last):  # nor does it upsample linearly
        input = order(torch.randn(2, 12, 1 + shard % 3, shard + 3, device=GPU)).requires_grad_()
        result = upsample(input, (2, 4), bool(shard % 2))
        result.backward(result)
    volume = torch.randn(3, shard + 5, 37, device=GPU)  # nor does it take `ndimage`'s shortcuts
    ndimage.laplace(volume)
    ndimage.gaussian_gradient_magnitude(volume, 1)
    ndimage.uniform_filter(volume, 70)
    ndimage.gaussian_filter(torch.randn(9000 + shard, device=GPU), 2)
    for name, problem in spoilt_problems()[shard::SHARDS]:
        test_nonfinite.check_footprints(name, problem)
    checker, numbers = new_checker(), range(shard, PROBLEMS, SHARDS)
    outcomes = [each for n in numbers for each in checker.outcomes(n, checker.case(n))]
    torch.cuda.synchronize()
    print(json.dumps([launches, [str(each) for each in outcomes if each.fault]]))


def watch_shard(shard):
    command = [*SANITIZER.split(), sys.executable, __file__, str(shard)]
    done = subprocess.run(command, env=os.environ | ENVIRONMENT, capture_output=True, text=True)
    if done.returncode or "ERROR SUMMARY: 0 errors" not in done.stdout:
        return {}, [f"Shard {shard} ended with {done.returncode}:\n{done.stdout}{done.stderr}"]
    return json.loads(next(line for line in done.stdout.splitlines() if line.startswith("[{")))


def main():
    compile_in_parallel(builds())
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        counts, faults = zip(*pool.map(watch_shard, range(SHARDS)), strict=True)
    launches = sum(map(Counter, counts), Counter())
    print(f"{launches.total()} launches of {len(launches)} kernels: {dict(launches)}")
    complaints = [each for shard in faults for each in shard]
    complaints += [f"{name} was never launched." for name in all_kernels() - set(launches)]
    sys.exit("\n".join(complaints) or None)


if __name__ == "__main__":
    if sys.argv[1:]:
        run_shard(int(sys.argv[1]))
    else:
        main()
