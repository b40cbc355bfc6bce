"""Running a single-device sliding-window operator on a sharded input, piece by piece."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from convolt.core.dispatch import is_transformed
from convolt.distributed.halos import Exchange, Receive, Send, cut
from convolt.distributed.partition import Axis, Piece, partition
from convolt.distributed.sharding import Sharding

# From a piece, its cells, and the operands as keywords, to exactly the piece's outputs.
Operator = Callable[..., Tensor]
_Function = TypeVar("_Function", bound=Callable[..., Any])


def eager_only(function: _Function) -> _Function:
    """Nothing can trace messages that are under way: `torch.compile` breaks its graph here."""

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        if is_transformed():
            raise RuntimeError(
                f"convolt.distributed.{function.__name__} supports neither forward mode nor "
                "torch.func; take gradients with backward() or torch.autograd.grad."
            )
        return function(*args, **kwargs)

    disable: Callable[[Any], _Function] = torch.compiler.disable
    return disable(checked)


def slide(
    operator: Operator,
    sharding: Sharding,
    axis: Axis,
    shard: Tensor,
    replicated: Mapping[str, Any],
    sharded: Mapping[str, Tensor],
    result_dim: int,
    order: tuple[int, ...],
) -> Tensor:
    """This rank's shard of the result, whose axes lie in memory in this order.

    The operator's other operands are `replicated`, the same on all ranks, or `sharded`.
    """
    exchange = Exchange(sharding, partition(axis))
    share, dim = exchange.share, sharding.dim
    operands = {**replicated, **sharded}
    names = [name for name, operand in operands.items() if isinstance(operand, Tensor)]
    is_summed = [name in replicated for name in names]
    send: Callable[..., tuple[Tensor, ...]] = Send.apply
    receive: Callable[..., tuple[Tensor, ...]] = Receive.apply

    try:
        given = send(exchange, is_summed, shard, *[operands[name] for name in names])
        operands.update(zip(names, given, strict=False))
        inner, *outer = given[len(names) :]
        interior = operator(share.interior, inner, **operands)
        interior, before, after = receive(exchange, interior, inner)
    finally:
        exchange.links.finish()  # after an error, leave no message for a later call to meet

    results: list[tuple[Piece, Tensor]] = [(share.interior, interior)]
    for piece, own in zip(share.borders, outer, strict=True):
        slabs = (
            cut(before, dim, share.cells.start - share.halos.before, piece.cells),
            own,
            cut(after, dim, share.cells.stop, piece.cells),
        )
        results.append((piece, operator(piece, torch.cat(slabs, dim), **operands)))
    results.sort(key=lambda result: result[0].outputs.start)
    return _joined([tensor for _, tensor in results], result_dim, order)


def _joined(tensors: list[Tensor], dim: int, order: tuple[int, ...]) -> Tensor:
    parts = [tensor.permute(order) for tensor in tensors]
    whole = parts[0] if len(parts) == 1 else torch.cat(parts, order.index(dim))
    return whole.contiguous().permute([order.index(each) for each in range(len(order))])
