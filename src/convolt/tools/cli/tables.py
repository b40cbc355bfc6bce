"""A benchmark report as text."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from convolt.tools.bench.results import LayerResult, Measurement, Report
from convolt.tools.bench.summary import ModelSummary, Summary, summarize_families, summarize_models

Row = TypeVar("Row")
Case = tuple[LayerResult, Measurement]
Columns = dict[str, Callable[[Row], str | Text]]

_TEXT_COLUMNS = ("layer", "pass", "data", "order", "algorithm", "family", "model", "from")


def _number(value: float | None, spec: str) -> str:
    return "" if value is None else format(value, spec)


def _microseconds(value: float | None) -> str:
    return _number(value, ".1f" if value and value < 100 else ".0f")


def _milliseconds(microseconds: float | None) -> str:
    return _number(microseconds and microseconds / 1e3, ".1f")


def _speedup(value: float | None) -> Text:
    style = "" if value is None or 0.95 < value < 1.05 else "green" if value > 1 else "red"
    return Text(_number(value, ".2f"), style)


def _megabytes(size: int | None) -> str:
    return _number(size and size / 1e6, ".1f")


def _extra_megabytes(peak: int | None, result: int | None) -> str:
    return "" if peak is None or result is None else _megabytes(max(peak - result, 0))


def _convolt_time(case: Case) -> str | Text:
    return Text("FAILED", "bold red") if case[1].failure else _microseconds(case[1].convolt_us)


_TIME_COLUMNS: Columns[Case] = {
    "layer": lambda case: case[0].name,
    "pass": lambda case: case[1].pass_name,
    "order": lambda case: "" if case[0].op == "layout" else case[1].order,
    "algorithm": lambda case: case[1].algorithm or "",
    "floor\nµs": lambda case: _microseconds(case[1].floor_us),
    "convolt\nµs": _convolt_time,
    "torch\nµs": lambda case: _microseconds(case[1].torch_us),
    "speed\n-up": lambda case: _speedup(case[1].speedup),
    "share\nof copy": lambda case: (
        _number(case[1].share_of_floor, ".0%") if case[0].op == "layout" else ""
    ),
}
_BLUR_COLUMNS: Columns[Case] = {
    "layer": lambda case: case[0].name,
    "data": lambda case: case[1].pass_name,
    "algorithm": lambda case: case[1].algorithm or "",
    "copy\nµs": lambda case: _microseconds(case[1].floor_us),
    "convolt\nµs": _convolt_time,
    "times\ncopy": lambda case: _number(case[1].times_floor, ".2f"),
    "times\nuniform": lambda case: _number(case[1].times_uniform, ".2f"),
    "host\nµs": lambda case: _microseconds(case[1].host_us),
}
_MEMORY_COLUMNS: Columns[Case] = {
    "operands\nMB": lambda case: _megabytes(case[1].operand_bytes),
    "peak\nMB": lambda case: _megabytes(case[1].convolt_peak_bytes),
    "scratch\nMB": lambda case: _extra_megabytes(case[1].convolt_peak_bytes, case[1].result_bytes),
    "torch's\nscratch": lambda case: _extra_megabytes(
        case[1].torch_peak_bytes, case[1].result_bytes
    ),
}
_MODEL_COLUMNS: Columns[ModelSummary] = {
    "model": lambda row: row.model.name,
    "from": lambda row: str(row.model.definition.get("source")),
    "pass": lambda row: row.ours.pass_name,
    "convolt\nms": lambda row: f"{_milliseconds(row.ours.convolt_us)} {row.ours.order}",
    "torch\nms": lambda row: f"{_milliseconds(row.theirs.torch_us)} {row.theirs.order}",
    "speed\n-up": lambda row: _speedup(row.speedup),
    "peak\nMB": lambda row: _megabytes(row.ours.convolt_peak_bytes),
    "torch's\npeak": lambda row: _megabytes(row.theirs.torch_peak_bytes),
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


def print_report(console: Console, report: Report) -> None:
    """The summary comes last, where it stays on the screen."""
    cases = [(layer, each) for layer in report.layers for each in layer.measurements]
    has_memory = any(each.convolt_peak_bytes is not None for _, each in cases)
    memory = _MEMORY_COLUMNS if has_memory else {}
    blurs = [case for case in cases if case[0].op == "blur"]
    others = [case for case in cases if case[0].op not in ("blur", "model")]
    for rows, columns in ((others, _TIME_COLUMNS), (blurs, _BLUR_COLUMNS)):
        peers = {peer for _, each in rows for peer in (*each.peer_us, *each.peer_failures)}
        for peer in sorted(peers):
            columns = columns | _peer_columns(peer)
        _print_table(console, rows, columns | memory)
    for layer, each in report.failures:
        console.print(f"{layer.name} {each.pass_name} {each.order}: {each.failure}", style="red")
    summaries = summarize_families(report.layers)
    _print_table(console, summaries if others or blurs else [], _SUMMARY_COLUMNS)
    _print_table(console, summarize_models(report.layers), _MODEL_COLUMNS)
    for note in _notes(report, summaries[-1]):
        console.print(note)


def _peer_columns(peer: str) -> Columns[Case]:
    return {
        f"{peer}\nµs": lambda case: (
            "n/a" if peer in case[1].peer_failures else _microseconds(case[1].peer_us.get(peer))
        ),
        f"speed-up\n{peer}": lambda case: _speedup(case[1].speedup_over(peer)),
    }


def _print_table(console: Console, rows: Sequence[Row], columns: Columns[Row]) -> None:
    if not rows:
        return
    cells = {title: [cell(row) for row in rows] for title, cell in columns.items()}
    filled = {title: column for title, column in cells.items() if any(column)}
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for title in filled:
        table.add_column(Text(title), justify="left" if title in _TEXT_COLUMNS else "right")
    for row in zip(*filled.values(), strict=True):
        table.add_row(*row)
    # At its natural width: on a narrow terminal, long lines are better than cut figures.
    table.width = console.measure(table, options=console.options.update_width(10_000)).maximum
    console.print(table)


def _notes(report: Report, total: Summary) -> list[str]:
    environment = report.environment
    dtypes = ", ".join(sorted({layer.dtype for layer in report.layers}))
    notes = [f"{environment.get('device')}, torch {environment.get('torch')}, {dtypes}."]
    if any(layer.op == "model" for layer in report.layers):
        notes.append("Each side is shown in its faster memory order: channels first, or last.")
    elif total.default_speedup:
        notes.append("Default: both sides get channels first. Best: each gets its better order.")
    if report.settings.get("shrink"):
        notes.append("The inputs were shrunk.")
    if total.by_vendor:
        notes.append("'vendor' is PyTorch's own kernel, called through convolt.")
    measurements = [each for layer in report.layers for each in layer.measurements]
    reasons = dict.fromkeys(pair for each in measurements for pair in each.peer_failures.items())
    notes += [f"n/a for {peer}: {reason}" for peer, reason in reasons]
    if total.failed:
        notes.append(f"{total.failed} of {total.cases} cases failed, and count towards no mean.")
    return notes
