"""`convolt tune`."""

import warnings
from pathlib import Path
from typing import Annotated

import torch
import typer
from typer import Option

import convolt
from convolt.convolution.tuning import UnstoredWarning, budget_seconds
from convolt.core.devices import describe
from convolt.core.tuning_cache import store_for
from convolt.tools.bench.calls import convolt_call
from convolt.tools.bench.layer_files import load_layers
from convolt.tools.bench.layers import CONV_DTYPES, ORDERS, ConvLayer
from convolt.tools.bench.operands import ConvOperands
from convolt.tools.cli.bench import DType, Order
from convolt.tools.cli.console import FAILED, INTERRUPTED, plain_console, refusing_bad_usage
from convolt.tools.cli.devices import DeviceName, find_device


def tune(
    file: Annotated[Path, typer.Argument(help="A TOML file of layers, as for `convolt bench`.")],
    order: Annotated[list[Order] | None, Option(help="Only channels first, or last.")] = None,
    dtype: Annotated[DType | None, Option(help="By default the layer's, or bfloat16.")] = None,
    inference: Annotated[bool, Option("--inference", help="Leave out the gradients.")] = False,
    no_vendor: Annotated[bool, Option("--no-vendor", help="For calls with vendor=False.")] = False,
    device: DeviceName = None,
) -> None:
    """Fill the tuning cache ahead of time, for calls with tune=True."""
    console = plain_console()
    with refusing_bad_usage():
        layers = [layer for layer in load_layers(file) if isinstance(layer, ConvLayer)]
        if not layers:
            raise ValueError(f"{file} has no convolution, and nothing else is tuned.")
        target = find_device(device)
        if not describe(target).capability:
            raise ValueError(
                f"There is nothing to tune on {target}: only torch's kernels run there."
            )
        budget_seconds()  # refuses a bad value
    store = store_for(describe(target))
    has_failed = False
    try:
        for layer in layers:
            element = CONV_DTYPES[str(dtype or layer.dtype or "bfloat16")]
            for each in map(str, order or ORDERS):
                try:
                    with (
                        convolt.options(tune=True, vendor=not no_vendor),
                        warnings.catch_warnings(action="error", category=UnstoredWarning),
                    ):
                        _run(layer, ConvOperands.random(layer, element, target, each), inference)
                    console.print(f"{layer.name}, channels {each}")
                except (RuntimeError, ValueError, UnstoredWarning) as error:
                    has_failed = True
                    typer.echo(f"Error: {layer.name}, channels {each}: {error}", err=True)
                if store.unsaved:
                    typer.echo(f"Error: cannot save the results: {store.unsaved}", err=True)
                    raise typer.Exit(FAILED)
    except KeyboardInterrupt:
        console.print(f"Interrupted. The layers above are in {store.path}")
        raise typer.Exit(INTERRUPTED) from None
    if store.path.exists():
        console.print(f"The results are in {store.path}")
    if has_failed:
        raise typer.Exit(FAILED)


def _run(layer: ConvLayer, operands: ConvOperands, inference: bool) -> None:
    """Through autograd, so that the passes are the very ones that training asks for."""
    tensors = (operands.input, operands.weight, operands.bias)
    leaves = [each.requires_grad_(not inference) for each in tensors if each is not None]
    result = convolt_call(layer, "forward", operands)()
    if not inference:
        torch.autograd.grad(result, leaves, operands.grad_output)
