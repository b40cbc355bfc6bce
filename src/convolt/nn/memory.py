"""What a layer remembers of its last calls, so that the next goes straight to torch or a plan."""

import copy
import functools
import math
import numbers
from operator import attrgetter
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from convolt.compat import private
from convolt.convolution.call import bind_call
from convolt.convolution.problem import Geometry
from convolt.core.dispatch import runs_directly
from convolt.core.epilogue import Epilogue
from convolt.core.geometry import Window
from convolt.core.options import has_default_options
from convolt.core.plans import CAPACITY
from convolt.core.torch_ops import TORCH_PAD_MODES
from convolt.core.warm import Bound, choosing_state, guard_of_plans
from convolt.nn.calls import PRECISION, is_batch, own_call, wants_channels_last
from convolt.nn.guards import is_eager

# A layer's attributes. They hold what `leave` and `bind_layer` note.
_LEFT, _BOUND = "_convolt_left", "_convolt_bound"
_UNFUSED = "_convolt_unfused"  # of a parent that had nothing to fuse, and is spared the checks
BOUND_NORMS = "_convolt_norms"  # of a norm: its bound calls
BLOCKS = "_convolt_blocks"  # of a parent: its graphs, and the calls that were recorded in them
DEFERS = "_convolt_defers"  # of a parent: its size, if placeholders suit it
_MOST_ENTRIES = 16  # for the levels of a feature pyramid, or the GPUs of `DataParallel`

_PUBLIC = ("stride", "padding", "dilation", "groups", "padding_mode", "output_padding")
_WIDTHS = "_reversed_padding_repeated_twice"  # by which torch pads in its other modes
SETTINGS = (*_PUBLIC, _WIDTHS)  # of a convolution
_settings_of = attrgetter(*_PUBLIC)

_RECENTLY_LEFT: list[Any] = []  # layers share these entries, which then stay in the CPU's caches


class _Entries(list[Any]):
    """The latest first. `DataParallel`'s replicas share them; other copies start afresh."""

    def __deepcopy__(self, memo: object) -> "_Entries":
        return _Entries()

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return tuple, ()


def forget_calls(module: Module, *, will_remember: bool) -> None:
    state = vars(module)
    for name in (_LEFT, _BOUND, _UNFUSED, BOUND_NORMS, BLOCKS, DEFERS):
        state.pop(name, None)
    if will_remember:
        state.update({_LEFT: _Entries(), _BOUND: _Entries()})


def note_unfused(parent: Module, inputs: object) -> None:
    """Its code may take other branches in the other mode, or with other arguments."""
    note(parent, _UNFUSED, (parent.training, inputs))


def is_unfused(parent: Module, inputs: object) -> bool:
    return (parent.training, inputs) in parent.__dict__.get(_UNFUSED, ())


def note(module: Module, name: str, entry: object) -> None:
    state = vars(module)
    if not isinstance(entries := state.get(name), _Entries):
        entries = state[name] = _Entries()
    entries[:] = entry, *entries[: _MOST_ENTRIES - 1]


def is_left(layer: Module, input: Any) -> bool:
    """Whether such an eager call has been left to the layer's original code before."""
    if not is_dynamo_compiling():
        for fits, state, training in layer.__dict__.get(_LEFT, ()):
            if fits(input) and choosing_state() == state and layer.training is training:
                return True
    return False


def leave(layer: Module, input: Tensor) -> None:
    """The original code answers any call as torch does, so a light guard will do."""
    # Under a checkpoint the choice must not outlast what it rests on, such as a trained weight.
    if private.may_recompute():
        return
    state = choosing_state(), layer.training
    for entry in _RECENTLY_LEFT:
        if entry[1:] == state and entry[0](input):
            return note(layer, _LEFT, entry)
    if (fits := private.guard_of([input]))(input):
        entry = fits, *state
        _RECENTLY_LEFT[:] = entry, *_RECENTLY_LEFT[: _MOST_ENTRIES - 1]
        note(layer, _LEFT, entry)


def may_leave(input: Any) -> bool:
    """Whether a small layer may run torch's code, which saves other tensors for backward than ours.

    A checkpoint may be recomputed under other options, and has to save the same ones then.
    """
    is_plain = type(input) is Tensor and is_eager() and input.is_cuda
    return is_plain and has_default_options() and not private.may_recompute()


def pads_by_ints(layer: Any) -> bool:
    """An accelerated layer also takes our forms of padding, which its original code refuses."""
    padding = layer.padding
    widths = padding if isinstance(padding, (tuple, list)) else [padding]
    return all(isinstance(width, numbers.Integral) for width in widths)


