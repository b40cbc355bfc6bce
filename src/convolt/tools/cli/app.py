"""The commands `blur`, `check`, `info` and `tune`. `bench` has a module of its own."""

import importlib.util
import os
import platform
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.table import Table
from typer import Option

import convolt
from convolt.convolution.select import ALGORITHMS
from convolt.convolution.tuning import UnstoredWarning, budget_seconds
from convolt.core import tuning_cache
from convolt.core.devices import MEASURED_CAPABILITIES, describe, library_versions
from convolt.tools.bench.case import ConvOperands
from convolt.tools.bench.conv_cases import convolt_call
from convolt.tools.bench.layers import CONV_DTYPES, ORDERS, ConvLayer, load_layers
from convolt.tools.blur import FORMAT_NAMES, BlurJob, has_known_suffix
from convolt.tools.blur.pictures import parse_layout
from convolt.tools.check import Checker
from convolt.tools.cli import common
from convolt.tools.cli.bench import DType, Order, bench
from convolt.tools.cli.common import FAILED, INTERRUPTED, DeviceName, plain_console

# Far wider than any image; a slip of the finger beyond it would run for hours.
_MOST_SIGMA = 10_000

_MOST_MISMATCHES = 20  # after a bad access, every later launch fails too

_OPTIONAL = {
    "triton": "the GPU kernels; it comes with torch's CUDA builds",
    "numba": "the CPU's kernels; install the `cpu` extra",
}

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command()(bench)


@app.callback()
def _commands() -> None:
    """Fast convolution kernels for PyTorch."""


@app.command()
def blur(
    files: Annotated[list[Path], typer.Argument(help=f"{FORMAT_NAMES} files.")],
    sigma: Annotated[
        str, Option(help="In pixels: one number, or one for each axis, outermost first: 0.5,2,2.")
    ],
    output: Annotated[
        Path, Option("--output", "-o", help="The folder for the results; made if need be.")
    ],
    layout: Annotated[
        str | None, Option(help="The axes of arrays and stacks: HWC, DHW, FHW...")
    ] = None,
    device: DeviceName = None,
    max_mb: Annotated[int, Option(min=1, help="Skip files that are larger once decoded.")] = 2000,
) -> None:
    """Blur images, stacks and arrays with a Gaussian.

    Each result keeps its input's name and format.
    """
    with common.refusing_bad_usage():
        # Overlapping patterns name a file twice.
        inputs = list({os.path.abspath(path): path for path in files}.values())
        outputs = _outputs(inputs, output)

        def save(path: Path, content: bytes) -> None:
            common.write_atomically(outputs[path], content)

        axes = layout and parse_layout(layout)
        job = BlurJob(save, _sigmas(sigma), axes, common.find_device(device), max_mb)
        output.mkdir(parents=True, exist_ok=True)
        common.check_outputs(outputs.values(), inputs)

    status = plain_console(stderr=True)
    written = 0
    try:
        with common.progress_bar(status) as progress, warnings.catch_warnings():
            # Pillow warns of damaged EXIF, which is passed over, and names no file.
            warnings.filterwarnings("ignore", module="PIL")
            for path, fault in progress.track(job.run(inputs), len(inputs), description="files"):
                if fault is None:
                    written += 1
                else:
                    reason = str(fault) or type(fault).__name__
                    status.print(_printable(f"Skipped {path}: {reason}"), style="red")
    except KeyboardInterrupt:
        status.print(f"Interrupted after {written} of {len(inputs)} files.")
        raise typer.Exit(INTERRUPTED) from None
    plain_console().print(_printable(f"Blurred {written} of {len(inputs)} files into {output}."))
    if written < len(inputs):
        raise typer.Exit(FAILED)


def _sigmas(text: str) -> list[float]:
    problem = ValueError(
        f"--sigma {text} must be 1 to 3 numbers from 0 to {_MOST_SIGMA}, such as 2 or 0.5,2,2."
    )
    try:
        sigmas = [float(part) for part in text.split(",")]
    except ValueError:
        raise problem from None
    if len(sigmas) > 3 or not all(0 <= each <= _MOST_SIGMA for each in sigmas):
        raise problem
    return sigmas


