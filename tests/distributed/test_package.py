import inspect

import pytest

import convolt
from convolt import distributed


@pytest.mark.parametrize("name", distributed.__all__)
def test_arguments_are_those_of_one_device(name):
    ours, single = (
        [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]
        for function in (getattr(distributed, name), getattr(convolt, name))
    )
    assert ours == single
