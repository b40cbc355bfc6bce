"""`plan` for every operator: it names the algorithm that a call then runs."""

import pytest
import torch

import convolt
from convolt.convolution.select import ConvPlan
from convolt.core import plans, scripts
from convolt.core.options import Options

IMAGE = (2, 4, 6, 7)
# The operands' shapes, and the other arguments
CALLS = {
    "conv": ([IMAGE, (3, 4, 2, 2)], {"activation": "relu"}),
    "conv_transpose2d": ([IMAGE, (4, 3, 2, 2)], {"stride": 2, "flip": True}),
    "deform_conv": ([IMAGE, (2, 3, 5, 8), (3, 2, 2, 7)], {"layout": "NHWC"}),
    "unfold": ([IMAGE], {"kernel_size": 2, "layout": "NHWC"}),
    "fold": ([(2, 8, 6)], {"output_size": (3, 4), "kernel_size": 2, "layout": "NHWC"}),
    "max_pool": ([IMAGE], {"kernel_size": 3, "padding": ((0, 1), (2, 0))}),
    "max_pool2d": ([IMAGE[1:]], {"kernel_size": 2, "padding": "same"}),
    "avg_pool": ([IMAGE], {"kernel_size": 3, "padding": ((0, 1), (2, 0))}),
    "to_channels_last": ([IMAGE], {}),
    "gaussian_blur": ([IMAGE], {"sigma": 0.7, "layout": "NCHW"}),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_plan_says_what_a_call_does(name, device, monkeypatch):
    function, (shapes, settings) = getattr(convolt, name), CALLS[name]
    old, new = ([torch.randn(shape, device=device) for shape in shapes] for _ in range(2))
    ran, profiled = [], plans.profiled
    for module in (plans, scripts):
        monkeypatch.setattr(module, "is_profiling", lambda: True)
    monkeypatch.setattr(plans, "profiled", lambda *args: ran.append(args[0]) or profiled(*args))
    plan = convolt.plan(function, *old, **settings)
    assert not ran and f"chosen; workspace {plan.workspace_bytes:,} bytes" in repr(plan)

    misses = plans._cached.cache_info().misses
    result = plan(*new)
    assert ran == [plan.plan.label]
    assert plans._cached.cache_info().misses == misses
    assert plan.output_shape == result.shape and torch.equal(result, function(*new, **settings))
    with pytest.raises(ValueError, match="the plan was made for"):
        plan(*[each.double() for each in new])


@pytest.fixture
def options_of_runs(monkeypatch):
    """The options of each plan that is run."""
    seen = []
    for module in (plans, scripts):
        monkeypatch.setattr(module, "is_profiling", lambda: True)
    for kind in (plans.Plan, ConvPlan):
        label = property(lambda plan: seen.append(plan.options) or "")
        monkeypatch.setattr(kind, "label", label)
    return seen


@pytest.mark.parametrize("name", CALLS)
def test_calling_a_plan_keeps_the_options_that_it_was_made_under(name, device, options_of_runs):
    shapes, settings = CALLS[name]
    operands = [torch.randn(shape, device=device) for shape in shapes]
    with convolt.options(workspace_limit=2**30):
        plan = convolt.plan(getattr(convolt, name), *operands, **settings)
    options_of_runs.clear()
    with convolt.options(exact_nonfinite=True):
        plan(*operands)
        assert set(options_of_runs) == {Options(workspace_limit=2**30)}
        getattr(convolt, name)(*operands, **settings)
        assert options_of_runs[-1] == Options(exact_nonfinite=True)


@pytest.mark.parametrize("name", sorted(CALLS.keys() - {"to_channels_last"}))
def test_a_backward_pass_keeps_the_options_of_its_forward_call(name, device, options_of_runs):
    shapes, settings = CALLS[name]
    operands = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    with convolt.options(workspace_limit=2**30):
        result = getattr(convolt, name)(*operands, **settings)
    options_of_runs.clear()
    with convolt.options(exact_nonfinite=True):
        result.backward(torch.ones_like(result))
    assert set(options_of_runs) == {Options(workspace_limit=2**30)}


def test_a_plan_tells_where_torch_runs_or_nothing_does():
    image = torch.randn(IMAGE)
    assert convolt.plan(convolt.avg_pool2d, image, 2).algorithm == "torch"
    assert convolt.plan(convolt.avg_pool2d, image[:0], 2).algorithm == "none"
    assert convolt.plan(convolt.to_channels_first, image).algorithm == "none"


def test_a_plan_of_a_deformable_convolution_gives_reasons_and_takes_another_mask(device):
    shapes = IMAGE, (2, 8, 5, 6), (3, 4, 2, 2), (2, 4, 5, 6)
    input, offset, weight, mask = (torch.randn(shape, device=device) for shape in shapes)
    plan = convolt.plan(convolt.deform_conv, input, offset, weight, mask=mask)
    assert plan.algorithm == "triton" and "does not apply: needs at least 65,536" in repr(plan)
    result = convolt.deform_conv(input, offset, weight, mask=mask)
    assert torch.equal(plan(input, offset, weight), result)
    torch.testing.assert_close(plan(input, offset, weight, mask=-mask), -result)

    assert convolt.plan(convolt.deform_conv, input[:0], offset[:0], weight).algorithm == "none"
    with pytest.raises(TypeError, match="mask is a float"):
        convolt.plan(convolt.deform_conv, input, offset, weight, mask=1.0)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint64, torch.int64, torch.complex64], ids=str)
def test_a_convolution_of_no_channels_gives_the_bias_in_any_dtype(dtype):
    x, w, bias = (torch.ones(shape, dtype=dtype) for shape in ((2, 0, 5), (3, 0, 2), (3,)))
    assert convolt.conv(x, w, bias).tolist() == torch.ones(2, 3, 4, dtype=dtype).tolist()
