"""Results and gradients of both routes, against the reference."""

import pytest
import torch

from deform.deform_checks import Case

HALF = torch.float16
CASES = {
    "plain": Case(),
    "bare": Case(bias=False, mask=False),
    "three-channels": Case(channels=(3, 8), dtype=HALF),
    "wide": Case((5, 6), (128, 40), dtype=HALF, batch=3),
    "wide-channels-last": Case((5, 6), (64, 32), dtype=HALF, channels_last=True),
    "many-outputs": Case((4, 4), (16, 300), kernel=2, dtype=HALF),
    "many-pixels": Case((19, 21), kernel=(1, 2), padding=0),
    "uneven": Case((9, 8), kernel=(2, 3), stride=(2, 1), padding=((0, 2), 1), dilation=(1, 2)),
    "same": Case((9, 8), kernel=(4, 3), stride=2, padding="same"),
    "weight-groups": Case(channels=(8, 6), groups=2),
    "offset-groups": Case(channels=(8, 6), offset_groups=2),
    "crossing-groups": Case((4, 5), (24, 4), groups=2, offset_groups=3),
    "depthwise": Case((4, 5), (6, 6), groups=6, offset_groups=2),
    "depthwise-wide": Case((4, 5), (48, 48), groups=48, dtype=HALF, channels_last=True),
    "channel-multiplier": Case((4, 5), (2, 4), groups=2),
    "volume": Case((3, 4, 5), kernel=(2, 3, 2), stride=(1, 2, 1), padding="causal"),
    "volume-groups": Case((3, 3, 4), (32, 8), 2, 1, 0, offset_groups=2, dtype=HALF),
    "float64": Case(dtype=torch.float64),
    "bfloat16": Case(channels=(32, 32), dtype=torch.bfloat16),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_matches_the_reference(case, route, device):
    case.check(case.tensors(device))
