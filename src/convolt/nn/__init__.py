"""Layers, and the means to put them into a model that already exists.

- The layers: `conv`, `causal`, `deform`, `norm`, `pooling` and `blur`. Convolutions go through
  `calls`.
- `accelerate`, `restore` and `report`: `acceleration` and `reporting`, with the `classes` that
  a model's modules are given, which are `lookalikes` of their own.
- A model's norms: `probing` finds what one computes, `readings` keeps that, `norm_calls` runs it.
- Rewriting a model's own code: `fusion` edits the graph from `tracing`. Where there is no graph,
  `redirect` catches torch's calls and answers with `placeholders`, which stand for
  `deferred_padding` or `deferred_blocks`. `bytecode`, `guards` and `blocks` say what is safe.
- A module that convolves with a layer's weight itself: `borrowing`.
- Under `torch.compile`: `graph_chains` reads Dynamo's graph, which `graph_fusion` and then
  `graph_scripts` rewrite.
"""

from functools import partial as _partial
from importlib import import_module as _import_module
from types import ModuleType as _ModuleType

from convolt.compat.after_import import after_import as _after_import
from convolt.core import script_op as _script_op  # noqa: F401 - a stored graph may call it
from convolt.nn.acceleration import accelerate, restore
from convolt.nn.blur import GaussianBlur
from convolt.nn.causal import CausalConv1d, CausalConv3d
from convolt.nn.classes import _new_accelerated as _new_accelerated
from convolt.nn.classes import _new_borrower as _new_borrower
from convolt.nn.classes import _new_fused as _new_fused
from convolt.nn.classes import _new_norm as _new_norm
from convolt.nn.conv import (
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
)
from convolt.nn.deform import DeformConv2d, DeformConv3d
from convolt.nn.norm import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    GroupNorm,
    InstanceNorm1d,
    InstanceNorm2d,
    InstanceNorm3d,
)
from convolt.nn.pooling import (
    AvgPool1d,
    AvgPool2d,
    AvgPool3d,
    Fold,
    MaxPool1d,
    MaxPool2d,
    MaxPool3d,
    Unfold,
)
from convolt.nn.reporting import report

__all__ = [
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "CausalConv1d",
    "CausalConv3d",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "DeformConv2d",
    "DeformConv3d",
    "Fold",
    "GaussianBlur",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "Unfold",
    "accelerate",
    "report",
    "restore",
]

# Pickles name these. Stating that they live here leaves the files behind them free to move.
for _name in (
    "_new_accelerated",
    "_new_borrower",
    "_new_fused",
    "_new_norm",
    *filter(lambda name: name[0].isupper(), __all__),
):
    globals()[_name].__module__ = __name__


def _extend_inductor(module: str, function: str, inductors: _ModuleType) -> None:
    getattr(_import_module(f"{__name__}.{module}"), function)(inductors)


for _theirs, _module, _function in (
    ("pre_grad", "graph_fusion", "join_chains"),
    ("joint_graph", "graph_scripts", "drop_copies"),
    ("post_grad", "graph_scripts", "merge_scripts"),
):
    _extend = _partial(_extend_inductor, _module, _function)
    _after_import(f"torch._inductor.fx_passes.{_theirs}", "its fused blocks", _extend)
