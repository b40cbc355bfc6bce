"""Convolution algorithms, one a file."""

from convolt.algorithms.base import Algorithm
from convolt.algorithms.direct import Direct
from convolt.algorithms.implicit_gemm import ImplicitGemm
from convolt.algorithms.pointwise import Pointwise
from convolt.algorithms.vendor import Vendor

_ALL: tuple[Algorithm, ...] = (ImplicitGemm(), Pointwise(), Direct(), Vendor())
ALGORITHMS = {algorithm.name: algorithm for algorithm in _ALL}
