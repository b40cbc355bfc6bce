"""The default choice for each kind of layer. Planning takes a GPU's description, and needs none."""

from dataclasses import replace

import pytest
import torch

from convolt.convolution.problem import Pass
from convolt.convolution.select import ALGORITHMS, choose, preference
from convolt.core.options import Options
from convolution.kernels.kernel_cases import GPUS, Case

DENSE = Case((60, 44), (96, 160), before=1, batch=48, order="first")
DEPTHWISE = replace(DENSE, channels=(1, 1), groups=200)
STEM = replace(DENSE, size=(200, 200), channels=(4, 40), stride=2)
GROUPED = replace(DENSE, channels=(8, 8), groups=24)
KINDS = {
    "dense": (DENSE, "implicit_gemm"),
    "1x1": (replace(DENSE, kernel=1, before=0, batch=96), "pointwise"),
    "flat patches": (Case((16, 16), (3, 768), 16, 16, batch=8192, order="first"), "pointwise"),
    "stem": (STEM, "strip_gemm"),
    "channels-last stem": (replace(STEM, order="last"), "strip_gemm"),
    "stem with odd channels": (replace(STEM, channels=(4, 45), order="last"), "strip_gemm"),
    "thin on both sides": (replace(STEM, channels=(12, 14), stride=1, order="last"), "banded"),
    "TF32 stem": (replace(STEM, dtype=torch.float32, tf32=True), "strip_gemm"),
    "float32 stem": (replace(STEM, dtype=torch.float32), "vendor"),
    "depthwise": (DEPTHWISE, "depthwise"),
    "5x5 depthwise": (replace(DEPTHWISE, kernel=5), "strip_gemm"),
    "channels-last 5x5": (replace(DEPTHWISE, kernel=5, order="last"), "depthwise"),
    "dilated depthwise": (replace(DEPTHWISE, kernel=5, dilation=2), "depthwise"),
    "huge depthwise": (replace(DEPTHWISE, kernel=41, before=20), "banded"),
    "tall depthwise": (replace(DEPTHWISE, kernel=(51, 5), before=(25, 2)), "strip_gemm"),
    "narrow groups": (GROUPED, "strip_gemm"),
    "channels-last groups": (replace(GROUPED, order="last"), "block_diagonal"),
    "groups that cannot merge": (
        replace(GROUPED, channels=(20, 20), groups=5, order="last"),
        "strip_gemm",
    ),
    "small": (replace(DEPTHWISE, batch=1, size=(14, 14)), "vendor"),
    "float64": (replace(DENSE, dtype=torch.float64), "vendor"),
}


@pytest.fixture(autouse=True)
def _cudnn(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "is_available", lambda: True)


def chosen(case, computes=Pass.FORWARD, gpu="sm_90", **options):
    problem = replace(
        case.problem(computes, GPUS[gpu]), workspace_limit=options.get("workspace_limit")
    )
    return choose(problem, Options(**options)).algorithm


@pytest.mark.parametrize("computes", Pass, ids=lambda computes: computes.value)
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_gets_its_algorithm(kind, computes):
    case, algorithm = KINDS[kind]
    assert chosen(case, computes) == algorithm
    assert sorted(preference(case.problem(computes, GPUS["sm_90"]), Options())) == sorted(
        ALGORITHMS
    )


@pytest.mark.parametrize("kind", KINDS)
def test_an_unmeasured_gpu_keeps_the_vendor(kind):
    assert chosen(KINDS[kind][0], gpu="sm_80") == "vendor"
    assert chosen(KINDS[kind][0], gpu="sm_80", vendor=False) != "vendor"


@pytest.mark.parametrize("computes", Pass, ids=lambda computes: computes.value)
def test_a_bare_channels_last_layer_stays_with_cudnn(computes):
    wide = replace(DENSE, channels=(384, 512), order="last")
    assert chosen(replace(wide, bias=False), computes) == "vendor"
    assert chosen(wide, computes) == "implicit_gemm"


