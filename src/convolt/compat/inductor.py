"""The private parts of Inductor that our graph pass uses. Checked on torch 2.11 to 2.14.

If this cannot be imported, graphs are compiled without the pass.
"""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from torch._inductor.codegen.common import custom_backend_passes
from torch._inductor.custom_graph_pass import CustomGraphModulePass, get_hash_for_files
from torch._inductor.pattern_matcher import (
    CallFunctionVarArgs,
    get_mutation_region_id,
    register_graph_pattern,
)

__all__ = ["add_pattern", "add_to_cache_key", "get_mutation_region_id"]


def add_pattern(
    post_grad: ModuleType, targets: Sequence[Any], rewrite: Callable[..., None]
) -> None:
    """Call `rewrite(match, *args)` for each node that has one of the targets."""
    pattern: Any = CallFunctionVarArgs(list(targets))
    register_graph_pattern(pattern, pass_dict=post_grad.pass_patterns[1])(rewrite)


def add_to_cache_key(sources: Iterable[Path]) -> None:
    """Keep a graph that was compiled with other versions of these files from being reused.

    Patterns are no part of the key, but the pass of every backend is, even one without a device.
    The slots in Inductor's config are the user's, and may be local to a thread.
    """
    custom_backend_passes["convolt"] = _Key(get_hash_for_files(tuple(map(str, sources))))


class _Key(CustomGraphModulePass):
    def __init__(self, digest: bytes) -> None:
        self._digest = digest

    def __call__(self, gm: object) -> None:
        pass

    def uuid(self) -> bytes:
        return self._digest
