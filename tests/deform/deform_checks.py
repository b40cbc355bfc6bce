"""Deformable layers built by hand, and their check against the float64 reference."""

import math
from dataclasses import dataclass

import torch

from convolt import conv, deform_conv
from convolt.deform import reference
from convolt.deform.api import read_request

NAMES = ("input", "offset", "weight", "bias", "mask")
# The largest error allowed, as a share of the largest value of the result.
TOLERANCE = {torch.float16: 2e-3, torch.bfloat16: 2e-2, torch.float32: 2e-5, torch.float64: 1e-12}


@dataclass(frozen=True)
class Case:
    size: tuple = (6, 7)
    channels: tuple = (4, 6)  # in and out, of all groups
    kernel: tuple | int = 3
    stride: tuple | int = 1
    padding: object = 1
    dilation: tuple | int = 1
    groups: int = 1
    offset_groups: int = 1
    batch: int = 2
    bias: bool = True
    mask: bool = True
    dtype: torch.dtype = torch.float32
    channels_last: bool = False

    @property
    def settings(self):
        return {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}

    def tensors(self, device="cpu"):
        """By name. Offsets reach a few pixels, and so past the borders."""
        rank, (ins, outs) = len(self.size), self.channels
        kernel = (self.kernel,) * rank if isinstance(self.kernel, int) else self.kernel
        input, weight = (self.batch, ins, *self.size), (outs, ins // self.groups, *kernel)
        output_size = _output_size(input, weight, self.groups, self.settings)
        positions = self.offset_groups * math.prod(kernel)

        def random(*shape, scale=1.0):
            tensor = (torch.randn(shape) * scale).to(device, self.dtype)
            if self.channels_last and len(shape) > 1:
                return tensor.movedim(1, -1).contiguous().movedim(-1, 1)
            return tensor

        return {
            "input": random(*input),
            "offset": random(self.batch, positions * rank, *output_size, scale=1.5),
            "weight": random(*weight, scale=math.prod(weight[1:]) ** -0.5),
            "bias": random(outs) if self.bias else None,
            "mask": random(self.batch, positions, *output_size) if self.mask else None,
        }

    def run(self, tensors):
        return deform_conv(**tensors, **self.settings)

    def window(self, tensors):
        shapes = [None if tensors[name] is None else tensors[name].shape for name in NAMES]
        return read_request(*shapes, (self.stride, self.padding, self.dilation, None)).window

    def expect(self, tensors):
        return reference.forward(**tensors, window=self.window(tensors))

    def check(self, tensors, wanted=NAMES, tolerance=None):
        """The result, and the wanted gradients."""
        tolerance = tolerance or TOLERANCE[self.dtype]
        wanted = [name for name in wanted if tensors[name] is not None]
        ours, exact = leaves(tensors, wanted), leaves(tensors, wanted, torch.float64)
        result, expected = self.run(ours), self.expect(exact)
        assert result.dtype == self.dtype
        assert_near(result, expected, tolerance, "result")
        if wanted:
            grad = torch.randn_like(result)
            result.backward(grad)
            expected.backward(grad.double())
        for name in wanted:
            assert_near(ours[name].grad, exact[name].grad, tolerance, name)
        return result


SMALL = Case((3, 4), kernel=2, padding=(1, 0))  # one step of one CTA


def leaves(tensors, wanted=NAMES, dtype=None):
    return {
        name: t if t is None else t.detach().to(dtype or t.dtype).requires_grad_(name in wanted)
        for name, t in tensors.items()
    }


def assert_near(found, expected, tolerance, name=""):
    assert found.shape == expected.shape, name
    if expected.numel():
        error = (found.detach().double() - expected.detach()).abs().max().item()
        assert error <= tolerance * expected.abs().max().item(), f"{name}: off by {error}"


def _output_size(input, weight, groups, settings):
    input, weight = torch.empty(input, device="meta"), torch.empty(weight, device="meta")
    return conv(input, weight, groups=groups, **settings).shape[2:]
