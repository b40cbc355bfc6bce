"""How windows slide over the spatial axes, which every operator shares."""

import math
from dataclasses import dataclass

import torch

PADDING_MODES = ("zeros", "reflect", "symmetric", "replicate", "circular")

Shape = tuple[int, ...]

_LONGEST_STEP = 2**31 - 1  # torch's kernels and ours keep a window's geometry in 32 bits
_MOST_ELEMENTS = 2**40
_MOST_REPEATS = 2**16  # of an axis in its padding; the vendor's path copies each on its own


@dataclass(frozen=True)
class Window:
    """How a window slides over the spatial axes; each tuple has one entry per axis.

    Tap `t` of output pixel `o` reads input pixel `o * stride - before + t * dilation`, and `mode`
    says what lies outside the input. `before` is never negative. A negative `after` leaves the
    input's last pixels unread, which is how a transposed convolution's output padding is stated.
    """

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]
    mode: tuple[str, ...]
    flip: bool = False  # reverse the taps on every axis: true convolution

    @property
    def rank(self) -> int:
        return len(self.kernel)

    @property
    def span(self) -> tuple[int, ...]:
        """Pixels from the first tap to the last."""
        return tuple([d * (k - 1) + 1 for k, d in zip(self.kernel, self.dilation, strict=True)])

    @property
    def pads_with_zeros(self) -> bool:
        """Whether every padding pixel is zero, as is so in any mode where there are none."""
        axes = zip(self.mode, self.before, self.after, strict=True)
        return all(mode == "zeros" or max(before, after) <= 0 for mode, before, after in axes)

    def output_size(self, size: tuple[int, ...]) -> tuple[int, ...]:
        axes = zip(size, self.before, self.after, self.span, self.stride, strict=True)
        return tuple([(n + lo + hi - span) // stride + 1 for n, lo, hi, span, stride in axes])


@dataclass(frozen=True)
class Slide:
    """Tap `t` of output pixel `o` reads input pixel `o * stride - before + t * dilation`."""

    size: int
    output_size: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    mode: str = "zeros"

    @property
    def span(self) -> int:
        return self.dilation * (self.taps - 1) + 1

    @property
    def after(self) -> int:
        """Padding pixels past the input that some tap reads."""
        return max((self.output_size - 1) * self.stride + self.span - self.before - self.size, 0)

    @property
    def is_padded(self) -> bool:
        return self.before > 0 or self.after > 0

    @property
    def has_input_past_end(self) -> bool:
        """Whether one more window, after the last, would read more than zeros."""
        return self.mode != "zeros" or self.output_size * self.stride - self.before < self.size

    @property
    def reads_input_in_every_window(self) -> bool:
        return max(self.before, self.after) < self.span and (
            self.taps == 1 or self.dilation <= self.size
        )

    @property
    def repeats_pixels(self) -> bool:
        """Whether some tap reads padding that is not zeros."""
        return self.is_padded and self.mode != "zeros"

    @property
    def effective_mode(self) -> str:
        return self.mode if self.is_padded else "zeros"

    @property
    def is_partition(self) -> bool:
        """Whether each pixel lies under just one tap of one window, and no padding does."""
        abuts = self.taps == self.stride == self.span and self.before == 0
        return abuts and self.size == self.taps * self.output_size

    @property
    def is_identity(self) -> bool:
        """Whether each output pixel reads the input pixel of the same index, and no other."""
        still = self.taps == self.stride == 1 and self.before == 0
        return still and self.size == self.output_size


def ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


def round_up(number: int, multiple: int) -> int:
    return number + -number % multiple


def next_power_of_2(number: int) -> int:
    return 1 << (number - 1).bit_length()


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
                f"padding of {max(widths):,} pixels in mode {mode!r} repeats an axis of {length} "
                f"more than {_MOST_REPEATS:,} times; pad less."
            )
    padded = (*image[:2], *map(sum, zip(image[2:], window.before, window.after, strict=True)))
    for shape in (image, padded, *others):
        if math.prod(max(length, 1) for length in shape) > _MOST_ELEMENTS:
            raise ValueError(
                f"This call spans a tensor of shape {tuple(shape)}, which is over 2**40 elements; "
                "check the sizes, padding, stride and dilation."
            )
