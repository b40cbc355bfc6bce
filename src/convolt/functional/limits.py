"""Refusing sizes that no machine holds, before planning or torch spends time on them."""

import math

import torch

from convolt.planning.tasks import Shape
from convolt.problems.window import Window

_LONGEST_STEP = 2**31 - 1  # torch's kernels and ours keep a window's geometry in 32 bits
_MOST_ELEMENTS = 2**40
_MOST_REPEATS = 2**16  # of an axis in its padding; the vendor's route copies each on its own


def check_limits(window: Window, image: Shape, *others: Shape) -> None:
    """`image` has torch's axes, and lies under the window."""
    settings = {
        "stride": window.stride,
        "dilation": window.dilation,
        "padding": (*window.before, *window.after),
        "kernel_size": window.kernel,
    }
    numbers = [number for group in (*settings.values(), image, *others) for number in group]
    # Comparing a symbolic size would narrow the range for which a traced program is valid.
    if torch.compiler.is_compiling() or any(isinstance(n, torch.SymInt) for n in numbers):
        return
    for name, values in settings.items():
        if max(values) > _LONGEST_STEP:
            raise ValueError(f"{name} comes to {max(values):,}; pass at most {_LONGEST_STEP:,}.")
    for mode, length, *widths in zip(
        window.mode, image[2:], window.before, window.after, strict=True
    ):
        if (
            mode not in ("zeros", "replicate")
            and length > 1
            and max(widths) > length * _MOST_REPEATS
        ):
            raise ValueError(
                f"padding of {max(widths):,} cells in mode {mode!r} repeats an axis of {length} "
                f"more than {_MOST_REPEATS:,} times; pad less."
            )
    padded = (*image[:2], *map(sum, zip(image[2:], window.before, window.after, strict=True)))
    for shape in (image, padded, *others):
        if math.prod(max(length, 1) for length in shape) > _MOST_ELEMENTS:
            raise ValueError(
                f"This call spans a tensor of shape {tuple(shape)}, which is over 2**40 elements; "
                "check the sizes, padding, stride and dilation."
            )
