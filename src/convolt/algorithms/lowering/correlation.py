"""A weight gradient as the sum over pixels that `weight_grad_gemm` computes."""

from dataclasses import dataclass

from convolt.algorithms.layer import KERNEL, Layer
from convolt.algorithms.lowering.staging import readable_input, readable_output
from convolt.kernels.gpu.boxes import Boxes, cover, rows
from convolt.kernels.gpu.targets import is_planar
from convolt.kernels.gpu.walks import Walk
from convolt.problems.integers import ceil_div
from convolt.runtime.program import Program

_PLANAR_RUN = 16  # cells: a sector of 16-bit elements


@dataclass(frozen=True)
class Correlation:
    layer: Layer
    input_loader: str
    gradient_loader: str

    @classmethod
    def of(cls, program: Program, layer: Layer) -> "Correlation":
        """Records the copies, if any, that make both operands readable."""
        layer, input_loader = readable_input(program, layer.simplified())
        # Each copy may make more axes adjacent.
        layer, gradient_loader = readable_output(program, layer.simplified())
        gradient_loader = "gather" if gradient_loader == "flat" else gradient_loader  # has no taps
        return cls(layer.simplified(), input_loader, gradient_loader)

    @property
    def walks(self) -> tuple[Walk, ...]:
        return tuple(map(Walk.forward, self.layer.slides))

    @property
    def writes_in_place(self) -> bool:
        """Whether the kernel can store whole vectors into the weight's gradient itself."""
        weight = self.layer.weight
        return weight.strides[2] == 1 and weight.merge(KERNEL, weight.rank) is not None

    def count_panels(self, columns: int) -> int:
        """Panels of `columns` that cover all taps and input channels."""
        if self.input_loader == "flat":
            return ceil_div(self.layer.taps * self.layer.in_channels, columns)
        return self.layer.taps * ceil_div(self.layer.in_channels, columns)

    def boxes(self, pixels: int) -> Boxes:
        extent = tuple(slide.output_size for slide in self.layer.slides)
        if "planar" in (self.input_loader, self.gradient_loader):
            return rows(extent, pixels)
        planar = is_planar(self.layer.input) or is_planar(self.layer.output)
        return cover(extent, pixels, _PLANAR_RUN if planar else 1)
