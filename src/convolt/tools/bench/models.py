"""`convolt bench --models`: whole models, checked and timed before and after `accelerate`."""

import collections
import concurrent.futures
import contextlib
import copy
import importlib.util
import itertools
import math
import os
import random
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import convolt
from convolt.compat import private
from convolt.runtime.compiler import KernelBuild, compile_together
from convolt.runtime.timing import peak_bytes
from convolt.tools.bench.case import empty, randomize, reordered
from convolt.tools.bench.layers import DTYPES, MODEL_PASSES
from convolt.tools.bench.networks import Workload
from convolt.tools.bench.results import LayerResult, Measurement
from convolt.tools.bench.rounds import Race, run_races
from convolt.tools.bench.runner import RunSettings, reason_of
from convolt.tools.bench.switches import exact_float32, launching_nothing, switched
from convolt.tools.bench.workers import (
    Ended,
    Quiet,
    Turns,
    await_idle,
    in_processes,
    lacked_memory,
    worker_count,
)

# Rounding grows with a network's depth, so our error is judged by PyTorch's own.
_ALLOWANCE = 2
_LEAST_TOLERANCE, _MOST_TOLERANCE = 2**-7, 0.75  # a result of zeros has an error of 1
_QUANTIZED_ALLOWANCE = 16  # fp8 has four bits fewer than bfloat16

_FAST_SEARCH_PLANS = 4  # of cuDNN's, where torch tries 10
_COMPILER_THREADS = 3  # in each process


@dataclass(frozen=True)
class Job:
    """What one process measures."""

    workload: Workload  # as it runs, with its dtype
    cases: tuple[tuple[str, str], ...]  # the pass and the order of each
    settings: RunSettings
    folder: Path  # common to the run
    is_repeat: bool = False

    @property
    def compiles(self) -> bool:
        return self.cases[0][0] == "compiled"

    def failed(self, reason: str) -> list[Measurement]:
        return [Measurement(*case, failure=reason) for case in self.cases]


def run_models(workloads: Sequence[Workload], settings: RunSettings) -> Iterator[LayerResult]:
    """Gives a model's result, with all its cases so far, whenever one of its processes ends."""
    present = []
    for workload in workloads:
        workload = replace(
            workload,
            input=workload.smallest if settings.shrink else workload.input,
            dtype=settings.dtype or workload.dtype or settings.usual_dtype,
        )
        if importlib.util.find_spec(package := workload.network.package):
            present.append(workload)
        else:
            yield replace(_result(workload, []), skipped=f"{package} is not installed")

    cases: dict[str, list[Measurement]] = {workload.name: [] for workload in present}
    with tempfile.TemporaryDirectory(prefix="convolt-", ignore_cleanup_errors=True) as folder:
        at_once = worker_count(settings.device)
        for job, found in _finished(_queue(present, settings, Path(folder), at_once), at_once):
            cases[job.workload.name] += found
            yield _result(job.workload, cases[job.workload.name])


