"""`convolt check`: seeded random problems, on which each algorithm is held to the reference."""

import itertools
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from convolt.core.devices import describe
from convolt.runtime.compiler import compile_in_parallel
from convolt.tools.bench.switches import exact_float32
from convolt.tools.check.convolutions import convolution
from convolt.tools.check.draws import CheckCase, Dice
from convolt.tools.check.operators import OPERATORS

_CONVOLUTIONS = 2  # for each case of another operator
_BATCH = 250  # cases whose kernels compile together


@dataclass(frozen=True)
class Outcome:
    """Of one probe of the case with this number."""

    number: int
    title: str
    name: str
    config: str
    fault: str | None


class Checker:
    """A case depends only on the seed, its number, `sizes` and the kind of device."""

    def __init__(
        self,
        device: torch.device,
        seed: int,
        algorithm: str | None,
        most_configs: int | None,
        sizes: int = 1,
    ) -> None:
        self._device, self._seed, self._sizes = describe(device), seed, sizes
        self._algorithm, self._most_configs = algorithm, most_configs
        self._seen: set[tuple[str, str]] = set()

    def run(self, numbers: range) -> Iterator[list[Outcome]]:
        """The outcomes of each case."""
        remaining = iter(numbers)
        while batch := deque((n, self.case(n)) for n in itertools.islice(remaining, _BATCH)):
            compile_in_parallel(b for _, case in batch for p in case.probes for b in p.builds)
            while batch:  # a case that has run holds its tensors
                yield self.outcomes(*batch.popleft())

    def case(self, number: int) -> CheckCase:
        layer, turn = divmod(number, self._sizes)
        random = Dice(f"{self._seed} {layer}", turn)
        operator, place = divmod(layer, _CONVOLUTIONS + 1)
        if place == _CONVOLUTIONS:
            case = OPERATORS[operator % len(OPERATORS)](random, self._device)
            return CheckCase(case.title, [] if self._algorithm else case.probes)
        taken: Counter[str] = Counter()

        def wanted(algorithm: str, use: str, place: int) -> bool:
            """An algorithm's first configuration always, and each other the first time."""
            is_new = place == 0 or (algorithm, use) not in self._seen
            has_room = taken[algorithm] != self._most_configs
            if not (is_new and has_room and self._algorithm in (None, algorithm)):
                return False
            taken[algorithm] += 1
            self._seen.add((algorithm, use))
            return True

        return convolution(random, self._device, wanted)

    def outcomes(self, number: int, case: CheckCase) -> list[Outcome]:
        outcomes = []
        for probe in case.probes:
            try:
                with exact_float32():
                    fault = probe.fault()
            except Exception as error:
                fault = f"failed with {type(error).__name__}: {error}"
            outcomes.append(Outcome(number, case.title, probe.name, probe.config, fault))
        return outcomes
