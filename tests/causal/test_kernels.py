"""Both algorithms of short causal convolution against the float64 reference."""

import pytest
import torch
import torch.nn.functional as F

import convolt
from causal.causal_checks import check, check_step, convolve, make_step, make_terms, step
from convolt.causal import algorithms, checks, reference
from convolt.causal.api import short_conv1d
from convolt.causal.problem import Terms
from convolt.core.reference import Guarded
from convolt.core.views import Operand
from device.test_every_kernel import launched_on_an_h100
from norm.norm_checks import assert_near, ordered

ORDERS = ("first", "last")
FORMS = [(None, False), (None, True), ("seq_idx", False), ("seq_idx", True), ("cu_seqlens", True)]
BFLOAT16 = pytest.param(torch.bfloat16, marks=pytest.mark.gpu)


@pytest.fixture(params=["triton", "torch"])
def algorithm(request, monkeypatch, fresh_plans):
    """The only one that is left, so that a refusal is an error."""
    kept = [each for each in algorithms.ALGORITHMS if each.name == request.param]
    monkeypatch.setattr(algorithms, "ALGORITHMS", kept)


@pytest.mark.parametrize(("packing", "states"), FORMS)
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("width", "length"), [(4, 24), (3, 37)])
def test_sequences(width, length, order, packing, states, algorithm, device):
    terms = make_terms(device, (2, 8, length), width, order, packing, states)
    output = check(terms)[0]
    assert output.stride() == terms.x.stride()


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("width", [2, 7, 11, pytest.param(64, marks=pytest.mark.gpu)])
def test_widths(width, order, algorithm, device):
    check(make_terms(device, (1, 4, 88), width, order, "cu_seqlens", True))


@pytest.mark.parametrize("order", ORDERS)
def test_one_tap(order, algorithm, device):
    check(make_terms(device, (2, 4, 24), 1, order, "seq_idx"))


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("dtype", [torch.float16, BFLOAT16, torch.float64])
def test_dtypes(dtype, order, algorithm, device):
    found = check(make_terms(device, (2, 8, 24), 4, order, "seq_idx", True, dtype))
    wide = torch.promote_types(dtype, torch.float32)
    assert [each.dtype for each in found] == [dtype, wide, dtype, wide, wide, wide]


@pytest.mark.parametrize("order", ORDERS)
def test_all_in_sixteen_bits_without_bias_or_activation(order, algorithm, device):
    terms = make_terms(device, (2, 8, 24), 4, order, None, True, torch.float16)
    check(Terms(terms.x, terms.weight.half(), None, terms.initial_states.half()), None)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("length", [1, 2])
def test_fewer_tokens_than_a_state_holds(length, order, algorithm, device):
    check(make_terms(device, (2, 8, length), 4, order, None, True))


@pytest.mark.parametrize("order", ORDERS)
def test_lanes_with_many_steps_across_rows(order, algorithm, device):
    rows, length = (5, 360) if device.type == "cpu" else (37, 4104)
    channels = 4 if device.type == "cpu" else 512
    check(make_terms(device, (rows, channels, length), 4, order))


@pytest.mark.parametrize(
    "strides", [(400, 40, 1), (700, 1, 13), (900, 90, 3), (0, 0, 1), (24, 0, 0)], ids=str
)
def test_any_strides_and_alignment(strides, algorithm, device):
    """All around the input is NaN."""
    terms = make_terms(device, (2, 8, 24), 4, packing="seq_idx")
    guarded = Guarded(Operand((2, 8, 24), strides, torch.float32, aligned=False), device)
    guarded.elements.normal_()
    gaps = [each.repeat_interleave(2, -1)[..., ::2] for each in (terms.bias, terms.seq_idx)]
    check(Terms(guarded.tensor, terms.weight.T.contiguous().T, gaps[0], None, gaps[1].long()))


@pytest.mark.parametrize("order", ORDERS)
def test_a_gradient_in_another_order_or_expanded(order, algorithm, device):
    terms = make_terms(device, (2, 8, 24), 4, order)
    other = ordered(torch.randn(2, 8, 24, device=device), ORDERS[order == "first"])
    check(terms, grads=[other])
    check(terms, grads=[torch.ones((), device=device).expand(2, 8, 24)])


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize(("packing", "states"), [FORMS[0], FORMS[3], FORMS[4]])
@pytest.mark.parametrize("order", ORDERS)
def test_nonfinite_values_reach_only_what_depends_on_them(
    order, packing, states, value, algorithm, device
):
    """Each channel has one, at another token: first and last ones of sequences, and padding."""
    terms = make_terms(device, (2, 8, 37), 3, order, packing, states)
    grads = [torch.randn_like(each) for each in convolve(terms)]
    tokens = torch.tensor([0, 2, 3, 6, 15, 16, 17, 36], device=device)
    channels = torch.arange(8, device=device)
    grads[0][0, channels, tokens] = value
    check(terms, grads=grads)
    terms.x[0, channels, tokens] = torch.nan
    check(terms)
    check(terms, None)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("padding", [0, 1, 3])
