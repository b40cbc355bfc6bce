"""Operators on a DTensor that is sharded along one spatial axis."""

from convolt.distributed.convolution import conv
from convolt.distributed.filters import gaussian_blur

__all__ = ["conv", "gaussian_blur"]
