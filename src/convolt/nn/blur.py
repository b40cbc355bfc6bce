"""A Gaussian blur as a layer."""

from typing import Any

import torch
from torch import Tensor

from convolt.core.arguments import PaddingMode
from convolt.filters.api import Samples, Values, gaussian_blur


class GaussianBlur(torch.nn.Module):
    """`convolt.gaussian_blur` with its arguments held in a layer.

    Without `layout`, 3 to 5 axes are read as torch reads them: CHW, NCHW or NCDHW, and CHW or CDHW
    in a list. A `sigma` that is a `Parameter` is learned, and any other tensor becomes a buffer.
    """

    def __init__(
        self,
        kernel_size: Values | None = None,
        sigma: Values | None = None,
        *,
        layout: str | None = None,
        padding_mode: PaddingMode = "reflect",
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if kernel_size is None and sigma is None:
            raise ValueError("kernel_size and sigma are both None; pass one or both.")
        if isinstance(sigma, Tensor) and not isinstance(sigma, torch.nn.Parameter):
            self.register_buffer("sigma", sigma)
        else:
            self.sigma = sigma
        self.kernel_size = kernel_size
        self.layout = layout
        self.padding_mode = padding_mode
        self.out_dtype = out_dtype

    def forward(self, input: Samples) -> Samples:
        return gaussian_blur(
            input,
            self.kernel_size,
            self.sigma,
            layout=_torch_layout(input) if self.layout is None else self.layout,
            padding_mode=self.padding_mode,
            out_dtype=self.out_dtype,
        )

    def extra_repr(self) -> str:
        sigma = self.sigma
        shown = f"<tensor of shape {tuple(sigma.shape)}>" if isinstance(sigma, Tensor) else sigma
        return f"kernel_size={self.kernel_size}, sigma={shown}, padding_mode={self.padding_mode!r}"


def _torch_layout(input: Any) -> str | None:
    if isinstance(input, (list, tuple)):
        return {3: "CHW", 4: "CDHW"}.get(getattr(input[0], "ndim", 0)) if input else None
    return {3: "CHW", 4: "NCHW", 5: "NCDHW"}.get(getattr(input, "ndim", 0))


torch.fx.wrap("_torch_layout")  # `symbolic_trace` does not know the number of axes
