"""Every convolution algorithm, by name."""

from convolt.algorithms.banded import Banded
from convolt.algorithms.base import Algorithm
from convolt.algorithms.block_diagonal import BlockDiagonal
from convolt.algorithms.depthwise import Depthwise
from convolt.algorithms.direct import Direct
from convolt.algorithms.im2col import Col2im, Im2col
from convolt.algorithms.implicit_gemm import ImplicitGemm
from convolt.algorithms.pointwise import Pointwise
from convolt.algorithms.strip_gemm import StripGemm
from convolt.algorithms.vendor import Vendor

_ALL: tuple[Algorithm, ...] = (
    ImplicitGemm(),
    Pointwise(),
    Depthwise(),
    StripGemm(),
    Banded(),
    BlockDiagonal(),
    Im2col(),
    Col2im(),
    Direct(),
    Vendor(),
)
ALGORITHMS = {algorithm.name: algorithm for algorithm in _ALL}
