"""Running a single-device operator on a shard piece by piece, while halos are exchanged.

The exchange is two steps of autograd, between which the interior is computed. Backward meets them
in reverse, and so overlaps too: `Receive` sends the halos' gradients home, the interior's gradient
is computed, and `Send` adds what has arrived to the shard's edges. Every rank's result depends on
both steps, so that all ranks communicate in the same order.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from convolt.distributed.partition import Axis, Piece, Share, Sides, partition
from convolt.distributed.sharding import Sharding

# From a piece, its slab of the input, and the operands as keywords, to exactly its outputs.
Operator = Callable[..., Tensor]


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
            _cut(before, dim, share.inputs.start - share.halos.before, piece.inputs),
            own,
            _cut(after, dim, share.inputs.stop, piece.inputs),
        )
        results.append((piece, operator(piece, torch.cat(slabs, dim), **operands)))
    results.sort(key=lambda result: result[0].outputs.start)
    return _joined([tensor for _, tensor in results], result_dim, order)


class Links:
    """Carries one exchange at a time, while the caller does other work."""

    def __init__(self, group: dist.ProcessGroup, neighbours: Sides[int | None]) -> None:
        self._group, self._neighbours = group, neighbours
        self._sent: list[Tensor] = []  # kept alive until they have left
        self._received: list[Tensor] = []
        self._pending: list[dist.Work] = []

    def start(self, outgoing: Sides[Tensor], dim: int, incoming: Sides[int]) -> None:
        """Send a slab to each neighbour, and expect one of the given thickness from each."""
        like = outgoing.before
        self._sent = [slab.contiguous() for slab in outgoing]
        self._received = [
            like.new_empty((*like.shape[:dim], size, *like.shape[dim + 1 :])) for size in incoming
        ]
        # On a ring of two, both neighbours are one rank, and NCCL matches its messages by their
        # order alone: what leaves backwards arrives from ahead. A rank may sit a batch out, since
        # NCCL needs all of them only for a group's first call, and the check of shapes came first.
        messages = [
            (dist.isend, self._sent[0], self._neighbours.before, 0),
            (dist.isend, self._sent[1], self._neighbours.after, 1),
            (dist.irecv, self._received[1], self._neighbours.after, 0),
            (dist.irecv, self._received[0], self._neighbours.before, 1),
        ]
        batch = [
            dist.P2POp(transfer, _as_bytes(slab), group=self._group, tag=tag, group_peer=peer)
            for transfer, slab, peer, tag in messages
            if peer is not None and slab.numel()
        ]
        self._pending = dist.batch_isend_irecv(batch) if batch else []

    def finish(self) -> list[Tensor]:
        """Wait, and give the slabs from before and after; none if no exchange is under way."""
        pending, received = self._pending, self._received
        self._pending, self._received = [], []
        for work in pending:
            work.wait()
        self._sent = []
        return received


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
        last = len(self.share.inputs) - after
        return Sides(shard.narrow(self.dim, 0, before), shard.narrow(self.dim, last, after))

    def parts_of(self, shard: Tensor) -> list[Tensor]:
        """The shard's pixels that the interior reads, and those that each border does."""
        held, pieces = self.share.inputs, (self.share.interior, *self.share.borders)
        return [_cut(shard, self.dim, held.start, piece.inputs) for piece in pieces]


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
            terms = (*grads[count:], *exchange.links.finish())
            for target, term in zip(targets, terms, strict=True):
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
    `part` is any of the shard's parts, and stands for the pixels that the halos come from.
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


def _cut(slab: Tensor, dim: int, start: int, pixels: range) -> Tensor:
    """Those of `pixels` that lie in a slab whose first pixel is `start`."""
    first, stop = [min(max(end - start, 0), slab.shape[dim]) for end in (pixels.start, pixels.stop)]
    return slab.narrow(dim, first, stop - first)


def _joined(tensors: list[Tensor], dim: int, order: tuple[int, ...]) -> Tensor:
    parts = [tensor.permute(order) for tensor in tensors]
    whole = parts[0] if len(parts) == 1 else torch.cat(parts, order.index(dim))
    return whole.contiguous().permute([order.index(each) for each in range(len(order))])


def _as_bytes(slab: Tensor) -> Tensor:
    """NCCL lacks some dtypes, such as int16."""
    return slab.as_strided((slab.numel(),), (1,)).view(torch.uint8)


def _arrived(tensor: Tensor) -> Tensor:
    """The shard of a DTensor that was just redistributed may still be on its way."""
    return tensor.wait() if hasattr(tensor, "wait") else tensor
