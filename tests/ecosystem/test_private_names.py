"""A torch that has dropped a private name breaks neither the import nor anyone's compile."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import convolt

# Torch's own modules still need the names, so they are hidden only from our look-up.
HIDING = """
import pkgutil, sys, warnings
import torch

resolve = pkgutil.resolve_name

def hiding(name):
    caller = sys._getframe(2).f_code.co_name
    if sys.argv[1] == ("required" if caller == "_required" else "optional"):
        raise AttributeError(name)
    return resolve(name)

pkgutil.resolve_name = hiding
import convolt
pkgutil.resolve_name = resolve

x = torch.randn(2, 4, 8, 8, device="cuda" if torch.cuda.is_available() else "cpu")
torch.backends.cudnn.conv.fp32_precision = "ieee"
model = torch.nn.Sequential(torch.nn.Conv2d(4, 4, 3), torch.nn.MaxPool2d(2)).to(x.device)
expected = model(x), *torch.autograd.grad(model(x).sum(), model.parameters())

def check(model):
    found = model(x), *torch.autograd.grad(model(x).sum(), model.parameters())
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
"""


def run(script, *arguments):
    source = str(Path(convolt.__file__).parents[1])
    path = os.pathsep.join(filter(None, [source, os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-c", script, *arguments]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=True)


def test_public_forms_replace_the_names_that_only_save_time():
    script = """
convolt.accelerate(model)
assert len(convolt.report(model).taken) == 2
with convolt.options(algorithm="direct"):
    check(model)
check(torch.compile(model, backend="aot_eager", fullgraph=True))
with torch.autocast(x.device.type, torch.float16):
    assert model(x).dtype is torch.float16
"""
    run(HIDING + script, "optional")


def test_without_the_others_a_model_stays_on_torch_and_a_call_says_why():
    script = """
import pytest
with pytest.warns(UserWarning, match="torch._C._has_storage.*stays on torch"):
    convolt.accelerate(model)
check(torch.compile(model, backend="aot_eager", fullgraph=True))
with pytest.raises(RuntimeError, match="upgrade convolt"):
    convolt.conv(x, model[0].weight)
"""
    run(HIDING + script, "required")


def test_the_insides_of_modules_are_checked_at_import():
    script = """
import pytest, torch
model, init = torch.nn.Conv1d(1, 1, 1), torch.nn.Module.__init__
torch.nn.Module.__init__ = lambda self: init(self) or vars(self).pop("_buffers") or None
del torch.nn.Conv1d.__base__.__annotations__["_reversed_padding_repeated_twice"]
del torch.nn.Module._call_impl
import convolt
with pytest.warns(UserWarning, match="_call_impl.*_buffers.*_repeated_twice.*stays on torch"):
    assert type(convolt.accelerate(model)) is torch.nn.Conv1d
"""
    run(script)


def test_inductor_imports_without_our_pass():
    script = """
import sys, pytest, convolt
sys.modules["convolt.compat.inductor"] = None
with pytest.warns(UserWarning, match="without its padding pass"):
    import torch._inductor.fx_passes.post_grad
"""
    run(script)


def test_inductors_cache_key_holds_our_pass(tmp_path):
    import torch
    from torch._inductor import codecache
    from torch._inductor.fx_passes import post_grad  # noqa: F401 - which registers the pass

    from convolt.compat import inductor

    graph = torch.fx.symbolic_trace(torch.nn.ReLU())

    def key():
        return codecache.compiled_fx_graph_hash(graph, [], {}, [])[0]

    ours = key()
    assert key() == ours and "convolt" in inductor.custom_backend_passes
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(inductor.custom_backend_passes, "convolt", None)
        keys = {ours}
        for text in ("old", "new"):
            source = tmp_path / f"{text}.py"
            source.write_text(text)
            inductor.add_to_cache_key([source])
            keys.add(key())
    assert len(keys) == 3
