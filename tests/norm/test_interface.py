"""The public functions in eager calls: torch's results, warm calls and errors.

Most calls share one shape, dtype and activation, so a GPU compiles few kernels for them.
"""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import convolt
from convolt.core import failures
from convolt.core.views import lies_last
from convolt.norm import api
from convolution.api.checks import raises
from core.test_fallback import break_kernels
from norm.norm_calls import CALLS, SHAPE, assert_same, fused, operands, with_gradients
from norm.norm_checks import assert_near, ordered

every_call = pytest.mark.parametrize("name", CALLS)
both_orders = pytest.mark.parametrize("order", ["first", "last"])
by_torch = pytest.mark.usefixtures("without_interpreter")


@every_call
def test_torchs_values_and_gradients(name, device):
    ours, theirs = fused(name)
    tensors = operands(device, order="last")
    assert_same(ours, theirs, tensors)
    assert lies_last(ours(*tensors))


@by_torch
@every_call
@both_orders
@pytest.mark.parametrize("size", [(8,), (2, 4), (2, 2, 2)], ids=len)
def test_the_memory_order_is_kept_in_every_rank(name, order, size):
    x, weight, bias, skip = operands("cpu", (3, 4, *size), order=order)
    ours, theirs = fused(name)
    assert_same(ours, theirs, (x, weight, bias, skip.contiguous()))
    assert ours(x, weight, bias, skip.contiguous()).stride() == x.stride()


@by_torch
@every_call
def test_any_other_order_gives_a_contiguous_result(name, device):
    x = torch.randn(4, 3, 4, 2, device=device).permute(1, 0, 3, 2)
    found, expected = (call(x, None, None) for call in CALLS[name])
    assert found.is_contiguous()
    assert_close(found, expected)


@pytest.mark.parametrize(
    ("function", "strided"), [("batch_norm", None), ("batch_norm", 1), ("instance_norm", 0)]
)
def test_running_statistics_follow_torchs(function, strided, device):
    x, weight, bias, _ = operands(device)
    expected = [torch.rand(4, device=device) for _ in range(2)]
    found = [each.clone() for each in expected]
    if strided is not None:
        found[strided] = found[strided].repeat_interleave(2)[::2]
    for is_own in (True, True, False):
        ours = getattr(convolt, function)(x, *found, weight, bias, is_own, 0.3)
        assert_close(ours, getattr(F, function)(x, *expected, weight, bias, is_own, 0.3))
        assert_close(found, expected)


@by_torch
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_running_statistics_by_torch_leave_backward_intact(dtype):
    x = torch.randn(SHAPE, requires_grad=True)
    mean, variance = torch.zeros(8, dtype=dtype)[::2], torch.ones(4, dtype=dtype)
    results = [convolt.batch_norm(x, mean, variance, None, None, True, 1.0) for _ in range(2)]
    sum(results).sum().backward()
    assert_close((variance, mean), [each.to(dtype) for each in torch.var_mean(x, (0, 2, 3))])


