"""One rank over NCCL. It has no neighbour, so only the gradients' sums pass through the backend."""

import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from convolt.problems.window import PADDING_MODES
from distributed import rank_checks as checks


@pytest.mark.gpu
def test_one_rank_over_nccl(device, tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    store = (tmp_path / "store").as_uri()
    dist.init_process_group("nccl", init_method=store, rank=0, world_size=1, device_id=device)
    try:
        mesh = DeviceMesh("cuda", [0])
        for mode in PADDING_MODES:
            settings = {"stride": 2, "padding": "same", "padding_mode": mode}
            checks.conv_matches(mesh, (2, 4, 23, 6), (6, 4, 5, 3), 2, **settings)
            checks.blur_matches(mesh, (23, 6), 0, sigma=1.2, padding_mode=mode)
        checks.sigma_is_learned(mesh, 11, 5, {"input": 1})
    finally:
        dist.destroy_process_group()
