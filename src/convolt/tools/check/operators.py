"""Random calls of the operators other than convolution, with their gradients."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from random import Random
from typing import Any

import torch
from torch import Tensor

import convolt
from convolt.causal import problem as causal_problem
from convolt.causal import reference as causal
from convolt.convolution import reference as convolution
from convolt.core.activations import ACTIVATIONS
from convolt.core.devices import Device
from convolt.core.geometry import PADDING_MODES, Shape, Window
from convolt.core.reference import TOLERANCES, Guarded, worst_error
from convolt.core.views import Operand
from convolt.deform import reference as deform
from convolt.filters import reference as filters
from convolt.norm import reference as norms
from convolt.norm.problem import Normalization, Over, Terms
from convolt.patches import reference as patches
from convolt.pooling import reference as pooling
from convolt.tools.check import draws
from convolt.tools.check.draws import CheckCase, Dice, Probe, padding_of

_ROUNDINGS = 4  # these may round between passes, or round a sample before it is multiplied
_TYPICAL = 0.25  # of a result, from operands near 1
_EPS = 0.1  # an expanded operand has no variance, and a small eps would magnify its roundings
_WIDTHS = (1, 2, 3, 4, 4, 7, 10)  # of a causal kernel


def unfold(random: Dice, device: Device) -> CheckCase:
    window, image = _draw_image(random, device, modes=True)
    ours = partial(convolt.unfold, **_sliding(window))
    return _case(random, device, ours, partial(patches.unfold, window=window), [image])


def fold(random: Dice, device: Device) -> CheckCase:
    window, (batch, channels, *size) = _draw_image(random, device, modes=True)
    positions = math.prod(window.output_size(tuple(size)))
    columns = (batch, channels * math.prod(window.kernel), positions)
    ours = partial(convolt.fold, output_size=size, **_sliding(window))
    return _case(random, device, ours, partial(patches.fold, window=window, size=size), [columns])


def max_pool(random: Dice, device: Device) -> CheckCase:
    window, image = _draw_image(random, device, pooled=True)
    ours = partial(convolt.max_pool, **_pooling(window))
    # On a CPU this may be torch's own, whose gradient rounds to bfloat16 after each addition.
    rough = None if device.torch_device.type == "cuda" else torch.bfloat16
    return _case(random, device, ours, lambda x: pooling.max_pool(x, window)[0], [image], rough)


def avg_pool(random: Dice, device: Device) -> CheckCase:
    window, image = _draw_image(random, device, pooled=True)
    counts_padding = random.random() < 0.5

    def expected(x: Tensor) -> Tensor:
        if counts_padding:
            return pooling.sum_pool(x, window) / math.prod(window.kernel)
        return pooling.sum_pool(x, window) / pooling.sum_pool(torch.ones_like(x), window)

    ours = partial(convolt.avg_pool, count_include_pad=counts_padding, **_pooling(window))
    return _case(random, device, ours, expected, [image])


def gaussian_blur(random: Dice, device: Device) -> CheckCase:
    window, image = _draw_image(random, device)
    sigmas = tuple(random.choice((0, 0.5, 1, 1, 2, 6)) for _ in range(window.rank))
    modes = tuple(random.choice(PADDING_MODES) for _ in range(window.rank))
    layout = "NC" + "DHW"[-window.rank :]
    ours = partial(convolt.gaussian_blur, sigma=sigmas, layout=layout, padding_mode=modes)
    weights = [filters.gaussian_window(sigma) for sigma in sigmas]
    expected = partial(filters.separable_filter, windows=weights, modes=modes)
    return _case(random, device, ours, expected, [image])


def deform_conv(random: Dice, device: Device) -> CheckCase:
    rank = random.choice((2, 2, 3))
    window = draws.window(random, rank, modes=False)
    window = replace(window, kernel=tuple(min(taps, 3) for taps in window.kernel))
    size = draws.size(random, window, 20 if device.interpreted else 200)
    batch, groups, offset_groups = (random.randint(1, 2) for _ in range(3))
    inputs, outputs = (random.choice((2, 6, 16, 32)) for _ in range(2))
    taps, positions = offset_groups * math.prod(window.kernel), window.output_size(size)
    shapes = [
        (batch, groups * inputs, *size),
        (batch, taps * rank, *positions),
        (groups * outputs, inputs, *window.kernel),
        (groups * outputs,),
        (batch, taps, *positions),
    ]
    padding = padding_of(window)

    def deform_conv(x: Tensor, offset: Tensor, w: Tensor, bias: Tensor, mask: Tensor) -> Tensor:
        geometry = (window.stride, padding, window.dilation)
        return convolt.deform_conv(x, offset, w, bias, *geometry, mask)

    expected = partial(deform.forward, window=window)
    return _case(random, device, partial(deform_conv), expected, shapes, note=str(window))


def upsampled_conv(random: Dice, device: Device) -> CheckCase:
    """Mostly with a folded weight. Its passes are checked with the other convolutions."""
    rank = random.randint(1, 3)
    window, ones = draws.window(random, rank), (1,) * rank
    factors = tuple(random.choice((2, 2, 3)) for _ in range(rank))
    kernel = tuple(min(taps, 3) for taps in window.kernel)
    pads = tuple(max(pad, 1) for pad in window.before)
    window = Window(kernel, ones, ones, pads, pads, window.mode)
    size = draws.size(random, window, 10 if device.interpreted else 200)
    groups, inputs, outputs = random.randint(1, 2), *random.choices((1, 3, 16, 40), k=2)
    shapes = [(2, groups * inputs, *size), (groups * outputs, inputs, *kernel)]

    def upsampled_conv(x: Tensor, w: Tensor) -> Tensor:
        settings: dict[str, Any] = {"upsample": factors, "padding_mode": window.mode}
        return convolt.conv(x, w, None, 1, pads, 1, groups, **settings)

    def expected(x: Tensor, w: Tensor) -> Tensor:
        for axis, factor in enumerate(factors, 2):
            x = x.repeat_interleave(factor, axis)
        return convolution.forward(x, w, window, groups)

    note = f"{window}, upsample={factors}"
    return _case(random, device, partial(upsampled_conv), expected, shapes, note=note)


def change_layout(random: Dice, device: Device) -> CheckCase:
    _, image = _draw_image(random, device)
    ours = random.choice((convolt.to_channels_last, convolt.to_channels_first))
    return _case(random, device, partial(ours), torch.clone, [image])


def batch_norm(random: Dice, device: Device) -> CheckCase:
    norm = Normalization(random.choice((Over.BATCH, Over.BATCH, Over.NOTHING)), _EPS)
    ours = partial(convolt.batch_norm, training=norm.over is Over.BATCH)
    return _norm_case(random, device, ours, norm, _draw_activations(random, device))


def group_norm(random: Dice, device: Device) -> CheckCase:
    shape = _draw_activations(random, device)
    groups = random.choice([n for n in (1, 2, 3, 8, 32) if shape[1] % n == 0])
    ours = partial(convolt.group_norm, num_groups=groups)
    return _norm_case(random, device, ours, Normalization(Over.GROUP, _EPS, groups), shape)


def instance_norm(random: Dice, device: Device) -> CheckCase:
    shape = _draw_activations(random, device)
    norm = Normalization(Over.GROUP, _EPS, shape[1])
    return _norm_case(random, device, partial(convolt.instance_norm), norm, shape)


def channel_norm(random: Dice, device: Device) -> CheckCase:
    norm = Normalization(Over.CHANNELS, _EPS, center=random.random() < 0.5)
    ours = partial(convolt.channel_norm, center=norm.center)
    return _norm_case(random, device, ours, norm, _draw_activations(random, device))


def causal_conv1d_fn(random: Dice, device: Device) -> CheckCase:
    """With states, the final ones follow the output in one flat result."""
    (batch, channels, length), width = _draw_tokens(random, device), random.choice(_WIDTHS[1:])
    packing, has_states = random.choice((None, "seq_idx", "cu_seqlens")), random.random() < 0.5
    named, sequences = dict[str, Any](), batch
    if packing:
        cuts = sorted(random.sizing.randint(0, length) for _ in range(random.sizing.randint(0, 6)))
        starts = torch.tensor([0, *cuts, length], device=device.torch_device)
        numbers = torch.repeat_interleave(starts.diff())[None]
        named, batch = {packing: numbers if packing == "seq_idx" else starts}, 1
        sequences = len(cuts) + 1
    shapes = [(batch, channels, length), (channels, width), (channels,)]
    shapes += [(sequences, channels, width - 1)] * has_states
    activation = random.choice((None, "silu"))

    def causal_conv1d_fn(x: Tensor, w: Tensor, bias: Tensor, states: Any = None) -> Any:
        more = {"initial_states": states, "return_final_states": has_states, **named}
        found = convolt.causal_conv1d_fn(x, w / width**0.5, bias, activation=activation, **more)
        return _flat(*found) if has_states else found

    def expected(x: Tensor, w: Tensor, *others: Tensor) -> Tensor:
        terms = causal_problem.Terms(x, w / width**0.5, *others, **named)
        found = causal.convolved(terms, activation, sequences)
        return _flat(*found) if has_states else found[0]

    note = f"{activation}, {named}"
    return _case(random, device, partial(causal_conv1d_fn), expected, shapes, note=note)


def causal_conv1d_update(random: Dice, device: Device) -> CheckCase:
    (batch, channels, length), width = _draw_tokens(random, device), random.choice(_WIDTHS)
    slots, named = batch, dict[str, Any]()
    if random.random() < 0.5:
        named["cache_seqlens"] = [random.sizing.randint(0, 99) for _ in range(batch)]
    if random.random() < 0.5:
        slots += 2
        named["conv_state_indices"] = random.sizing.sample(range(-1, slots), batch)
    indices: Any = {k: torch.tensor(v, device=device.torch_device) for k, v in named.items()}
    state = slots, channels, max(width - 1, 1) + random.choice((0, 1, 5))
    shapes = [(batch, channels, min(length, random.choice((1, 7)))), state, (channels, width)]

    def causal_conv1d_update(x: Tensor, state: Tensor, w: Tensor) -> Tensor:
        state = state.clone()
        return _flat(convolt.causal_conv1d_update(x, state, w, None, "silu", **indices), state)

    def expected(*tensors: Any) -> Tensor:
        return _flat(*causal.updated(causal_problem.StepTerms(*tensors, **indices), "silu"))

    ours = partial(causal_conv1d_update)
    return _case(random, device, ours, expected, shapes, note=str(named), has_gradients=False)


OPERATORS = (
    unfold,
    fold,
    max_pool,
    avg_pool,
    gaussian_blur,
    deform_conv,
    change_layout,
    upsampled_conv,
    batch_norm,
    group_norm,
    instance_norm,
    channel_norm,
    causal_conv1d_fn,
    causal_conv1d_update,
)


def _draw_tokens(random: Dice, device: Device) -> Shape:
    length = random.sizing.randint(1, 5 if device.interpreted else 100) * random.choice((1, 8))
    return random.sizing.randint(1, 3), random.choice((1, 3, 8, 20, 64)), length


def _flat(*tensors: Tensor) -> Tensor:
    return torch.cat([each.flatten() for each in tensors])[None, None]


def _draw_image(
    random: Dice, device: Device, *, modes: bool = False, pooled: bool = False
) -> tuple[Window, Shape]:
    window = draws.window(random, random.randint(1, 3), modes=modes)
    if pooled:  # every window has to hold a pixel
        before, after = (
            tuple(min(pad, taps // 2) for pad, taps in zip(side, window.kernel, strict=True))
            for side in (window.before, window.after)
        )
        window = replace(window, dilation=(1,) * window.rank, before=before, after=after)
    size = draws.size(random, window, 30 if device.interpreted else 3000)
    return window, (random.sizing.randint(1, 3), random.choice((1, 2, 3, 4, 8, 19, 32)), *size)


def _draw_activations(random: Dice, device: Device) -> Shape:
    """A row has two pixels or more, as a variance needs."""
    channels = random.choice((1, 3, 8, 19, 32, 96, 200, 1100))
    rank = random.randint(1, 3)
    ones, zeros = (1,) * rank, (0,) * rank
    pair = Window((*ones[1:], 2), ones, ones, zeros, zeros, ("zeros",) * rank)
    size = draws.size(random, pair, 20 if device.interpreted else min(3000, 100_000 // channels))
    return (random.sizing.randint(1, 3), channels, *size)


def _norm_case(
    random: Dice, device: Device, function: partial[Tensor], norm: Normalization, shape: Shape
) -> CheckCase:
    norm = norm._replace(activation=random.choice((None, None, "relu", "relu", *ACTIVATIONS)))
    shapes = {"weight": shape[1:2], "bias": shape[1:2], "residual": shape}
    shapes = {"input": shape} | {n: each for n, each in shapes.items() if random.random() < 0.6}

    def named(tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        terms = dict(zip(shapes, tensors, strict=True))
        if norm.over in (Over.BATCH, Over.NOTHING):
            steps = torch.arange(shape[1], device=device.torch_device) % 5
            terms |= {"running_mean": steps / 4 - 0.5, "running_var": steps / 2 + 0.5}
        return terms

    def off_the_kinks(result: Tensor, tensors: Sequence[Tensor]) -> Tensor:
        near = norms.near_kinks(norm, Terms(**named(tensors)))
        return result if near is None else torch.where(near, result.detach(), result)

    def ours(*tensors: Tensor) -> Tensor:
        result = function(**named(tensors), eps=norm.eps, activation=norm.activation)
        return off_the_kinks(result, tensors)

    def expected(*tensors: Tensor) -> Tensor:
        return off_the_kinks(norms.normalized(norm, Terms(**named(tensors))), tensors)

    ours.__name__ = function.func.__name__
    note = f"({', '.join(shapes)}), {norm}"
    return _case(random, device, partial(ours), expected, [*shapes.values()], note=note)


def _pooling(window: Window) -> dict[str, Any]:
    return {"kernel_size": window.kernel, "stride": window.stride, "padding": padding_of(window)}


def _sliding(window: Window) -> dict[str, Any]:
    return _pooling(window) | {"dilation": window.dilation, "padding_mode": window.mode}


def _case(
    random: Dice,
    device: Device,
    ours: partial[Tensor],
    reference: Callable[..., Tensor],
    shapes: Sequence[Shape],
    rough_dtype: torch.dtype | None = None,
    note: str = "",
    has_gradients: bool = True,
) -> CheckCase:
    dtype, last = draws.float_dtype(random, device), random.random() < 0.5
    grad_seed, seed = random.getrandbits(32), random.sizing.getrandbits(32)
    operands = [draws.operand(random, shape, dtype, last=last) for shape in shapes]

    def fault() -> str | None:
        generator = torch.Generator(device.torch_device).manual_seed(seed)

        def filled(operand: Operand) -> Tensor:
            guarded = Guarded(operand, device.torch_device)
            guarded.elements.copy_(torch.empty_like(guarded.elements).normal_(generator=generator))
            return guarded.tensor

        inputs = [filled(operand).requires_grad_(has_gradients) for operand in operands]
        wide = [each.detach().double().requires_grad_(has_gradients) for each in inputs]
        results, wanted = [ours(*inputs)], [reference(*wide)]
        if has_gradients:
            shape = tuple(wanted[0].shape)
            grad = filled(draws.operand(Random(grad_seed), shape, dtype, last=last))
            results += torch.autograd.grad(results[0], inputs, grad)
            wanted += torch.autograd.grad(wanted[0], wide, grad.double())
        tolerance = TOLERANCES[dtype] * _ROUNDINGS ** (2 if dtype is rough_dtype else 1)
        for index, (found, right) in enumerate(zip(results, wanted, strict=True)):
            error = worst_error(found.detach(), right.detach(), typical=_TYPICAL)
            if error > tolerance:
                where = f" in the gradient of tensor {index}" if index else ""
                return f"is off by {error:.2g}{where}, over {tolerance:.2g}"
        return None

    facts = (dtype, *operands, ours.keywords or note)
    title = ", ".join(map(str, filter(None, facts)))
    return CheckCase(title, [Probe(ours.func.__name__, "", fault)])
