"""Extends parts of torch once someone imports them, which takes too long to do it for all."""

import functools
import importlib
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

# By torch's module: ours, whose `register` takes it.
_EXTENSIONS = {
    "torch.utils.flop_counter": "convolt.ops.flops",
    "torch._inductor.fx_passes.post_grad": "convolt.ops.padding_pass",
}


def extend_torch() -> None:
    """Call it once the operators are defined."""
    for theirs, ours in _EXTENSIONS.items():
        after_import(theirs, functools.partial(_register, ours))


def _register(ours: str, theirs: ModuleType) -> None:
    """A failure must not break the import of torch's module, which others need too."""
    try:
        importlib.import_module(ours).register(theirs)
    except (ImportError, AttributeError, LookupError, TypeError) as error:
        warnings.warn(
            f"convolt cannot extend {theirs.__name__} in torch {torch.__version__}, and runs "
            f"without {ours}: {error}",
            stacklevel=1,
        )


def after_import(name: str, action: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Watcher(name, action))


class _Watcher:
    """A finder that leaves the finding to the others."""

    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name, self._action = name, action

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                spec.loader = _Loader(spec.loader, self._action)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, loader: Any, action: Callable[[ModuleType], None]) -> None:
        self._loader, self._action = loader, action

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        self._action(module)
