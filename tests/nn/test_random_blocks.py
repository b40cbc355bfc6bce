"""Blocks of random code give torch's results, strides and gradients, recorded and replayed."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from nn.layer_checks import assert_same_run, twins
from nn.test_replays import image

pytestmark = pytest.mark.usefixtures("fresh_plans")

# Of the latest value `x`, any earlier one `y`, a term `t` that broadcasts, and a layer's number.
LINES = {
    "self.convs[{n}]({x})": 8,
    "self.convs[{n}]({y}) + {x}": 1,
    "self.norms[{n}]({x})": 3,
    "self.acts[{n}]({x})": 3,
    "F.leaky_relu({x}, 0.1)": 2,
    "F.silu({y})": 1,
    "{x}.relu()": 1,
    "{x} + {y}": 2,
    "{y} + {x}": 1,
    "{x} + self.project(F.silu(t))[:, :, None, None]": 2,
    "{x}[:]": 1,
}
# Autograd refuses most of these.
WRITES = {"{x}.relu_()": 1, "F.silu({y}, inplace=True)": 1, "{x}.add_({y})": 1, "{y}.mul_(0.5)": 1}


def random_block(seed, lines):
    draw, code = random.Random(seed), ["def forward(self, v0, t):"]
    count = draw.randint(4, 10)
    for index, line in enumerate(draw.choices([*lines], [*lines.values()], k=count)):
        names = {"x": f"v{index}", "y": f"v{draw.randint(0, index)}", "n": draw.randrange(3)}
        code.append(f"v{index + 1} = {line.format(**names)}")
    code.append(f"return v{count}, v{draw.choice([count, draw.randrange(count)])}")
    source, scope = "\n    ".join(code), {"F": F, "__name__": __name__}
    exec(source, scope)
    print(source)  # for pytest to show with a failure
    block = type("Block", (nn.Module,), {"forward": scope["forward"]})()
    block.convs = nn.ModuleList(
        nn.Conv2d(4, 4, k, padding="same", groups=k // 3 + 1) for k in (1, 1, 3)
    )
    block.norms = nn.ModuleList([nn.GroupNorm(2, 4), nn.BatchNorm2d(4), nn.GroupNorm(1, 4)])
    block.acts = nn.ModuleList([nn.ELU(), nn.GELU("tanh"), nn.ReLU6()])
    block.project = nn.Linear(3, 4)
    return block


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.parametrize("trains", [False, True], ids=["inference", "training"])
def test_a_random_block(trains, seed, device):
    block = random_block(seed, LINES if trains else LINES | WRITES)
    ours, theirs = twins(block.train(trains), device)
    x, time = image(device), torch.randn(2, 3, device=device)
    with torch.set_grad_enabled(trains):
        for _ in ("recorded", "replayed"):
            assert_same_run(ours, theirs, x, time, tolerance=2e-3)
