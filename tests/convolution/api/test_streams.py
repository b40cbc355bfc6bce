"""CUDA graphs and streams."""

import pytest
import torch

import convolt
from convolution.api.checks import Layer, applies, assert_matches

pytestmark = pytest.mark.gpu

LAYERS = {
    "3x3": Layer((4, 32, 20, 20), (32, 32, 3, 3), padding=1),
    "reflect": Layer((4, 32, 20, 20), (32, 32, 3, 3), padding=1, padding_mode="reflect"),
    "1x1": Layer((4, 32, 20, 20), (32, 32, 1, 1)),
}


@pytest.fixture(params=LAYERS)
def step(request, algorithm, device):
    """A layer, its tensors, and a function that runs its forward and backward on them."""
    layer = LAYERS[request.param]
    x, w, bias, grad = tensors = layer.tensors(device, torch.float16)
    calls = [call for _, call, _ in layer.passes(*tensors)]
    if not all(applies(algorithm, call.func, *call.args, **call.keywords) for call in calls):
        pytest.skip(f"{algorithm} does not apply")

    def run():
        leaves = x.detach().requires_grad_(), w.detach().requires_grad_()
        with convolt.options(algorithm=algorithm):
            y = convolt.conv(*leaves, bias, **layer.settings)
        return y.detach(), *torch.autograd.grad(y, leaves, grad)

    return layer, tensors, run


def assert_results(layer, tensors, results):
    for (name, _, expected), result in zip(layer.passes(*tensors), results, strict=True):
        assert_matches(result, expected, name)


def test_a_graph_replays_on_new_values(step):
    layer, tensors, run = step
    run()  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run()
    for _ in range(2):
        for tensor in tensors:
            tensor.normal_()
        graph.replay()
        assert_results(layer, tensors, results)


def test_work_is_queued_on_the_current_stream(step):
    layer, tensors, run = step
    run()  # the plans are made on the default stream
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)  # a launch on another stream would see the old values
        for tensor in tensors:
            tensor.normal_()
        results = run()
    torch.cuda.synchronize()
    assert_results(layer, tensors, results)
