"""Operators on a DTensor that is sharded along one spatial axis."""

from convolt.distributed.api import conv, gaussian_blur

__all__ = ["conv", "gaussian_blur"]
