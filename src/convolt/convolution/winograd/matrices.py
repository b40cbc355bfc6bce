"""The matrices of F(m, 3), which gives m outputs of a 3-tap filter from m + 2 products.

    output = Aᵀ [(G weight) ⊙ (Bᵀ input)]

They follow Toom and Cook: the products are those of two polynomials' values at m + 2 *points*. The
formula is linear in each tensor, so the weight's gradient is Gᵀ [(A gradient) ⊙ (Bᵀ input)].
"""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

TAPS = 3

Matrix = tuple[tuple[float, ...], ...]
IDENTITY: Matrix = ((1.0,),)

# By m; infinity is the last of each. The usual 0, ±1, ±2 would amplify float16's rounding more.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
OUTPUTS = tuple(_POINTS)


class Matrices(NamedTuple):
    """For one axis. The first two give points, none larger than the largest pixel or tap."""

    input: Matrix
    partner: Matrix  # of the weight, or for its gradient, of the output's
    result: Matrix  # takes the products


@functools.cache
def matrices(outputs: int, *, weight_grad: bool) -> Matrices:
    """One output stands for an axis that is left as it is."""
    if outputs == 1:
        return Matrices(IDENTITY, IDENTITY, IDENTITY)
    points = np.array(_POINTS[outputs], float)
    of_weight, of_output = _powers(points, TAPS), _powers(points, outputs)
    of_input = np.linalg.inv(_powers(points, outputs + TAPS - 1)).T
    partner, result = (of_output, of_weight) if weight_grad else (of_weight, of_output)
    gains = [np.abs(matrix).sum(1, keepdims=True) for matrix in (of_input, partner)]
    found = of_input / gains[0], partner / gains[1], (result * gains[0] * gains[1]).T
    return Matrices(*(tuple(map(tuple, matrix.round(12).tolist())) for matrix in found))


def _powers(points: NDArray[np.float64], count: int) -> NDArray[np.float64]:
    """From a polynomial's coefficients to its values. At infinity that is the leading one."""
    return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])
