"""Checking a convolution's shapes and settings, and turning them into a task.

Nothing here sees a tensor, so eager calls look the outcome up in a cache.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from convolt.convolution.problem import Geometry, Pass, Task
from convolt.convolution.subpixel.geometry import Folding, as_transposed
from convolt.convolution.subpixel.inputs import Enlarging
from convolt.core import arguments
from convolt.core.geometry import Shape, Window, check_limits
from convolt.core.layouts import Layout


@dataclass(frozen=True, eq=False)
class Form:
    """What sets one public function apart from the others."""

    name: str
    computes: Pass
    operands: tuple[str, str]  # the names of the two tensors that the pass reads, in its order
    size: str | None = None  # the name of the argument that gives the result's shape
    drop_in_rank: int | None = None


class Settings(NamedTuple):
    """A call's other arguments, unchecked. Calls pass them as a bare tuple, which is cheaper."""

    stride: Any
    padding: Any
    dilation: Any
    groups: Any
    padding_mode: Any
    flip: Any
    layout: Any
    output_padding: Any = 0
    size: Any = None
    channels_last: bool | None = None  # of the result, where a layer states it
    upsample: Any = 1


@dataclass(frozen=True)
class Request:
    task: Task
    shape: Shape  # of the result, in the caller's axes
    layouts: tuple[Layout, Layout, Layout] | None  # of first, second and result; None if torch's
    # The rest is for `upsample`: what makes the task's operands of the call's.
    enlarging: Enlarging | None = None
    folding: Folding | None = None
    # The same call with a folded weight, if there is one: without that weight's gradient, and with
    folded: "tuple[Request | None, Request | None]" = (None, None)


class _Named(NamedTuple):
    """A shape as the caller gave it."""

    name: str
    shape: Shape

    def text(self) -> str:
        return f"{self.name} of shape {self.shape}"


def read_request(
    form: Form, first: Shape, second: Shape, bias: Shape | None, raw: tuple[Any, ...]
) -> Request:
    settings = Settings(*raw)
    one, two = _Named(form.operands[0], tuple(first)), _Named(form.operands[1], tuple(second))
    # `data` has the axes that `layout` names. `grad_output` is there for the gradients only.
    data, weight, grad_output = one, two, None
    if form.size is not None:
        size = _Named(form.size, arguments.shape(form.size, settings.size))
        data, weight, grad_output = (
            (size, two, one) if form.computes is Pass.INPUT_GRAD else (one, size, two)
        )

    data_layout = _read_layout(form, data, weight, settings.layout)
    weight_layout, other_layout = data_layout.of_weight(), data_layout.with_channels()
    transposed = form.computes is Pass.INPUT_GRAD and form.size is None
    factors = _read_factors(settings.upsample, data_layout.rank)
    geometry = _read_geometry(data, weight, data_layout, settings, transposed, factors)
    check_limits(geometry.window, geometry.input, geometry.weight, geometry.output)
    other = other_layout.shape_from_torch(
        geometry.input if transposed else geometry.output, data_layout.batch_shape(data.shape)
    )
    if grad_output is not None and grad_output.shape != other:
        raise ValueError(
            f"{grad_output.text()} does not match the convolution's output, {other}; "
            "pass the shapes and settings of the forward call."
        )
    arguments.check_bias(bias, geometry.shape(form.computes)[1])

    if form.size is None:
        shape, layouts = other, (data_layout, weight_layout, other_layout)
    elif form.computes is Pass.INPUT_GRAD:
        shape, layouts = data.shape, (other_layout, weight_layout, data_layout)
    else:
        shape, layouts = weight.shape, (data_layout, other_layout, weight_layout)
    channels_last = settings.channels_last
    if data_layout.has_channels_last:
        channels_last = True
    task = Task(geometry, form.computes, channels_last)
    request = Request(task, shape, None if data_layout.is_torch else layouts)
    return _with_upsampling(request, factors) if factors else request


def _read_factors(upsample: Any, rank: int) -> Shape:
    """Empty if nothing is upsampled."""
    if type(upsample) is int and upsample == 1:
        return ()
    factors = arguments.integers("upsample", upsample, rank, 1)
    return factors if any(factor != 1 for factor in factors) else ()


