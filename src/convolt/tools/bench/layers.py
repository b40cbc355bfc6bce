"""What a benchmark runs: layers, the TOML files that describe them, and choosing among them.

A file has a table for each family, and in it an entry for each layer.
"""

import collections
import inspect
import math
import random
import tomllib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

import torch

from convolt import ndimage
from convolt.core.activations import read_activation
from convolt.core.geometry import Window
from convolt.filters import problem as filters

CONV_DTYPES = {name: getattr(torch, name) for name in ("bfloat16", "float16", "float32", "float64")}
LAYOUT_DTYPES = CONV_DTYPES | {
    name: getattr(torch, name) for name in ("uint8", "int8", "int16", "int32", "int64")
}
BLUR_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in filters.DTYPES}
DTYPES = LAYOUT_DTYPES | BLUR_DTYPES

CONV_PASSES = ("forward", "input_grad", "weight_grad")
BLUR_PASSES = ("random", "photos")  # named for what the images hold
MODEL_PASSES = ("eager", "no-vendor", "compiled")
USUAL_MODEL_PASSES = ("eager", "compiled")
_NORM_KEYS = {  # by op, besides those that all norms take
    "batch_norm": ("training",),
    "group_norm": ("groups",),
    "instance_norm": (),
    "channel_norm": ("center",),
}
_PASSES = {  # of the ops that run in both orders; "training" also keeps what "backward" needs
    **dict.fromkeys(("conv", "conv_transpose"), CONV_PASSES),
    **dict.fromkeys(("max_pool", "avg_pool"), ("inference", "training", "backward")),
    **dict.fromkeys(("deform_conv", *_NORM_KEYS), ("forward", "backward")),
    "unfold": ("unfold", "fold"),
    "causal_conv1d_fn": ("forward", "training"),  # which here includes the backward pass
    "causal_conv1d_update": ("decode",),
}
FILTER_OPS = ("blur", "ndimage")  # which are timed beside a copy and other libraries
ORDERS = ("first", "last")  # where the channels lie in memory

# The unit of `shrunk`. A layer of this size takes a laptop's CPU some milliseconds.
_SMALL_FLOPS = 5e8
_SMALL_ELEMENTS = 2**20

SUITES = {path.stem: path for path in sorted(Path(__file__).with_name("suites").glob("*.toml"))}

_COMMON_KEYS = ("op", "input", "dtype", "model")
_CONV_KEYS = (*_COMMON_KEYS, "weight", "stride", "padding", "dilation", "groups", "bias")
_CAUSAL_KEYS = (*_COMMON_KEYS, "kernel_size", "bias", "activation")
_WINDOW_OPS = ("unfold", "max_pool", "avg_pool")
_KEYS = {
    "conv": _CONV_KEYS,
    "conv_transpose": (*_CONV_KEYS, "output_padding"),
    "deform_conv": (*_CONV_KEYS, "offset_groups", "mask"),
    **dict.fromkeys(_WINDOW_OPS, (*_COMMON_KEYS, "kernel_size", "stride", "padding")),
    **{op: (*_COMMON_KEYS, "residual", "activation", *own) for op, own in _NORM_KEYS.items()},
    "causal_conv1d_fn": (*_CAUSAL_KEYS, "mean_length"),
    "causal_conv1d_update": _CAUSAL_KEYS,
    "layout": _COMMON_KEYS,
    "blur": (*_COMMON_KEYS, "order", "sigma", "kernel_size", "min_sigma", "min_size"),
    "ndimage": (*_COMMON_KEYS, "function", "sigma", "size", "axis"),
}
# By op; the others take CONV_DTYPES.
_DTYPES = {"layout": LAYOUT_DTYPES, "blur": BLUR_DTYPES, "ndimage": ("float32", "float64")}
_EXAMPLE = "my-layer = { input = [8, 64, 56, 56], weight = [64, 64, 3, 3], padding = 1 }"


