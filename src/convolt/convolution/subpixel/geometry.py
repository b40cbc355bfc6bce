"""Which upsampled layers are transposed ones, and with what window."""

from dataclasses import dataclass

from convolt.convolution.problem import Geometry
from convolt.convolution.subpixel.inputs import Border
from convolt.core.geometry import Shape, Window


@dataclass(frozen=True)
class Folding:
    """The linear map from a layer's weight to that of the transposed layer.

    On each axis, tap `t` is added to `factor` folded taps in a row, from
    `(kernel - 1 - t) * step` on.
    """

    kernel: Shape
    factors: Shape
    steps: Shape  # the dilation, on the axes that are upsampled
    flip: bool
    groups: int

    @property
    def folded_kernel(self) -> Shape:
        axes = zip(self.kernel, self.factors, self.steps, strict=True)
        return tuple([(taps - 1) * step + factor for taps, factor, step in axes])

    def starts(self, axis: int) -> list[int]:
        """For each tap of an axis, the first folded tap that it is added to."""
        starts = [tap * self.steps[axis] for tap in range(self.kernel[axis])]
        return starts if self.flip else starts[::-1]

    def shape(self, other: Shape, *, adjoint: bool = False) -> Shape:
        """Of the folded weight, from the layer's; or for the `adjoint`, the reverse."""
        kernel = self.kernel if adjoint else self.folded_kernel
        return (other[1] * self.groups, other[0] // self.groups, *kernel)


@dataclass(frozen=True)
class Transposed:
    """An upsampled layer as an input gradient."""

    geometry: Geometry
    folding: Folding
    borders: tuple[Border, ...]  # that the small input needs
    # The folded weight's gradient multiplies every input pixel with every tap, if only by padding.
    # Unless the layer's own does too, a NaN at the input's edge would reach too many taps.
    has_exact_weight_grad: bool


def as_transposed(layer: Geometry, factors: Shape) -> Transposed | None:
    """`layer` convolves the upsampled input."""
    window = layer.window
    size = [length // factor for length, factor in zip(layer.input[2:], factors, strict=True)]
    steps, dilation, before, after, borders = [], [], [], [], []
    is_exact = True
    for axis, factor in enumerate(factors):
        span, pads = window.span[axis], (window.before[axis], window.after[axis])
        gap = window.dilation[axis] if window.kernel[axis] > 1 else 1
        # A wider gap would leave zero taps, which spread a NaN.
        if window.stride[axis] != 1 or 1 < factor < gap or size[axis] == 0:
            return None
        border = _border(axis, size[axis], factor, span, pads, window.mode[axis])
        if border is None:
            return None
        if border.before or border.after:
            borders.append(border)
            size[axis] = size[axis] + border.before + border.after
        steps.append(gap if factor > 1 else 1)
        dilation.append(1 if factor > 1 else gap)
        before.append(span - 1 - pads[0] + factor * border.before)
        after.append(span - 1 - pads[1] + factor * border.after)
        is_exact = is_exact and gap <= factor and min(pads) >= span - factor

    folding = Folding(window.kernel, factors, tuple(steps), window.flip, layer.groups)
    zeros = ("zeros",) * window.rank
    own = Window(
        folding.folded_kernel, factors, tuple(dilation), tuple(before), tuple(after), zeros
    )
    small = (*layer.input[:2], *size)
    geometry = Geometry(own, layer.groups, layer.output, folding.shape(layer.weight), small)
    return Transposed(geometry, folding, tuple(borders), is_exact)


def _border(
    axis: int, length: int, factor: int, span: int, pads: tuple[int, int], mode: str
) -> Border | None:
    """The padding of the small input that, once upsampled, covers the layer's."""
    if mode == "reflect" and factor > 1:
        if max(pads) >= factor:  # it skips one copy of the edge, so later pixels are out of phase
            return None
        mode = "replicate"
    free = span - 1 if mode == "zeros" else 0  # a transposed layer reaches this far by itself
    before, after = [(max(pad - free, 0) + factor - 1) // factor for pad in pads]
    if mode not in ("zeros", "replicate") and max(before, after) > length - (mode == "reflect"):
        return None
    return Border(2 + axis, before, after, mode)
