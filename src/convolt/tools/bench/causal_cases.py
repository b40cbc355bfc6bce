"""The cases of short causal convolution, beside torch's operators and flash-linear-attention."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import convolt
from convolt.causal import reference
from convolt.causal.problem import StepTerms, Terms
from convolt.core.activations import activated
from convolt.tools.bench import oracle
from convolt.tools.bench.case import Case, DryRunCases, plan_of, randomize, worst_of
from convolt.tools.bench.layers import CausalLayer

_FLA = "fla.modules.causal_conv1d"


class CausalCases(DryRunCases[CausalLayer]):
    def case(self, pass_name: str, order: str) -> Case:
        layer, trains = self.layer, pass_name == "training"
        channels, width = layer.input[1], layer.kernel_size
        x = randomize(self.empty(layer.input, order), seed=1)
        weight = randomize(x.new_empty(channels, width), 2, width**-0.5)
        bias = randomize(x.new_empty(channels), 3, 0.5) if layer.bias else None
        terms = Terms(x, weight, bias, seq_idx=self._seq_idx())
        for leaf in _leaves(terms):
            leaf.requires_grad_(trains)
        if pass_name == "decode":
            call, ours, theirs, fla, exact = self._decoding(terms)
        else:
            grad = randomize(self.empty(layer.input, order), seed=4) if trains else None
            call, ours, theirs, fla, exact = self._sequences(terms, grad)
        algorithm = plan_of(call).algorithm.replace("torch", "vendor")
        moved_bytes = layer.moved_elements(pass_name) * self.dtype.itemsize
        return Case(
            algorithm=algorithm,
            convolt=ours,
            torch=theirs,
            error=exact,
            tolerance=oracle.tolerance(self.dtype, algorithm=algorithm),
            operand_bytes=sum(each.nbytes for each in _leaves(terms)) + trains * x.nbytes,
            floor_us=lambda _, ceilings: ceilings.floor_us(moved_bytes, 0, self.dtype),
            peers={"fla": fla} if x.is_cuda and order == "last" else {},  # its only order
        )

    def _seq_idx(self) -> Tensor | None:
        if self.layer.mean_length is None:
            return None
        draws = torch.rand(self.layer.input[::2], generator=torch.Generator().manual_seed(0))
        return (draws < 1 / self.layer.mean_length).cumsum(1).to(self.device, torch.int32)

    def _sequences(self, terms: Terms[Tensor], grad: Tensor | None) -> tuple[Any, ...]:
        """Our function's call, our pass, torch's, the set-up of fla's, and the check."""
        (x, weight, bias, _, seq_idx, _), activation = terms, self.layer.activation
        call = partial(convolt.causal_conv1d_fn, x, weight, bias, seq_idx, activation=activation)

        def by_torch() -> Tensor:
            padding, groups = weight.shape[1] - 1, len(weight)
            whole = F.conv1d(x, weight[:, None], bias, padding=padding, groups=groups)
            return activated(whole[..., : x.shape[2]], activation)

        def set_up_fla() -> Callable[[], object]:
            function, tokens = importlib.import_module(_FLA).causal_conv1d, x.detach().mT
            more, grads = {"activation": activation}, None if grad is None else grad.mT
            if seq_idx is not None:  # it takes one row
                tokens = tokens.flatten(0, 1)[None]
                grads = None if grads is None else grads.flatten(0, 1)[None]
                more["cu_seqlens"] = _cu_seqlens(seq_idx)
            own = Terms(tokens.requires_grad_(grad is not None), weight, bias)
            return _pass(lambda: function(*own[:3], **more)[0], own, grads)

        def error(results: list[Tensor]) -> float:
            leaves = (t if t is None else t.detach().double() for t in terms[:3])
            wide = Terms[Tensor]._make((*leaves, *terms[3:]))
            for leaf in _leaves(wide):
                leaf.requires_grad_(grad is not None)
            exact = _pass(lambda: reference.convolved(wide, activation)[0], wide, grad)
            return worst_of(results, exact())

        theirs = _pass(by_torch, terms, grad) if seq_idx is None else None  # it has no packing
        return call, _pass(call, terms, grad), theirs, set_up_fla, error

    def _decoding(self, terms: Terms[Tensor]) -> tuple[Any, ...]:
        """Likewise. Each side has a state of its own, as long as the kernel."""
        (x, weight, bias, *_), activation = terms, self.layer.activation
        state = randomize(x.new_empty(*x.shape[:2], weight.shape[1]), seed=4)
        torchs, flas = state.clone(), state.clone()
        call = partial(convolt.causal_conv1d_update, x, state, weight, bias, activation)

        def by_torch() -> Tensor:
            whole = torch.cat([torchs, x], 2)
            torchs.copy_(whole[..., x.shape[2] :])
            result = F.conv1d(whole, weight[:, None], bias, groups=len(weight))
            return activated(result[..., 1:], activation)

        def set_up_fla() -> Callable[[], object]:
            function = importlib.import_module(_FLA).causal_conv1d_update
            return partial(function, x.squeeze(2), flas, None, weight, bias, activation)

        def error(_: Tensor) -> float:
            """Of a further step, since the state has moved on."""
            expected = reference.updated(StepTerms(x, state, weight, bias), activation)
            return worst_of([call(), state], expected)

        return call, call, by_torch, set_up_fla, error


def _leaves(terms: Terms[Tensor]) -> list[Tensor]:
    return [each for each in terms[:3] if each is not None]


def _pass(
    forward: Callable[[], Tensor], terms: Terms[Tensor], grad: Tensor | None
) -> Callable[[], list[Tensor]]:
    """Gives the output, and with `grad` every gradient."""
    leaves = _leaves(terms)

    def run() -> list[Tensor]:
        output = forward()
        return [
            output.detach(),
            *(() if grad is None else torch.autograd.grad(output, leaves, grad)),
        ]

    return run


def _cu_seqlens(seq_idx: Tensor) -> Any:
    """Of all the rows as one."""
    is_first = F.pad(seq_idx.diff() != 0, (1, 0), value=True).flatten()
    return F.pad(is_first.nonzero()[:, 0], (0, 1), value=len(is_first))