@dataclass(frozen=True, kw_only=True)
class BenchLayer:
    """What the layers of all operators share. Shapes have torch's axes."""

    name: str
    family: str
    op: str
    input: tuple[int, ...]
    dtype: str | None = None  # None leaves it to the run
    model: str = ""

    @property
    def cases(self) -> list[tuple[str, str]]:
        """Each (pass, memory order of the operands) that is measured."""
        return [(name, order) for name in _PASSES[self.op] for order in ORDERS]

    @property
    def output(self) -> tuple[int, ...]:
        return self.input

    @property
    def flops(self) -> int:
        return 0

    def shrunk(self, units: int) -> Self:
        """This layer with its batch, and then its longest axes, halved until it is that small."""
        layer = self
        while (
            layer.flops > units * _SMALL_FLOPS
            or max(math.prod(layer.input), math.prod(layer.output)) > units * _SMALL_ELEMENTS
        ):
            shape = list(layer.input)
            longest = max(range(2, len(shape)), key=shape.__getitem__)
            axis = 0 if shape[0] > 1 else longest
            shape[axis] //= 2
            smaller = replace(layer, input=tuple(shape))
            if min(smaller.input + smaller.output) < 1:
                break
            layer = smaller
        return layer


@dataclass(frozen=True, kw_only=True)
class LayoutLayer(BenchLayer):
    """A tensor that is copied from each memory order to the other."""

    @property
    def cases(self) -> list[tuple[str, str]]:
        return [("to_channels_last", "first"), ("to_channels_first", "last")]


@dataclass(frozen=True, kw_only=True)
class BlurLayer(BenchLayer):
    """A Gaussian blur of every spatial axis, with reflected borders."""

    sigma: float
    order: str = "last"
    kernel_size: int | None = None
    # Where these are set, each sample draws its own value, up to `sigma` or to `input`'s size.
    min_sigma: float | None = None
    min_size: int | None = None

    @property
    def cases(self) -> list[tuple[str, str]]:
        return [(name, self.order) for name in BLUR_PASSES]

    @property
    def rank(self) -> int:
        return len(self.input) - 2

    @property
    def sigmas(self) -> list[float]:
        draw = random.Random(0)
        return [
            draw.uniform(self.min_sigma or self.sigma, self.sigma) for _ in range(self.input[0])
        ]

    @property
    def sizes(self) -> list[tuple[int, ...]]:
        draw = random.Random(1)
        ranges = [(min(self.min_size or most, most), most) for most in self.input[2:]]
        return [tuple(draw.randint(*each) for each in ranges) for _ in range(self.input[0])]

    def uniform(self) -> Self:
        """As many samples and pixels in one tensor, whose rows are aligned as a usual batch's."""
        pixels = sum(map(math.prod, self.sizes)) / self.input[0]
        shrinkage = (pixels / math.prod(self.input[2:])) ** (1 / self.rank)
        inner = [max(16, 16 * round(side * shrinkage / 16)) for side in self.input[3:]]
        outer = max(1, round(pixels / math.prod(inner)))
        return replace(self, input=(*self.input[:2], outer, *inner), min_size=None)


@dataclass(frozen=True, kw_only=True)
class NdimageLayer(BenchLayer):
    """A function of `convolt.ndimage` on one array, in C and in Fortran order."""

    function: str
    dtype: str | None = "float32"
    sigma: float = 1.5
    size: int = 3  # of a box, or of the weights along each axis
    axis: int = -1

    @property
    def cases(self) -> list[tuple[str, str]]:
        return [(self.function, order) for order in "CF"[: len(self.input) - 2]]

    @property
    def parameters(self) -> Collection[str]:
        return inspect.signature(getattr(ndimage, self.function)).parameters

    @property
    def settings(self) -> dict[str, Any]:
        """Those that the function takes."""
        taken = ["size" if name == "weights" else name for name in self.parameters]
        return {key: getattr(self, key) for key in ("sigma", "size", "axis") if key in taken}


