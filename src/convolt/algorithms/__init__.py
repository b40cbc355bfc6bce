"""Convolution algorithms, one a file."""

from convolt.algorithms.base import Algorithm
from convolt.algorithms.vendor import Vendor

ALGORITHMS: dict[str, Algorithm] = {algorithm.name: algorithm for algorithm in (Vendor(),)}