def test_torchs_padding(padding, order, device):
    x, weight, bias, *_ = make_terms(device, (2, 8, 13), 4, order)
    leaves = [each.requires_grad_() for each in (x, weight[:, None], bias)]
    wide = [each.detach().double().requires_grad_() for each in leaves]
    expected = F.conv1d(*wide, padding=padding, groups=8)
    for channels_last in (False, True):
        with convolt.options(vendor=False):
            output = short_conv1d(*leaves, (1, padding, 1, 8), channels_last)
        assert output.stride() == ordered(expected, ORDERS[channels_last]).stride()
        grad = torch.randn_like(output)
        found = output, *torch.autograd.grad(output, leaves, grad)
        wanted = expected, *torch.autograd.grad(expected, wide, grad.double(), retain_graph=True)
        for one, other in zip(found, wanted, strict=True):
            assert_near(one.detach(), other.detach(), torch.float32)


@pytest.mark.parametrize("slots", [False, True])
@pytest.mark.parametrize("ring", [False, True])
@pytest.mark.parametrize(
    ("width", "held", "tokens"),
    [(4, 3, None), (4, 4, 1), (4, 7, 3), (3, 2, 5), (1, 2, 1), (2, 4, 6)],
)
def test_decoding(width, held, tokens, ring, slots, algorithm, device):
    check_step(make_step(device, width, held, tokens, ring, slots))


@pytest.mark.parametrize("dtype", [torch.float16, BFLOAT16])
@pytest.mark.parametrize("width", [4, 64])
def test_decoding_sixteen_bits_with_a_wider_state(width, dtype, algorithm, device):
    terms = make_step(device, width, width, 2, dtype=dtype)
    check_step(terms._replace(conv_state=ordered(terms.conv_state, "last")))


@pytest.mark.parametrize("order", ["first", "last"])
@pytest.mark.parametrize("packing", [None, "seq_idx", "cu_seqlens"])
def test_no_length_needs_another_kernel(packing, order):
    def builds(length, sequences):
        x = ordered(torch.ones(1, 64, length).bfloat16(), order).requires_grad_()
        starts = torch.linspace(0, length, sequences + 1).int()
        named = {"cu_seqlens": starts, "seq_idx": torch.repeat_interleave(starts.diff())[None]}
        state = torch.ones(sequences if packing else 1, 64, 3)
        terms = Terms(
            x, torch.ones(64, 4), None, state, **{packing: named[packing]} if packing else {}
        )

        def call():
            results = convolve(terms)
            torch.autograd.grad(results, x, results)

        return set(launched_on_an_h100(call))

    first = builds(64, 3)
    for length, sequences in [(2, 1), (7, 9), (100, 16), (4096, 300), (70_001, 2)]:
        assert builds(length, sequences) == first


def test_decoding_is_one_launch():
    terms = make_step(torch.device("cpu"), 4, 7, 3, ring=True, slots=True)
    assert [build.name for build in launched_on_an_h100(lambda: step(terms))] == ["update_states"]


@pytest.fixture
def unchecked(monkeypatch):
    """As on a GPU, whose values the host does not read."""
    monkeypatch.setattr(checks, "can_read", lambda _: False)


def test_a_slot_out_of_range_is_skipped(algorithm, unchecked, device):
    guarded = Guarded(Operand.dense((6, 5, 3), torch.float32), device)
    slots = torch.tensor([6, 2, 2**40], device=device)
    terms = make_step(device, 4, 3, 1, slots=True)
    check_step(terms._replace(conv_state=guarded.tensor.normal_(), conv_state_indices=slots))
    assert guarded.wipe()


@pytest.mark.parametrize("starts", [[-9, 30, 4, 2**30], [5, 5, 9, 20], [24, 24, 24, 24]], ids=str)
def test_wild_boundaries_stay_in_bounds(starts, algorithm, unchecked, device):
    terms = make_terms(device, (1, 8, 24), 4, packing="cu_seqlens", states=True)
    guarded = Guarded(Operand.dense((1, 8, 24), torch.float32, True), device)
    terms = terms._replace(
        x=guarded.tensor.normal_().requires_grad_(),
        initial_states=terms.initial_states[:3],
        cu_seqlens=torch.tensor(starts, device=device, dtype=torch.int32),
    )
    results = convolve(terms)
    results += torch.autograd.grad(results, terms.x, results)
    assert all(each.isfinite().all() for each in results)
    assert (
        not results[0][..., : max(starts[0], 0)].any() and not results[0][..., starts[-1] :].any()
    )


@pytest.mark.gpu
@pytest.mark.parametrize("order", ORDERS)
def test_gradients_have_the_same_bits_on_every_run(order, device):
    terms = make_terms(device, (1, 512, 4104), 4, order, "seq_idx", True, torch.bfloat16)
    grads = [torch.randn_like(each) for each in convolve(terms)]
    first = check(terms, grads=grads)
    for _ in range(3):
        assert all(map(torch.equal, first, check(terms, grads=grads)))


@pytest.mark.gpu
@pytest.mark.parametrize("order", ORDERS)
def test_past_two_billion_elements(order, device):
    shape = (33, 8192, 8192)
    x = torch.empty(shape, device=device, dtype=torch.bfloat16).normal_()
    x = (x.mT if order == "last" else x).requires_grad_()
    weight = torch.randn(8192, 4, device=device) / 2
    output = convolt.causal_conv1d_fn(x, weight, activation="silu")
    (grad,) = torch.autograd.grad(output, x, x)
    corner = x[-1:, -8:].detach().double().requires_grad_()
    expected = reference.convolved(Terms(corner, weight[-8:]), "silu")[0]
    assert_near(output[-1:, -8:].detach(), expected.detach(), x.dtype)
    assert_near(grad[-1:, -8:], torch.autograd.grad(expected, corner, corner)[0], x.dtype)
