"""The versions on which a measurement depends."""

import importlib.metadata

import torch


def package_version(package: str) -> str | None:
    return next((each.version for each in importlib.metadata.distributions(name=package)), None)


def library_versions(device: torch.device) -> dict[str, str | int | None]:
    on_gpu = device.type == "cuda"
    return {
        "convolt": package_version("convolt"),
        "torch": str(torch.__version__),
        "triton": package_version("triton"),
        "cudnn": torch.backends.cudnn.version() if on_gpu else None,  # type: ignore[no-untyped-call]
    }
