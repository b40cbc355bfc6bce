"""Ways to run patches and pooling. Each gives a `Runner`."""

from collections.abc import Callable

from torch import Tensor

# (image, windows, winners, indices), of which it writes those that its problem's direction says.
Runner = Callable[[Tensor, Tensor, Tensor | None, Tensor | None], None]