def test_a_weight_gradient_of_few_channels_is_ours_in_either_order():
    assert chosen(replace(DENSE, order="last", bias=False), Pass.WEIGHT_GRAD) == "implicit_gemm"


@pytest.mark.parametrize(
    ("changes", "computes", "is_ours"),
    [
        ({"channels": (64, 64), "batch": 128}, Pass.WEIGHT_GRAD, True),
        ({"channels": (64, 64), "batch": 1024}, Pass.WEIGHT_GRAD, False),
        ({"channels": (320, 320)}, Pass.WEIGHT_GRAD, True),
        ({"channels": (320, 320)}, Pass.FORWARD, True),
        ({"channels": (320, 320)}, Pass.INPUT_GRAD, False),
        ({"channels": (320, 320), "stride": 2}, Pass.FORWARD, False),
        ({"channels": (256, 256), "size": (8, 28, 28)}, Pass.WEIGHT_GRAD, True),
    ],
)
def test_bare_channels_last_passes_that_cudnn_does_not_tie(changes, computes, is_ours):
    layer = replace(DENSE, order="last", bias=False, **changes)
    assert (chosen(layer, computes) != "vendor") == is_ours


@pytest.mark.parametrize(
    ("changes", "computes", "algorithm"),
    [
        ({"channels": (128, 64)}, Pass.FORWARD, "banded"),
        ({"channels": (128, 64), "order": "last", "bias": False}, Pass.FORWARD, "banded"),
        ({"channels": (128, 64), "batch": 16}, Pass.FORWARD, "implicit_gemm"),
        ({"channels": (128, 64), "mode": "reflect"}, Pass.FORWARD, "implicit_gemm"),
        ({"channels": (128, 64)}, Pass.INPUT_GRAD, "implicit_gemm"),
        ({"channels": (96, 96)}, Pass.INPUT_GRAD, "banded"),
        ({"channels": (96, 96), "order": "last"}, Pass.INPUT_GRAD, "implicit_gemm"),
        ({"channels": (128, 256), "stride": 2}, Pass.INPUT_GRAD, "banded"),
        ({"channels": (128, 256), "stride": 2, "kernel": 4}, Pass.INPUT_GRAD, "implicit_gemm"),
    ],
)
def test_pairs_of_cells_fill_the_rows_of_a_tile(changes, computes, algorithm):
    assert chosen(replace(DENSE, **{"batch": 96} | changes), computes) == algorithm


@pytest.mark.parametrize(
    ("changes", "others", "is_taken"),
    [
        ({}, {}, True),
        ({"order": "first"}, {"vendor": False}, True),
        ({}, {"workspace_limit": 10**7}, False),
        ({}, {"gpu": "sm_80"}, False),
        ({}, {"computes": Pass.INPUT_GRAD}, False),
        ({"dtype": torch.float16}, {}, False),
        ({"dtype": torch.float32, "tf32": True}, {}, False),
        ({"channels": (320, 328)}, {}, False),
        ({"channels": (64, 64), "batch": 16}, {}, False),
        ({"size": (1, 100, 140)}, {}, False),  # whose GEMM skips the frames of padding
    ],
)
def test_winograd_takes_wide_forward_passes_in_bfloat16(changes, others, is_taken):
    case = Case((8, 100, 140), (320, 320), before=1, batch=1, dtype=torch.bfloat16)
    assert (chosen(replace(case, **changes), **others) == "winograd") == is_taken


def test_long_sums_hide_the_passes_that_torch_adds():
    deep = replace(DENSE, channels=(1536, 256))
    assert chosen(replace(deep, order="last")) == "vendor"
    assert chosen(deep) == "implicit_gemm"
    wide = replace(DENSE, channels=(1536, 1536))
    assert chosen(wide) == "vendor"
    assert chosen(replace(wide, mode="replicate")) == "implicit_gemm"
    assert chosen(wide, Pass.WEIGHT_GRAD) == "implicit_gemm"