def _queue(
    workloads: Sequence[Workload], settings: RunSettings, folder: Path, at_once: int
) -> list[Job]:
    """Eager jobs come first. They mostly wait for the GPU, so the longest compiles run beside."""
    cases = [*itertools.product(dict.fromkeys(settings.passes), settings.orders)]
    eager = tuple(case for case in cases if case[0] != "compiled")
    # A model's second order comes late, and so finds many of Inductor's kernels compiled.
    compiled = [
        Job(workload, (case,), settings, folder)
        for case in cases
        for workload in sorted(workloads, key=lambda each: -each.gigabytes)
        if case not in eager
    ]
    compiled.sort(key=lambda job: not job.workload.compiles_slowly)
    early = sum(job.workload.compiles_slowly for job in compiled[: at_once // 2])
    others = [Job(workload, eager, settings, folder) for workload in workloads if eager]
    return compiled[:early] + others + compiled[early:]


def _result(workload: Workload, cases: Sequence[Measurement]) -> LayerResult:
    definition = {
        "input": workload.input,
        "source": workload.network.package,
        "precision": workload.precision,
    }
    ordered = sorted(cases, key=lambda case: (MODEL_PASSES.index(case.pass_name), case.order))
    dtype = str(workload.dtype)
    return LayerResult(workload.name, workload.family, "model", dtype, definition, ordered)


def _finished(jobs: Sequence[Job], at_once: int) -> Iterator[tuple[Job, list[Measurement]]]:
    """Cases that run short of memory start again at once, and after that alone at the end."""
    latest: dict[int, list[Measurement]] = {}
    waiting, alone = collections.deque(jobs), list[Job]()
    for job, message in in_processes(measure, waiting, at_once):
        if not isinstance(message, Ended):
            latest[id(job)] = message
            continue
        found = latest.pop(id(job), job.failed(f"Its process ended with status {message.status}."))
        short = [each for each in found if lacked_memory(each.failure)]
        if short and at_once > 1:
            cases = tuple((each.pass_name, each.order) for each in short)
            again = replace(job, cases=cases, is_repeat=True)
            (alone.append if job.is_repeat else waiting.appendleft)(again)
            found = [each for each in found if each not in short]
        if found:
            yield job, found
    if alone:
        yield from _finished(alone, 1)


def measure(job: Job) -> Iterator[list[Measurement] | Quiet]:
    """Gives the job's cases; on a GPU again with busy times, so that a crash there costs little."""
    try:
        trial = _Trial(job)
        with job.settings.conditions():
            trial.prepare()
            yield from trial.time()
            if job.settings.device.type == "cuda":
                yield from trial.profile()
                yield trial.measurements
    except Exception as fault:
        yield job.failed(reason_of(fault))


class _Step:
    """A forward pass, or that and a backward pass, of a copy of the model."""

    def __init__(
        self, model: nn.Module, input: Tensor, dtype: torch.dtype, order: str = "first"
    ) -> None:
        self._trains = model.training
        mixed = self._trains and dtype.itemsize == 2
        self._autocast = partial(torch.autocast, input.device.type, dtype) if mixed else None
        stored = torch.float32 if mixed else dtype
        self.model = copy.deepcopy(model).to(stored)
        self.forward: Callable[[Tensor], Tensor] = self.model
        self._input = input.to(stored)
        if order == "last":  # `Module.to` takes one format, and a VAE has layers of two ranks
            for layer in self.model.modules():
                if isinstance(layer, private.ConvNd):
                    layer.weight.data = reordered(layer.weight.data, order)
            if input.dim() > 3:  # audio has no axis of channels here
                self._input = reordered(self._input, order)
        self._parameters = list(self.model.parameters()) if self._trains else []

    def __call__(self) -> None:
        """Waits for the GPU."""
        self._differentiate()
        self._clear()
        if self._input.is_cuda:
            torch.cuda.synchronize()

    def results(self) -> list[Tensor]:
        """The output and, in training, the gradient of each convolution's weight."""
        try:
            output = self._differentiate().detach()
            grads = [p.grad for p in self._parameters if p.grad is not None and p.dim() > 2]
            return [output, *grads]
        finally:
            self._clear()

    def builds(self) -> list[KernelBuild]:
        """Only a run shows which layouts reach each layer, so this is one that launches nothing."""
        buffers = [(buffer, buffer.clone()) for buffer in self.model.buffers() if self._trains]
        try:
            with launching_nothing() as found:
                self.results()
        finally:
            for buffer, before in buffers:  # running statistics of unwritten memory
                buffer.copy_(before)
        return found

    def _differentiate(self) -> Tensor:
        with torch.set_grad_enabled(self._trains):
            with self._autocast() if self._autocast else contextlib.nullcontext():
                output = self.forward(self._input)
            if self._trains:
                torch.autograd.backward(output.float().square().mean())
        return output

    def _clear(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None


@dataclass
class _Pair:
    """The two sides of one case."""

    found: Measurement
    ours: _Step
    theirs: _Step
    their_errors: list[float] = field(default_factory=list)

    def options(self) -> contextlib.AbstractContextManager[None]:
        is_own = self.found.pass_name == "no-vendor"
        return convolt.options(vendor=False) if is_own else contextlib.nullcontext()


class _Trial:
    """A job's stages. Each takes a turn on the GPU, and compiling happens between turns."""

    def __init__(self, job: Job) -> None:
        self._job, self._workload, self._device = job, job.workload, job.settings.device
        self._turns = Turns(job.folder, self._device, job.workload.gigabytes)
        self._expected: list[Tensor] = []
        self._pairs: list[_Pair] = []
        if self._device.type == "cuda":
            torch.set_num_threads(1)
            if job.settings.fast_search:
                torch.backends.cudnn.benchmark_limit = _FAST_SEARCH_PLANS
        if job.compiles:
            _set_up_compiler(self._turns, fast_search=job.settings.fast_search)

    @property
    def measurements(self) -> list[Measurement]:
        return [pair.found for pair in self._pairs]

    def prepare(self) -> None:
        build, turns = self._workload.network.imported(), self._turns
        if self._device.type == "cuda":
            torch.cuda.synchronize()  # makes the context, which is slow and needs no turn
        turns.shared(partial(self._build, build))

        # Another process's work would mislead cuDNN's search for PyTorch's kernels.
        alone = not self._job.settings.fast_search
        self._each(self._run_theirs, alone=alone)
        if self._device.type == "cuda":
            builds: list[KernelBuild] = []
            # In eager mode a copy, lest something derived from the weights stay unwritten.
            self._each(lambda pair: builds.extend(self._disposable(pair.ours).builds()))
            _compile(builds)
        self._each(self._check)

    def time(self) -> Iterator[list[Measurement] | Quiet]:
        return self._undisturbed(self._time)

    def profile(self) -> Iterator[list[Measurement] | Quiet]:
        """This comes last, since every launch is slower once the profiler has run."""
        profiler = partial(
            torch.profiler.profile, activities=[torch.profiler.ProfilerActivity.CUDA]
        )
        pairs = [pair for pair in self._pairs if not pair.found.failure]
        traces: dict[_Step, Any] = {}

        def trace_steps() -> None:
            traces.clear()
            for pair in pairs:
                for step in {pair.ours, pair.theirs} - traces.keys():
                    with pair.options(), profiler() as traces[step]:
                        step()

        try:
            with warnings.catch_warnings(action="ignore"):
                with profiler():  # its first start is slow, and needs no turn
                    pass
                yield from self._undisturbed(trace_steps)
                busy = {step: _busy_us(trace.events()) for step, trace in traces.items()}
        except Exception as fault:
            warnings.warn(f"{self._workload.name} has no busy time: {fault}", stacklevel=1)
            return
        for pair in pairs:
            ours, theirs = busy[pair.ours], busy[pair.theirs]
            pair.found = replace(pair.found, convolt_busy_us=ours, torch_busy_us=theirs)

    def _undisturbed(self, work: Callable[[], None]) -> Iterator[list[Measurement] | Quiet]:
        """The others pause where they are, since waiting for their turns to end would idle the
        cores. Only if they hold too much memory must they leave first.

        The pause ends within the turn, so that the next to ask for one is running.
        """
        for alone in (False, True):
            with self._turns.timing(alone=alone):
                yield Quiet()
                await_idle(self._device)
                try:
                    work()
                except Exception as fault:
                    if alone or not lacked_memory(fault):
                        raise
                    yield self._job.failed(reason_of(fault))
                else:
                    yield self.measurements
                    return

    def _each(self, stage: Callable[[_Pair], None], *, alone: bool = False) -> None:
        """One turn for all the cases that have not failed."""
        if alone:
            with self._turns.taken(alone=True):
                self._on_each(stage)
        else:
            self._turns.shared(partial(self._on_each, stage))

    def _on_each(self, stage: Callable[[_Pair], None]) -> None:
        for pair in (pair for pair in self._pairs if not pair.found.failure):
            try:
                with pair.options():
                    stage(pair)
            except Exception as fault:
                if lacked_memory(fault) and not self._turns.is_alone:
                    raise
                pair.found = replace(pair.found, failure=reason_of(fault))

    def _build(self, build: Callable[[], nn.Module]) -> None:
        job, workload, device = self._job, self._workload, self._device
        dtype = DTYPES[str(workload.dtype)]
        torch.manual_seed(0)
        with device:
            model = build()
        model = _checkable(model.to(device).train(workload.trains))
        input = randomize(empty(workload.input, dtype, device, "first"))
        if not workload.trains:
            model.to(dtype)  # so that the reference has the same rounded weights
        self._pairs = []
        theirs_in = cache(partial(_Step, model, input, dtype))
        for pass_name, order in job.cases:
            ours = _Step(model, input, dtype, order)
            convolt.accelerate(
                ours.model,
                channels_last=order == "last",
                precision=workload.precision,
            )
            self._pairs.append(_Pair(Measurement(pass_name, order), ours, theirs_in(order)))
        # Last, and kept on the host: a tensor inside a large freed block would hold all of it.
        self._expected = self._reference(model, input)

    def _reference(self, model: nn.Module, input: Tensor) -> list[Tensor]:
        """The results in float32. That can take seconds, so a model's jobs share them on disk."""
        path = self._job.folder / f"{self._workload.name}.pt"
        if path.exists():
            return list(torch.load(path))
        with exact_float32(), switched(torch.backends.cudnn, "benchmark", False):
            expected = [each.cpu() for each in _Step(model, input, torch.float32).results()]
        if "compiled" in self._job.settings.passes:
            torch.save(expected, draft := path.with_suffix(f".{os.getpid()}"))
            draft.replace(path)
        return expected

    def _run_theirs(self, pair: _Pair) -> None:
        if self._job.compiles:  # where a graph breaks, a second call compiles too
            self._wrap(pair.theirs)()
        pair.their_errors = _errors(pair.theirs.results(), self._expected)

    def _disposable(self, step: _Step) -> _Step:
        return self._wrap(step) if self._job.compiles else copy.deepcopy(step)

    def _check(self, pair: _Pair) -> None:
        errors = _errors(self._wrap(pair.ours).results(), self._expected)
        allowance = _ALLOWANCE * (_QUANTIZED_ALLOWANCE if self._workload.precision else 1)
        both = [*zip(errors, pair.their_errors, strict=True)]
        limited = [(a, min(max(allowance * b, _LEAST_TOLERANCE), _MOST_TOLERANCE)) for a, b in both]
        ratio = max((a / b for a, b in both if b and math.isfinite(a)), default=None)
        pair.found = replace(pair.found, error_ratio=ratio)
        pair.found = pair.found.judged(*max(limited, key=lambda each: each[0] / each[1]))

    def _wrap(self, step: _Step) -> _Step:
        """In `torch.compile`, if the pass asks for it."""
        if self._job.compiles and step.forward is step.model:
            # Or the second side would start with the dynamic shapes that the first has come to.
            importlib.import_module("torch._dynamo.pgo").reset_code_state()
            step.forward = torch.compile(step.model)
        return step

    def _weigh(self, pair: _Pair) -> None:
        pair.ours()  # a block's second step still binds its backward pass
        # These runs also refill the allocator's cache.
        ours, theirs = (peak_bytes(step, self._device) for step in (pair.ours, pair.theirs))
        pair.found = replace(pair.found, convolt_peak_bytes=ours, torch_peak_bytes=theirs)

    def _time(self) -> None:
        self._on_each(self._weigh)
        pairs = [pair for pair in self._pairs if not pair.found.failure]
        races = [Race(pair.ours, pair.theirs, pair.options) for pair in pairs]
        run_races(races, self._job.settings.budget_ms)
        for pair, race in zip(pairs, races, strict=True):
            pair.found = replace(
                pair.found, convolt_us=race.our_us, torch_us=race.their_us, speedup_error=race.error
            )


def _checkable(model: nn.Module) -> nn.Module:
    """Without dropout, whose draws differ between the sides, or branches that start as zeros."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.eval()
        elif isinstance(module, nn.BatchNorm2d) and module.affine and not module.weight.any():
            nn.init.constant_(module.weight, 0.03)  # much more, and depth amplifies the rounding
    return model


def _set_up_compiler(turns: Turns, *, fast_search: bool) -> None:
    """Keep `torch.compile` to one core, and off the GPU while it generates code."""
    dynamo: Any = importlib.import_module("torch._dynamo")
    inductor: Any = importlib.import_module("torch._inductor.config")
    autograd: Any = importlib.import_module("torch._functorch.config")
    inductor.compile_threads = 1
    inductor.triton.autotune_pointwise = not fast_search
    autograd.force_non_lazy_backward_lowering = True  # before activations fill the memory
    # Where a graph breaks, the sides share each function's limit, and one would run eagerly.
    dynamo.config.recompile_limit = 64
    resume: list[Callable[[], None]] = []

    def leave(event: Any) -> None:
        if turns.may_leave and event.callback_trigger.name in ("DYNAMO", "LAZY_BACKWARD"):
            resume.append(partial(turns.take, alone=turns.is_alone, resumes=True))
            turns.give_up()

    dynamo.callback_handler.register_start_callback(leave)
    dynamo.callback_handler.register_end_callback(lambda _: resume and resume.pop()())


def _compile(builds: Iterable[KernelBuild]) -> None:
    """In a random order, so that processes with the same kernels fill the cache for each other."""
    distinct = list(set(builds))
    random.SystemRandom().shuffle(distinct)
    with concurrent.futures.ThreadPoolExecutor(_COMPILER_THREADS) as pool:
        pool.map(compile_together, [[build] for build in distinct])


def _busy_us(events: Iterable[Any]) -> float | None:
    """The length of the union of a trace's kernels and copies, which may overlap."""
    spans = sorted(
        (event.time_range.start, event.time_range.end)
        for event in events
        if event.device_type.name == "CUDA" and not event.is_user_annotation
    )
    total, reached = 0.0, -math.inf
    for start, end in spans:
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total or None


def _errors(results: Sequence[Tensor], expected: Sequence[Tensor]) -> list[float]:
    """The output's relative distance, and the root mean square of the gradients'. NaN is infinite.

    Each gradient is scaled by its own norm, since ConvNeXt's differ by a factor of 10^6.
    """
    rights = (each.to(results[0].device).double() for each in expected)
    output, *grads = (
        float(torch.dist(result.double(), right) / right.norm())
        for result, right in zip(results, rights, strict=True)
        if right.any()
    )
    errors = [output, math.hypot(*grads) / math.sqrt(len(grads))] if grads else [output]
    return [math.inf if math.isnan(error) else error for error in errors]
