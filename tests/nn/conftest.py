"""Ways to see how a layer was run."""

from types import SimpleNamespace

import pytest

from convolt.nn import calls as layer_calls


@pytest.fixture
def calls(monkeypatch):
    """The calls that carried a history, merged padding, an epilogue or 8-bit operands."""
    seen, layer_conv = [], layer_calls.layer_conv

    def record(input, weight, *args, history=None, residual=None, activation=None, **kwargs):
        extras = {"history": history, "residual": residual, "activation": activation}
        seen.append(SimpleNamespace(input=input, weight=weight, **extras))
        return layer_conv(input, weight, *args, **extras, **kwargs)

    monkeypatch.setattr(layer_calls, "layer_conv", record)
    return seen


@pytest.fixture
def quantizing_always_pays(monkeypatch):
    monkeypatch.setattr(layer_calls, "quantizing_pays", lambda *_: True)