@dataclass(frozen=True, kw_only=True)
class ConvLayer(BenchLayer):
    """A convolution or a transposed one. Its passes are named as its user would name them."""

    weight: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    output_padding: tuple[int, ...]
    groups: int
    bias: bool

    @property
    def transposed(self) -> bool:
        return self.op == "conv_transpose"

    @property
    def window(self) -> Window:
        before, after = zip(*self.padding, strict=True)
        modes = ("zeros",) * len(before)
        return Window(self.weight[2:], self.stride, self.dilation, before, after, modes)

    @property
    def output(self) -> tuple[int, ...]:
        batch, size, window = self.input[0], self.input[2:], self.window
        if not self.transposed:
            return (batch, self.weight[0], *window.output_size(size))
        axes = zip(size, self.stride, window.span, self.padding, self.output_padding, strict=True)
        grown = [(n - 1) * stride + span - sum(pad) + extra for n, stride, span, pad, extra in axes]
        return (batch, self.weight[1] * self.groups, *grown)

    @property
    def flops(self) -> int:
        """Arithmetic in any one pass, padding included."""
        pixels = self.input if self.transposed else self.output
        return 2 * math.prod(pixels) * math.prod(self.weight[1:])

    @property
    def elements(self) -> int:
        """Elements that any one pass reads or writes."""
        return sum(map(math.prod, (self.input, self.weight, self.output)))


@dataclass(frozen=True, kw_only=True)
class DeformLayer(ConvLayer):
    """A deformable convolution. Its backward pass computes every gradient."""

    offset_groups: int = 1
    mask: bool = True


@dataclass(frozen=True, kw_only=True)
class WindowLayer(BenchLayer):
    """Patches or pooling."""

    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]

    @property
    def window(self) -> Window:
        rank, padding = len(self.stride), self.padding
        return Window(
            self.kernel_size, self.stride, (1,) * rank, padding, padding, ("zeros",) * rank
        )

    @property
    def output(self) -> tuple[int, ...]:
        batch, channels, *size = self.input
        taps = math.prod(self.kernel_size) if self.op == "unfold" else 1
        return (batch, channels * taps, *self.window.output_size(tuple(size)))


@dataclass(frozen=True, kw_only=True)
class NormLayer(BenchLayer):
    """A norm with a weight and, unless it is an RMS norm, a bias."""

    residual: bool = False
    activation: str | None = None
    training: bool = True
    groups: int = 1
    center: bool = True

    @property
    def cases(self) -> list[tuple[str, str]]:
        return [each for each in super().cases if self.training or each[0] == "forward"]

    def moved_elements(self, pass_name: str) -> int:
        """An input is read twice if its statistics span more than a pixel."""
        if pass_name == "forward":
            passes = (3 if self.training and self.op != "channel_norm" else 2) + self.residual
        else:  # an activation has the residual read again, and gives it a gradient of its own
            passes = 7 if self.residual and self.activation else 5
        return passes * math.prod(self.input)


@dataclass(frozen=True, kw_only=True)
class CausalLayer(BenchLayer):
    """A short causal convolution of whole sequences, or a step of decoding."""

    kernel_size: int = 4
    bias: bool = False
    activation: str | None = None
    mean_length: int | None = None  # of the sequences that are packed into each row

    @property
    def cases(self) -> list[tuple[str, str]]:
        """With one token, the two orders are the same."""
        return [each for each in super().cases if self.input[2] > 1 or each[1] == "last"]

    def moved_elements(self, pass_name: str) -> int:
        states = 2 * self.kernel_size * math.prod(self.input[:2]) if pass_name == "decode" else 0
        return (5 if pass_name == "training" else 2) * math.prod(self.input) + states


def load_suite(name: str = "models") -> list[BenchLayer]:
    """The layers of a suite that ships with the package."""
    return load_layers(SUITES[_choice("suite", name, SUITES)])


