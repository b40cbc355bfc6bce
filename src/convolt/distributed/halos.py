"""The exchange of halos, as two steps of autograd between which the interior is computed.

Backward meets them in reverse, and so overlaps too: `Receive` sends the halos' gradients home, the
interior's gradient is computed, and `Send` adds what has arrived to the shard's edges. Every rank's
result depends on both steps, so that all ranks communicate in the same order.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from convolt.distributed.links import Links
from convolt.distributed.partition import Share, Sides
from convolt.distributed.sharding import Sharding


class Exchange:
    """What the two steps of one call share."""

    def __init__(self, sharding: Sharding, shares: tuple[Share, ...]) -> None:
        self.dim, self.group = sharding.dim, sharding.group
        self.share = share = shares[sharding.rank]
        before, after = share.neighbours
        # The thickness of the shard's edges that are the neighbours' halos.
        self.edges = Sides(
            0 if before is None else shares[before].halos.after,
            0 if after is None else shares[after].halos.before,
        )
        self.links = Links(self.group, share.neighbours)

    def edges_of(self, shard: Tensor) -> Sides[Tensor]:
        before, after = self.edges
        last = len(self.share.cells) - after
        return Sides(shard.narrow(self.dim, 0, before), shard.narrow(self.dim, last, after))

    def parts_of(self, shard: Tensor) -> list[Tensor]:
        """The shard's cells that the interior reads, and those that each border does."""
        held, pieces = self.share.cells, (self.share.interior, *self.share.borders)
        return [cut(shard, self.dim, held.start, piece.cells) for piece in pieces]


def cut(slab: Tensor, dim: int, start: int, cells: range) -> Tensor:
    """Those of `cells` that lie in a slab whose first cell is `start`."""
    first, stop = [min(max(end - start, 0), slab.shape[dim]) for end in (cells.start, cells.stop)]
    return slab.narrow(dim, first, stop - first)


class Send(torch.autograd.Function):
    """Starts the exchange. Gives the operands back, and then `Exchange.parts_of` the shard.

    The gradient of an operand that `is_summed` is added up over the ranks.
    """

    @staticmethod
    def forward(
        ctx: Any, exchange: Exchange, is_summed: list[bool], shard: Tensor, *operands: Tensor
    ) -> tuple[Tensor, ...]:
        shard, *tensors = map(_arrived, (shard, *operands))
        exchange.links.start(exchange.edges_of(shard), exchange.dim, exchange.share.halos)
        parts = exchange.parts_of(shard)
        tensors = [tensor.view_as(tensor) for tensor in tensors]
        wanted = [*ctx.needs_input_grad[3:], *[ctx.needs_input_grad[2]] * len(parts)]
        results = (*tensors, *parts)
        ctx.mark_non_differentiable(*[r for r, w in zip(results, wanted, strict=True) if not w])
        ctx.set_materialize_grads(False)
        ctx.exchange, ctx.is_summed, ctx.device = exchange, is_summed, shard.device
        ctx.shard_like = torch.empty_like(shard, device="meta")
        ctx.operands_like = [(torch.empty_like(t, device="meta"), t.device) for t in tensors]
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        exchange: Exchange = ctx.exchange
        count = len(ctx.is_summed)
        shard_grad = None
        if ctx.needs_input_grad[2]:
            shard_grad = torch.zeros_like(ctx.shard_like, device=ctx.device)
            targets = (*exchange.parts_of(shard_grad), *exchange.edges_of(shard_grad))
            for target, term in zip(
                targets, (*grads[count:], *exchange.links.finish()), strict=True
            ):
                if term is not None:
                    target += term

        operand_grads = list(grads[:count])
        for index, (like, home) in enumerate(ctx.operands_like):
            if ctx.is_summed[index] and ctx.needs_input_grad[3 + index]:
                # On the shard's device, which the group's backend serves, and rounded once.
                wide = torch.promote_types(like.dtype, torch.float32)
                total = torch.zeros(like.shape, dtype=wide, device=ctx.device)
                if (own := grads[index]) is not None:
                    total.copy_(own)
                dist.all_reduce(total, group=exchange.group)
                operand_grads[index] = total.to(home, like.dtype)
        return None, None, shard_grad, *operand_grads


class Receive(torch.autograd.Function):
    """Ends the exchange. Gives the interior's result back, and then the two halos.

    The result passes through so that backward comes here on a rank that reads no halo, too.
    `part` is any of the shard's parts, and stands for the cells that the halos come from.
    """

    @staticmethod
    def forward(ctx: Any, exchange: Exchange, interior: Tensor, part: Tensor) -> tuple[Tensor, ...]:
        halos = exchange.links.finish()
        if not ctx.needs_input_grad[2]:
            ctx.mark_non_differentiable(*halos)
        ctx.save_for_backward(part.new_empty(0))
        ctx.exchange = exchange
        return interior, *halos

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "convolt.distributed has first derivatives only; leave create_graph=True away."
            )
        # Under activation checkpointing, this read repeats the forward exchange if nothing has yet.
        # All ranks thus make that exchange before the one below.
        _ = ctx.saved_tensors
        exchange: Exchange = ctx.exchange
        if ctx.needs_input_grad[2]:
            exchange.links.start(Sides(*grads[1:]), exchange.dim, exchange.edges)
        return None, grads[0], None


def _arrived(tensor: Tensor) -> Tensor:
    """The shard of a DTensor that was just redistributed may still be on its way."""
    return tensor.wait() if hasattr(tensor, "wait") else tensor