def _outputs(inputs: Sequence[Path], folder: Path) -> dict[Path, Path]:
    """The result's path for each input that can have one."""
    owners: dict[str, Path] = {}
    for path in inputs:
        if has_known_suffix(path):
            # Many file systems take names that differ in case for one.
            owner = owners.setdefault(path.name.casefold(), path)
            if owner != path:
                raise ValueError(
                    f"{owner} and {path} would both become {folder / path.name}; "
                    "blur them into different folders."
                )
    return {path: folder / path.name for path in owners.values()}


def _printable(text: str) -> str:
    """A file's name may hold a terminal's control codes, or bytes that are no text."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


@app.command()
def check(
    problems: Annotated[int, Option(min=1, help="How many to run.")] = 150,
    seed: Annotated[int, Option(help="Another seed gives other problems.")] = 0,
    first: Annotated[int, Option(min=0, help="The number of the first problem.")] = 0,
    algorithm: Annotated[str | None, Option(help="Only this convolution algorithm.")] = None,
    configs: Annotated[
        int | None, Option(min=1, help="At most so many of an algorithm on one problem.")
    ] = None,
    sizes: Annotated[int, Option(min=1, help="Problems in a row that share a layer.")] = 1,
    device: DeviceName = None,
) -> None:
    """Compare every algorithm and configuration with the reference, on random problems."""
    # `options` refuses an unknown name.
    with common.refusing_bad_usage(), convolt.options(algorithm=algorithm):
        target = common.find_device(device)
    console = plain_console()
    runs: Counter[str] = Counter()
    mismatches: Counter[str] = Counter()
    done, is_interrupted = 0, False
    try:
        with common.progress_bar(plain_console(stderr=True)) as progress:
            checker = Checker(target, seed, algorithm, configs, sizes)
            cases = checker.run(range(first, first + problems))
            for outcomes in progress.track(cases, problems, description="compiling and checking"):
                done += 1
                runs.update(each.name for each in outcomes)
                for each in filter(lambda each: each.fault, outcomes):
                    mismatches[each.name] += 1
                    only = f" --algorithm {each.name}" if each.name in ALGORITHMS else ""
                    console.print(
                        f"MISMATCH {each.name} {each.fault}\n  {each.title} {each.config}\n"
                        f"  convolt check --device {target} --seed {seed} --sizes {sizes} "
                        f"--first {each.number} --problems 1{only}"
                    )
                if mismatches.total() >= _MOST_MISMATCHES:
                    break
    except KeyboardInterrupt:
        is_interrupted = True

    table = Table("algorithm or operator", "runs", "mismatches", box=None)
    for name, count in sorted(runs.items()):
        table.add_row(name, str(count), str(mismatches[name]))
    console.print(table)
    console.print(
        f"{done} of {problems} problems on {describe(target).name}: "
        f"{runs.total()} runs, {mismatches.total()} mismatches."
    )
    if is_interrupted:
        raise typer.Exit(INTERRUPTED)
    if not runs:
        typer.echo(f"Error: {algorithm} applies to none of these problems on {target}.", err=True)
    if mismatches or not runs:
        raise typer.Exit(FAILED)


@app.command()
def info(
    entries: Annotated[bool, Option("--entries", help="List each tuned problem too.")] = False,
) -> None:
    """Show versions, devices, missing extras and the tuning cache."""
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    devices = [*gpus, torch.device("cpu")]
    versions = {"python": platform.python_version(), "cuda": torch.version.cuda}
    missing = [name for name in _OPTIONAL if not importlib.util.find_spec(name)]
    sections = {
        "Versions": [f"{k} {v}" for k, v in (library_versions(devices[0]) | versions).items() if v],
        "Devices": [f"{device}: {_device_summary(device)}" for device in devices],
        "Missing": [f"{name}, for {_OPTIONAL[name]}" for name in missing],
        f"Tuning cache in {tuning_cache.directory()}": list(_cache_lines(devices, entries)),
    }
    console = plain_console()
    for title, lines in sections.items():
        console.print(title, *(lines or ["nothing"]), sep="\n  ")


def _device_summary(device: torch.device) -> str:
    facts = describe(device)
    if not facts.capability or facts.interpreted:
        return f"{facts.name}; convolutions go to torch"
    is_measured = facts.capability in MEASURED_CAPABILITIES
    use = "by default" if is_measured else "with tune=True or vendor=False"
    return f"{facts.name}, sm_{facts.capability}; convolt's convolution kernels run {use}"


def _cache_lines(devices: list[torch.device], entries: bool) -> Iterator[str]:
    current = {tuning_cache.store_for(describe(device)).path for device in devices}
    for path in sorted(tuning_cache.files()):
        try:
            contents = tuning_cache.read(path)
        except (OSError, ValueError) as error:
            yield f"{path.name}: unreadable: {error}"
            continue
        facts = ", ".join(f"{k} {v}" for k, v in contents.environment.items() if v)
        use = "in use" if path in current else "for another device or version"
        yield f"{path.name}: {len(contents.results)} problems, {use} ({facts})"
        for bucket, trials in contents.results.items() if entries else ():
            for fastest in trials[:1]:
                yield f"  {fastest.algorithm}, {fastest.microseconds} µs: {bucket}"


@app.command()
def tune(
    file: Annotated[Path, typer.Argument(help="A TOML file of layers, as for `convolt bench`.")],
    order: Annotated[list[Order] | None, Option(help="Only channels first, or last.")] = None,
    dtype: Annotated[DType | None, Option(help="By default the layer's, or bfloat16.")] = None,
    inference: Annotated[bool, Option("--inference", help="Leave out the gradients.")] = False,
    no_vendor: Annotated[bool, Option("--no-vendor", help="For calls with vendor=False.")] = False,
    device: DeviceName = None,
) -> None:
    """Fill the tuning cache ahead of time, for calls with tune=True."""
    console = plain_console()
    with common.refusing_bad_usage():
        layers = [layer for layer in load_layers(file) if isinstance(layer, ConvLayer)]
        if not layers:
            raise ValueError(f"{file} has no convolution, and nothing else is tuned.")
        target = common.find_device(device)
        if not describe(target).capability:
            raise ValueError(
                f"There is nothing to tune on {target}: only torch's kernels run there."
            )
        budget_seconds()  # refuses a bad value
    store = tuning_cache.store_for(describe(target))
    has_failed = False
    try:
        for layer in layers:
            layer_dtype = CONV_DTYPES[str(dtype or layer.dtype or "bfloat16")]
            for each in map(str, order or ORDERS):
                try:
                    with (
                        convolt.options(tune=True, vendor=not no_vendor),
                        warnings.catch_warnings(action="error", category=UnstoredWarning),
                    ):
                        operands = ConvOperands.random(layer, layer_dtype, target, each)
                        _run_passes(layer, operands, inference)
                    console.print(f"{layer.name}, channels {each}")
                except (RuntimeError, ValueError, UnstoredWarning) as error:
                    has_failed = True
                    typer.echo(f"Error: {layer.name}, channels {each}: {error}", err=True)
                if store.unsaved:
                    typer.echo(f"Error: cannot save the results: {store.unsaved}", err=True)
                    raise typer.Exit(FAILED)
    except KeyboardInterrupt:
        console.print(f"Interrupted. The layers above are in {store.path}")
        raise typer.Exit(INTERRUPTED) from None
    if store.path.exists():
        console.print(f"The results are in {store.path}")
    if has_failed:
        raise typer.Exit(FAILED)


def _run_passes(layer: ConvLayer, operands: ConvOperands, inference: bool) -> None:
    """Through autograd, so that the passes are the very ones that training asks for."""
    tensors = (operands.input, operands.weight, operands.bias)
    leaves = [each.requires_grad_(not inference) for each in tensors if each is not None]
    result = convolt_call(layer, "forward", operands)()
    if not inference:
        torch.autograd.grad(result, leaves, operands.grad_output)
