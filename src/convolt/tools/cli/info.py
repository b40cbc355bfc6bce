"""`convolt info`."""

import importlib.util
import platform
from collections.abc import Iterator
from typing import Annotated

import torch
from typer import Option

from convolt.core import tuning_cache
from convolt.core.devices import MEASURED_CAPABILITIES, describe, library_versions
from convolt.tools.cli.console import plain_console

_OPTIONAL = {
    "triton": "the GPU kernels; it comes with torch's CUDA builds",
    "numba": "the CPU's filter kernels; install the `cpu` extra",
}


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
        "Devices": [f"{device}: {_summary(device)}" for device in devices],
        "Missing": [f"{name}, for {_OPTIONAL[name]}" for name in missing],
        f"Tuning cache in {tuning_cache.directory()}": list(_cache_lines(devices, entries)),
    }
    console = plain_console()
    for title, lines in sections.items():
        console.print(title, *(lines or ["nothing"]), sep="\n  ")


def _summary(device: torch.device) -> str:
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
        facts = ", ".join(
            f"{name} {value}" for name, value in contents.environment.items() if value
        )
        use = "in use" if path in current else "for another device or version"
        yield f"{path.name}: {len(contents.results)} problems, {use} ({facts})"
        for bucket, trials in contents.results.items() if entries else ():
            for winner in trials[:1]:
                yield f"  {winner.algorithm}, {winner.microseconds} µs: {bucket}"
