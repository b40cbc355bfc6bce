"""Record what the 60 layers would launch on an H100, to check a refactoring without a GPU.

    python benchmarks/fingerprint.py before.json
    python benchmarks/fingerprint.py after.json --against before.json

For each pass and memory order it records the default algorithm and, with `vendor=False`, the
algorithm, its workspace and its launches. A launch has a digest of its run-time arguments and one
of its Triton IR, in which no name or source line counts. So moving and renaming change nothing.
Both runs need the same Triton. Exits with status 1 if a case differs.
"""

import argparse
import functools
import hashlib
import json
import re
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import torch
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend

from convolt.compat.triton import source_of
from convolt.convolution.problem import ConvProblem
from convolt.convolution.select import choose
from convolt.core.devices import Device
from convolt.core.options import Options
from convolt.core.views import View
from convolt.runtime.arguments import Descriptor
from convolt.runtime.compiler import KernelBuild
from convolt.runtime.launch import Launch
from convolt.runtime.recorder import Recorder
from convolt.tools.bench.case import ConvOperands, plan_of
from convolt.tools.bench.conv_cases import convolt_call
from convolt.tools.bench.layers import CONV_PASSES, ORDERS, ConvLayer, load_suite, select
from convolt.tools.bench.switches import switched

H100 = Device(torch.device("cuda", 0), "H100", 90, 132, 227 * 1024, has_tma=True)
META = torch.device("meta")

Fingerprint = dict[str, Any]


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


@functools.cache
def ir_digest(build: KernelBuild) -> str:
    """Only the first of Triton's stages runs, since the others take seconds for each kernel."""
    target = GPUTarget("cuda", build.capability, 32)
    backend, context = make_backend(target), ir.context()
    options = backend.parse_options(
        {"num_warps": build.resources.warps, "sanitize_overflow": False}
    )
    ir.load_dialects(context)
    backend.load_dialects(context)
    source = source_of(build.kernel, build.signature, build.constants, build.multiples)
    codegen = backend.get_codegen_implementation(options)
    module = source.make_ir(target, options, codegen, backend.get_module_map(), context)
    text = backend.make_ttir(module, {}, options, build.capability).str_nodebug()
    # Functions and values are numbered in the order in which they appear.
    numbers: dict[str, str] = {}
    return digest(
        re.sub(r"[@%][\w.$-]+", lambda name: numbers.setdefault(name[0], f"%{len(numbers)}"), text)
    )


def without_names(parameter: int | View | Descriptor) -> object:
    if isinstance(parameter, Descriptor):
        return parameter.box, without_names(parameter.view)
    return (parameter.offset, parameter.shape) if isinstance(parameter, View) else parameter


def summary_of(launch: Launch) -> Fingerprint:
    return {
        "ctas": launch.ctas,
        **launch.build.resources.settings,
        "starts_early": launch.starts_early,
        "arguments": digest(list(map(without_names, launch.parameters))),
        "ir": ir_digest(launch.build),
    }


def problem_on_h100(layer: ConvLayer, pass_name: str, order: str) -> ConvProblem:
    """In bfloat16. The call is parsed on meta tensors."""
    call = convolt_call(layer, pass_name, ConvOperands.empty(layer, torch.bfloat16, META, order))
    return replace(plan_of(call).plan.problem, device=H100)


def default_algorithm(problem: ConvProblem) -> str:
    with switched(torch.backends.cudnn, "is_available", lambda: True):  # as it is beside an H100
        return choose(problem, Options()).algorithm


def fingerprint(layer: ConvLayer, pass_name: str, order: str) -> Fingerprint:
    problem = problem_on_h100(layer, pass_name, order)
    tensors = [
        each and torch.empty_strided(each.shape, each.strides, dtype=each.dtype, device=META)
        for each in problem.operands.values()
    ]
    launches: list[Launch] = []
    with switched(Recorder, "queue", lambda recorder, *_, **__: launches.extend(recorder.launches)):
        ours = choose(problem, Options(vendor=False))
        ours.program.run(*tensors)
    return {
        "default": default_algorithm(problem),
        "algorithm": ours.algorithm,
        "workspace_bytes": ours.program.workspace_bytes,
        "launches": list(map(summary_of, launches)),
    }


def differences(found: dict[str, Fingerprint], earlier: dict[str, Fingerprint]) -> list[str]:
    return [
        f"{name}\n  was {earlier.get(name)}\n  now {now}"
        for name, now in found.items()
        if now != earlier.get(name)
    ]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("output", type=Path)
    parser.add_argument("--against", type=Path, help="an earlier output")
    parser.add_argument("--name", nargs="+", default=[], help="only layers like these: 'rn50-*'")
    args = parser.parse_args()
    try:
        earlier = json.loads(args.against.read_text()) if args.against else None
        layers = select(load_suite("models"), names=args.name)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    found = {
        f"{layer.name} {pass_name} {order}": fingerprint(layer, pass_name, order)
        for layer, pass_name, order in product(layers, CONV_PASSES, ORDERS)
        if isinstance(layer, ConvLayer)
    }
    args.output.write_text(json.dumps(found, indent=1) + "\n")
    print(f"{len(found)} cases, {ir_digest.cache_info().currsize} kernel variants")
    if earlier is None:
        return 0
    changed = differences(found, earlier)
    print(*changed, f"{len(changed)} cases differ from {args.against}", sep="\n")
    return int(bool(changed))


if __name__ == "__main__":
    sys.exit(main())
