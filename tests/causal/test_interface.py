"""What the two causal functions promise besides their values."""

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import convolt
from causal.causal_checks import check, check_step, convolve, make_step, make_terms, step
from convolt import causal_conv1d_fn, causal_conv1d_update
from convolt.causal import reference
from convolt.causal.problem import Terms
from convolt.core.plans import forget_plans

pytestmark = pytest.mark.usefixtures("without_interpreter")


@pytest.mark.parametrize("packing", [{"seq_idx": [[0, 0, 1, 1]]}, {"cu_seqlens": [0, 2, 4]}])
def test_nothing_crosses_a_boundary(packing, device):
    named = {name: torch.tensor(value, device=device) for name, value in packing.items()}
    x, weight = torch.tensor([[[1.0, 2, 10, 20]]], device=device), torch.ones(1, 2, device=device)
    assert causal_conv1d_fn(x, weight, **named).tolist() == [[[1, 3, 10, 30]]]
    x[..., 1] = torch.nan
    assert causal_conv1d_fn(x, weight, **named)[..., 2:].tolist() == [[[10, 30]]]


def test_chunks_and_then_steps_give_the_whole(device):
    x, weight, bias, *_ = make_terms(device, (2, 8, 24), 4)
    whole, state = causal_conv1d_fn(x, weight, bias, activation="swish"), x.new_zeros(2, 8, 3)
    parts = []
    for chunk in x[..., :20].split([9, 1, 0, 10], 2):
        part, final = causal_conv1d_fn(chunk, weight, bias, None, state, True, state, "silu")
        assert final is state
        parts.append(part)
    for token in x[..., 20:].unbind(2):
        parts.append(causal_conv1d_update(token, state, weight, bias, "silu")[..., None])
    torch.testing.assert_close(torch.cat(parts, 2), whole)


def test_final_states_without_initial_ones(device):
    terms = make_terms(device, (1, 8, 24), 4, packing="cu_seqlens")
    _, final = causal_conv1d_fn(*terms[:3], return_final_states=True, cu_seqlens=terms.cu_seqlens)
    assert torch.equal(final.double(), reference.convolved(terms, None, len(final))[1])
    seq_idx, out = torch.repeat_interleave(terms.cu_seqlens.diff())[None], torch.empty_like(final)
    causal_conv1d_fn(*terms[:3], seq_idx, final_states_out=out)
    assert torch.equal(out, final)


def test_gradients_pass_through_a_state_that_is_carried_in_place(device):
    x, weight, *_ = make_terms(device, (2, 8, 24), 4)
    leaves, state = (x.requires_grad_(), weight.requires_grad_()), x.new_zeros(2, 8, 3)
    parts = [causal_conv1d_fn(c, weight, None, None, state, False, state) for c in x.chunk(2, 2)]
    found = torch.autograd.grad(torch.cat(parts, 2), leaves, x)
    torch.testing.assert_close(found, torch.autograd.grad(causal_conv1d_fn(x, weight), leaves, x))


def test_only_the_final_states_have_a_gradient(device):
    x, weight, *_ = make_terms(device, (2, 8, 24), 4)
    final = causal_conv1d_fn(x.requires_grad_(), weight, return_final_states=True)[1]
    (grad,) = torch.autograd.grad(final.sum(), x)
    assert (grad[..., -3:] == 1).all() and not grad[..., :-3].any()


@pytest.mark.parametrize(
    ("shape", "width"), [((0, 8, 5), 4), ((2, 0, 5), 4), ((2, 8, 0), 4), ((2, 8, 5), 1)], ids=str
)
def test_empty_tensors_and_states(shape, width, device):
    terms = make_terms(device, shape, width, states=True)
    output, final = convolve(terms)
    assert output.shape == shape
    assert torch.equal(final, torch.cat([terms.initial_states, terms.x], 2)[..., shape[2] :])
    stepped = causal_conv1d_update(terms.x, terms.initial_states, *terms[1:3], "silu")
    torch.testing.assert_close((stepped, terms.initial_states), (output, final))


def test_a_kernel_too_wide_for_ours_goes_to_torch(device):
    terms = make_terms(device, (1, 2, 70), 65)
    assert convolt.plan(causal_conv1d_fn, *terms[:3]).algorithm == "torch"
    check(terms)


