"""Judge the default choice of algorithm by the times that `sweep.py` took. This needs no GPU.

    python benchmarks/score_choice.py benchmarks/layers/h200.jsonl benchmarks/layers/*.toml

Each pass is planned again, in bfloat16 for a Hopper, so a change to the rules shows at once. A
change to a kernel or its tiles needs a new sweep. Each file of layers gives one row.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

from fingerprint import default_algorithm, problem_on_h100

from convolt.tools.bench.layers import ConvLayer, load_layers

SLOW, VERY_SLOW = 0.95, 0.85  # times PyTorch's speed


class Score(NamedTuple):
    speedup: float
    over_fastest: float  # the chosen algorithm's time over that of the fastest
    layer: str
    case: str
    chosen: str
    fastest: str


def scores(layers: Path, lines: list[dict[str, Any]]) -> Iterator[Score]:
    by_name = {layer.name: layer for layer in load_layers(layers) if isinstance(layer, ConvLayer)}
    for line in (each for each in lines if each["layer"] in by_name):
        name = line["layer"]
        if "error" in line:
            raise ValueError(f"The sweep of {name} {line['error']}.")
        case = f"{line['pass']} {line['order']}"
        chosen = default_algorithm(problem_on_h100(by_name[name], line["pass"], line["order"]))
        # Backwards, so that an algorithm's first config counts.
        times = {c["algorithm"]: c["us"] for c in reversed(line["candidates"]) if c.get("right")}
        if chosen not in times:
            raise ValueError(f"The sweep has no right result of {chosen} for {name} {case}.")
        fastest, us = min(times, key=times.__getitem__), times[chosen]
        yield Score(line["torch"]["us"] / us, us / times[fastest], name, case, chosen, fastest)


def summary(found: list[Score]) -> str:
    slow = [each for each in found if each.speedup < SLOW]
    return (
        f"{len({each.layer for each in found})} layers, {len(found)} passes; "
        f"speed-up {geometric_mean(each.speedup for each in found):.2f}; "
        f"{geometric_mean(each.over_fastest for each in found):.2f} times the fastest's time; "
        f"{len(slow)} below {SLOW} ({sum(each.chosen == 'vendor' for each in slow)} on vendor), "
        f"{sum(each.speedup < VERY_SLOW for each in slow)} below {VERY_SLOW}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sweep", type=Path)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--worst", type=int, default=5, help="how many passes to list")
    args = parser.parse_args()
    try:
        lines = list(map(json.loads, args.sweep.read_text().splitlines()))
        for path in args.files:
            found = sorted(scores(path, lines))
            print(f"{path.name}: {summary(found) if found else 'not in the sweep'}")
            for each in found[: args.worst]:
                print(
                    f"  {each.speedup:.2f}  {each.layer} {each.case}: {each.chosen}, "
                    f"{each.over_fastest:.2f} times the time of {each.fastest}"
                )
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
