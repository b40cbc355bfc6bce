"""A bar chart of a report."""

import io
from collections.abc import Callable, Sequence

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import NullLocator

from convolt.tools.bench.layers import BLUR_PASSES
from convolt.tools.bench.results import BenchReport, LayerResult, Measurement, summarize

COLORS = ("#0072b2", "#e69f00")  # distinct with any kind of colour blindness
_ROW_INCHES = 0.3
_BAR_HEIGHT = 0.4

# For each bar's label, its length for each layer.
Bars = dict[str, list[float | None]]


def render(report: BenchReport, file_format: str) -> bytes:
    """A row for each layer: convolutions beside PyTorch, layouts and filters beside a copy."""
    drawers = {"layout": _copy_shares, "blur": _times_copy, "ndimage": _orders_times_copy}
    panels: dict[Callable[[Axes, list[LayerResult]], None], list[LayerResult]] = {}
    for layer in report.layers:
        panels.setdefault(drawers.get(layer.op, _speedups), []).append(layer)
    heights = [_ROW_INCHES * len(layers) + 1.4 for layers in panels.values()]

    # Layer names are the user's text, in which "$" starts no formula.
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):
        figure = Figure(figsize=(9, sum(heights)), layout="constrained")
        grid = figure.add_gridspec(len(panels), 1, height_ratios=heights)
        for row, (draw, layers) in enumerate(panels.items()):
            draw(figure.add_subplot(grid[row]), layers)
        environment = report.environment
        figure.suptitle(f"convolt on {environment.get('device')}, torch {environment.get('torch')}")
        image = io.BytesIO()
        figure.savefig(image, format=file_format, dpi=120)
    return image.getvalue()


def scale_for_ratios(axes: Axes) -> None:
    """Make x logarithmic, so that a gain and an equal loss have bars of one length."""
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_locator(NullLocator())


def _speedups(axes: Axes, layers: list[LayerResult]) -> None:
    means = [summarize([layer]) for layer in layers]
    bars: Bars = {
        "default (channels first)": [mean.default_speedup for mean in means],
        "best (each side's better order)": [mean.best_speedup for mean in means],
    }
    scale_for_ratios(axes)
    _draw(axes, layers, bars, origin=1.0)
    known = [length for lengths in bars.values() for length in lengths if length]
    axes.set_xlim(min([0.7, *known]) / 1.4, max([1.5, *known]) * 1.4)
    axes.set_xlabel("Speed-up over PyTorch, geometric mean of the passes")


def _copy_shares(axes: Axes, layers: list[LayerResult]) -> None:
    names = ("to_channels_last", "to_channels_first")
    _draw(axes, layers, _by_pass(layers, names, lambda found: found.share_of_floor), 0.0)
    axes.set_xlim(0, max(axes.get_xlim()[1], 1.1))
    axes.set_xlabel("Share of the speed of a plain copy")


def _times_copy(axes: Axes, layers: list[LayerResult]) -> None:
    _draw(axes, layers, _by_pass(layers, BLUR_PASSES, lambda found: found.times_floor), 0.0)
    axes.set_xlabel("Blur's time over that of a plain copy; lower is better")


def _orders_times_copy(axes: Axes, layers: list[LayerResult]) -> None:
    times = [{each.order: each.times_floor for each in layer.measurements} for layer in layers]
    _draw(axes, layers, {f"{order} order": [t.get(order) for t in times] for order in "CF"}, 0.0)
    axes.set_xlabel("Filter's time over that of a plain copy; lower is better")


def _by_pass(
    layers: list[LayerResult], names: Sequence[str], length: Callable[[Measurement], float | None]
) -> Bars:
    lengths = [{each.pass_name: length(each) for each in layer.measurements} for layer in layers]
    return {name: [each.get(name) for each in lengths] for name in names}


def _draw(axes: Axes, layers: list[LayerResult], bars: Bars, origin: float) -> None:
    for index, lengths in enumerate(bars.values()):
        known = {row: length for row, length in enumerate(lengths) if length}
        drawn = axes.barh(
            [row + (index - 0.5) * _BAR_HEIGHT for row in known],
            [length - origin for length in known.values()],
            height=_BAR_HEIGHT,
            left=origin,
            color=COLORS[index],
        )
        axes.bar_label(drawn, [f"{length:.2f}" for length in known.values()], padding=2, size=7)
    axes.axvline(1.0, color="black", linewidth=0.8)
    axes.set_yticks(range(len(layers)), [_label(layer) for layer in layers], size=8)
    axes.set_ylim(len(layers) - 0.4, -0.6)
    keys = [Patch(color=color, label=label) for color, label in zip(COLORS, bars, strict=True)]
    axes.legend(handles=keys, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)


def _label(layer: LayerResult) -> str:
    summary = summarize([layer])
    counts = {"by vendor": summary.by_vendor, "failed": summary.failed}
    notes = [f" ({count}/{summary.cases} {what})" for what, count in counts.items() if count]
    return f"{layer.family}: {layer.name}{''.join(notes)}"
