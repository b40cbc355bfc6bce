"""`convolt bench --models`: whole models, checked and timed before and after `accelerate`."""

import contextlib
import copy
import importlib.util
import math
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import Module

import convolt
from convolt.compat import private
from convolt.runtime.compiler import KernelBuild, compile_together
from convolt.runtime.timing import Timer, peak_bytes
from convolt.tools.bench import networks
from convolt.tools.bench.layers import DTYPES, MODEL_PASSES
from convolt.tools.bench.operands import empty, randomize, reordered
from convolt.tools.bench.results import LayerResult, Measurement
from convolt.tools.bench.runner import Runner, RunSettings, reason_of
from convolt.tools.bench.switches import exact_float32, launching_nothing, switched

_VOLUMES = (2, 1, 128, 128, 128), (1, 1, 64, 32, 32)
_PHOTOS = (128, 3, 224, 224), (2, 3, 64, 64)
_LATENTS = (1, 16, 5, 60, 104), (1, 16, 2, 4, 4)  # 17 frames of 480 x 832

# Rounding grows with a network's depth, so our error is judged by PyTorch's own.
_ALLOWANCE = 2
_LEAST_TOLERANCE, _MOST_TOLERANCE = 2**-7, 0.75  # a result of zeros has an error of 1
_QUANTIZED_ALLOWANCE = 16  # fp8 has four bits fewer than bfloat16
_LONG_STEP_MS = 400  # from which one timing will do


@dataclass(frozen=True)
class Workload:
    """A model, its input, and the arguments that `accelerate` gets."""

    name: str
    family: str  # "training" or "inference"
    input: tuple[int, ...]
    smallest: tuple[int, ...]  # an input that suits a CPU
    own: Callable[[], Module]
    usual: tuple[str, Callable[[], Module]] | None = None  # a package, and the model from it
    fuse: bool = False
    precision: str | None = None
    breaks_graphs: bool = False  # so that `torch.compile` takes its modules one by one

    @property
    def trains(self) -> bool:
        return self.family == "training"

    @property
    def source(self) -> tuple[str, Callable[[], Module]]:
        """The package that defines the architecture here, and what builds it."""
        if self.usual and importlib.util.find_spec(self.usual[0]):
            return self.usual
        return "convolt", self.own


def _torchvision(name: str) -> tuple[str, Callable[[], Module]]:
    return "torchvision", lambda: importlib.import_module("torchvision.models").get_model(name)


_VAE = Workload(
    "video-vae",
    "inference",
    *_LATENTS,
    networks.causal_decoder,
    ("diffusers", networks.WanDecoder),
    breaks_graphs=True,
)


WORKLOADS = (
    Workload(
        "convnext-t", "training", *_PHOTOS, networks.convnext_tiny, _torchvision("convnext_tiny")
    ),
    Workload("replknet", "training", (64, 3, 224, 224), _PHOTOS[1], networks.replknet),
    Workload("mednext", "training", *_VOLUMES, networks.mednext),
    Workload("nnunet", "training", *_VOLUMES, networks.nnunet),
    Workload(
        "resnet50", "inference", *_PHOTOS, networks.resnet50, _torchvision("resnet50"), fuse=True
    ),
    _VAE,
    replace(_VAE, name="video-vae-fp8", precision="fp8"),
)


class _Step:
    """A forward pass, or that with a backward pass and an update. It waits for the GPU."""

    def __init__(
        self,
        workload: Workload,
        model: Module,
        input: Tensor,
        order: str = "first",
        *,
        accelerated: bool = False,
        compiled: bool = False,
    ) -> None:
        """Works on a copy of the model, in the input's dtype."""
        model = copy.deepcopy(model).to(input.dtype).train(workload.trains)
        if accelerated:
            convolt.accelerate(
                model,
                channels_last=order == "last",
                fuse=workload.fuse,
                precision=workload.precision,
            )
        if order == "last":  # `Module.to` takes one format, and a VAE has layers of two ranks
            for layer in model.modules():
                if isinstance(layer, private.ConvNd):
                    layer.weight.data = reordered(layer.weight.data, order)
        self._trains, self._input = workload.trains, reordered(input, order)
        self._forward = torch.compile(model) if compiled else model
        self._parameters = list(model.parameters())
        self._optimizer = torch.optim.SGD(self._parameters, lr=0)  # every step has the same data

    def __call__(self) -> None:
        self._differentiate()
        if self._trains:
            self._optimizer.step()
            self._optimizer.zero_grad()
        if self._input.is_cuda:
            torch.cuda.synchronize()

    def results(self) -> list[Tensor]:
        """The output and, in training, the gradient of each convolution's weight."""
        torch.manual_seed(0)  # for layers that drop at random
        results = [self._differentiate().detach()]
        if self._trains:
            results += [p.grad for p in self._parameters if p.grad is not None and p.dim() > 2]
            self._optimizer.zero_grad()
        return results

    def _differentiate(self) -> Tensor:
        with torch.set_grad_enabled(self._trains):
            output: Tensor = self._forward(self._input)
            if self._trains:
                torch.autograd.backward(output.square().mean())
        return output


@dataclass(frozen=True)
class _Baseline:
    """PyTorch's side of a case."""

    errors: list[float]
    us: float
    peak_bytes: int | None


@dataclass
class _Subject:
    """What the workloads of one architecture and input share, whatever `accelerate` is given."""

    model: Module
    input: Tensor
    expected: list[Tensor] | None = None
    baselines: dict[tuple[str, str], _Baseline] = field(default_factory=dict)  # by pass and order


