"""Ways to see how a layer was run."""

from types import SimpleNamespace

import pytest

from convolt.nn import calls as layer_calls
from convolt.nn import classes, fusion


@pytest.fixture
def subclasses_are_redirected(monkeypatch):
    """On a GPU, small ones would just run their own code."""
    monkeypatch.setattr(classes, "is_small_convolution", lambda *_: False)


@pytest.fixture
def calls(monkeypatch, subclasses_are_redirected):
    """The calls that carried a history, merged padding, an epilogue or 8-bit operands."""
    seen, layer_conv, with_epilogue = [], layer_calls.layer_conv, fusion.with_epilogue

    def record(input, weight, *args, history=None, residual=None, activation=None, **kwargs):
        extras = {"history": history, "residual": residual, "activation": activation}
        seen.append(SimpleNamespace(input=input, weight=weight, **extras))
        return layer_conv(input, weight, *args, **extras, **kwargs)

    def record_fused(run, layer, input, norm, residual, activation):
        count = len(seen)
        result = with_epilogue(run, layer, input, norm, residual, activation)
        if result is not None and len(seen) == count and not layer.transposed:
            extras = {"history": None, "residual": residual, "activation": activation}
            seen.append(SimpleNamespace(input=input, weight=layer.weight, **extras))
        return result

    monkeypatch.setattr(layer_calls, "layer_conv", record)
    monkeypatch.setattr(fusion, "with_epilogue", record_fused)
    monkeypatch.setattr(fusion, "may_leave", lambda _: False)  # as a GPU might, for small tensors
    return seen


@pytest.fixture
def quantizing_always_pays(monkeypatch):
    monkeypatch.setattr(layer_calls, "quantizing_pays", lambda *_: True)
