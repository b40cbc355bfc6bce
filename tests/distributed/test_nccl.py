"""One rank over NCCL."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

from convolt.distributed.halos import Links
from convolt.distributed.partition import Sides
from distributed import rank_checks as checks
from ecosystem.models import assert_our_kernels_train

pytestmark = pytest.mark.gpu


@pytest.fixture
def mesh(device, tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    store = (tmp_path / "store").as_uri()
    dist.init_process_group("nccl", init_method=store, rank=0, world_size=1, device_id=device)
    yield DeviceMesh("cuda", [0])
    dist.destroy_process_group()


def test_sharded_operators(mesh):
    """With no neighbour, only the shapes and the gradients' sums pass through the backend."""
    settings = {"stride": 2, "padding": "same", "padding_mode": "reflect"}
    checks.conv_matches(mesh, (2, 4, 23, 6), (6, 4, 5, 3), 2, **settings)
    checks.blur_matches(mesh, (23, 6), 0, sigma=1.2)
    checks.sigma_is_learned(mesh, 11, 5, {"input": 1})


def test_halos_arrive_on_the_right_side(mesh, device):
    """The rank is both of its own neighbours, so that only their order tells messages apart."""
    pixels = torch.arange(12, dtype=torch.int16, device=device).view(2, 6)
    links = Links(mesh.get_group(), Sides(0, 0))
    links.start(Sides(pixels[:, :2], pixels[:, -2:]), 1, Sides(2, 2))
    torch.testing.assert_close(links.finish(), [pixels[:, -2:], pixels[:, :2]])


def block():
    return torch.nn.GroupNorm(4, 16), torch.nn.ELU()


def test_distributed_data_parallel(mesh, device):
    assert_our_kernels_train(lambda model, x: DistributedDataParallel(model), device, *block())


def test_fsdp2(mesh, device):
    from torch.distributed.fsdp import fully_shard

    assert_our_kernels_train(lambda model, x: fully_shard(model, mesh=mesh), device, *block())
