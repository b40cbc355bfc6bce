"""Algorithms whose speed and faults a test sets. They compute with torch, and compile nothing."""

from dataclasses import dataclass, field, replace

import torch

from convolt.convolution import trials
from convolt.convolution.select import ALGORITHMS
from convolt.convolution.vendor import Vendor


@dataclass(frozen=True)
class Config:
    device_us: float = 10
    host_us: float = 1
    flaw: str | None = None
    workspace: int = 0

    @property
    def name(self):
        return repr(self)


@dataclass
class StandIn:
    name: str
    offers: tuple
    log: list = field(repr=False)

    def why_not(self, problem):
        return None if self.offers else "is left out"

    def configs(self, problem):
        return self.offers

    def prepare(self, problem, config):
        config, program = config or self.offers[0], Vendor().prepare(problem, None)

        def run(*tensors):
            self.log.append((self.name, config))
            if config.flaw == "compiler":
                raise RuntimeError("PassManager::run failed")
            if config.flaw == "memory":
                raise torch.OutOfMemoryError("out of memory")
            if config.flaw == "disk":
                raise OSError(28, "No space left on device")
            if config.flaw == "idle":
                return tensors[2]
            result = program.run(*tensors)
            if config.flaw == "cell":
                result[(-1,) * result.dim()] += 0.5
            if config.flaw == "overrun":
                result.as_strided((result.numel() + 1,), (1,))[-1] = 0
            return result

        return replace(program, run=run, workspace_bytes=config.workspace)


def install(monkeypatch, **offers):
    """Leaves only these algorithms, and returns the list of (name, configuration) that have run."""
    log = []
    for name in ALGORITHMS:
        monkeypatch.setitem(ALGORITHMS, name, StandIn(name, tuple(offers.get(name, ())), log))
    monkeypatch.setattr(trials, "Timer", lambda *_: lambda call, patience_ms: log[-1][1].device_us)
    monkeypatch.setattr(trials, "launch_time", lambda *_: log[-1][1].host_us)
    return log
