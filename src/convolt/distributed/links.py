"""A rank's messages to and from its two neighbours."""

import torch
import torch.distributed as dist
from torch import Tensor

from convolt.distributed.partition import Sides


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
            like.new_empty((*like.shape[:dim], cells, *like.shape[dim + 1 :])) for cells in incoming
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


def _as_bytes(slab: Tensor) -> Tensor:
    """NCCL lacks some dtypes, such as int16."""
    return slab.as_strided((slab.numel(),), (1,)).view(torch.uint8)
