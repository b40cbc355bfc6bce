"""The sliding-window geometry that every operator shares."""

from dataclasses import dataclass

PADDING_MODES = ("zeros", "reflect", "symmetric", "replicate", "circular")


@dataclass(frozen=True)
class Window:
    """How a window slides over the spatial axes; each tuple has one entry per axis.

    Tap `t` of output cell `o` reads input cell `o * stride - before + t * dilation`, and `mode`
    says what lies outside the input. `before` is never negative. A negative `after` leaves the
    input's last cells unread, which is how a transposed convolution's output padding is stated.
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
        """Cells from the first tap to the last."""
        return tuple([d * (k - 1) + 1 for k, d in zip(self.kernel, self.dilation, strict=True)])

    @property
    def pads_with_zeros(self) -> bool:
        """Whether every padding cell is zero, as is so in any mode where there are none."""
        axes = zip(self.mode, self.before, self.after, strict=True)
        return all(mode == "zeros" or max(before, after) <= 0 for mode, before, after in axes)

    def output_size(self, size: tuple[int, ...]) -> tuple[int, ...]:
        axes = zip(size, self.before, self.after, self.span, self.stride, strict=True)
        return tuple([(n + lo + hi - span) // stride + 1 for n, lo, hi, span, stride in axes])