def load_layers(path: Path) -> list[BenchLayer]:
    """The layers of a file. A ValueError names the file, the layer and the fault."""
    try:
        families = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path} is not a TOML file of layers: {error}.") from error

    layers = []
    for family, entries in families.items():
        if not isinstance(entries, dict) or not all(isinstance(e, dict) for e in entries.values()):
            raise ValueError(
                f"{path}: {family!r} is not a table of layers. Write a heading such as "
                f"[my-family], and under it lines such as: {_EXAMPLE}"
            )
        for name, entry in entries.items():
            try:
                layers.append(_layer(name, family, entry))
            except ValueError as error:
                raise ValueError(f"{path}: layer {name!r} in {family!r}: {error}") from error
    if not layers:
        raise ValueError(f"{path} holds no layers.")
    name, uses = collections.Counter(layer.name for layer in layers).most_common(1)[0]
    if uses > 1:
        raise ValueError(f"{path}: {uses} layers are named {name!r}; give each its own name.")
    return layers


def _layer(name: str, family: str, entry: dict[str, Any]) -> BenchLayer:
    if not (name and family and (name + family).isprintable()):
        raise ValueError("names must be printable and not empty.")
    if "input" not in entry and any(isinstance(value, dict) for value in entry.values()):
        raise ValueError('it holds another table; put quotes round a name with a dot: "a.b".')
    op = _choice("op", entry.get("op", "conv"), _KEYS)
    for key in entry:
        _choice("key", key, _KEYS[op])
    if "dtype" in entry:
        _choice("dtype", entry["dtype"], _DTYPES.get(op, CONV_DTYPES))
    if not isinstance(entry.get("model", ""), str):
        raise ValueError(f"model={entry['model']!r} must be text in quotes.")
    common = {**entry, "name": name, "family": family, "op": op, "input": _shape("input", entry)}
    if op == "blur":
        return _blur_layer(common)
    if op == "ndimage":
        return _ndimage_layer(common)
    if op in _NORM_KEYS:
        return _norm_layer(common)
    if op.startswith("causal"):
        return _causal_layer(common)
    if op in _WINDOW_OPS:
        return _window_layer(common)
    return _layout_layer(common) if op == "layout" else _conv_layer(common)


def _blur_layer(entry: dict[str, Any]) -> BlurLayer:
    if "sigma" not in entry:
        raise ValueError("sigma is missing; add one such as: sigma = 1.5")
    _check_sigmas(entry)
    for key in entry.keys() & {"kernel_size", "min_size"}:
        _integer(key, entry[key], 1)
    layer = BlurLayer(**entry)
    _choice("order", layer.order, ORDERS)
    if layer.kernel_size and layer.kernel_size % 2 == 0:
        raise ValueError(f"kernel_size={layer.kernel_size} must be odd.")
    if layer.min_sigma and layer.min_sigma > layer.sigma:
        raise ValueError(f"min_sigma={layer.min_sigma} must be at most sigma={layer.sigma}.")
    if layer.min_size and layer.min_size > max(layer.input[2:]):
        raise ValueError(f"min_size={layer.min_size} exceeds the sizes in {list(layer.input)}.")
    return layer


def _check_sigmas(entry: dict[str, Any]) -> None:
    for key in entry.keys() & {"sigma", "min_sigma"}:
        if type(entry[key]) not in (int, float) or not 0 < entry[key] < math.inf:
            raise ValueError(f"{key} takes one number above 0, not {entry[key]!r}.")


