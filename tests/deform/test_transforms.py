"""Higher derivatives, `torch.func`, and the tracers."""

import io
from dataclasses import replace

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad

from convolt import deform_conv
from convolt.nn import DeformConv2d
from deform.deform_checks import NAMES, SMALL, Case, assert_near, leaves

pytestmark = pytest.mark.usefixtures("without_kernels")

FORWARD = torch.ops.convolt.deform_conv.default
BACKWARD = torch.ops.convolt.deform_conv_backward.default
WINDOW = ([1, 1], [1, 1], [1, 0], [1, 0])  # of SMALL
GROUPED = replace(SMALL, groups=2, offset_groups=2, dtype=torch.float64)


def positional(function):
    return lambda *tensors: function(dict(zip(NAMES, tensors, strict=True)))


def assert_all_near(found, expected, tolerance=1e-10):
    for one, other in zip(found, expected, strict=True):
        assert_near(one, other, tolerance)


def gradient_of(function):
    return torch.func.grad(lambda *t: positional(function)(*t).sin().sum(), tuple(range(5)))


def test_gradients_in_both_modes_to_the_second_order():
    case = Case((2, 3), (2, 2), (1, 2), padding=0, batch=1, dtype=torch.float64)
    tensors = list(leaves(case.tensors()).values())
    checks = {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(positional(case.run), tensors, check_forward_ad=True, **checks)
    assert torch.autograd.gradgradcheck(
        positional(case.run), tensors, check_fwd_over_rev=True, **checks
    )


@pytest.mark.parametrize("whole", [False, True])
def test_jvp_and_hessian_products(whole):
    tensors, tangents = GROUPED.tensors(), tuple(GROUPED.tensors().values())
    if whole:
        tensors["offset"].round_()
    primals = tuple(tensors.values())

    def derivatives(function):
        tangent = torch.func.jvp(positional(function), primals, tangents)[1]
        grads, forward_over_reverse = torch.func.jvp(gradient_of(function), primals, tangents)
        twice_reverse = torch.func.vjp(gradient_of(function), *primals)[1](tangents)
        return tangent, *grads, *forward_over_reverse, *twice_reverse

    assert_all_near(derivatives(GROUPED.run), derivatives(GROUPED.expect))


def test_a_tangent_of_the_results_gradient_passes_through_backward():
    tensors = leaves(GROUPED.tensors())
    result, inputs = GROUPED.run(tensors), list(tensors.values())
    tangent = torch.randn_like(result)
    expected = torch.autograd.grad(result, inputs, tangent, retain_graph=True)
    with forward_ad.dual_level():
        grads = torch.autograd.grad(result, inputs, forward_ad.make_dual(result.detach(), tangent))
        assert_all_near([forward_ad.unpack_dual(grad).tangent for grad in grads], expected)


@pytest.mark.parametrize("mapped", [["input"], ["offset", "mask"], ["weight"], ["bias"], NAMES])
def test_vmap(mapped):
    shared = GROUPED.tensors()
    entries = [shared | {n: t for n, t in GROUPED.tensors().items() if n in mapped} for _ in "abc"]
    stacks = [torch.stack([e[n] for e in entries], 1) if n in mapped else shared[n] for n in NAMES]
    dims = tuple(1 if name in mapped else None for name in NAMES)
    results = torch.vmap(positional(GROUPED.run), dims)(*stacks)
    grads = torch.vmap(gradient_of(GROUPED.run), dims)(*stacks)
    for index, entry in enumerate(entries):
        assert_near(results[index], GROUPED.expect(entry), 1e-10)
        assert_all_near([g[index] for g in grads], gradient_of(GROUPED.expect)(*entry.values()))


@pytest.mark.parametrize("wanted", [NAMES, ["offset"]])
def test_vmap_over_backward(wanted):
    tensors = leaves(GROUPED.tensors(), wanted)
    result, inputs = GROUPED.run(tensors), [tensors[name] for name in wanted]
    stack = torch.randn(3, *result.shape, dtype=result.dtype)

    def backward(grad):
        return torch.autograd.grad(result, inputs, grad, retain_graph=True)

    assert_all_near([grads[2] for grads in torch.vmap(backward)(stack)], backward(stack[2]))


def test_the_stored_schemas_do_not_change():
    tensors = "Tensor input, Tensor offset, Tensor weight, Tensor? mask"
    window = "SymInt[] stride, SymInt[] dilation, SymInt[] before, SymInt[] after"
    assert str(FORWARD._schema) == (
        f"convolt::deform_conv({tensors}, Tensor? bias, {window}, bool channels_last) -> Tensor"
    )
    assert str(BACKWARD._schema) == (
        f"convolt::deform_conv_backward({tensors}, Tensor grad_output, {window}, bool[] wanted)"
        " -> (Tensor, Tensor, Tensor, Tensor)"
    )


def test_operators_pass_torchs_checks():
    input, offset, weight, bias, mask = replace(SMALL, channels_last=True).tensors().values()
    operands, grad = (input, offset, weight, mask), torch.randn(2, 6, 4, 3)
    checks = ("test_schema", "test_faketensor", "test_autograd_registration")
    wanted = [True, False, True, True]
    found = torch.library.opcheck(BACKWARD, (*operands, grad, *WINDOW, wanted), test_utils=checks)
    assert set(found.values()) == {"SUCCESS"}
    bias.requires_grad_()
    found = torch.library.opcheck(FORWARD, (*operands, bias, *WINDOW, True), test_utils=checks)
    assert set(found.values()) == {"SUCCESS"}


def test_operators_refuse_tensors_that_they_were_not_traced_for():
    input, offset, weight, bias, mask = SMALL.tensors().values()
    with pytest.raises(ValueError, match="Trace the program again"):
        FORWARD(input[..., :-1], offset, weight, mask, bias, *WINDOW, False)
    with pytest.raises(ValueError, match="Trace the program again"):
        BACKWARD(input, offset, weight, mask, torch.ones(1, 6, 4, 3), *WINDOW, [True] * 4)


def test_one_compiled_graph_serves_all_sizes(device):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")

    def layer(input, offset, weight, bias, mask):
        return deform_conv(input, offset, weight, bias, 2, "same", mask=mask).relu_()

    compiled = torch.compile(layer, backend=counter, fullgraph=True, dynamic=True)
    for batch, size in [(5, (13, 15)), (7, (17, 19))]:
        tensors = leaves(Case(size, stride=2, padding="same", batch=batch).tensors(device))
        steps = []
        for function in (compiled, layer):
            result = function(**tensors)
            steps.append((result, *torch.autograd.grad(result.sum(), list(tensors.values()))))
        assert_all_near(*steps, 1e-5)
    assert counter.frame_count == 1


def test_an_exported_layer_is_one_operator_and_can_be_stored():
    layer, tensors = DeformConv2d(4, 6, 2, padding=(1, 0)), SMALL.tensors()
    inputs = (tensors["input"], tensors["offset"], tensors["mask"])
    batch = {0: torch.export.Dim("batch")}
    program = torch.export.export(layer, inputs, dynamic_shapes=[batch] * 3)
    assert [node.target for node in program.graph.nodes if node.op == "call_function"] == [FORWARD]
    torch.export.save(program, file := io.BytesIO())
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    larger = [torch.cat([tensor, tensor]) for tensor in inputs]
    assert torch.equal(loaded(*larger), layer(*larger))
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(loaded(*inputs), layer(*inputs))


def test_symbolic_trace():
    layer, tensors = DeformConv2d(4, 6, 2, padding=(1, 0)), SMALL.tensors()
    inputs = (tensors["input"], tensors["offset"], tensors["mask"])
    traced = torch.fx.symbolic_trace(layer)
    assert torch.equal(traced(*inputs), layer(*inputs))
    assert torch.equal(traced(*inputs[:2]), layer(*inputs[:2]))
