"""Ways to see how a layer was run."""

from types import SimpleNamespace

import pytest

from convolt.nn import calls as layer_calls
from convolt.nn import chains, classes


@pytest.fixture
def subclasses_are_redirected(monkeypatch):
    """On a GPU, small ones would just run their own code."""
    monkeypatch.setattr(classes, "is_small_convolution", lambda *_: False)


@pytest.fixture
def calls(monkeypatch, subclasses_are_redirected):
    """The calls that carried a history, merged padding, an epilogue or 8-bit operands."""
    seen, layer_conv, bind = [], layer_calls.layer_conv, chains.bind_convolution

    def record(input, weight, *args, history=None, residual=None, activation=None, **kwargs):
        extras = {"history": history, "residual": residual, "activation": activation}
        seen.append(SimpleNamespace(input=input, weight=weight, **extras))
        return layer_conv(input, weight, *args, **extras, **kwargs)

    def bind_recording(layer, given, epilogue, *rest):
        bound = bind(layer, given, epilogue, *rest)
        if bound is None or epilogue is None or layer.transposed:
            return bound
        activation = epilogue.activation

        def run(input, weight, bias, history, scale, residual, *norm):
            extras = {"history": None, "residual": residual, "activation": activation}
            seen.append(SimpleNamespace(input=input, weight=weight, **extras))
            return bound.run(input, weight, bias, history, scale, residual, *norm)

        return bound._replace(run=run)

    monkeypatch.setattr(layer_calls, "layer_conv", record)
    monkeypatch.setattr(chains, "bind_convolution", bind_recording)
    monkeypatch.setattr(chains, "_may_decline", lambda *_: False)  # as it might, for the vendor
    return seen


@pytest.fixture
def quantizing_always_pays(monkeypatch):
    monkeypatch.setattr(layer_calls, "quantizing_pays", lambda *_: True)