@by_torch
@pytest.mark.parametrize("name", ["batch", "running", "group", "instance", "layer"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_torchs_dtype_under_autocast(name, dtype, device):
    x, weight, bias, _ = operands(device)
    ours, theirs = (partial(call, x.to(dtype), weight, bias) for call in CALLS[name])
    for _ in range(2):
        assert ours().dtype == dtype
        with torch.autocast(device.type, torch.bfloat16):
            assert_close(ours(), theirs(), atol=2e-2, rtol=2e-2)


@pytest.mark.parametrize("name", ["running", "rms"])
def test_a_warm_call_reads_new_tensors_and_no_arguments(name, device, monkeypatch):
    ours, theirs = fused(name)
    with_gradients(ours, operands(device, order="last"))
    monkeypatch.setattr(api, "_read", None)
    assert_same(ours, theirs, operands(device, order="last"))


@pytest.mark.parametrize("route", ["kernels", "torch"])
def test_a_warm_call_notices_every_change(route, device, request):
    if route == "torch":
        request.getfixturevalue("without_interpreter")
    x, weight, bias, skip = operands(device)
    usual = {"num_groups": 2, "weight": weight, "bias": None, "eps": 1e-5}
    for change in ({}, {"num_groups": 4}, {"eps": 0.5}, {"weight": None, "bias": weight}, {}):
        expected = F.group_norm(x, **usual | change)
        assert_close(convolt.group_norm(x, **usual | change), expected)
    call = partial(convolt.group_norm, x, 2, weight)
    for slope in (0.1, 0.2):
        assert_close(call(activation=("leaky_relu", slope)), F.leaky_relu(expected, slope))
    assert call(out_dtype=torch.float16).dtype == torch.float16 and call().dtype == x.dtype
    for residual in (x, skip, x):
        assert_close(call(residual=residual), expected + residual)
    weight.data.mul_(2)
    assert_close(call(), 2 * expected)
    weight.requires_grad_()
    assert call().requires_grad
    with torch.no_grad():
        assert not call().requires_grad
    for groups in (2.0, True):
        with raises(TypeError, "num_groups"):
            convolt.group_norm(x, groups, weight)
    with raises(TypeError, "weight", "list"):
        convolt.group_norm(x, 2, bias.tolist())


X, C = torch.ones(SHAPE), torch.ones(4)
BAD = [
    (ValueError, "input has shape (4,)", lambda: convolt.channel_norm(C)),
    (TypeError, "input is a NoneType", lambda: convolt.channel_norm(None, C)),
    (TypeError, "input is torch.int64", lambda: convolt.channel_norm(X.long())),
    (TypeError, "sparse", lambda: convolt.channel_norm(X.to_sparse())),
    (ValueError, "weight has shape (3,)", lambda: convolt.channel_norm(X, C[1:])),
    (ValueError, "bias is on meta", lambda: convolt.channel_norm(X, C, C.to("meta"))),
    (ValueError, "residual has shape", lambda: convolt.channel_norm(X, residual=X[:1])),
    (ValueError, "eps=-1", lambda: convolt.channel_norm(X, eps=-1)),
    (ValueError, "eps=nan", lambda: convolt.channel_norm(X, eps=torch.nan)),
    (TypeError, "eps=None", lambda: convolt.channel_norm(X, eps=None)),
    (TypeError, "center=0", lambda: convolt.channel_norm(X, center=0)),
    (ValueError, "activation='tanh'", lambda: convolt.channel_norm(X, activation="tanh")),
    (ValueError, "activation=", lambda: convolt.channel_norm(X, activation=F.relu)),
    (TypeError, "out_dtype=torch.int8", lambda: convolt.channel_norm(X, out_dtype=torch.int8)),
    (TypeError, "out_dtype='half'", lambda: convolt.channel_norm(X, out_dtype="half")),
    (ValueError, "num_groups=3", lambda: convolt.group_norm(X, 3)),
    (ValueError, "num_groups=0", lambda: convolt.group_norm(X, 0)),
    (ValueError, "training=True", lambda: convolt.batch_norm(X, None, None)),
    (ValueError, "both or neither", lambda: convolt.batch_norm(X, C, None, training=True)),
    (TypeError, "training=0.1", lambda: convolt.batch_norm(X, C, C, C, C, 0.1)),
    (TypeError, "momentum=None", lambda: convolt.batch_norm(X, C, C, C, C, True, None)),
    (ValueError, "one value", lambda: convolt.batch_norm(C[None], C, C, training=True)),
    (ValueError, "one value", lambda: convolt.instance_norm(X[..., :1, :1])),
    (ValueError, "use_input_stats=True", lambda: convolt.instance_norm(X, use_input_stats=False)),
    (ValueError, "detach", lambda: convolt.batch_norm(X, C, C.clone().requires_grad_())),
]


@pytest.mark.parametrize(("error", "words", "call"), BAD)
def test_a_bad_argument_is_named(error, words, call):
    with raises(error, words):
        call()


@every_call
@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 4, 0), (2, 0, 3)], ids=str)
def test_an_empty_input(name, shape, device):
    tensors = operands(device, shape)
    result, *grads = with_gradients(fused(name)[0], tensors)
    assert result.shape == shape
    assert all(map(torch.equal, grads, map(torch.zeros_like, tensors)))


@every_call
def test_meta_tensors(name):
    tensors = operands("meta", order="last")
    assert fused(name)[0](*tensors).stride() == tensors[0].stride()


@by_torch
@every_call
def test_an_eps_of_zero(name):
    x, weight, bias, _ = operands("cpu")
    call = partial(CALLS[name][0], x, weight, bias)
    assert_close(call(eps=0), call(eps=1e-12))


@by_torch
def test_numpy_arrays():
    tensors = operands("cpu")
    ours, theirs = fused("group")
    ours(*tensors)
    found = ours(*(each.numpy() for each in tensors))
    assert isinstance(found, np.ndarray)
    assert_close(torch.from_numpy(found), theirs(*tensors))
    assert_close(ours(tensors[0], tensors[1].numpy(), *tensors[2:]), theirs(*tensors))


