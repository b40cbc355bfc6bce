"""What convolt costs the host: importing it, a warm call, and a model's compiles.

    pip install timm monai diffusers transformers
    python benchmarks/latency.py import warm-call layers first-call sizes tracing dynamic-tracing

`layers` times chains of one layer, as torch's and accelerated. Training is under autocast.
`first-call` and `sizes` run an accelerated ResNet-50 in bfloat16, with random weights.
The last two time `torch.compile` without Inductor, on a GPU if there is one.
"""

import argparse
import copy
import gc
import multiprocessing
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import convolt
from convolt.runtime.compiler import compile_kernel, compile_together
from convolt.tools.bench.networks import WORKLOADS
from convolt.tools.bench.switches import launching_nothing

GPU, BF16 = torch.device("cuda", 0), torch.bfloat16
IMPORTS, TURNS, CALLS = 5, 60, 100
SIZES, SHORTEST_SIDE, LONGEST_SIDE = 200, 160, 640
BATCHES = (1, 8, 32)
USES = list(product(BATCHES, (False, True)))  # batch, and whether channels are last

CHAIN, CHAIN_TURNS = 32, 24  # so few launches never fill the GPU's queue
# The input's shape, the kernel's side, and the groups.
LAYERS = {
    "3x3": ((128, 128, 28, 28), 3, 1),
    "3x3, narrow": ((64, 32, 112, 112), 3, 1),
    "1x1": ((128, 256, 56, 56), 1, 1),
    "grouped": ((128, 128, 56, 56), 3, 32),
    "depthwise": ((128, 144, 56, 56), 3, 144),
    "depthwise 7x7": ((128, 192, 28, 28), 7, 192),
    "small": ((1, 64, 14, 14), 3, 1),
}

TRACED = ("resnet50-train", "mobilenetv3-train", "convnext-t", "nnunet", "segresnet", "mednext")
TRACED += ("efficientnet-b0", "wav2vec2", "hifigan", "sdxl-vae", "video-vae")

TIMED_IMPORT = """
import time, torch
began = time.perf_counter()
import convolt
print(time.perf_counter() - began)
assert not torch.cuda.is_initialized()
"""


def imports() -> None:
    command = [sys.executable, "-c", TIMED_IMPORT]
    seconds = [float(subprocess.check_output(command)) for _ in range(IMPORTS)]
    print(f"import convolt, after torch: {statistics.median(seconds) * 1e3:.0f} ms")


def warm_call() -> None:
    """The GPU keeps up with layers this small, so the clock sees the host alone."""
    for dtype, has_bias in product((BF16, torch.float32), (False, True)):
        shapes = {"x": (1, 8, 8, 8), "w": (8, 8, 3, 3), "b": (8,)}
        tensors = {name: torch.randn(shapes[name], dtype=dtype, device=GPU) for name in shapes}
        call = f"conv2d(x, w, {'b, ' * has_bias}padding=1)"  # as a program spells it
        scopes = [tensors | {"conv2d": each.conv2d} for each in (F, convolt)]
        torch.testing.assert_close(*(eval(call, scope) for scope in scopes))
        timers = [timeit.Timer(call, globals=scope) for scope in scopes]
        turns = [[timer.timeit(CALLS) for timer in timers] for _ in range(TURNS)]
        theirs = statistics.median(theirs for theirs, _ in turns) / CALLS * 1e6
        more = statistics.median(ours - theirs for theirs, ours in turns) / CALLS * 1e6
        print(f"{dtype}, bias={has_bias}: F.conv2d {theirs:.1f} us, convolt {more:+.1f} us")


def host_us(chain: torch.nn.Module, x: Tensor, grad: Tensor | None) -> tuple[float, float]:
    """For each layer, forward and backward. Nothing waits for the GPU while the clock runs."""
    chain.zero_grad()
    torch.cuda.synchronize()
    with torch.autocast("cuda", BF16) if grad is not None else torch.no_grad():
        began = time.perf_counter()
        y = chain(x)
        middle = time.perf_counter()
    ended = resumed = time.perf_counter()
    if grad is not None:
        torch.autograd.grad(y, [x, *chain.parameters()], grad)
        ended = time.perf_counter()
    return (middle - began) / CHAIN * 1e6, (ended - resumed) / CHAIN * 1e6


