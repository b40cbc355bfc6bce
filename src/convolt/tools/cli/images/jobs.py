"""Taking files from disk through the blur and back, a bounded batch at a time."""

import contextlib
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch

from convolt.tools.cli.images.blurring import blur_pictures, working_bytes
from convolt.tools.cli.images.formats import format_of
from convolt.tools.cli.images.pictures import Document, Pixels
from convolt.tools.cli.outputs import write_atomically

T = TypeVar("T")

# Enough to fill a GPU and every decoding thread. A larger file is a batch of its own.
_BATCH_BYTES = 256_000_000
_BATCH_FILES = 256


class Outcome(NamedTuple):
    path: Path
    fault: Exception | None = None


@contextlib.contextmanager
def _explaining_damage() -> Iterator[None]:
    """The decoders' low-level errors do not mention the file."""
    try:
        yield
    except (EOFError, RuntimeError, SyntaxError, struct.error, zlib.error) as fault:
        raise ValueError(f"it cannot be decoded: {fault}") from fault


@dataclass(frozen=True)
class BlurJob:
    """A fault in one file is that file's outcome, and the other files are still blurred."""

    outputs: Mapping[Path, Path]  # of each input
    sigma: Sequence[float]
    layout: str | None
    device: torch.device
    max_megabytes: int

    def run(self, paths: Iterable[Path]) -> Iterator[Outcome]:
        batch: list[Path] = []
        batch_bytes = 0
        for path in paths:
            size = _attempt(self._measure, path)
            if isinstance(size, Exception):
                yield Outcome(path, size)
                continue
            if batch_bytes + size > _BATCH_BYTES or len(batch) == _BATCH_FILES:
                yield from self._run_batch(batch)
                batch, batch_bytes = [], 0
            batch.append(path)
            batch_bytes += size
        yield from self._run_batch(batch)

    def _run_batch(self, paths: list[Path]) -> Iterator[Outcome]:
        # Codecs take most of the time, and release the interpreter's lock.
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            documents: dict[Path, Document] = {}
            decoded = pool.map(lambda path: _attempt(self._read, path), paths)
            for path, document in zip(paths, decoded, strict=True):
                if isinstance(document, Exception):
                    yield Outcome(path, document)
                else:
                    documents[path] = document

            if not any(self.sigma):
                # Encoding again would change a JPEG's pixels, or expand a palette.
                yield from (Outcome(path, _attempt(self._copy, path)) for path in documents)
                return

            blurred = _attempt(self._blur, documents)
            if isinstance(blurred, Exception):
                yield from (Outcome(path, blurred) for path in documents)
                return

            def write(path: Path) -> None:
                write_atomically(self.outputs[path], documents[path].encode(blurred[path]))

            yield from pool.map(lambda path: Outcome(path, _attempt(write, path)), documents)

    @_explaining_damage()
    def _measure(self, path: Path) -> int:
        size = sum(map(working_bytes, format_of(path).headers(path)))
        if size > self.max_megabytes * 1e6:
            raise ValueError(
                f"it takes {size / 1e6:,.1f} MB decoded, above --max-mb {self.max_megabytes}."
            )
        return size

    @_explaining_damage()
    def _read(self, path: Path) -> Document:
        document = format_of(path).read(path, self.layout)
        for picture in document.pictures:
            axes = picture.spatial_axes
            if len(self.sigma) not in (1, len(axes)):
                raise ValueError(
                    f"--sigma has {len(self.sigma)} values, but only its axes {axes} are blurred; "
                    f"give 1 or {len(axes)}, or name the axes with --layout."
                )
        return document

    def _copy(self, path: Path) -> None:
        write_atomically(self.outputs[path], path.read_bytes())

    def _blur(self, documents: Mapping[Path, Document]) -> dict[Path, list[Pixels]]:
        pictures = [picture for each in documents.values() for picture in each.pictures]
        results = iter(blur_pictures(pictures, self.sigma, self.device))
        return {path: [next(results) for _ in each.pictures] for path, each in documents.items()}


def _attempt(step: Callable[..., T], argument: object) -> T | Exception:
    """Decoders meet a damaged file with errors of every type."""
    try:
        return step(argument)
    except Exception as fault:
        return fault