@by_torch
def test_running_statistics_in_arrays_are_updated_or_refused():
    x, (mean, variance) = torch.randn(SHAPE), np.ones((2, 4), np.float32)
    convolt.batch_norm(x.numpy(), mean, variance, training=True, momentum=1)
    assert_close(torch.from_numpy(mean), x.mean((0, 2, 3)))
    variance.flags.writeable = False
    for stuck in (variance, mean[::-1]):
        with raises(ValueError, "running_var", "in place"):
            convolt.batch_norm(x.numpy(), mean, stuck, training=True)
    convolt.batch_norm(x.numpy(), mean[::-1], variance)


def test_weights_that_are_strided_or_expanded(device):
    x, weight, bias, skip = operands(device, order="last")
    tensors = x, weight.repeat_interleave(2)[::2], bias[:1].expand(4), skip
    for _ in range(2):
        assert_same(*fused("layer"), tensors)


def test_inference_mode(device):
    ours, theirs = fused("batch")
    tensors = [each.requires_grad_() for each in operands(device, order="last")]
    with torch.inference_mode():
        for x in (tensors[0], tensors[0] + 1, tensors[0] + 2):
            assert_close(ours(x, *tensors[1:]), theirs(x, *tensors[1:]))
    assert ours(*tensors).requires_grad


def test_a_result_may_be_changed_in_place(device):
    ours, theirs = fused("group")
    tensors = operands(device, order="last")
    assert_same(lambda *given: ours(*given).mul_(2), lambda *given: theirs(*given) * 2, tensors)


def test_a_plan(device):
    x, weight, *_ = operands(device)
    running = torch.zeros(4, device=device), torch.ones(4, device=device)
    plan = convolt.plan(convolt.batch_norm, x, *running, weight, training=True)
    assert (plan.algorithm, plan.output_shape) == ("triton", SHAPE) and not running[0].any()
    assert plan.workspace_bytes > 0 and "chosen" in str(plan)
    assert_close(plan(x, weight=weight), F.batch_norm(x, None, None, weight, training=True))
    plan = convolt.plan(convolt.group_norm, x, 2)
    for found in (plan(x), plan(x, 2, None)):
        assert_close(found, F.group_norm(x, 2))
    with raises(ValueError, "another plan"):
        plan(x[1:])
    assert convolt.plan(convolt.instance_norm, x[:0]).algorithm == "none"
    assert convolt.plan(convolt.channel_norm, x.cpu().bfloat16()).algorithm == "torch"


@every_call
@pytest.mark.parametrize("activation", [None, "relu", "silu"])
def test_torch_takes_over_from_a_kernel_that_fails(name, activation, device, monkeypatch):
    monkeypatch.setattr(failures, "_reported", set())
    break_kernels(monkeypatch)
    ours, theirs = fused(name, activation)
    tensors = operands(device, order="last")
    with pytest.warns(UserWarning, match="no such driver") as caught:
        assert_same(ours, theirs, tensors)
        assert lies_last(ours(*tensors))
    assert len(caught) == 1
    with convolt.options(vendor=False), pytest.raises(RuntimeError, match="no such driver"):
        ours(*tensors)


@by_torch
@every_call
@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bits_on_a_cpu(name, activation, dtype):
    tensors = [each.to(dtype) for each in operands("cpu", (2, 4, 50, 50), order="last")]
    ours, theirs = fused(name, activation)
    tensors = tensors if activation else tensors[:3]
    wide = [each.double() for each in tensors]
    results = with_gradients(ours, tensors), with_gradients(theirs, wide)
    for found, expected in zip(*results, strict=True):
        assert found.dtype == dtype
        assert_near(found, expected, dtype)


@by_torch
@pytest.mark.parametrize("name", ["batch", "group", "instance", "layer"])
@both_orders
def test_a_mean_of_1000_on_a_cpu(name, order):
    x = ordered(torch.randn(2, 32, 40, 40) + 1000, order)
    ours, theirs = (partial(call, weight=None, bias=None) for call in CALLS[name])
    found, expected = with_gradients(ours, [x]), with_gradients(theirs, [x.double()])
    assert_close(found, expected, atol=5e-3, rtol=0, check_dtype=False)


@pytest.mark.gpu
def test_a_cuda_graph_replays_both_passes(device):
    layer, expected = (nn.BatchNorm2d(4, device=device) for nn in (convolt.nn, torch.nn))
    x, *_, skip = operands(device, order="last")

    def step():
        return with_gradients(partial(layer, residual=skip, activation="silu"), [x])

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        found = step()
    expected(x)
    x.normal_()
    graph.replay()
    wanted = with_gradients(lambda x: F.silu(expected(x) + skip), [x])
    assert_close(found, wanted, atol=1e-4, rtol=1e-4)
    assert_close(layer.state_dict(), expected.state_dict())
