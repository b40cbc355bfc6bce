"""Processes that form one gloo group, and run the checks that they are sent."""

import datetime
import multiprocessing.connection
import os
import sys
import traceback

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from convolt.filters import select

PROCESSES = 3
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
PATIENCE = datetime.timedelta(seconds=120)  # only a hang comes near it


class RankPool:
    def __init__(self, directories):
        self._directories, self._workers = directories, []

    def run(self, ranks, check, *args, **kwargs):
        """Call `check(mesh, ...)` on each rank of a mesh, given by its size or its ranks."""
        if not self._workers:
            self._start()
        for _, pipe in self._workers:
            pipe.send((ranks, check, args, kwargs))
        waiting = [pipe for _, pipe in self._workers]
        while waiting:
            ready = multiprocessing.connection.wait(waiting, PATIENCE.total_seconds())
            if failure := _answer(ready[0]) if ready else "a rank hangs":
                self.close()  # the others may be waiting for the one that failed
                pytest.fail(failure, pytrace=False)
            waiting.remove(ready[0])

    def close(self):
        for process, pipe in self._workers:
            process.kill()
            process.join()
            pipe.close()
        self._workers = []

    def _start(self):
        # The ranks are forked from one fresh process, so torch is imported only once.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["convolt.distributed", "pytest"])
        store = self._directories.mktemp("ranks") / "store"
        for rank in range(PROCESSES):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, store, theirs), daemon=True)
            process.start()
            theirs.close()
            self._workers.append((process, ours))


def _answer(pipe):
    try:
        return pipe.recv()
    except EOFError:
        return "a rank died"


def _serve(rank, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    os.environ.pop("TRITON_INTERPRET", None)  # run as on a user's CPU
    torch.set_num_threads(1)
    # Each rank would compile Numba's kernels anew, for seconds a dtype and padding mode.
    select.ALGORITHMS = select.ALGORITHMS[-1:]  # torch's
    dist.init_process_group(
        "gloo", init_method=store.as_uri(), rank=rank, world_size=PROCESSES, timeout=PATIENCE
    )
    meshes = {}
    while True:
        ranks, check, args, kwargs = pipe.recv()
        try:
            if ranks not in meshes:
                # The last ranks, so that a rank's number in the mesh is not its global one.
                last = range(PROCESSES - ranks, PROCESSES) if isinstance(ranks, int) else ranks
                meshes[ranks] = DeviceMesh("cpu", list(last))
            if meshes[ranks].get_coordinate() is not None:
                torch.manual_seed(0)
                check(meshes[ranks], *args, **kwargs)
            pipe.send(None)
        except BaseException:  # pytest's own failures are not `Exception`s
            pipe.send(f"on rank {rank}:\n{traceback.format_exc()}")
