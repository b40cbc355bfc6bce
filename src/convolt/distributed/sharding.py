"""Between DTensors and the plain tensors that a rank holds, with the checks of both."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from convolt.core import arguments
from convolt.core.geometry import Shape
from convolt.core.layouts import Layout
from convolt.core.views import is_channels_last
from convolt.distributed.partition import shard_of


@dataclass(frozen=True)
class Sharding:
    """One axis of a tensor is split along one axis of a mesh, and the mesh's others replicate."""

    mesh: DeviceMesh
    mesh_dim: int
    dim: int

    @classmethod
    def of_input(cls, input: object, function: str) -> "Sharding":
        if not isinstance(input, DTensor):
            raise TypeError(
                f"input is a {type(input).__name__}; pass a DTensor that is sharded along a "
                f"spatial axis, or call convolt.{function}."
            )
        if (split := _split(input)) is None:
            raise ValueError(
                f"input has placements {input.placements}; redistribute it to one Shard, of a "
                "spatial axis, and Replicate on any other axis of the mesh."
            )
        if input.device_mesh.get_coordinate() is None:
            raise ValueError("input lies on a mesh without this rank; call only on its ranks.")
        return cls(input.device_mesh, *split)

    @property
    def group(self) -> dist.ProcessGroup:
        return self.mesh.get_group(self.mesh_dim)

    @property
    def ranks(self) -> int:
        return self.mesh.size(self.mesh_dim)

    @property
    def rank(self) -> int:
        return self.mesh.get_local_rank(self.mesh_dim)

    @property
    def placements(self) -> tuple[Placement, ...]:
        axes = range(self.mesh.ndim)
        return tuple([Shard(self.dim) if axis == self.mesh_dim else Replicate() for axis in axes])

    def spatial_axis(self, layout: Layout) -> int:
        """Which of the layout's spatial axes is the sharded one."""
        spatial = [dim for dim, letter in enumerate(layout.letters) if letter in "DHW"]
        if self.dim not in spatial:
            raise ValueError(
                f"input is sharded along axis {self.dim}, the {layout.letters[self.dim]} of "
                f"{layout.letters}, which is not spatial; redistribute it to Shard({spatial[0]}), "
                "or name its axes with layout=."
            )
        return spatial.index(self.dim)

    def check(self, name: str, tensor: object) -> None:
        """That `tensor` is sharded like this."""
        if not isinstance(tensor, DTensor):
            raise TypeError(
                f"{name} is a {type(tensor).__name__}; pass a DTensor with placements "
                f"{self.placements}."
            )
        self._check_mesh(name, tensor)
        if tuple(tensor.placements) != self.placements:
            raise ValueError(
                f"{name} has placements {tensor.placements}; redistribute it to {self.placements}."
            )

    def check_out(self, out: DTensor, shape: Shape, dtype: torch.dtype, *operands: Tensor) -> None:
        self.check("out", out)
        arguments.check_out(out, shape, *operands)
        arguments.check_result_dtype(out, dtype)

    def check_shards(self, **given: object) -> None:
        """That the ranks agree on the arguments that are sharded over them. This communicates.

        `DTensor.from_local` takes shapes on trust. Ranks that disagree would wait for each other
        for ever, or read the wrong pixels, and none can tell by itself. So this precedes every
        other check of a shape, and all ranks raise the same error, or none does.
        """
        tensors = {}
        for name, value in given.items():
            if isinstance(value, DTensor) and value.device_mesh == self.mesh:
                split = _split(value)
                if split is not None and split[0] == self.mesh_dim:
                    tensors[name] = value, split[1]
        _check_shapes(tensors, self.group)

    def replica(self, name: str, value: Any) -> Any:
        """An argument that is the same on all ranks, with plain tensors for any DTensors in it."""
        if isinstance(value, (list, tuple)):
            return tuple([self.replica(name, entry) for entry in value])
        if not isinstance(value, DTensor):
            return value
        self._check_mesh(name, value)
        if not all(placement.is_replicate() for placement in value.placements):
            raise ValueError(
                f"{name} has placements {value.placements}, but every rank needs all of it; "
                "redistribute it to Replicate, or pass a plain tensor."
            )
        return value.to_local()

    def wrap(
        self, shard: Tensor, shape: Shape, order: tuple[int, ...], out: DTensor | None
    ) -> DTensor:
        """The DTensor of this shape whose axes lie in memory in this order, or `out`, filled."""
        stride = torch.empty_permuted(shape, order, device="meta").stride()
        result = DTensor.from_local(
            shard, self.mesh, self.placements, shape=torch.Size(shape), stride=stride
        )
        if out is None:
            return result
        out.copy_(result)
        return out

    def _check_mesh(self, name: str, tensor: DTensor) -> None:
        if tensor.device_mesh != self.mesh:
            raise ValueError(
                f"{name} lies on {tensor.device_mesh}; pass one on the input's mesh, {self.mesh}."
            )


