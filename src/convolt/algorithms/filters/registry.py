"""The routes that run a separable filter, the fastest first."""

from convolt.algorithms.filters.base import Route
from convolt.algorithms.filters.numba_route import NumbaRoute
from convolt.algorithms.filters.torch_route import TorchRoute
from convolt.algorithms.filters.triton_route import TritonRoute

ROUTES: tuple[Route, ...] = (TritonRoute(), NumbaRoute(), TorchRoute())
