"""Data for filters, single passes, and comparison with the reference."""

from typing import NamedTuple

import torch

from convolt.core.devices import describe
from convolt.core.views import Operand
from convolt.filters import reference
from convolt.filters.problem import Batch, FilterProblem

MODES = ["zeros", "reflect", "symmetric", "replicate", "circular"]

# The largest error, as a share of the largest expected value.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def random(shape, device, dtype=torch.float32):
    if dtype.is_floating_point:
        return torch.randn(shape).to(device, dtype)
    limits = torch.iinfo(dtype)
    return torch.randint(limits.min, limits.max + 1, shape).to(dtype).to(device)


def expected(sample, layout, windows, modes="reflect"):
    """The reference, for a sample with these axes."""
    filtered = [axis for axis, letter in enumerate(layout) if letter in "DHW"]
    last = list(range(-len(filtered), 0))
    modes = [modes] * len(filtered) if isinstance(modes, str) else modes
    windows = [torch.as_tensor(window, dtype=torch.float64).cpu() for window in windows]
    moved = sample.cpu().movedim(filtered, last)
    return reference.separable_filter(moved, windows, modes).movedim(last, filtered)


def blurred(sample, layout, sigmas, sizes=None, modes="reflect"):
    sizes = sizes or [None] * len(sigmas)
    return expected(sample, layout, list(map(reference.gaussian_window, sigmas, sizes)), modes)


def assert_matches(result, exact, dtype=None):
    """Floats are close to the exact values, and integers within a level of the rounded ones."""
    assert result.shape == exact.shape
    assert dtype is None or result.dtype == dtype
    if not exact.numel():
        return
    exact, values = exact.detach().cpu().double(), result.detach().cpu().double()
    if result.dtype.is_floating_point:
        limit = TOLERANCE[result.dtype] * exact.abs().max()
    else:
        exact, limit = reference.rounded(exact, result.dtype).double(), 1
    assert (values - exact).abs().max() <= limit


class Pass(NamedTuple):
    """One term, for an algorithm to run without the public functions."""

    sources: list
    targets: list
    places: tuple
    taps: torch.Tensor  # (rows, axes, taps)
    spans: torch.Tensor  # (rows, axes, 2)
    modes: tuple

    @property
    def problem(self):
        batches = [Batch.of(each, self.places) for each in (self.sources, self.targets)]
        taps, longest = Operand.of(self.taps[None]), tuple(self.spans[..., 0].amax(0).tolist())
        threads, device = torch.get_num_threads(), describe(self.sources[0].device)
        return FilterProblem(*batches, taps, longest, self.modes, threads, device=device)

    @property
    def operands(self):
        return self.sources[0], self.sources, self.targets, self.taps[None], self.spans[None]

    def program(self, algorithm):
        return algorithm.prepare(self.problem, None)

    def run(self, algorithm):
        self.program(algorithm).run(*self.operands)