def own_shard(tensor: DTensor) -> Tensor:
    to_shard: Callable[[DTensor], Tensor] = _ToShard.apply
    return to_shard(tensor)


class _ToShard(torch.autograd.Function):
    """`to_local`, but the gradient has the tensor's strides.

    Torch's own takes them from the shard, which is wrong if shards are uneven. To mend a leaf's
    gradient, torch 2.11 then gathers all of it on every rank.
    """

    @staticmethod
    def forward(ctx: Any, tensor: DTensor) -> Tensor:
        local = tensor.to_local()
        whole = torch.empty_strided(tensor.shape, tensor.stride(), device="meta")
        ctx.spread = tensor.device_mesh, tensor.placements
        ctx.whole, ctx.local = torch.empty_like(whole), torch.empty_like(local, device="meta")
        return local.view_as(local)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> DTensor:
        if grad.stride() != ctx.local.stride():
            grad = torch.empty_like(ctx.local, device=grad.device).copy_(grad)
        mesh, placements = ctx.spread
        return DTensor.from_local(
            grad, mesh, placements, shape=ctx.whole.shape, stride=ctx.whole.stride()
        )


def has_channels_innermost(tensor: Tensor, layout: Layout) -> bool:
    """By the whole tensor's strides, since ranks must agree and a thin shard's leave doubt."""
    whole = layout.to_torch(torch.empty_strided(tensor.shape, tensor.stride(), device="meta"))
    return is_channels_last(whole.shape, whole.stride())


def memory_order(layout: Layout, channels_last: bool) -> tuple[int, ...]:
    """A result's axes, from the outermost in memory to the innermost."""
    letters = layout.letters
    if not channels_last or "C" not in letters[:-1]:
        return tuple(range(len(letters)))
    return tuple(sorted(layout.order, key=lambda dim: letters[dim] == "C"))


def _split(tensor: DTensor) -> tuple[int, int] | None:
    """The axis of the mesh and that of the tensor, if it has one `Shard` and else replicates."""
    split = [(i, each) for i, each in enumerate(tensor.placements) if not each.is_replicate()]
    if len(split) != 1 or type(placement := split[0][1]) is not Shard:
        return None
    return split[0][0], placement.dim % tensor.dim()


def _check_shapes(tensors: dict[str, tuple[DTensor, int]], group: dist.ProcessGroup) -> None:
    """Of tensors with their sharded axes."""
    device = next(iter(tensors.values()))[0].device
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return  # the host cannot wait now, and the run that warmed the graph up was checked
    with torch.no_grad():
        shapes = [shape for t, _ in tensors.values() for shape in (t.shape, t.to_local().shape)]
    columns = iter(zip(*_of_all_ranks(shapes, group, device), strict=True))
    for name, (_, dim) in tensors.items():
        wholes, shards = list(next(columns)), list(next(columns))
        if len(set(wholes)) > 1:
            raise ValueError(
                f"the ranks disagree about the shape of {name}: {wholes}, from shards of {shards}. "
                "If shards are uneven, give DTensor.from_local the whole shape and stride."
            )
        whole, ranks = wholes[0], len(shards)
        lengths = [len(shard_of(whole[dim], ranks, rank)) for rank in range(ranks)]
        implied = [(*whole[:dim], length, *whole[dim + 1 :]) for length in lengths]
        if shards != implied:
            raise ValueError(
                f"{name} of shape {whole} has shards of {shards}, where Shard({dim}) implies "
                f"{implied}; split it as torch.chunk does."
            )


def _of_all_ranks(
    shapes: list[torch.Size], group: dist.ProcessGroup, device: torch.device
) -> list[list[Shape]]:
    # On a stream of its own, so that the host does not wait for the kernels that it has queued.
    with torch.cuda.stream(_side_stream(device)) if device.type == "cuda" else nullcontext():
        own = torch.tensor([size for shape in shapes for size in shape], device=device)
        rows = own.new_empty(group.size(), len(own))
        dist.all_gather(list(rows), own, group)
        rows = rows.cpu()
    lengths = [len(shape) for shape in shapes]
    return [[tuple(sizes.tolist()) for sizes in row.split(lengths)] for row in rows]


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
