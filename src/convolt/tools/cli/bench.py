"""`convolt bench`."""

import enum
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from typer import Option

import convolt
from convolt.convolution.cpu import CPU_ALGORITHMS
from convolt.core.devices import describe
from convolt.tools.bench import results
from convolt.tools.bench.blur_inputs import read_photos
from convolt.tools.bench.layer_files import SUITES, load_layers
from convolt.tools.bench.layer_runner import LayerRunner
from convolt.tools.bench.layers import CONV_DTYPES, CONV_PASSES, MODEL_PASSES, ORDERS, Layer
from convolt.tools.bench.models.runner import ModelRunner
from convolt.tools.bench.models.workloads import WORKLOADS
from convolt.tools.bench.runner import Runner, Settings
from convolt.tools.bench.selection import Named, first_of_each_family, select
from convolt.tools.bench.summary import summarize_families
from convolt.tools.cli.console import (
    FAILED,
    INTERRUPTED,
    plain_console,
    progress_bar,
    refusing_bad_usage,
)
from convolt.tools.cli.devices import DeviceName, find_device
from convolt.tools.cli.outputs import check_outputs, write_atomically
from convolt.tools.cli.tables import print_report

# Typer takes an option's choices from an enumeration.
if TYPE_CHECKING:
    Suite = str
    DType = str
    Pass = str
    Order = str
else:
    Suite = enum.StrEnum("Suite", list(SUITES))
    DType = enum.StrEnum("DType", list(CONV_DTYPES))
    Pass = enum.StrEnum("Pass", CONV_PASSES + MODEL_PASSES)
    Order = enum.StrEnum("Order", ORDERS)

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def bench(
    file: Annotated[Path | None, typer.Argument(help="A TOML file of your own layers.")] = None,
    suite: Annotated[
        list[Suite] | None, Option(help="Built-in layers; 'models' unless a file is given.")
    ] = None,
    models: Annotated[
        bool, Option("--models", help="Whole models, before and after accelerate.")
    ] = False,
    family: Annotated[list[str] | None, Option(help="Only this family.")] = None,
    name: Annotated[list[str] | None, Option(help="Only layers like this: 'rn50-*'.")] = None,
    exclude: Annotated[list[str] | None, Option(help="Leave out layers like this.")] = None,
    passes: Annotated[list[Pass] | None, Option("--pass", help="Only this pass.")] = None,
    order: Annotated[list[Order] | None, Option(help="Only channels first, or last.")] = None,
    quick: Annotated[
        bool, Option("--quick", help="One layer of each family; on a CPU, with --shrink 1.")
    ] = False,
    shrink: Annotated[
        int | None, Option(min=1, help="Halve layers down to this many million elements.")
    ] = None,
    device: DeviceName = None,
    dtype: Annotated[
        DType | None, Option(help="By default the layer's, or bfloat16 (float32 on a CPU).")
    ] = None,
    algorithm: Annotated[str | None, Option(help="Force this convolution algorithm.")] = None,
    no_vendor: Annotated[
        bool, Option("--no-vendor", help="Let convolt use only its own kernels.")
    ] = False,
    photo: Annotated[
        list[Path] | None, Option(help="A photo for the blurs; Matplotlib's sample by default.")
    ] = None,
    budget_ms: Annotated[int, Option(min=0, help="Time spent on each timing.")] = 25,
    json_path: Annotated[Path | None, Option("--json", help="Save the results here.")] = None,
    plot: Annotated[Path | None, Option(help="Save a chart: .png, .svg or .pdf.")] = None,
    load: Annotated[
        Path | None, Option(help="Show the results that --json saved, and run nothing.")
    ] = None,
) -> None:
    """Check and time convolt beside PyTorch and other libraries.

    --suite, --family, --name, --exclude, --pass, --order and --photo may be repeated.
    """
    console = plain_console()
    filters = (family or (), name or (), exclude or ())
    with refusing_bad_usage():
        if plot and plot.suffix.lower() not in _PLOT_SUFFIXES:
            raise ValueError(f"--plot {plot} must end in one of: {', '.join(_PLOT_SUFFIXES)}.")
        check_outputs([json_path, plot], inputs=[file, load, *(photo or ())])
        if load:
            of_a_run = file, suite, passes, order, quick, shrink, device, dtype, algorithm, photo
            if models or no_vendor or any(of_a_run):
                raise ValueError(
                    "--load takes only --family, --name, --exclude, --json and --plot."
                )
            report = results.load_report(load)
            report = replace(report, layers=select(report.layers, *filters))
        else:
            if models and (file or suite or photo):
                raise ValueError("--models takes no file, --suite or --photo.")
            known: Sequence[Any] = WORKLOADS if models else _layers(file, suite or ())
            layers = select(known, *filters)
            if quick and not name:
                layers = first_of_each_family(layers)
            target = find_device(device)
            settings = Settings(
                device=target,
                dtype=dtype and str(dtype),
                algorithm=algorithm,
                vendor=not no_vendor,
                passes=_passes(passes or (), models),
                orders=tuple(map(str, order or ORDERS)),
                budget_ms=budget_ms,
                shrink=shrink or (1 if quick and target.type == "cpu" else None),
                photos=tuple(map(str, photo or ())),
            )
            if photo:
                read_photos(photo)  # refuses a file that is no image
            _check_algorithm(settings)

    if not load:
        runner: Runner[Any] = ModelRunner(settings) if models else LayerRunner(settings)
        report = _run(layers, runner, console)
    # Saving comes first, so that a closed pipe cannot cost the results.
    saved = _save(report, json_path, plot)
    print_report(console, report)
    if report.failures or not saved:
        raise typer.Exit(FAILED)