@pytest.mark.gpu
def test_nothing_waits_for_the_gpu_and_a_graph_follows_the_values(device):
    terms = make_terms(device, (1, 8, 24), 4, "last", "cu_seqlens", True)
    steps = make_step(device, 4, 7, 3, ring=True, slots=True)
    convolve(terms), step(steps)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        forget_plans()
        results, output = convolve(terms), step(steps)
    terms.cu_seqlens[1:4] = 2
    steps.conv_state_indices.copy_(torch.tensor([0, 5, -3]))
    expected = reference.updated(steps, "silu")
    graph.replay()
    torch.testing.assert_close(results, convolve(terms))
    torch.testing.assert_close((output, steps.conv_state), [each.float() for each in expected])


def test_a_step_that_records_gradients_treats_the_state_as_constant(device):
    terms = make_step(device, 4, 3, 1)
    before = terms.conv_state.clone()
    output = step(terms._replace(weight=terms.weight.requires_grad_()), None)
    (grad,) = torch.autograd.grad(output.sum(), terms.weight)
    torch.testing.assert_close(grad, torch.cat([before, terms.x], 2).sum(0))
    assert not terms.conv_state.requires_grad


def test_autograd_sees_that_a_step_changed_the_state(device):
    terms = make_step(device, 4, 3, 1)
    for _ in range(2):  # the second is warm
        product = terms.conv_state * torch.ones(3, device=device, requires_grad=True)
        step(terms)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            product.sum().backward()


def test_autocast_changes_nothing(device):
    with torch.autocast(device.type, torch.bfloat16):
        check(make_terms(device, (2, 8, 24), 4))
        check_step(make_step(device, 4, 3, 1))


def test_arrays():
    terms = make_step(torch.device("cpu"), 4, 3, 2)
    x, state, weight = (each.numpy().copy() for each in terms[:3])
    output, final = causal_conv1d_fn(x, weight, initial_states=state, return_final_states=True)
    np.testing.assert_allclose(causal_conv1d_update(x, state, weight), output, atol=1e-6)
    np.testing.assert_array_equal(state, final)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_whole(dynamic, device):
    torch.compiler.reset()
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    sequences, steps = (
        torch.compile(each, backend=backend, fullgraph=True, dynamic=dynamic)
        for each in (causal_conv1d_fn, causal_conv1d_update)
    )
    check(make_terms(device, (1, 8, 24), 4, "last", "cu_seqlens", True), function=sequences)
    check(make_terms(device, (2, 8, 37), 3, "first", "seq_idx"), function=sequences)
    check_step(make_step(device, 4, 7, 3, ring=True, slots=True), function=steps)


def test_an_exported_program_holds_only_torchs_operators():
    class Packed(torch.nn.Module):
        def forward(self, *terms):
            return convolve(Terms(*terms))

    terms = make_terms(torch.device("cpu"), (1, 8, 24), 4, "last", "cu_seqlens", True)
    program = torch.export.export(Packed(), tuple(terms))
    assert "convolt" not in program.graph_module.code
    torch.testing.assert_close(program.module()(*terms), convolve(terms))


def test_higher_derivatives_and_transforms(device):
    terms = make_terms(device, (1, 2, 18), 3, "last", "cu_seqlens", True, torch.float64)

    def call(*tensors):
        return tuple(convolve(Terms(*tensors, *terms[4:])))

    leaves = [each.detach().requires_grad_() for each in terms[:4]]
    assert torch.autograd.gradgradcheck(call, leaves, fast_mode=True)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(terms.x, terms.x)
        tangent = forward_ad.unpack_dual(causal_conv1d_fn(dual, terms.weight)).tangent
    torch.testing.assert_close(tangent, causal_conv1d_fn(terms.x, terms.weight))
    mapped = torch.vmap(lambda x: call(x, *terms[1:4]))(torch.stack([terms.x, terms.x]))
    torch.testing.assert_close([each[1] for each in mapped], [*call(*terms[:4])])


def indices(*values):
    return torch.tensor(values)


