"""One model in one dtype and memory order, and the step of it that is timed."""

import copy

import torch
from torch import Tensor
from torch.nn import Module

import convolt
from convolt.compat import private
from convolt.tools.bench.models.workloads import Workload
from convolt.tools.bench.operands import reordered


class Step:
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
