"""Windows with explicit padding, and tensors in each memory order."""

import random
from dataclasses import dataclass

import torch

from convolt.core.geometry import PADDING_MODES, Window

ORDERS = ("first", "last", "gaps")
TOLERANCE = {torch.float16: 1e-3, torch.bfloat16: 8e-3, torch.float32: 2e-6, torch.float64: 1e-13}


@dataclass(frozen=True)
class Case:
    """Per-axis fields take one value for all axes."""

    shape: tuple
    kernel: object = 3
    stride: object = 1
    before: object = 0
    after: object = None  # the same as before
    dilation: object = 1
    mode: object = "zeros"
    flip: bool = False

    @classmethod
    def random(cls, seed, pools):
        pick = random.Random(seed)
        rank = pick.randint(1, 3)

        def draw(low, high):
            return tuple(pick.randint(low, high) for _ in range(rank))

        kernel, dilation = draw(1, 6 - rank), draw(1, 3)
        span = [d * (k - 1) + 1 for k, d in zip(kernel, dilation, strict=True)]
        before, after = (tuple(pick.randrange(e + 4 * (not pools)) for e in span) for _ in "ab")
        least = [max(e - a - b, 1) for e, a, b in zip(span, before, after, strict=True)]
        size = [n + pick.randrange(12 // rank) for n in least]
        mode = "zeros" if pools else tuple(pick.choice(PADDING_MODES) for _ in size)
        shape = (pick.randint(1, 2), pick.choice([1, 3, 8]), *size)
        return cls(
            shape, kernel, draw(1, 4), before, after, dilation, mode, not pools and seed % 3 == 0
        )

    @property
    def window(self):
        after = self.before if self.after is None else self.after
        fields = (self.kernel, self.stride, self.dilation, self.before, after, self.mode)
        rank = len(self.shape) - 2
        return Window(*(f if isinstance(f, tuple) else (f,) * rank for f in fields), self.flip)

    @property
    def settings(self):
        """Those that all the operators share."""
        window = self.window
        padding = tuple(zip(window.before, window.after, strict=True))
        return {"kernel_size": window.kernel, "stride": window.stride, "padding": padding}

    @property
    def patch_settings(self):
        window = self.window
        return self.settings | {
            "dilation": window.dilation,
            "padding_mode": window.mode,
            "flip": self.flip,
        }


def laid_out(values, order):
    """The order "gaps" is misaligned, with no contiguous axis, in a buffer of other values."""
    if order == "first":
        return values.contiguous()
    if order == "last":
        return values.movedim(1, -1).contiguous().movedim(-1, 1)
    buffer = torch.full((*values.shape, 2), 100).to(values.device, values.dtype)
    return buffer[..., 1].copy_(values)


def assert_near(result, expected):
    scale = expected.abs().max().item()
    tolerance = TOLERANCE[result.dtype.to_real()] * scale
    torch.testing.assert_close(result.to(expected.dtype), expected, rtol=0, atol=tolerance)


def spoilt(shape):
    values = torch.randn(shape)
    places = [0, -1, *torch.randint(values.numel(), (2,)).tolist()]
    values.view(-1)[places] = torch.tensor([torch.nan, torch.inf, -torch.inf, torch.nan])
    return values


def assert_nonfinite_alike(ours, definition, shape, device):
    """A NaN or Inf reaches exactly the results and gradients that it does by the definition."""
    x = spoilt(shape).requires_grad_()
    results = ours(x.to(device)).cpu(), definition(x).float()
    grad = spoilt(results[0].shape)
    found, expected = ((y, *torch.autograd.grad(y, x, grad)) for y in results)
    torch.testing.assert_close(found, expected, equal_nan=True)
