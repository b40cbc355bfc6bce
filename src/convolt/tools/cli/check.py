"""`convolt check`."""

from collections import Counter
from typing import Annotated

import typer
from rich.table import Table
from typer import Option

import convolt
from convolt.convolution.select import ALGORITHMS
from convolt.core.devices import describe
from convolt.tools.check.runner import Checker
from convolt.tools.cli.console import (
    FAILED,
    INTERRUPTED,
    plain_console,
    progress_bar,
    refusing_bad_usage,
)
from convolt.tools.cli.devices import DeviceName, find_device

_MOST_MISMATCHES = 20  # after a bad access, every later launch fails too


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
    with refusing_bad_usage(), convolt.options(algorithm=algorithm):  # refuses an unknown name
        target = find_device(device)
    console = plain_console()
    runs: Counter[str] = Counter()
    mismatches: Counter[str] = Counter()
    done, is_interrupted = 0, False
    try:
        with progress_bar(plain_console(stderr=True)) as progress:
            checker = Checker(target, seed, algorithm, configs, sizes)
            cases = checker.run(range(first, first + problems))
            for outcomes in progress.track(cases, problems, description="compiling and checking"):
                done += 1
                runs.update(each.route for each in outcomes)
                for each in filter(lambda each: each.fault, outcomes):
                    mismatches[each.route] += 1
                    only = f" --algorithm {each.route}" if each.route in ALGORITHMS else ""
                    console.print(
                        f"MISMATCH {each.route} {each.fault}\n  {each.title} {each.config}\n"
                        f"  convolt check --device {target} --seed {seed} --sizes {sizes} "
                        f"--first {each.number} --problems 1{only}"
                    )
                if mismatches.total() >= _MOST_MISMATCHES:
                    break
    except KeyboardInterrupt:
        is_interrupted = True

    table = Table("route", "runs", "mismatches", box=None)
    for route, count in sorted(runs.items()):
        table.add_row(route, str(count), str(mismatches[route]))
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
