"""The private parts of Inductor that our graph passes use. Checked on torch 2.11 to 2.14.

If this cannot be imported, graphs are compiled without the passes.
"""

from collections.abc import Callable, Iterable, Sequence
from operator import eq
from pathlib import Path
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.codegen.common import custom_backend_passes
from torch._inductor.custom_graph_pass import CustomGraphModulePass, get_hash_for_files
from torch._inductor.pattern_matcher import (
    CallFunctionVarArgs,
    get_mutation_region_id,
    register_graph_pattern,
)
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

__all__ = ["get_mutation_region_id"]

TRACED_VALUE = "example_value"  # in the `meta` of a node of Dynamo's
_SEEN = "convolt_seen"  # in that of any node


def add_pattern(patterns: Any, targets: Sequence[Any], rewrite: Callable[..., None]) -> None:
    """Have a pass call `rewrite(match, *args)` for each node that has one of the targets."""
    pattern: Any = CallFunctionVarArgs(list(targets))
    register_graph_pattern(pattern, pass_dict=patterns)(rewrite)


def add_graph_pass(
    patterns: Any, target: Any, rewrite: Callable[[Graph, list[Node]], None]
) -> None:
    """Have a pass call `rewrite` once for a graph, with all the nodes that have the target."""

    def at_first_match(match: Any, *_: Any) -> None:
        if match.output_node().meta.get(_SEEN) != str(target):
            nodes = match.graph.find_nodes(op="call_function", target=target)
            for node in nodes:
                node.meta[_SEEN] = str(target)
            rewrite(match.graph, nodes)

    add_pattern(patterns, [target], at_first_match)


def patterns_before_autograd(pre_grad: Any) -> Any:
    """One of the few passes over Dynamo's graph that need no setting but `pattern_matcher`."""
    return pre_grad.efficient_conv_bn_eval_pass


def module_calls(node: Node) -> list[tuple[str, type]]:
    """Those within which Dynamo traced the node, from the outermost: a key and the class."""
    return [(key, cls) for key, (_, cls) in (node.meta.get("nn_module_stack") or {}).items()]


def reshapes_in_place(node: Node) -> bool:
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    if not (node.op.startswith("call_") and name.endswith("_")):
        return False
    operator = getattr(torch.ops.aten, name, None)
    overloads = (getattr(operator, each) for each in operator.overloads()) if operator else ()
    return any(torch.Tag.inplace_view in each.tags for each in overloads)


def enters_forward_mode(node: Node) -> bool:
    return getattr(node.target, "__name__", None) in ("_enter_dual_level", "enter_dual_level")


def is_erased(node: Node) -> bool:
    return node._erased


def has_checkpoint_policy(graph: Graph) -> bool:
    """Whether a function of the user's picks, by operator, what this graph keeps for backward."""
    return "_checkpoint_context_fn" in getattr(graph.owning_module, "meta", ())


def makes_cuda_graphs() -> bool:
    return bool(config.triton.cudagraphs)


def same_sizes(one: Sequence[Any], other: Sequence[Any]) -> bool:
    """Whether that is known without a guard."""
    return len(one) == len(other) and all(map(statically_known_true, map(eq, one, other)))


def hinted(sizes: Iterable[Any]) -> tuple[Any, ...]:
    """A symbolic size as it was in the traced call, or None if it depends on data. No guard."""
    return tuple([size if isinstance(size, int) else size.node.hint for size in sizes])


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
