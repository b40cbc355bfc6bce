"""The manual's table for MONAI and kornia: both calls of each row are run."""

import re
from pathlib import Path

import pytest
import torch

import convolt

MANUAL = (Path(__file__).parents[2] / "docs" / "coming-from.md").read_text(encoding="utf-8")
SECTION = MANUAL.partition("## MONAI and kornia")[2].partition("\n## ")[0]


def test_both_sides_of_each_row_agree(without_interpreter):
    layers, transforms, kornia = map(
        pytest.importorskip, ("monai.networks.layers", "monai.transforms", "kornia.filters")
    )
    names = {"v": torch.rand(2, 3, 9, 14, 17), "sigma": 1.0, "sigmas": [0.6, 2.0, 1.1]}
    names |= {"x": torch.rand(4, 3, 14, 17), "ky": 7, "kx": 3, "sy": 1.7, "sx": 0.8}
    names["per_sample"] = torch.rand(4, 2) + 0.5
    theirs = vars(layers) | vars(transforms) | vars(kornia) | names
    ours = {"gaussian_1d": layers.gaussian_1d, **vars(convolt), **names}
    rows = re.findall(r"(?m)^\| `(.*?)` \| `(.*?)` \|", SECTION)
    assert len(rows) == 4
    for their_call, our_call in rows:
        torch.testing.assert_close(eval(our_call, ours), eval(their_call, theirs), msg=our_call)