def _ndimage_layer(entry: dict[str, Any]) -> NdimageLayer:
    _choice("function", entry.get("function"), ndimage.__all__)
    _check_sigmas(entry)
    layer = NdimageLayer(**entry)
    if layer.input[:2] != (1, 1):
        raise ValueError(f"input={list(layer.input)} must start with 1, 1: it is one array.")
    if unused := entry.keys() & {"sigma", "size", "axis"} - layer.settings.keys():
        raise ValueError(f"{layer.function} takes no {min(unused)}.")
    _integer("size", layer.size, 1)
    if _integer("axis", layer.axis, -(rank := len(layer.input) - 2)) >= rank:
        raise ValueError(f"axis={layer.axis} is out of range for an array with {rank} axes.")
    return layer


def _layout_layer(entry: dict[str, Any]) -> LayoutLayer:
    _, channels, *size = entry["input"]
    if channels == 1 or max(size) == 1:
        raise ValueError("with one channel or one pixel, the two memory orders are the same.")
    return LayoutLayer(**entry)


def _causal_layer(entry: dict[str, Any]) -> CausalLayer:
    if len(entry["input"]) != 3:
        raise ValueError(f"input={list(entry['input'])} must list the batch, channels and tokens.")
    for key in entry.keys() & {"kernel_size", "mean_length"}:
        _integer(key, entry[key], 1)
    _read_flags_and_activation(entry)
    return CausalLayer(**entry)


def _read_flags_and_activation(entry: dict[str, Any]) -> None:
    for key in entry.keys() & {"residual", "training", "center", "bias"}:
        if not isinstance(entry[key], bool):
            raise ValueError(f"{key}={entry[key]!r} must be true or false.")
    try:
        entry["activation"] = read_activation(entry.get("activation"))
    except TypeError as error:
        raise ValueError(error) from error


def _norm_layer(entry: dict[str, Any]) -> NormLayer:
    _read_flags_and_activation(entry)
    layer = NormLayer(**entry)
    if layer.input[1] % _integer("groups", layer.groups, 1):
        raise ValueError(f"groups={layer.groups} must divide the {layer.input[1]} channels.")
    return layer


def _window_layer(entry: dict[str, Any]) -> WindowLayer:
    if "kernel_size" not in entry:
        raise ValueError("kernel_size is missing; add one such as: kernel_size = 3")
    pools = entry["op"] != "unfold"
    entry = {"stride": entry["kernel_size"]} | entry if pools else entry
    least = {"kernel_size": 1, "stride": 1, "padding": 0}
    entry |= {key: _integers(entry, key, least[key]) for key in least}
    layer = WindowLayer(**entry)
    if pools and any(2 * p > k for p, k in zip(layer.padding, layer.kernel_size, strict=True)):
        raise ValueError("PyTorch's pooling takes a padding of at most half the kernel_size.")
    if min(layer.output) < 1:
        raise ValueError(f"input={list(layer.input)} leaves no output; change the window.")
    return layer


def _conv_layer(entry: dict[str, Any]) -> ConvLayer:
    settings = {
        "weight": _shape("weight", entry),
        "stride": _integers(entry, "stride", 1),
        "padding": tuple(map(_padding_pair, _per_axis(entry, "padding", 0))),
        "dilation": _integers(entry, "dilation", 1),
        "output_padding": _integers(entry, "output_padding", 0),
        "groups": _integer("groups", entry.get("groups", 1), 1),
        "bias": entry.get("bias", False),
    }
    layer = (DeformLayer if entry["op"] == "deform_conv" else ConvLayer)(**entry | settings)
    _check_consistent(layer)
    if isinstance(layer, DeformLayer):
        divides = layer.input[1] % _integer("offset_groups", layer.offset_groups, 1) == 0
        if len(layer.input) == 3 or not divides or not isinstance(layer.mask, bool):
            raise ValueError(
                "a deformable layer has 2 or 3 spatial axes, offset_groups that divide its "
                "channels, and a mask of true or false."
            )
    return layer


