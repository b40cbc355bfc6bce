"""`convolt blur`."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from convolt.tools.cli.console import (
    FAILED,
    INTERRUPTED,
    plain_console,
    progress_bar,
    refusing_bad_usage,
)
from convolt.tools.cli.devices import DeviceName, find_device
from convolt.tools.cli.images.formats import FORMAT_NAMES, has_known_suffix
from convolt.tools.cli.images.jobs import BlurJob
from convolt.tools.cli.images.layouts import parse_layout
from convolt.tools.cli.outputs import check_outputs

# Far wider than any image; a slip of the finger beyond it would run for hours.
_MOST_SIGMA = 10_000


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
    with refusing_bad_usage():
        # Overlapping patterns name a file twice.
        inputs = list({os.path.abspath(path): path for path in files}.values())
        outputs = _outputs(inputs, output)
        job = BlurJob(
            outputs, _sigmas(sigma), layout and parse_layout(layout), find_device(device), max_mb
        )
        output.mkdir(parents=True, exist_ok=True)
        check_outputs(outputs.values(), inputs)

    status = plain_console(stderr=True)
    written = 0
    try:
        with progress_bar(status) as progress, warnings.catch_warnings():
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
