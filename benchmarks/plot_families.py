"""Draw each family's speed-up from the results that `convolt bench --json` saved.

python benchmarks/plot_families.py results.json speed.svg
"""

import argparse
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from convolt.tools.bench.plot import COLORS, scale_for_ratios
from convolt.tools.bench.results import BenchReport, load_report, summarize, summarize_families

# For each figure of a summary: its label, its colour, and its place in a family's row.
SERIES = {
    "default_speedup": ("Channels-first", COLORS[0], -0.2),
    "best_speedup": ("Each side's better memory order", COLORS[1], 0.2),
}


def draw(report: BenchReport) -> Figure:
    *families, whole = summarize_families(report.layers)
    rows = [*sorted(families, key=lambda row: -row.default_speedup), whole]
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.add_subplot()
    scale_for_ratios(axes)
    for name, (label, color, shift) in SERIES.items():
        places = {row.family: index + shift for index, row in enumerate(rows)}
        means = [getattr(row, name) for row in rows]
        lengths = [mean - 1 for mean in means]
        axes.barh(list(places.values()), lengths, 0.4, left=1, color=color, label=label)
        for place, mean in zip(places.values(), means, strict=True):
            axes.text(1.01, place, f"{mean:.2f}", va="center", transform=axes.get_yaxis_transform())
        speedups = [getattr(summarize([layer]), name) for layer in report.layers]
        axes.scatter(speedups, [places[layer.family] for layer in report.layers], 6, "black")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xticks([1, 2, 5, 10, 20, 50])
    axes.set_yticks(range(len(rows)), [f"{row.family or 'all'} ({row.layers})" for row in rows])
    axes.invert_yaxis()
    axes.set_xlabel("Times as fast as PyTorch. Bars are geometric means, and dots single layers.")
    axes.set_title(report.environment["device"])
    axes.legend(loc="lower right", frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("results", type=Path)
    parser.add_argument("plot", type=Path)
    args = parser.parse_args()
    with matplotlib.rc_context({"svg.fonttype": "none"}):  # text stays text, and the file small
        draw(load_report(args.results)).savefig(args.plot)


if __name__ == "__main__":
    main()