def _check_consistent(layer: ConvLayer) -> None:
    shapes = f"input={list(layer.input)}, weight={list(layer.weight)} and groups={layer.groups}"
    if not isinstance(layer.bias, bool):
        raise ValueError(f"bias={layer.bias!r} must be true or false.")
    channels = layer.weight[0] if layer.transposed else layer.weight[1] * layer.groups
    if (
        len(layer.weight) != len(layer.input)
        or channels != layer.input[1]
        or layer.weight[0] % layer.groups
    ):
        axes = "in, out / groups" if layer.transposed else "out, in / groups"
        raise ValueError(
            f"{shapes} do not fit; the weight is [{axes}, *kernel], "
            "and groups divides both channel counts."
        )
    if any(extra >= step for extra, step in zip(layer.output_padding, layer.stride, strict=True)):
        raise ValueError(
            f"output_padding={list(layer.output_padding)} must be below "
            f"stride={list(layer.stride)}."
        )
    if min(layer.output) < 1:
        raise ValueError(f"{shapes} leave no output; change the sizes or the padding.")


def _per_axis(entry: dict[str, Any], key: str, default: int) -> list[Any]:
    value, rank = entry.get(key, default), len(entry["input"]) - 2
    if isinstance(value, list) and len(value) != rank:
        raise ValueError(f"{key}={value} needs one entry for each of {rank} spatial axes.")
    return value if isinstance(value, list) else [value] * rank


def _integers(entry: dict[str, Any], key: str, least: int) -> tuple[int, ...]:
    return tuple(_integer(key, value, least) for value in _per_axis(entry, key, least))


def _shape(key: str, entry: dict[str, Any]) -> tuple[int, ...]:
    if key not in entry:
        raise ValueError(f"{key} is missing. A layer looks like: {_EXAMPLE}")
    value = entry[key]
    if not isinstance(value, list) or not 3 <= len(value) <= 5:
        raise ValueError(f"{key}={value!r} must list two sizes and then 1 to 3 spatial ones.")
    return tuple(_integer(key, size, 1) for size in value)


def _padding_pair(value: Any) -> tuple[int, int]:
    before, after = value if isinstance(value, list) and len(value) == 2 else (value, value)
    return _integer("padding", before, 0), _integer("padding", after, 0)


def _integer(key: str, value: Any, least: int) -> int:
    if type(value) is not int or value < least:
        raise ValueError(f"{key} takes whole numbers from {least} up, not {value!r}.")
    return value


def _choice(key: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{key} {value!r} is not one of: {', '.join(choices)}.")
    return value


class _Named(Protocol):
    """A layer, a model, or the result of either."""

    @property
    def name(self) -> str: ...

    @property
    def family(self) -> str: ...


Named = TypeVar("Named", bound=_Named)


def select(
    layers: Sequence[Named],
    families: Sequence[str] = (),
    names: Sequence[str] = (),
    excluded: Sequence[str] = (),
) -> list[Named]:
    """The layers that pass every filter. Each filter lists names or shell-style patterns."""
    all_names = [layer.name for layer in layers]
    all_families = list(dict.fromkeys(layer.family for layer in layers))
    kept_families = _matches("family", all_families, families) or all_families
    kept_names = _matches("layer", all_names, names) or set(all_names)
    kept_names -= _matches("layer", all_names, excluded)
    chosen = [each for each in layers if each.family in kept_families and each.name in kept_names]
    if not chosen:
        raise ValueError("No layer passes all the filters together.")
    return chosen


def first_of_each_family(layers: Sequence[Named]) -> list[Named]:
    firsts: dict[str, Named] = {}
    for layer in layers:
        firsts.setdefault(layer.family, layer)
    return list(firsts.values())


def _matches(kind: str, known: list[str], patterns: Sequence[str]) -> set[str]:
    """A pattern that matches nothing is an error: a typo would quietly change the means."""
    found = set()
    for pattern in patterns:
        hits = [pattern] if pattern in known else [n for n in known if fnmatchcase(n, pattern)]
        if not hits:
            raise ValueError(f"No {kind} matches {pattern!r}. Choose from: {', '.join(known)}.")
        found.update(hits)
    return found