def _has_torchs_padding(layer: Any) -> bool:
    mode, padding = layer.padding_mode, layer.padding
    if layer.transposed:
        return mode == "zeros" and pads_by_ints(layer)
    has_unit_stride = isinstance(layer.stride, tuple) and set(layer.stride) == {1}
    names = ("valid", "same") if has_unit_stride else ("valid",)
    is_named = isinstance(padding, str) and padding in names
    return mode in ("zeros", *TORCH_PAD_MODES) and (is_named or pads_by_ints(layer))


def _holds_no_array(settings: object) -> bool:
    """NumPy's integers count as plain, since models often work their widths out with them."""
    if isinstance(settings, (tuple, list)):
        return all(map(_holds_no_array, settings))
    return settings is None or isinstance(settings, (str, numbers.Integral))


def has_plain_settings(layer: Module) -> bool:
    """Whether a convolution's are attributes of its own, whose values can be compared."""
    state = layer.__dict__
    is_own = not any(hasattr(type(layer), name) for name in SETTINGS)
    return is_own and _holds_no_array([*map(state.get, SETTINGS)])


def last_bound(layer: Module, given: tuple[Any, ...]) -> Bound | None:
    """Of a convolution. `given` holds its input, weight and bias."""
    state = layer.__dict__
    if entries := state.get(_BOUND):
        call = _settings_of(layer), state.get(_WIDTHS), [*map(type, given)]
        present = given[:2] if given[2] is None else given
        try:
            for known, guard, bound in entries:
                if known == call and guard(*present):
                    return bound  # type: ignore[no-any-return]
        except (ValueError, RuntimeError):  # a setting is now an array, which has no truth value
            return None
    return None


def bind_convolution(
    layer: Any,
    given: tuple[Any, ...],
    epilogue: Epilogue[Any] | None,
    is_joined: bool,
    channels_last: bool | None = None,
) -> Bound | None:
    """Bind a convolution's plain eager call on a batch. None for any other."""
    input, weight, bias = given[:3]
    if PRECISION in layer.__dict__ or not runs_directly(input, weight, bias):
        return None
    if not is_batch(input, layer._rank) or weight is None:
        return None
    return bind_call(*own_call(layer, input, weight, bias, channels_last), epilogue, is_joined)


def bind_layer(layer: Any, given: tuple[Any, ...]) -> Bound | None:
    """`bind_convolution`, for `last_bound` to find."""
    if (bound := bind_convolution(layer, given, None, False)) is None:
        return None
    settings = _settings_of(layer), vars(layer).get(_WIDTHS)
    is_plain = _holds_no_array(settings)
    if bound.is_torchs and not (is_plain and _has_torchs_padding(layer)):
        bound = bound._replace(is_torchs=False)
    present = given[:2] if given[2] is None else given
    if is_plain and (guard := guard_of_plans(present))(*present):
        note(layer, _BOUND, ((*copy.deepcopy(settings), [*map(type, given)]), guard, bound))
    return bound


def is_small_convolution(layer: Any, input: Any) -> bool:
    """Whether torch would get the convolution, if a model's own code gave it as many elements.

    That code can then run without a mode, which costs each of its calls microseconds.
    """
    if not (may_leave(input) and private.cudnn_enabled()):
        return False
    if wants_channels_last(layer) or PRECISION in layer.__dict__:
        return False
    channels = layer.in_channels, layer.out_channels, layer.groups
    kernel, stride = layer.kernel_size, layer.stride
    if type(kernel) is not tuple or type(stride) is not tuple:  # models overwrite all of these
        return False
    if {*map(type, (*channels, *kernel, *stride))} != {int} or min(*channels, *stride) < 1:
        return False
    return _is_small(
        input.numel(), *channels, math.prod(kernel), math.prod(stride), layer.transposed
    )


@functools.lru_cache(maxsize=CAPACITY)
def _is_small(
    elements: int, inputs: int, outputs: int, groups: int, taps: int, stride: int, transposed: bool
) -> bool:
    """As a 1-D layer with as many taps and pixels."""
    from convolt.convolution.rules import is_small

    pixels = elements // inputs
    if transposed:
        inputs, outputs, pixels = outputs, inputs, pixels * stride
    window = Window((taps,), (stride,), (1,), (0,), (taps - 1,), ("zeros",))
    shapes = (1, inputs, pixels), (outputs, inputs // groups, taps), (1, outputs, pixels // stride)
    return is_small(Geometry(window, groups, *shapes))