X, STATES = torch.ones(1, 4, 6), torch.ones(2, 4, 2)
BAD_CALLS = [
    ({"x": X[0]}, ValueError, r"x has shape \(4, 6\)"),
    ({"x": X.long()}, TypeError, "x is torch.int64"),
    ({"x": None}, TypeError, "x is a NoneType"),
    ({"weight": torch.ones(4, 1, 3)}, ValueError, r"weight.squeeze\(1\)"),
    ({"weight": torch.ones(4, 3).double()}, TypeError, "weight is torch.float64"),
    ({"bias": torch.ones(3)}, ValueError, "bias has shape"),
    ({"activation": "tanh"}, ValueError, "activation='tanh'"),
    ({"return_final_states": "silu"}, TypeError, "return_final_states='silu'"),
    ({"cu_seqlens": indices(0, 2, 5)}, ValueError, "runs from 0 to 5"),
    ({"cu_seqlens": indices(1, 2, 6)}, ValueError, "runs from 1 to 6"),
    ({"cu_seqlens": indices(0, 7, 6)}, ValueError, "falls after entry 1"),
    ({"cu_seqlens": indices(0, 2, 6).float()}, TypeError, "int32 or int64"),
    ({"cu_seqlens": indices(0, 2, 6)[None]}, ValueError, "cu_seqlens has shape"),
    ({"cu_seqlens": indices(0, 6)}, ValueError, r"final_states_out has shape .* \(1, 4, 2\)"),
    ({"x": X.expand(2, 4, 6)}, ValueError, "a batch of one"),
    ({"seq_idx": X[:, 0].long()}, ValueError, "pass only one"),
    ({"cu_seqlens": None, "seq_idx": indices([0, 1])}, ValueError, "seq_idx has shape"),
    ({"cu_seqlens": None, "seq_idx": indices([0, 0, 1, 1, 2, 2])}, ValueError, "sequence 2, but"),
    ({"cu_seqlens": None, "seq_idx": indices([0, 0, 1, 1, 0, 0])}, ValueError, "in two places"),
    ({"initial_states": STATES.half()}, TypeError, "initial_states is torch.float16"),
    ({"initial_states": STATES[..., :1]}, ValueError, "initial_states has shape"),
    ({"final_states_out": STATES[:1].expand(2, 4, 2)}, ValueError, "final_states_out .* overlap"),
    (
        {"cu_seqlens": None, "seq_idx": X[:, 0].long(), "final_states_out": None},
        ValueError,
        "needs the number of sequences",
    ),
]
BAD_STEPS = [
    ({"x": X[0, 0]}, ValueError, "x has shape"),
    ({"conv_state": STATES[..., :1]}, ValueError, "2 tokens or more"),
    ({"conv_state": STATES[:, :3]}, ValueError, "4 channels"),
    ({"conv_state": STATES.half()}, TypeError, "conv_state is torch.float16"),
    ({"conv_state": STATES[:1].expand(2, 4, 2)}, ValueError, "conv_state .* overlap"),
    ({"conv_state": STATES[:1], "conv_state_indices": None}, ValueError, "holds 1 sequences"),
    ({"conv_state_indices": indices(0, 2)}, ValueError, "slot 2, but there are 2"),
    ({"conv_state_indices": indices(1, 1)}, ValueError, "slot 1 in two places"),
    ({"conv_state_indices": indices(1)}, ValueError, "conv_state_indices has shape"),
    ({"cache_seqlens": torch.ones(2)}, TypeError, "cache_seqlens is torch.float32"),
    ({"weight": torch.ones(4, 3, device="meta")}, ValueError, "weight is on meta"),
]


@pytest.mark.parametrize(("change", "error", "message"), BAD_CALLS)
def test_a_bad_call_writes_nothing(change, error, message):
    good = {"x": X, "weight": torch.ones(4, 3), "cu_seqlens": indices(0, 2, 6)}
    good |= {"return_final_states": True, "final_states_out": (out := torch.zeros(2, 4, 2))}
    with pytest.raises(error, match=message):
        causal_conv1d_fn(**good | change)
    assert not out.any()


@pytest.mark.parametrize(("change", "error", "message"), BAD_STEPS)
def test_a_bad_step_writes_nothing_after_a_good_one(change, error, message):
    good = {"x": torch.ones(2, 4), "conv_state": (state := torch.zeros(2, 4, 2))}
    good |= {"weight": torch.ones(4, 3), "conv_state_indices": indices(1, 0)}
    causal_conv1d_update(**good)
    before = state.clone()
    with pytest.raises(error, match=message):
        causal_conv1d_update(**good | change)
    assert torch.equal(state, before)