def chains_of(name: str, channels_last: bool, trains: bool) -> list[partial[Any]]:
    """Torch's and ours, each ready to be timed."""
    (batch, channels, *size), side, groups = LAYERS[name]
    order = torch.channels_last if channels_last else torch.contiguous_format
    settings = {"padding": side // 2, "groups": groups, "bias": False, "device": GPU}
    chain = torch.nn.Sequential(
        *(torch.nn.Conv2d(channels, channels, side, **settings) for _ in range(CHAIN))
    ).to(torch.float32 if trains else BF16, memory_format=order)
    x = torch.randn(batch, channels, *size, device=GPU).to(BF16, memory_format=order)
    grad = torch.randn_like(x) if trains else None
    chains = chain, convolt.accelerate(copy.deepcopy(chain))
    return [partial(host_us, each, x.requires_grad_(trains), grad) for each in chains]


def launches_of(step: Callable[[], Any]) -> int:
    """Of our kernels, for each layer."""
    with launching_nothing() as builds:
        step()
    return len(builds) // CHAIN


def layers() -> None:
    cases = list(product(LAYERS, (True, False), (False, True)))
    with launching_nothing() as builds:
        for case in cases:
            chains_of(*case)[1]()
    compile_together(builds)
    print("layer, order, mode: host us of torch and of convolt, forward + backward; our launches")
    for name, channels_last, trains in cases:
        steps = chains_of(name, channels_last, trains)
        with torch.autocast("cuda", BF16):
            first_results = [step.args[0][0](step.args[1]) for step in steps]
        torch.testing.assert_close(*first_results, atol=0.05, rtol=0.02)
        # The host's speed drifts, so the sides go first in turn, and are compared within a turn.
        ways = [1, -1] * (CHAIN_TURNS // 2)
        turns = torch.tensor([[step() for step in steps[::way]][::way] for way in ways])
        base, more = (each.median(0).values for each in (turns[:, 0], turns[:, 1] - turns[:, 0]))
        theirs, ours = base.tolist(), (base + more).tolist()
        times = [" + ".join(f"{us:.1f}" for us in side[: 1 + trains]) for side in (theirs, ours)]
        print(
            f"{name:14} {'last' if channels_last else 'first':5} "
            f"{'training' if trains else 'inference':9} {times[0]:>14} {times[1]:>14} "
            f"{sum(ours) / sum(theirs):5.2f}  {launches_of(steps[1])}"
        )


def resnet50(*, channels_last: bool, accelerated: bool = True) -> torch.nn.Module:
    import timm

    order = torch.channels_last if channels_last else torch.contiguous_format
    model = timm.create_model("resnet50").requires_grad_(False).eval()
    model.to(GPU, BF16, memory_format=order)
    return convolt.accelerate(model) if accelerated else model


def images(batch: int, height: int, width: int, *, channels_last: bool) -> Tensor:
    order = torch.channels_last if channels_last else torch.contiguous_format
    return torch.randn(batch, 3, height, width, device=GPU).to(BF16, memory_format=order)


def random_sizes() -> list[tuple[int, int]]:
    side = partial(random.Random(0).randint, SHORTEST_SIDE, LONGEST_SIDE)
    return [(side(), side()) for _ in range(SIZES)]


def kernels_used() -> int:
    return compile_kernel.cache_info().currsize


def time_first_call(
    ready: Any, turn: Any, cache: str, size: tuple[int, int], channels_last: bool, accelerated: bool
) -> str:
    """The processes set up together, and are then timed one at a time."""
    os.environ["TRITON_CACHE_DIR"] = cache
    model = resnet50(channels_last=channels_last, accelerated=accelerated)
    x = images(BATCHES[-1], *size, channels_last=channels_last)
    torch.cuda.synchronize()
    ready.wait()
    with turn:
        began = time.perf_counter()
        model(x)[0, 0].item()
        return f"{time.perf_counter() - began:.2f} s ({kernels_used()} kernels)"


def count_kernels(batch: int, channels_last: bool) -> str:
    model, counts = resnet50(channels_last=channels_last), []
    for size in random_sizes():
        model(images(batch, *size, channels_last=channels_last))
        counts.append(kernels_used())
    return f"{counts[0]} kernels after one size, {counts[19]} after 20, {counts[-1]} after {SIZES}"


def in_new_processes(function: Callable[..., str], *calls: tuple[Any, ...]) -> list[str]:
    with ProcessPoolExecutor(len(calls), multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(function, *zip(*calls, strict=True)))


def first_call() -> None:
    """At the largest batch, which gives our kernels the most layers."""
    uses = list(product(((224, 224), random_sizes()[0]), (False, True)))
    with tempfile.TemporaryDirectory() as caches, multiprocessing.Manager() as manager:
        # With no timeout, the others would wait for ever for a process that failed to set up.
        shared = manager.Barrier(len(uses), timeout=300), manager.Lock()
        for name in ("cold cache", "warm cache", "PyTorch"):
            calls = [
                (*shared, f"{caches}/{i}", *use, name != "PyTorch") for i, use in enumerate(uses)
            ]
            for use, figure in zip(uses, in_new_processes(time_first_call, *calls), strict=True):
                print(f"{use[0]}, channels_last={use[1]}, {name}: {figure}", flush=True)


def sizes() -> None:
    for use, figure in zip(USES, in_new_processes(count_kernels, *USES), strict=True):
        print(f"batch {use[0]}, channels_last={use[1]}: {figure}")


def tracing_seconds(model: torch.nn.Module, x: Tensor, dynamic: bool) -> tuple[float, float]:
    """Of Dynamo alone, and with AOTAutograd, which traces Dynamo's graph again."""
    within = []

    def backend(graph: Any, inputs: Any) -> Any:
        began = time.perf_counter()
        try:
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        finally:  # it may tell Dynamo to start again, with a float as a constant
            within.append(time.perf_counter() - began)

    model(x)  # which compiles our kernels
    torch.compiler.reset()
    gc.collect()
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=dynamic)
    first, second = timeit.repeat(partial(compiled, x), gc.enable, repeat=2, number=1)
    return first - second - sum(within), first - second


def tracing(*, dynamic: bool) -> None:
    print("model: seconds of torch and of convolt, in Dynamo and then with AOTAutograd")
    device = GPU if torch.cuda.is_available() else torch.device("cpu")
    layer = convolt.accelerate(torch.nn.Conv2d(4, 4, 3, device=device))
    tracing_seconds(layer, torch.randn(2, 4, 8, 8, device=device), dynamic)  # for the imports
    for workload in (each for each in WORKLOADS if each.name in TRACED):
        model = workload.network.imported()().to(device).train(workload.trains)
        x = torch.randn(workload.input if device == GPU else workload.smallest, device=device)
        with torch.set_grad_enabled(workload.trains):
            theirs = tracing_seconds(model, x, dynamic)
            ours = tracing_seconds(convolt.accelerate(model), x, dynamic)
        pairs = (f"{a:5.1f} {b:5.1f} ({b / a:.2f})" for a, b in zip(theirs, ours, strict=True))
        print(f"{workload.name:18}", *pairs, flush=True)


PARTS = {
    "import": imports,
    "warm-call": warm_call,
    "layers": layers,
    "first-call": first_call,
    "sizes": sizes,
    "tracing": partial(tracing, dynamic=False),
    "dynamic-tracing": partial(tracing, dynamic=True),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="+", choices=PARTS)
    for name in parser.parse_args().parts:
        PARTS[name]()


if __name__ == "__main__":
    main()
