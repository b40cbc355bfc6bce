"""The cases of norms, beside the chain of torch's operators that a model would run."""

from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import convolt
from convolt.core.activations import activated
from convolt.core.dtypes import sum_dtype
from convolt.norm import reference
from convolt.norm.problem import Normalization, Over, Terms
from convolt.runtime.compiler import KernelBuild
from convolt.tools.bench import oracle
from convolt.tools.bench.case import Case, LayerCases, backward_call, plan_of, randomize, worst_of
from convolt.tools.bench.layers import NormLayer
from convolt.tools.bench.switches import launching_nothing

_EPS = 1e-5


class NormCases(LayerCases[NormLayer]):
    def builds(self, pass_name: str, order: str) -> tuple[KernelBuild, ...]:
        terms = self._terms(order)
        call = self._ours(terms)
        builds = plan_of(call).builds
        if pass_name == "forward" or not builds:
            return builds
        with launching_nothing() as found:  # no plan shows the backward pass
            torch.autograd.grad(call(), _leaves(terms), self.empty(self.layer.input, order))
        return tuple(found)

    def case(self, pass_name: str, order: str) -> Case:
        terms, grad = self._terms(order), None
        calls: list[Any] = [self._ours(terms), partial(self._theirs, terms)]
        algorithm = plan_of(calls[0]).algorithm.replace("torch", "vendor")
        if pass_name == "backward":
            grad = randomize(self.empty(self.layer.input, order), seed=5)
            if (near := reference.near_kinks(self._norm, terms)) is not None:
                grad.masked_fill_(near, 0)
            calls = [backward_call(call(), _leaves(terms), grad) for call in calls]
        moved_bytes = self.layer.moved_elements(pass_name) * self.dtype.itemsize
        return Case(
            algorithm=algorithm,
            convolt=calls[0],
            torch=calls[1],
            error=lambda result: worst_of(result, self._exact(terms, grad)),
            tolerance=oracle.tolerance(self.dtype, algorithm=algorithm),
            operand_bytes=sum(each.nbytes for each in (*terms, grad) if each is not None),
            floor_us=lambda _, ceilings: ceilings.floor_us(moved_bytes, 0, self.dtype),
        )

    @cached_property
    def _norm(self) -> Normalization:
        layer = self.layer
        by_batch = Over.BATCH if layer.training else Over.NOTHING
        over = {"batch_norm": by_batch, "channel_norm": Over.CHANNELS}.get(layer.op, Over.GROUP)
        groups = layer.input[1] if layer.op == "instance_norm" else layer.groups
        return Normalization(over, _EPS, groups, center=layer.center, activation=layer.activation)

    def _terms(self, order: str) -> Terms[Tensor]:
        layer = self.layer
        # As under autocast, where torch's function takes such a mix.
        is_mixed = layer.op in ("batch_norm", "instance_norm")
        dtype = sum_dtype(self.dtype) if is_mixed else self.dtype
        weight, bias, mean, variance = (
            randomize(torch.empty(layer.input[1], dtype=dtype, device=self.device), seed, 0.25)
            for seed in range(4)
        )
        terms = Terms(
            randomize(self.empty(layer.input, order), seed=6),
            weight + 1,
            bias if layer.center else None,
            randomize(self.empty(layer.input, order), seed=7) if layer.residual else None,
            *((mean, variance.exp()) if layer.op == "batch_norm" else ()),
        )
        for leaf in _leaves(terms):
            leaf.requires_grad_(layer.training)
        return terms

    def _settings(self, terms: Terms[Tensor]) -> dict[str, Any]:
        """Those that our function and torch's name alike."""
        settings: dict[str, Any] = {"weight": terms.weight, "bias": terms.bias, "eps": _EPS}
        if self.layer.op == "batch_norm":
            running = {"running_mean": terms.running_mean, "running_var": terms.running_var}
            return settings | running | {"training": self.layer.training}
        return settings | (
            {"num_groups": self.layer.groups} if self.layer.op == "group_norm" else {}
        )

    def _ours(self, terms: Terms[Tensor]) -> partial[Tensor]:
        layer = self.layer
        more: dict[str, Any] = {"residual": terms.residual, "activation": layer.activation}
        if layer.op == "channel_norm":
            more["center"] = layer.center
        return partial(getattr(convolt, layer.op), terms.input, **self._settings(terms), **more)

    def _theirs(self, terms: Terms[Tensor]) -> Tensor:
        layer, last = self.layer, terms.input.movedim(1, -1)
        if layer.op != "channel_norm":
            result = getattr(F, layer.op)(terms.input, **self._settings(terms))
        elif layer.center:
            result = F.layer_norm(last, last.shape[-1:], **self._settings(terms)).movedim(-1, 1)
        else:
            result = F.rms_norm(last, [last.shape[-1]], terms.weight, _EPS).movedim(-1, 1)
        return activated(result + terms.residual if layer.residual else result, layer.activation)

    def _exact(self, terms: Terms[Tensor], grad: Tensor | None) -> list[Tensor]:
        wide = Terms[Tensor]._make(t if t is None else t.detach().double() for t in terms)
        leaves = [each.requires_grad_(grad is not None) for each in _leaves(wide)]
        result = reference.normalized(self._norm, wide)
        return [result] if grad is None else backward_call(result, leaves, grad.double())()


def _leaves(terms: Terms[Tensor]) -> list[Tensor]:
    return [each for each in terms[:4] if each is not None]
