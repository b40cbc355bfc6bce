"""`convolt bench`: its arguments, and the tables that it prints."""

import enum
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TypeVar

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text
from typer import Option

import convolt
from convolt.causal.api import CAUSAL
from convolt.convolution.cpu import CPU_ALGORITHMS
from convolt.core.devices import describe
from convolt.norm.api import NORMS
from convolt.tools.bench import layers, results
from convolt.tools.bench.blur_cases import read_photos
from convolt.tools.bench.layers import ORDERS, BenchLayer
from convolt.tools.bench.models import run_models
from convolt.tools.bench.networks import WORKLOADS, Workload
from convolt.tools.bench.results import BenchReport, LayerResult, Measurement, Summary
from convolt.tools.bench.runner import LayerRunner, Runner, RunSettings
from convolt.tools.cli import common
from convolt.tools.cli.common import FAILED, INTERRUPTED, DeviceName, plain_console

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_LAYER_BUDGET_MS, _MODEL_BUDGET_MS = 25, 1000

Row = TypeVar("Row")
Columns = dict[str, Callable[[Row], str | Text]]  # by title

_TEXT_COLUMNS = (
    "layer",
    "pass",
    "data",
    "order",
    "algorithm",
    "family",
    "model",
    "from",
    "worst model",
)

# Typer takes an option's choices from an enumeration.
if TYPE_CHECKING:
    Suite = str
    DType = str
    Pass = str
    Order = str
else:
    Suite = enum.StrEnum("Suite", list(layers.SUITES))
    DType = enum.StrEnum("DType", list(layers.CONV_DTYPES))
    Pass = enum.StrEnum("Pass", layers.CONV_PASSES + layers.MODEL_PASSES)
    Order = enum.StrEnum("Order", ORDERS)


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
    budget_ms: Annotated[
        int | None, Option(min=0, help="Time for each timing: 25, or up to 1000 for a model.")
    ] = None,
    fast_search: Annotated[
        bool, Option("--fast-search", help="For models: cuDNN and Inductor try fewer kernels.")
    ] = False,
    json_path: Annotated[Path | None, Option("--json", help="Save the results here.")] = None,
    plot: Annotated[Path | None, Option(help="Save a chart: .png, .svg or .pdf.")] = None,
    load: Annotated[
        Path | None, Option(help="Show the results that --json saved, and run nothing.")
    ] = None,
) -> None:
    """Check and time convolt beside PyTorch and other libraries.

    --suite, --family, --name, --exclude, --pass, --order and --photo may be repeated.
    """
    filters = (family or (), name or (), exclude or ())
    with common.refusing_bad_usage():
        if plot and plot.suffix.lower() not in _PLOT_SUFFIXES:
            raise ValueError(f"--plot {plot} must end in one of: {', '.join(_PLOT_SUFFIXES)}.")
        common.check_outputs([json_path, plot], inputs=[file, load, *(photo or ())])
        if load:
            of_a_run = file, suite, passes, order, quick, shrink, device, dtype, algorithm, photo
            if models or no_vendor or fast_search or any(of_a_run):
                raise ValueError(
                    "--load takes only --family, --name, --exclude, --json and --plot."
                )
            report = results.load_report(load)
            report = replace(report, layers=layers.select(report.layers, *filters))
        else:
            if models and (file or suite or photo):
                raise ValueError("--models takes no file, --suite or --photo.")
            if fast_search and not models:
                raise ValueError("--fast-search needs --models.")
            if budget_ms is None:
                budget_ms = _MODEL_BUDGET_MS if models else _LAYER_BUDGET_MS
            known: Sequence[Any] = WORKLOADS if models else _layers(file, suite or ())
            chosen = layers.select(known, *filters)
            if quick and not name:
                chosen = layers.first_of_each_family(chosen)
            target = common.find_device(device)
            settings = RunSettings(
                device=target,
                dtype=dtype and str(dtype),
                algorithm=algorithm,
                vendor=not no_vendor,
                passes=_passes(passes or (), models),
                orders=tuple(dict.fromkeys(map(str, order or ORDERS))),
                budget_ms=budget_ms,
                shrink=shrink or (1 if quick and target.type == "cpu" else None),
                photos=tuple(map(str, photo or ())),
                fast_search=fast_search,
            )
            if photo:
                read_photos(photo)  # refuses a file that is no image
            _check_algorithm(settings)

    if models:
        report = _run_models(chosen, settings, json_path)
    elif not load:
        report = _run_layers(chosen, LayerRunner(settings))
    # Saving comes first, so that a closed pipe cannot cost the results.
    saved = _save(report, json_path, plot)
    _print_report(report)
    if report.failures or not saved:
        raise typer.Exit(FAILED)