@pytest.mark.parametrize(
    ("changes", "computes", "is_ours"),
    [
        ({}, Pass.FORWARD, True),
        ({}, Pass.INPUT_GRAD, True),
        ({}, Pass.WEIGHT_GRAD, False),
        ({"tf32": False}, Pass.FORWARD, False),
        ({"batch": 4}, Pass.FORWARD, False),
        ({"groups": 2}, Pass.FORWARD, False),
        ({"order": "last", "bias": False}, Pass.FORWARD, False),
        ({"channels": (256, 160)}, Pass.FORWARD, False),
        ({"channels": (256, 160), "before": 2, "after": 0}, Pass.FORWARD, True),
    ],
)
def test_float32_takes_only_large_dense_passes_in_tf32(changes, computes, is_ours):
    layer = replace(DENSE, channels=(256, 256), dtype=torch.float32, tf32=True)
    assert (chosen(replace(layer, **changes), computes) != "vendor") == is_ours


def test_the_plain_gemm_stands_in_for_a_band():
    layer = replace(DENSE, channels=(64, 64), batch=96, order="last")
    assert chosen(layer) == "banded"
    assert chosen(layer, workspace_limit=0) == "implicit_gemm"
    assert chosen(replace(layer, size=(4096,), kernel=513, order="first")) == "implicit_gemm"


@pytest.mark.parametrize("computes", Pass, ids=lambda computes: computes.value)
@pytest.mark.parametrize("kernel", [11, 31])
def test_a_float32_blur_is_as_exact_as_in_torch_where_tf32_is_allowed(kernel, computes):
    blur = replace(DEPTHWISE, kernel=kernel, dtype=torch.float32, tf32=True)
    assert chosen(blur, computes) == "depthwise"


def test_a_deep_sum_over_few_pixels_is_not_left_to_a_few_warps():
    head = Case((32, 32), (2048, 21), before=1, batch=1, order="first")
    assert chosen(head) == "banded"
    assert chosen(replace(head, batch=256)) == "strip_gemm"


@pytest.mark.parametrize("kind", ["1x1", "stem", "thin on both sides", "depthwise"])
def test_a_bias_needs_no_more_workspace_than_the_plan_of_the_weight_gradient(kind):
    case, algorithm = KINDS[kind]
    bare = replace(case, bias=False).problem(Pass.WEIGHT_GRAD, GPUS["sm_90"])
    limit = choose(bare, Options(algorithm=algorithm)).program.workspace_bytes
    assert chosen(case, Pass.WEIGHT_GRAD, workspace_limit=limit) == algorithm


@pytest.mark.parametrize(("batch", "calls_torch"), [(8, False), (64, False), (2048, True)])
def test_a_brief_weight_gradient_sums_the_bias_however_wide(batch, calls_torch):
    case = Case((8, 8), (256, 256), before=1, batch=batch)
    problem = case.problem(Pass.WEIGHT_GRAD, GPUS["sm_90"])
    assert choose(problem, Options(algorithm="implicit_gemm")).program.calls_torch == calls_torch


@pytest.mark.parametrize("computes", Pass, ids=lambda computes: computes.value)
def test_exact_nonfinite_rules_out_only_the_vendor(computes):
    large, small = replace(DEPTHWISE, kernel=5), replace(DEPTHWISE, size=(8, 8), batch=1)
    assert chosen(large, computes, exact_nonfinite=True) == chosen(large, computes) == "strip_gemm"
    assert chosen(small, computes) == "vendor" != chosen(small, computes, exact_nonfinite=True)


def test_the_vendor_goes_before_a_poor_substitute():
    reflected = replace(DEPTHWISE, mode="reflect")
    assert chosen(reflected) == "depthwise"
    assert chosen(reflected, Pass.INPUT_GRAD) == "vendor"
    assert chosen(reflected, Pass.INPUT_GRAD, vendor=False) == "block_diagonal"
