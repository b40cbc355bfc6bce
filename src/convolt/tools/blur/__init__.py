"""`convolt blur`: taking files from disk through the blur and back, a bounded batch at a time.

Each format decodes a file into `Picture`s, and encodes the blurred ones as the file had them.
"""

import contextlib
import re
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch

from convolt.tools.blur import arrays, photos, tiff
from convolt.tools.blur.pictures import Document, Format, Pixels, blur_pictures

T = TypeVar("T")
FileOutcome = tuple[Path, Exception | None]  # an input, and what kept it from being blurred

FORMAT_NAMES = "PNG, JPEG, WebP, BMP, TIFF, NIfTI or .npy"

_NIFTI_SUFFIXES = (".nii", ".nii.gz")
_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".webp", ".bmp"),
    *(".tif", ".tiff", ".btf", ".tf2", ".tf8", ".npy", *_NIFTI_SUFFIXES),
)

_SIGNATURES = {
    photos.PNG_SIGNATURE: photos.PNG,
    b"\xff\xd8\xff": photos.JPEG,
    b"RIFF....WEBP": photos.WEBP,
    b"BM": photos.BMP,
    b"II|MM": tiff.TIFF,
    b"\x93NUMPY": arrays.NPY,
}

# Enough to fill a GPU and every decoding thread. A larger file is a batch of its own.
_BATCH_BYTES = 256_000_000
_BATCH_FILES = 256


def has_known_suffix(path: Path) -> bool:
    return path.name.lower().endswith(_SUFFIXES)


def _format_of(path: Path) -> Format:
    """By the content where that tells, since many a `.png` is a JPEG."""
    if not path.is_file():
        raise ValueError("it is not a regular file." if path.exists() else "it does not exist.")
    # Camera raw files, among others, pass for TIFFs but cannot be written as such.
    if not has_known_suffix(path):
        raise ValueError(f"its name must end in one of: {', '.join(_SUFFIXES)}.")
    if path.name.lower().endswith(_NIFTI_SUFFIXES):
        return arrays.NIFTI
    with path.open("rb") as file:
        start = file.read(max(map(len, _SIGNATURES)))
    for signature, file_format in _SIGNATURES.items():
        if re.match(signature, start, re.DOTALL):
            return file_format
    raise ValueError(f"it is not a {FORMAT_NAMES} file.")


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

    save: Callable[[Path, bytes], None]  # takes an input's path, and its result
    sigma: Sequence[float]
    layout: str | None
    device: torch.device
    max_megabytes: int

    def run(self, paths: Iterable[Path]) -> Iterator[FileOutcome]:
        batch: list[Path] = []
        batch_bytes = 0
        for path in paths:
            size = _attempt(self._measure, path)
            if isinstance(size, Exception):
                yield path, size
                continue
            if batch_bytes + size > _BATCH_BYTES or len(batch) == _BATCH_FILES:
                yield from self._run_batch(batch)
                batch, batch_bytes = [], 0
            batch.append(path)
            batch_bytes += size
        yield from self._run_batch(batch)

    def _run_batch(self, paths: list[Path]) -> Iterator[FileOutcome]:
        # Codecs take most of the time, and release the interpreter's lock.
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            documents: dict[Path, Document] = {}
            decoded = pool.map(lambda path: _attempt(self._read, path), paths)
            for path, document in zip(paths, decoded, strict=True):
                if isinstance(document, Exception):
                    yield path, document
                else:
                    documents[path] = document

            if not any(self.sigma):
                # Encoding again would change a JPEG's pixels, or expand a palette.
                for path in documents:
                    yield path, _attempt(lambda each: self.save(each, each.read_bytes()), path)
                return

            blurred = _attempt(self._blur, documents)
            if isinstance(blurred, Exception):
                yield from ((path, blurred) for path in documents)
                return

            def write(path: Path) -> None:
                self.save(path, documents[path].encode(blurred[path]))

            yield from pool.map(lambda path: (path, _attempt(write, path)), documents)

    @_explaining_damage()
    def _measure(self, path: Path) -> int:
        size = sum(header.working_bytes for header in _format_of(path).headers(path))
        if size > self.max_megabytes * 1e6:
            raise ValueError(
                f"it takes {size / 1e6:,.1f} MB decoded, above --max-mb {self.max_megabytes}."
            )
        return size

    @_explaining_damage()
    def _read(self, path: Path) -> Document:
        document = _format_of(path).read(path, self.layout)
        for picture in document.pictures:
            axes = picture.spatial_axes
            if len(self.sigma) not in (1, len(axes)):
                raise ValueError(
                    f"--sigma has {len(self.sigma)} values, but only its axes {axes} are blurred; "
                    f"give 1 or {len(axes)}, or name the axes with --layout."
                )
        return document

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