class ModelRunner(Runner[Workload]):
    def __init__(self, settings: RunSettings) -> None:
        super().__init__(settings)
        self._subjects: dict[Hashable, _Subject] = {}

    def builds(self, work: Workload) -> list[KernelBuild]:
        """Only a run shows which layouts reach each layer, so this is one that launches nothing."""
        workload, settings = self._as_run(work), self._settings
        if settings.device.type != "cuda" or "eager" not in settings.passes:
            return []
        with launching_nothing() as found, contextlib.suppress(Exception):  # `run` records it
            subject = self._subject(workload)
            for order in settings.orders:
                _Step(workload, subject.model, subject.input, order, accelerated=True).results()
        return found

    def run(self, work: Workload) -> LayerResult:
        workload, settings = self._as_run(work), self._settings
        cases = [
            Measurement(name, order)
            for name in MODEL_PASSES
            for order in settings.orders
            if name in settings.passes
        ]
        try:
            subject = self._subject(workload)
            if subject.expected is None:
                with exact_float32(), switched(torch.backends.cudnn, "benchmark", False):
                    in_float32 = _Step(workload, subject.model, subject.input.float())
                    subject.expected = in_float32.results()
        except Exception as fault:
            cases = [replace(case, failure=reason_of(fault)) for case in cases]
        else:
            cases = [self._measure(case, workload, subject) for case in cases]
        definition = {
            "input": workload.input,
            "source": workload.source[0],
            "fuse": workload.fuse,
            "precision": workload.precision,
        }
        return LayerResult(workload.name, workload.family, "model", self._dtype, definition, cases)

    @property
    def _dtype(self) -> str:
        return self._settings.dtype or self._settings.usual_dtype

    def _as_run(self, workload: Workload) -> Workload:
        return replace(workload, input=workload.smallest) if self._settings.shrink else workload

    def _subject(self, workload: Workload) -> _Subject:
        build = workload.source[1]
        key = build, workload.input, workload.family
        if key not in self._subjects:
            dtype, device = DTYPES[self._dtype], self._settings.device
            torch.manual_seed(0)
            with device:
                model = build().to(dtype)
            input = randomize(empty(workload.input, dtype, device, "first"))
            self._subjects[key] = _Subject(model, input)
        return self._subjects[key]

    def _measure(self, case: Measurement, workload: Workload, subject: _Subject) -> Measurement:
        try:
            with self._settings.conditions():
                return self._compare(case, workload, subject)
        except Exception as fault:
            return replace(case, failure=reason_of(fault))

    def _compare(self, case: Measurement, workload: Workload, subject: _Subject) -> Measurement:
        compiled, device = case.pass_name == "compiled", self._settings.device
        if compiled:
            torch.compiler.reset()  # or earlier models would use up the limit on recompiles
        step = partial(_Step, workload, subject.model, subject.input, case.order, compiled=compiled)
        steps, expected = [step(accelerated=True)], subject.expected or []
        key = case.pass_name, case.order
        if compiled and workload.breaks_graphs and key not in subject.baselines:
            # Side by side, the two would share each module's limit, and one would run eagerly.
            subject.baselines[key] = self._alone(step(), expected)
            torch.compiler.reset()
        baseline = subject.baselines.get(key)
        if baseline is None:
            steps.append(step())
        their_errors = baseline.errors if baseline else _errors(steps[1].results(), expected)

        if compiled and device.type == "cuda":  # its kernels differ from those of `builds`
            with launching_nothing() as found:
                steps[0].results()
            compile_together(found)
        allowance = _ALLOWANCE * (_QUANTIZED_ALLOWANCE if workload.precision else 1)
        tolerances = [
            min(max(allowance * error, _LEAST_TOLERANCE), _MOST_TOLERANCE) for error in their_errors
        ]
        pairs = zip(_errors(steps[0].results(), expected), tolerances, strict=True)
        case = case.judged(*max(pairs, key=lambda pair: pair[0] / pair[1]))
        if case.failure:
            return case

        peaks = [peak_bytes(each, device) for each in steps]  # on a GPU, also the warm-up
        times = _times(steps, self._settings.budget_ms)
        if baseline is None:
            baseline = subject.baselines[key] = _Baseline(their_errors, times[1], peaks[1])
        return replace(
            case,
            convolt_us=times[0],
            torch_us=baseline.us,
            convolt_peak_bytes=peaks[0],
            torch_peak_bytes=baseline.peak_bytes,
        )

    def _alone(self, step: _Step, expected: Sequence[Tensor]) -> _Baseline:
        step()  # the next call compiles what preceded the first break
        errors, peak = _errors(step.results(), expected), peak_bytes(step, self._settings.device)
        return _Baseline(errors, _times([step], self._settings.budget_ms)[0], peak)


def _times(steps: Sequence[Callable[[], None]], budget_ms: float) -> list[float]:
    """Of steps that have run before, in µs by the host's clock, since a GPU may wait for it."""
    times = {}
    for step in steps:
        began = time.perf_counter()
        step()
        times[step] = (time.perf_counter() - began) * 1e6
    short = [step for step in steps if times[step] < max(budget_ms, _LONG_STEP_MS) * 1e3]
    times.update(zip(short, Timer(torch.device("cpu"), budget_ms).side_by_side(short), strict=True))
    return [times[step] for step in steps]


def _errors(results: Sequence[Tensor], expected: Sequence[Tensor]) -> list[float]:
    """The output's relative distance, and the root mean square of the gradients'. NaN is infinite.

    Each gradient is scaled by its own norm, since ConvNeXt's differ by a factor of 10^6.
    """
    output, *grads = (
        float(torch.dist(result.float(), right) / right.norm())
        for result, right in zip(results, expected, strict=True)
        if right.any()  # a layer that was dropped at random has no gradient
    )
    errors = [output, math.hypot(*grads) / math.sqrt(len(grads))] if grads else [output]
    return [math.inf if math.isnan(error) else error for error in errors]