def _layers(file: Path | None, suites: Sequence[str]) -> list[BenchLayer]:
    names = dict.fromkeys(suites or (() if file else ("models",)))
    built_in = [layer for name in names for layer in layers.load_suite(str(name))]
    return built_in + (layers.load_layers(file) if file else [])


def _passes(asked: Sequence[str], of_models: bool) -> tuple[str, ...]:
    known = layers.MODEL_PASSES if of_models else layers.CONV_PASSES
    for name in asked:
        if name not in known:
            remedy = "is for layers, not" if of_models else "needs"
            raise ValueError(f"--pass {name} {remedy} --models; choose from: {', '.join(known)}.")
    return tuple(map(str, asked or (layers.USUAL_MODEL_PASSES if of_models else known)))


def _check_algorithm(settings: RunSettings) -> None:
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


def _run_layers(chosen: Sequence[BenchLayer], runner: LayerRunner) -> BenchReport:
    finished: list[LayerResult] = []
    status = plain_console(stderr=True)
    # No refreshing thread: it would take the interpreter's lock in the middle of a timing.
    progress = common.progress_bar(status, auto_refresh=False)
    task = progress.add_task("planning", total=None)

    def show(activity: str, done: int, total: int) -> None:
        progress.update(task, description=activity, completed=done, total=total, refresh=True)

    try:
        with progress:
            try:
                runner.compile(chosen, lambda done, total: show("compiling kernels", done, total))
            except Exception as error:  # the cases that need the kernel will fail, and say why
                status.print(f"Compiling ahead stopped early: {error}")
            for layer in chosen:
                show(layer.name, len(finished), len(chosen))
                if not status.is_terminal:  # a log gets lines in place of the bar
                    status.print(f"{len(finished) + 1}/{len(chosen)} {layer.name}")
                finished.append(runner.run(layer))
    except KeyboardInterrupt:
        if finished:
            _print_report(runner.report(finished))
        status.print(f"Interrupted after {len(finished)} of {len(chosen)} layers; saved nothing.")
        raise typer.Exit(INTERRUPTED) from None
    return runner.report(finished)


def _run_models(
    chosen: Sequence[Workload], settings: RunSettings, json_path: Path | None
) -> BenchReport:
    """A run takes minutes, so each result is saved and shown as it comes."""
    runner, status, began = Runner(settings), plain_console(stderr=True), time.monotonic()
    finished: dict[str, LayerResult] = {}
    report = runner.report([])
    try:
        for model in run_models(chosen, settings):
            shown = finished[model.name].measurements if model.name in finished else []
            finished[model.name] = model
            report = runner.report([finished[w.name] for w in chosen if w.name in finished])
            _save(report, json_path, None)
            for case in (case for case in model.measurements if case not in shown):
                times = f"{_milliseconds(case.torch_us)} to {_milliseconds(case.convolt_us)} ms"
                outcome = case.failure or f"{times}, speed-up {_number(case.speedup, '.2f')}"
                name = f"{model.name} {case.pass_name} {case.order}"
                status.print(f"{time.monotonic() - began:4.0f} s  {name}: {outcome}")
    except KeyboardInterrupt:
        _print_report(report)
        status.print(f"Interrupted, with results for {len(finished)} of {len(chosen)} models.")
        raise typer.Exit(INTERRUPTED) from None
    return report


