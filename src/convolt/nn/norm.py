"""Torch's norm layers on our operators. `forward` also takes a residual and an activation."""

import warnings
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.overrides import handle_torch_function

from convolt.core.activations import Activation
from convolt.norm.api import batch_norm, group_norm, instance_norm


class GroupNorm(torch.nn.GroupNorm):
    """`torch.nn.GroupNorm`, with the `residual` and `activation` of `convolt.group_norm`."""

    def forward(
        self, input: Tensor, *, residual: Tensor | None = None, activation: Activation = None
    ) -> Tensor:
        settings = self.num_groups, self.weight, self.bias, self.eps
        return group_norm(input, *settings, residual=residual, activation=activation)


class _BatchNorm(torch.nn.modules.batchnorm._BatchNorm):
    def forward(
        self, input: Tensor, *, residual: Tensor | None = None, activation: Activation = None
    ) -> Tensor:
        if not isinstance(input, Proxy):
            self._check_input_dim(input)  # type: ignore[no-untyped-call]
        mean, variance, batches = self.running_mean, self.running_var, None
        if self.training and self.track_running_stats:
            batches = self.num_batches_tracked
        elif self.training:
            mean = variance = None
        is_own = self.training or (mean is None and variance is None)
        terms = mean, variance, self.weight, self.bias, is_own
        return _batch_norm(input, terms, batches, self.momentum, self.eps, residual, activation)


def _batch_norm(
    input: Tensor,
    terms: tuple[Any, Any, Any, Any, bool],  # the arguments of `batch_norm` up to `training`
    batches: Tensor | None,
    momentum: float | None,
    eps: float,
    residual: Tensor | None,
    activation: Activation,
) -> Tensor:
    if isinstance(input, Proxy):  # or `torch.fx` would count one batch, while it traces
        rest = terms, batches, momentum, eps, residual, activation
        return handle_torch_function(_batch_norm, (input,), input, *rest)
    more: dict[str, Any] = {"eps": eps, "residual": residual, "activation": activation}
    if batches is not None:
        batches.add_(1)
    if momentum is not None or batches is None or terms[0] is None or terms[1] is None:
        return batch_norm(input, *terms, momentum=momentum or 0.0, **more)
    # As a number, the batch's share would make the host wait, and need a plan for each step.
    mean, variance = terms[0].clone(), terms[1].clone()
    result = batch_norm(input, mean, variance, *terms[2:], momentum=1.0, **more)
    for running, own in ((terms[0], mean), (terms[1], variance)):
        running.add_((own - running) / batches)
    return result


class BatchNorm1d(_BatchNorm, torch.nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d`, with the `residual` and `activation` of `convolt.batch_norm`."""


class BatchNorm2d(_BatchNorm, torch.nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d`, with the `residual` and `activation` of `convolt.batch_norm`."""


class BatchNorm3d(_BatchNorm, torch.nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d`, with the `residual` and `activation` of `convolt.batch_norm`."""


class _InstanceNorm(torch.nn.modules.instancenorm._InstanceNorm):
    def forward(
        self, input: Tensor, *, residual: Tensor | None = None, activation: Activation = None
    ) -> Tensor:
        layer: Any = self
        axes = layer._get_no_batch_dim()
        if not isinstance(input, Proxy):
            layer._check_input_dim(input)
            if not self.affine and input.shape[-axes] != self.num_features:
                warnings.warn(
                    f"input has {input.shape[-axes]} channels, which does not match "
                    f"num_features={self.num_features}; with affine=False, that is not used.",
                    stacklevel=2,
                )
        is_own = self.training or not self.track_running_stats
        terms = self.running_mean, self.running_var, self.weight, self.bias
        settings = *terms, is_own, self.momentum or 0.0, self.eps
        return _instance_norm(input, axes, settings, residual, activation)


def _instance_norm(
    input: Tensor,
    axes: int,  # of one sample
    settings: tuple[Any, ...],
    residual: Tensor | None,
    activation: Activation,
) -> Tensor:
    if isinstance(input, Proxy):  # `torch.fx` cannot tell if it is a batch
        rest = axes, settings, residual, activation
        return handle_torch_function(_instance_norm, (input,), input, *rest)
    if input.dim() > axes:
        return instance_norm(input, *settings, residual=residual, activation=activation)
    residual = None if residual is None else residual[None]
    return instance_norm(input[None], *settings, residual=residual, activation=activation).squeeze(
        0
    )


class InstanceNorm1d(_InstanceNorm, torch.nn.InstanceNorm1d):
    """`torch.nn.InstanceNorm1d`, with the keywords of `convolt.nn.BatchNorm1d`."""


class InstanceNorm2d(_InstanceNorm, torch.nn.InstanceNorm2d):
    """`torch.nn.InstanceNorm2d`, with the keywords of `convolt.nn.BatchNorm2d`."""


class InstanceNorm3d(_InstanceNorm, torch.nn.InstanceNorm3d):
    """`torch.nn.InstanceNorm3d`, with the keywords of `convolt.nn.BatchNorm3d`."""
