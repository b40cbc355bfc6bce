"""The cases of `convolt.ndimage`, beside SciPy on a CPU and CuPy on a GPU."""

import importlib
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from convolt import ndimage
from convolt.core.reference import worst_error
from convolt.tools.bench import oracle
from convolt.tools.bench.case import Case, DryRunCases, randomize
from convolt.tools.bench.layers import NdimageLayer

_CHECKED_PIXELS = 40  # along each axis of a block, since SciPy takes seconds for a whole volume


class NdimageCases(DryRunCases[NdimageLayer]):
    def case(self, pass_name: str, order: str) -> Case:
        size = self.layer.input[2:]
        axes = [*range(len(size))][:: -1 if order == "F" else 1]
        x = randomize(torch.empty_permuted(size, axes, dtype=self.dtype, device=self.device))
        call = self._call(ndimage, x if x.is_cuda else x.numpy())
        return Case(
            algorithm="",
            convolt=lambda: _as_tensor(call()),
            torch=None,
            error=partial(self._error, x),
            tolerance=oracle.tolerance(self.dtype),
            operand_bytes=x.nbytes,
            floor_us=lambda _, ceilings: ceilings.copy_us(x.nbytes),
            peers={"CuPy": partial(self._cupy, x)}
            if x.is_cuda
            else {"SciPy": partial(self._scipy, x)},
        )

    def _call(self, module: Any, input: Any, place: Any = np.asarray) -> Callable[[], Any]:
        layer, named = self.layer, self.layer.settings
        if "weights" in layer.parameters:
            shape = [named.pop("size")] * (1 if "axis" in named else input.ndim)
            named["weights"] = place(np.random.default_rng(0).normal(size=shape).astype(np.float32))
        return partial(getattr(module, layer.function), input, **named)

    def _scipy(self, x: Tensor) -> Callable[[], Any]:
        return self._call(importlib.import_module("scipy.ndimage"), x.numpy())

    def _cupy(self, x: Tensor) -> Callable[[], Any]:
        cupy, module = map(importlib.import_module, ("cupy", "cupyx.scipy.ndimage"))
        return self._call(module, cupy.from_dlpack(x), cupy.asarray)

    def _error(self, x: Tensor, result: Tensor) -> float:
        """Against SciPy in float64, in two corners and in the middle."""
        if result.shape != x.shape or not result.isfinite().all():
            return math.inf
        reach, errors = max(self.layer.size // 2, math.ceil(4 * self.layer.sigma)), []
        for share in (0, 0.5, 1):
            starts = [round(share * max(n - _CHECKED_PIXELS, 0)) for n in x.shape]
            read = [
                slice(max(start - reach, 0), start + _CHECKED_PIXELS + reach) for start in starts
            ]
            exact = torch.from_numpy(self._scipy(x[*read].cpu().double())())
            inner = [
                slice(min(start, reach), min(start, reach) + _CHECKED_PIXELS) for start in starts
            ]
            errors.append(worst_error(result[*read][*inner].cpu(), exact[*inner]))
        return max(errors)


def _as_tensor(result: Any) -> Tensor:
    return torch.from_numpy(result) if type(result) is np.ndarray else result