def _save(report: BenchReport, json_path: Path | None, plot: Path | None) -> bool:
    try:
        if json_path:
            common.write_atomically(json_path, results.to_json(report).encode())
        if plot:
            from convolt.tools.bench.plot import render  # Matplotlib is slow to import

            common.write_atomically(plot, render(report, plot.suffix[1:].lower()))
    except OSError as error:
        typer.echo(f"Error: could not save the results: {error}", err=True)
        return False
    return True


class _CaseRow(NamedTuple):
    layer: LayerResult
    found: Measurement


def _number(value: float | None, spec: str) -> str:
    return "" if value is None else format(value, spec)


def _microseconds(value: float | None) -> str:
    return _number(value, ".1f" if value and value < 100 else ".0f")


def _milliseconds(microseconds: float | None) -> str:
    spec = ".2f" if microseconds and microseconds < 1e4 else ".1f"
    return _number(microseconds and microseconds / 1e3, spec)


def _speedup(value: float | None) -> Text:
    style = "" if value is None or 0.97 <= value < 1.03 else "green" if value > 1 else "red"
    return Text(_number(value, ".2f"), style)


def _megabytes(size: int | None) -> str:
    return _number(size and size / 1e6, ".1f")


def _scratch(peak: int | None, row: _CaseRow) -> str:
    result = row.found.result_bytes
    return "" if peak is None or result is None else _megabytes(max(peak - result, 0))


def _convolt_time(row: _CaseRow) -> str | Text:
    return Text("FAILED", "bold red") if row.found.failure else _microseconds(row.found.convolt_us)


_TIME_COLUMNS: Columns[_CaseRow] = {
    "layer": lambda row: row.layer.name,
    "pass": lambda row: row.found.pass_name,
    "order": lambda row: "" if row.layer.op == "layout" else row.found.order,
    "algorithm": lambda row: row.found.algorithm or "",
    "floor\nµs": lambda row: _microseconds(row.found.floor_us),
    "convolt\nµs": _convolt_time,
    "torch\nµs": lambda row: _microseconds(row.found.torch_us),
    "speed\n-up": lambda row: _speedup(row.found.speedup),
    "share\nof copy": lambda row: (
        _number(row.found.share_of_floor, ".0%") if row.layer.op == "layout" else ""
    ),
    "times\nfloor": lambda row: (
        _number(row.found.times_floor, ".2f") if row.layer.op in (*NORMS, *CAUSAL) else ""
    ),
    "host\nµs": lambda row: _microseconds(row.found.host_us) if row.layer.op in CAUSAL else "",
}

_BLUR_COLUMNS: Columns[_CaseRow] = {
    "layer": lambda row: row.layer.name,
    "data": lambda row: row.found.pass_name,
    "algorithm": lambda row: row.found.algorithm or "",
    "copy\nµs": lambda row: _microseconds(row.found.floor_us),
    "convolt\nµs": _convolt_time,
    "times\ncopy": lambda row: _number(row.found.times_floor, ".2f"),
    "times\nuniform": lambda row: _number(row.found.times_uniform, ".2f"),
    "host\nµs": lambda row: _microseconds(row.found.host_us),
}

_NDIMAGE_COLUMNS = {title: _TIME_COLUMNS[title] for title in ("layer", "order")} | {
    title: cell for title, cell in _BLUR_COLUMNS.items() if title not in ("data", "algorithm")
}

_MEMORY_COLUMNS: Columns[_CaseRow] = {
    "operands\nMB": lambda row: _megabytes(row.found.operand_bytes),
    "peak\nMB": lambda row: _megabytes(row.found.convolt_peak_bytes),
    "scratch\nMB": lambda row: _scratch(row.found.convolt_peak_bytes, row),
    "torch's\nscratch": lambda row: _scratch(row.found.torch_peak_bytes, row),
}