def _layers(file: Path | None, suites: Sequence[str]) -> list[Layer]:
    paths = [SUITES[suite] for suite in dict.fromkeys(suites)] + ([file] if file else [])
    return [layer for path in paths or [SUITES["models"]] for layer in load_layers(path)]


def _passes(asked: Sequence[str], of_models: bool) -> tuple[str, ...]:
    known = MODEL_PASSES if of_models else CONV_PASSES
    for name in asked:
        if name not in known:
            remedy = "is for layers, not" if of_models else "needs"
            raise ValueError(f"--pass {name} {remedy} --models; choose from: {', '.join(known)}.")
    return tuple(map(str, asked or known))


def _check_algorithm(settings: Settings) -> None:
    """Refuse a choice under which every convolution would fail."""
    with convolt.options(algorithm=settings.algorithm):  # refuses an unknown name
        pass
    if settings.algorithm == "vendor" and not settings.vendor:
        raise ValueError("--algorithm vendor contradicts --no-vendor; leave one out.")
    needs_ours = not settings.vendor or settings.algorithm not in (None, "vendor")
    is_on_cpu = settings.device.type == "cpu" and settings.algorithm in (None, *CPU_ALGORITHMS)
    if needs_ours and not (is_on_cpu or describe(settings.device).capability):
        raise ValueError(
            f"these kernels need Triton and an NVIDIA GPU from Ampere on, so they cannot run on "
            f"{settings.device}; leave out --no-vendor and --algorithm. A CPU can run "
            f"{' and '.join(CPU_ALGORITHMS)}."
        )


def _run(layers: Sequence[Named], runner: Runner[Named], console: Console) -> results.Report:
    finished: list[results.LayerResult] = []
    status = plain_console(stderr=True)
    # No refreshing thread: it would take the interpreter's lock in the middle of a timing.
    progress = progress_bar(status, auto_refresh=False)
    task = progress.add_task("planning", total=None)

    def show(activity: str, done: int, total: int) -> None:
        progress.update(task, description=activity, completed=done, total=total, refresh=True)

    try:
        with progress:
            try:
                runner.compile(layers, lambda done, total: show("compiling kernels", done, total))
            except Exception as error:  # the cases that need the kernel will fail, and say why
                status.print(f"Compiling ahead stopped early: {error}")
            for layer in layers:
                show(layer.name, len(finished), len(layers))
                if not status.is_terminal:  # a log gets lines in place of the bar
                    status.print(f"{len(finished) + 1}/{len(layers)} {layer.name}")
                finished.append(runner.run(layer))
    except KeyboardInterrupt:
        if finished:
            print_report(console, runner.report(finished))
        status.print(f"Interrupted after {len(finished)} of {len(layers)} layers; saved nothing.")
        raise typer.Exit(INTERRUPTED) from None
    return runner.report(finished)


def _save(report: results.Report, json_path: Path | None, plot: Path | None) -> bool:
    try:
        if json_path:
            summary = [asdict(row) for row in summarize_families(report.layers)]
            write_atomically(json_path, results.to_json(report, summary).encode())
        if plot:
            from convolt.tools.bench.plot import render  # Matplotlib is slow to import

            write_atomically(plot, render(report, plot.suffix[1:].lower()))
    except OSError as error:
        typer.echo(f"Error: could not save the results: {error}", err=True)
        return False
    return True
