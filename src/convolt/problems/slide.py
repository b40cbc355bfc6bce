"""One axis of a window, together with the sizes that it slides between."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Slide:
    """Tap `t` of output cell `o` reads input cell `o * stride - before + t * dilation`."""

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
        """Padding cells past the input that some tap reads."""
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
    def repeats_cells(self) -> bool:
        """Whether some tap reads padding that is not zeros."""
        return self.is_padded and self.mode != "zeros"

    @property
    def effective_mode(self) -> str:
        return self.mode if self.is_padded else "zeros"

    @property
    def is_partition(self) -> bool:
        """Whether each cell lies under just one tap of one window, and no padding does."""
        abuts = self.taps == self.stride == self.span and self.before == 0
        return abuts and self.size == self.taps * self.output_size

    @property
    def is_identity(self) -> bool:
        """Whether each output cell reads the input cell of the same index, and no other."""
        still = self.taps == self.stride == 1 and self.before == 0
        return still and self.size == self.output_size