def _in_each_order(
    passes: Sequence[str], text_of: Callable[[Measurement], str | Text]
) -> Callable[[LayerResult], Text]:
    """A cell of "first / last", for the first of the passes that the model ran."""

    def cell(model: LayerResult) -> Text:
        cases = next(filter(None, map(model.by_order, passes)), {})
        parts = [(text_of(cases[order]) if order in cases else "") or "" for order in ORDERS]
        first, last = (part or "-" for part in parts)
        return Text.assemble(first, " / ", last) if any(parts) else Text()

    return cell


def _model_speedup(found: Measurement) -> Text:
    return Text("FAILED", "bold red") if found.failure else _speedup(found.speedup)


def _gigabytes(size: int | None) -> str:
    return _number(size and size / 1e9, ".2f")


_EAGER, _NO_VENDOR, _COMPILED = ("eager",), ("no-vendor",), ("compiled",)
_EITHER = layers.MODEL_PASSES

_MODEL_COLUMNS: Columns[LayerResult] = {
    "model": lambda model: model.name,
    "from": lambda model: str(model.definition.get("source")),
    "torch\nms": _in_each_order(_EAGER, lambda m: _milliseconds(m.torch_us)),
    "convolt\nms": _in_each_order(_EAGER, lambda m: _milliseconds(m.convolt_us)),
    "speed-up": _in_each_order(_EAGER, _model_speedup),
    "no vendor\nconvolt ms": _in_each_order(_NO_VENDOR, lambda m: _milliseconds(m.convolt_us)),
    "no vendor\nspeed-up": _in_each_order(_NO_VENDOR, _model_speedup),
    "compiled\ntorch ms": _in_each_order(_COMPILED, lambda m: _milliseconds(m.torch_us)),
    "compiled\nconvolt ms": _in_each_order(_COMPILED, lambda m: _milliseconds(m.convolt_us)),
    "compiled\nspeed-up": _in_each_order(_COMPILED, _model_speedup),
    "GPU busy\ntorch ms": _in_each_order(_EITHER, lambda m: _milliseconds(m.torch_busy_us)),
    "GPU busy\nconvolt ms": _in_each_order(_EITHER, lambda m: _milliseconds(m.convolt_busy_us)),
    "peak\ntorch GB": _in_each_order(_EITHER, lambda m: _gigabytes(m.torch_peak_bytes)),
    "peak\nconvolt GB": _in_each_order(_EITHER, lambda m: _gigabytes(m.convolt_peak_bytes)),
    "skipped": lambda model: model.skipped or "",
}

_MODEL_SUMMARY_COLUMNS: Columns[results.ModelSummary] = {
    "pass": lambda row: row.pass_name,
    "order": lambda row: row.order,
    "models": lambda row: str(row.models),
    "slower": lambda row: str(row.slower),
    "geometric\nmean": lambda row: _speedup(row.mean),
    "worst": lambda row: _speedup(row.worst),
    "worst model": lambda row: row.worst_model,
}

_SUMMARY_COLUMNS: Columns[Summary] = {
    "family": lambda row: Text("all", "bold") if row.family is None else row.family,
    "layers": lambda row: str(row.layers),
    "speed-up\ndefault": lambda row: _speedup(row.default_speedup),
    "speed-up\nbest": lambda row: _speedup(row.best_speedup),
    "speed-up\nlayout": lambda row: _speedup(row.layout_speedup),
    "share\nof copy": lambda row: _number(row.copy_share, ".0%"),
    "worst\nshare": lambda row: _number(row.worst_copy_share, ".0%"),
    "times\ncopy": lambda row: _number(row.times_copy, ".2f"),
    "speed-up over\nfastest peer": lambda row: _speedup(row.peer_speedup),
    "cases by\nvendor": lambda row: f"{row.by_vendor}/{row.cases}",
    "failed": lambda row: Text(str(row.failed), "bold red") if row.failed else "",
}