def _with_upsampling(plain: Request, factors: Shape) -> Request:
    """`plain` takes the input once it is upsampled."""
    folded: tuple[Request | None, Request | None] = None, None
    if (layer := as_transposed(plain.task.geometry, factors)) is not None:
        task = Task(layer.geometry, Pass.INPUT_GRAD, plain.task.channels_last)
        borders = Enlarging(layer.borders) if layer.borders else None
        request = Request(task, plain.shape, plain.layouts, borders, layer.folding)
        folded = request, request if layer.has_exact_weight_grad else None
    return Request(plain.task, plain.shape, plain.layouts, Enlarging((), factors), None, folded)


def _read_layout(form: Form, data: _Named, weight: _Named, layout: object) -> Layout:
    rank = len(weight.shape) - 2
    if form.drop_in_rank is not None and rank != form.drop_in_rank:
        raise ValueError(
            f"{weight.text()} does not suit {form.name}, whose weights have "
            f"{form.drop_in_rank + 2} axes; reshape it, or call the function of its rank."
        )
    if not 1 <= rank <= 3:
        raise ValueError(
            f"{weight.text()} must have 3 to 5 axes: two for channels and 1 to 3 for the kernel."
        )
    return Layout.read(layout, data.name, data.shape, rank)


def _read_geometry(
    data: _Named,
    weight: _Named,
    layout: Layout,
    settings: Settings,
    transposed: bool,
    factors: Shape,
) -> Geometry:
    given = layout.shape_to_torch(data.shape)
    if factors:
        given = (*given[:2], *[n * factor for n, factor in zip(given[2:], factors, strict=True)])
    filters = layout.of_weight().shape_to_torch(weight.shape)
    batch, channels, size, kernel = given[0], given[1], given[2:], filters[2:]
    groups = arguments.integer("groups", settings.groups, settings.groups, 1)
    if any(taps == 0 for taps in kernel):
        raise ValueError(f"{weight.text()} has an empty kernel; pass at least one tap per axis.")
    if filters[0] % groups != 0:
        raise ValueError(
            f"groups={groups} does not divide the first axis of {weight.text()}; "
            f"pass a divisor of {filters[0]}."
        )
    expected = filters[0] if transposed else filters[1] * groups
    if channels != expected:
        raise ValueError(
            f"{data.text()} has {channels} channels, but {weight.text()} with groups={groups} "
            f"takes {expected}; check groups, and that the axes are {layout.letters}."
        )

    padding, others = settings.padding, (settings.padding_mode, settings.flip)
    window = arguments.read_window(
        size, kernel, settings.stride, settings.dilation, 0 if transposed else padding, *others
    )
    if transposed:
        size, window = _transposed_extent(data, size, window, settings)
        return Geometry(window, groups, (batch, filters[1] * groups, *size), filters, given)
    arguments.check_fits(data.name, size, window, padding)
    return Geometry(window, groups, given, filters, (batch, filters[0], *window.output_size(size)))


def _transposed_extent(
    data: _Named, size: Shape, bare: Window, settings: Settings
) -> tuple[Shape, Window]:
    """The input size and the window of the convolution whose adjoint this is.

    `bare` is that window without its padding.
    """
    span, stride, dilation = bare.span, bare.stride, bare.dilation
    axes, padding = range(len(size)), settings.padding
    extra = arguments.integers("output_padding", settings.output_padding, len(size), 0)
    if arguments.depends_on_size(padding):
        if any(pixels != 0 for pixels in extra):
            raise ValueError(
                f"output_padding={settings.output_padding!r} conflicts with padding={padding!r}, "
                "which sets the size to size * stride; leave it at 0."
            )
        grown = tuple([size[axis] * stride[axis] for axis in axes])
        before, after = arguments.padding_widths(padding, grown, span, stride)
    else:
        if any(extra[axis] >= stride[axis] and extra[axis] >= dilation[axis] for axis in axes):
            raise ValueError(
                f"output_padding={settings.output_padding!r} is too large; on each axis pass "
                f"less than stride={stride} or dilation={dilation}."
            )
        before, after = arguments.fixed_padding(padding, len(size))
        after = tuple([after[axis] - extra[axis] for axis in axes])
        grown = tuple([(size[a] - 1) * stride[a] + span[a] - before[a] - after[a] for a in axes])
    if any(pixels < 1 for pixels in grown):
        raise ValueError(
            f"padding={padding!r} leaves an output of size {grown} from {data.text()}; "
            "pad less, or pass a larger input."
        )
    return grown, Window(bare.kernel, stride, dilation, before, after, bare.mode, bare.flip)
