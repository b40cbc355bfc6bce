"""Two processes train an accelerated model as they would the original."""

import datetime
import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn

import convolt
from distributed.rank_pool import LOOPBACK
from ecosystem.models import small_model

RANKS = 2


def replicated(model, prepare):
    return nn.parallel.DistributedDataParallel(prepare(model))


def shard(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (RANKS,))
    for module in (model[4], model[7], model):  # the fused layers belong to the root
        fully_shard(module, mesh=mesh)
    return model


WRAPPERS = {
    "DDP": replicated,
    "FSDP2": lambda model, prepare: shard(prepare(model)),
    "FSDP2 first": lambda model, prepare: prepare(shard(model)),
}
CASES = [
    ("DDP", {}),
    ("DDP", {"channels_last": True, "fuse": True}),
    ("FSDP2", {"fuse": True}),
    ("FSDP2 first", {"channels_last": True, "fuse": True}),
]


def train(model):
    """The outputs of each step, which show the steps before, and of inference after each."""
    model.eval()  # as with frozen norms
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    generator, outputs = torch.Generator().manual_seed(dist.get_rank()), []
    for x in torch.randn(3, 2, 3, 12, 12, generator=generator):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        with torch.no_grad():
            outputs.append(model(x).numpy())
            if hasattr(model, "reshard"):  # the root keeps its weights after a forward pass
                model.reshard()
    return outputs


def run_cases(rank, store):
    torch.set_num_threads(1)
    warnings.filterwarnings("error", "Grad strides do not match")
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store, timeout, RANKS, rank)
    results = []
    expected = train(nn.parallel.DistributedDataParallel(small_model()))
    for name, options in CASES:
        wrap = WRAPPERS[name]
        model = wrap(small_model(), lambda model, o=options: convolt.accelerate(model, **o))
        results.append((train(model), expected, convolt.report(model)))
    dist.destroy_process_group()
    return results


@pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")
def test_training_gives_the_same_model(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)  # the host's name may not resolve
    store = (tmp_path / "store").as_uri()
    with ProcessPoolExecutor(RANKS, multiprocessing.get_context("spawn")) as pool:
        ranks = list(pool.map(run_cases, range(RANKS), [store] * RANKS))
    for results in ranks:
        for case, (found, expected, report) in zip(CASES, results, strict=True):
            torch.testing.assert_close(found, expected, msg=lambda text, c=case: f"{c}: {text}")
            assert (len(report.taken), report.left) == (7, {})
