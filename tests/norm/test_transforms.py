"""The norms under torch's compilers, exporters and transforms, and their higher derivatives."""

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

from convolt.core.views import lies_last
from norm.norm_calls import CALLS, assert_same, fused, operands

every_call = pytest.mark.parametrize("name", CALLS)
by_torch = pytest.mark.usefixtures("without_interpreter")


class Chain(torch.nn.Module):
    def __init__(self, names=tuple(CALLS)):
        super().__init__()
        self.calls = [fused(name)[0] for name in names]
        self.weight, self.bias = (torch.nn.Parameter(torch.randn(4)) for _ in range(2))

    def forward(self, x):
        for call in self.calls:
            x = call(x, self.weight, self.bias, x)
        return x


@by_torch
@pytest.mark.parametrize("dynamic", [False, True])
def test_one_compiled_graph(dynamic, device):
    torch.compiler.reset()
    model = Chain().to(device)
    backend = "eager" if dynamic else "aot_eager"  # symbolic gradients take seconds to trace
    compiled = torch.compile(model, fullgraph=True, dynamic=dynamic, backend=backend)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for shape in [(3, 4, 5, 6), (5, 4, 7, 3)][: 1 + dynamic]:
            x = operands(device, shape, order="last")[0]
            assert_same(compiled, model, [x])
    assert lies_last(compiled(x.requires_grad_()))


@pytest.mark.gpu
def test_inductor(device):
    torch.compiler.reset()
    ours, theirs = fused("group")
    assert_same(torch.compile(ours, fullgraph=True), theirs, operands(device, order="last"))


@by_torch
def test_an_export_holds_torchs_operators_and_takes_any_size():
    model, free = Chain(), dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    program = torch.export.export(model, (torch.randn(3, 4, 5, 6),), dynamic_shapes=[free])
    assert not any("convolt" in str(node.target) for node in program.graph.nodes)
    x = torch.randn(2, 4, 7, 3)
    assert_close(program.module()(x), model(x))


@by_torch
def test_onnx_has_standard_nodes():
    from ecosystem.test_onnx import assert_same, export  # skips without its packages

    model = Chain(["running", "group", "instance", "layer", "rms"]).eval()
    x = torch.randn(3, 4, 5, 6)
    program, nodes = export(model, x)
    assert nodes["LayerNormalization"] == 1
    assert_same(program, model, x)


@every_call
def test_vmap_and_func_grad(name, device):
    _, weight, bias, skip = operands(device)
    xs = torch.randn(2, *skip.shape, device=device)

    def per_sample(call):
        loss = torch.func.grad_and_value(lambda w, x: call(x, w, bias, skip).square().sum())
        return torch.vmap(loss, (None, 0))(weight, xs)

    assert_close(*map(per_sample, fused(name)), atol=1e-4, rtol=1e-4)


@by_torch
@every_call
def test_forward_mode_after_a_warm_call(name, device):
    ours, theirs = fused(name)
    tensors, tangents = operands(device, order="last"), operands(device, order="last")
    ours(*tensors)
    expected = torch.func.jvp(theirs, tensors, tangents)
    assert_close(torch.func.jvp(ours, tensors, tangents), expected, atol=1e-4, rtol=1e-4)
    with forward_ad.dual_level():
        found = forward_ad.unpack_dual(ours(*map(forward_ad.make_dual, tensors, tangents)))
        assert_close(tuple(found), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "activation", "adds_input"),
    [
        *((name, "silu", False) for name in ("running", "layer")),
        *(("group", activation, True) for activation in (None, "silu")),
        ("batch", "relu", False),
        ("rms", "relu", True),
    ],
)
def test_first_and_second_derivatives(name, activation, adds_input, device):
    call = fused(name, activation)[0]
    tensors = [each.requires_grad_() for each in operands(device, (2, 4, 3), torch.float64)]
    function = (lambda x, *affine: call(x, *affine, x)) if adds_input else call
    tensors = tensors[:3] if adds_input else tensors
    settings = {"fast_mode": True, "check_undefined_grad": False}  # the interpreter is slow
    assert gradcheck(function, tensors, check_batched_grad=True, **settings)
    assert gradgradcheck(function, tensors, **settings)
    # `gradgradcheck` holds the recorded gradient only to its own derivative.
    result = function(*tensors)
    grad = torch.randn_like(result)
    recorded = torch.autograd.grad(result, tensors, grad, create_graph=True)
    assert_close(recorded, torch.autograd.grad(result, tensors, grad))


class Tagged(torch.Tensor):
    pass


@by_torch
@every_call
def test_tensor_subclasses(name, device):
    ours, theirs = fused(name)
    x, *others = operands(device, order="last")
    expected = theirs(x, *others)
    ours(x, *others)
    tagged, both = ours(x.as_subclass(Tagged), *others), ours(TwoTensor(x, x.clone()), *others)
    assert type(tagged) is Tagged and lies_last(tagged)
    assert_close([tagged.as_subclass(torch.Tensor), both.a, both.b], [expected] * 3)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant, device):
    ours, theirs = fused("group")
    tensors = [each.requires_grad_() for each in operands(device, order="last")]
    checkpoint(ours, *tensors, use_reentrant=reentrant).square().sum().backward()
    expected = torch.autograd.grad(theirs(*tensors).square().sum(), tensors)
    assert_close([each.grad for each in tensors], expected, atol=1e-4, rtol=1e-4)


def test_saved_tensors_may_come_back_in_another_order(device):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().contiguous(), lambda t: t):
        assert_same(*fused("batch", "relu"), operands(device, order="last"))