def _print_report(report: BenchReport) -> None:
    """The summary comes last, where it stays on the screen."""
    console = plain_console()
    cases = [_CaseRow(layer, each) for layer in report.layers for each in layer.measurements]
    has_memory = any(each.convolt_peak_bytes is not None for _, each in cases)
    memory = _MEMORY_COLUMNS if has_memory else {}
    blurs = [row for row in cases if row.layer.op == "blur"]
    arrays = [row for row in cases if row.layer.op == "ndimage"]
    others = [row for row in cases if row.layer.op not in (*layers.FILTER_OPS, "model")]
    for rows, columns in (
        (others, _TIME_COLUMNS),
        (blurs, _BLUR_COLUMNS),
        (arrays, _NDIMAGE_COLUMNS),
    ):
        peers = {peer for _, each in rows for peer in (*each.peer_us, *each.peer_failures)}
        for peer in sorted(peers):
            columns = columns | _peer_columns(peer)
        _print_table(console, rows, columns | memory)
    for layer, each in report.failures:
        console.print(f"{layer.name} {each.pass_name} {each.order}: {each.failure}", style="red")
    summaries = results.summarize_families(report.layers)
    _print_table(console, summaries if others or blurs or arrays else [], _SUMMARY_COLUMNS)
    models = [layer for layer in report.layers if layer.op == "model"]
    _print_table(console, models, _MODEL_COLUMNS)
    _print_table(console, results.summarize_models(models), _MODEL_SUMMARY_COLUMNS)
    for note in _notes(report, summaries[-1]):
        console.print(note)


def _peer_columns(peer: str) -> Columns[_CaseRow]:
    return {
        f"{peer}\nµs": lambda row: (
            "n/a" if peer in row.found.peer_failures else _microseconds(row.found.peer_us.get(peer))
        ),
        f"speed-up\n{peer}": lambda row: _speedup(row.found.speedup_over(peer)),
    }


def _print_table(console: Console, rows: Sequence[Row], columns: Columns[Row]) -> None:
    if not rows:
        return
    texts = {title: list(map(text_of, rows)) for title, text_of in columns.items()}
    filled = {title: column for title, column in texts.items() if any(column)}
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for title in filled:
        table.add_column(Text(title), justify="left" if title in _TEXT_COLUMNS else "right")
    for row in zip(*filled.values(), strict=True):
        table.add_row(*row)
    # At its natural width: on a narrow terminal, long lines are better than cut figures.
    table.width = console.measure(table, options=console.options.update_width(10_000)).maximum
    console.print(table)


def _notes(report: BenchReport, total: Summary) -> list[str]:
    environment = report.environment
    dtypes = ", ".join(sorted({layer.dtype for layer in report.layers}))
    notes = [f"{environment.get('device')}, torch {environment.get('torch')}, {dtypes}."]
    if any(layer.op == "model" for layer in report.layers):
        notes.append("Pairs are channels first / last. Best: each side gets its better order.")
    elif total.default_speedup:
        notes.append("Default: both sides get channels first. Best: each gets its better order.")
    if report.settings.get("shrink"):
        notes.append("The inputs were shrunk.")
    if report.settings.get("fast_search"):
        notes.append("cuDNN and Inductor tried fewer kernels than they usually do.")
    if total.by_vendor:
        notes.append("'vendor' is PyTorch's own kernel, called through convolt.")
    measurements = [each for layer in report.layers for each in layer.measurements]
    reasons = dict.fromkeys(pair for each in measurements for pair in each.peer_failures.items())
    notes += [f"n/a for {peer}: {reason}" for peer, reason in reasons]
    if total.failed:
        notes.append(f"{total.failed} of {total.cases} cases failed, and count towards no mean.")
    return notes
